import inspect

import pytest
from pytorch_lightning.strategies import XLAStrategy

from lightning_safe.xla import internals

pytestmark = pytest.mark.xla


def test_the_private_names_of_torch_xla(cpu):
    def program():
        import torch_xla

        before = internals.runtime_is_started()
        torch_xla.device()
        return before, internals.runtime_is_started(), internals.tpu_chips() >= 0

    assert cpu.run(program).healthy() == (False, True, True)


def test_the_private_names_of_lightnings_strategy():
    source = inspect.getsource(XLAStrategy.__init__)
    assert "self._launched" in source and "self._sync_module_states" in source
