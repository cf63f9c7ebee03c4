from lightning_safe.core.builtin import BuiltinCheck
from lightning_safe.host.run import TrainerRun


class Repair(BuiltinCheck):
    """Is chosen, called and dropped as a check is. It may change the Trainer, and ask the host for hooks of its own."""

    run: TrainerRun
