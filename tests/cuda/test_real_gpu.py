"""What no stand-in can show. Run with ``pytest -m gpu``."""

from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from torch import nn

from tests.support.models import QUIET, Net, ddp, loader, one_gpu, rows, weights, with_value

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed", "64-true"])
def test_a_healthy_run_is_silent_and_bit_identical(real_gpus, precision):
    def train(accelerator):
        torch.manual_seed(0)
        model = Net(nn.Sequential(nn.Dropout(), nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 3, 2), nn.Flatten()))
        pl.Trainer(**QUIET, accelerator=accelerator, devices=1, precision=precision).fit(model, loader())
        return weights(model)

    assert real_gpus.run(lambda: train("safe_cuda")).healthy() == real_gpus.run(lambda: train("cuda")).healthy()


def test_a_real_assert_on_a_label(real_gpus):
    outcome = real_gpus.run(lambda: one_gpu().fit(Net(), loader(y=with_value(rows()[1], 21, 7))))
    assert "batch 5" in outcome.stopped_with("label-out-of-range")


def test_a_real_assert_on_a_token(real_gpus):
    net = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 3))
    outcome = real_gpus.run(lambda: one_gpu().fit(Net(net), loader(with_value(torch.arange(32) % 10, 21, 12))))
    assert "net.0" in outcome.stopped_with("token-out-of-range")


def test_nccl_is_bit_identical(real_ranks):
    def train(strategy):
        pl.Trainer(**QUIET, accelerator="cuda", devices=2, strategy=strategy).fit(model := Net(), loader())
        return weights(model)

    ours, stocks = (real_ranks.run(partial(train, name)).healthy() for name in ("safe_ddp_fork", "ddp_fork"))
    assert ours == stocks


def test_the_first_bad_loss_is_found_on_a_gpu(real_ranks):
    class Model(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (torch.nan if (self.global_rank, self.global_step) == (1, 2) else 1)

    outcome = real_ranks.run_ranks(lambda: ddp(accelerator="cuda").fit(Model(), loader()))[0]
    assert "rank 1 at step 2" in outcome.warned_with("non-finite-loss")
