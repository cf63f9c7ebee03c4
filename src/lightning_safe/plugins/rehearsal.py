"""Runs a LightningModule's step on its CPU twin, cut off from the Trainer."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from lightning_safe.batches import map_tensors
from lightning_safe.plugins import internals
from lightning_safe.plugins.transfer import HeldBatch, user_hook

_STEPS = {"train": "training_step", "test": "test_step", "predict": "predict_step"}
# The Trainer's other attributes may log, save or start a collective just by being read.
_PLAIN_FACTS = (
    *("current_epoch", "global_step", "max_epochs", "max_steps", "num_training_batches", "accumulate_grad_batches"),
    *("global_rank", "local_rank", "world_size", "num_devices", "is_global_zero", "precision", "datamodule"),
)
_SILENCED = (
    *("log", "log_dict", "print", "manual_backward", "clip_gradients"),
    *("toggle_optimizer", "untoggle_optimizer", "toggled_optimizer"),
)


class Inert:
    """Accepts any use and does nothing: a logger, an optimizer, a strategy."""

    def __init__(self, **facts: Any) -> None:
        vars(self).update(facts)

    def __getattr__(self, name: str) -> "Inert":
        if name.startswith("__"):
            raise AttributeError(name)
        return Inert()

    def __call__(self, *args: Any, **kwargs: Any) -> "Inert":
        return self

    def __bool__(self) -> bool:
        return False

    __enter__ = __exit__ = __call__


def rehearsal(trainer: Any, held: HeldBatch) -> Callable[[Any, Any], object]:
    """A function that repeats the held batch's step on a twin."""
    stage = getattr(held.stage, "value", "")
    flags = {"training": "train", "validating": "validate", "testing": "test", "predicting": "predict"}
    facts = {name: getattr(trainer, name) for name in _PLAIN_FACTS}
    stand_in = Inert(**facts, **{flag: stage == name for flag, name in flags.items()})
    optimizers, schedulers = len(trainer.optimizers), len(trainer.lr_scheduler_configs)

    def run(twin: Any, batch: Any) -> object:
        datamodule = copy.copy(facts["datamodule"])
        for module in [*twin.modules(), *filter(None, [datamodule])]:
            internals.detach_for_replay(module, stand_in)
        vars(twin).update(
            dict.fromkeys(_SILENCED, Inert()),
            optimizers=functools.partial(_several, optimizers),
            lr_schedulers=functools.partial(_several, schedulers),
            all_gather=functools.partial(_gather, facts["world_size"]),
        )
        if move := user_hook(twin, datamodule, "transfer_batch_to_device"):
            batch = move(batch, torch.device("cpu"), held.loader)
        if after := user_hook(twin, datamodule, "on_after_batch_transfer"):
            batch = after(batch, held.loader)
        # From the class, since torch.compile leaves steps on the instance that are bound to the real model.
        step = getattr(type(twin), _STEPS.get(stage, "validation_step"))
        wanted = sum(p.kind is p.POSITIONAL_OR_KEYWORD for p in inspect.signature(step).parameters.values())
        return step(*(twin, batch, held.number, held.loader)[: wanted if wanted > 1 else 3])

    return run


def _several(count: int, *args: Any, **kwargs: Any) -> Inert | list[Inert]:
    return [Inert()] * count if count > 1 else Inert()


def _gather(world_size: int, data: Any, *args: Any, **kwargs: Any) -> Any:
    return map_tensors(data, lambda tensor: torch.stack([tensor] * world_size)) if world_size > 1 else data
