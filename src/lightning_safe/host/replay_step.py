"""Runs a LightningModule's step again, cut off from the Trainer's loggers, optimizers and collectives."""

import copy
import functools
import inspect
import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import Tensor

from lightning_safe.batches import map_tensors
from lightning_safe.check import Position
from lightning_safe.host import internals
from lightning_safe.replay.step import RunStep

_STEPS = {"training": "training_step", "test": "test_step", "prediction": "predict_step"}
# The Trainer's other attributes may log, save or start a collective just by being read.
_PLAIN_FACTS = (
    *("current_epoch", "global_step", "max_epochs", "max_steps", "num_training_batches", "accumulate_grad_batches"),
    *("global_rank", "local_rank", "world_size", "num_devices", "is_global_zero", "precision", "datamodule"),
)
_SILENCED = (
    *("log", "log_dict", "print", "manual_backward", "clip_gradients"),
    *("toggle_optimizer", "untoggle_optimizer", "toggled_optimizer"),
)


class NoOp:
    """Accepts any use and does nothing: a logger, an optimizer, a strategy."""

    def __init__(self, **facts: Any) -> None:
        vars(self).update(facts)

    def __getattr__(self, name: str) -> "NoOp":
        if name.startswith("__"):
            raise AttributeError(name)
        return NoOp()

    def __call__(self, *args: Any, **kwargs: Any) -> "NoOp":
        return self

    def __bool__(self) -> bool:
        return False

    __enter__ = __exit__ = __call__


def replay_step(trainer: Trainer, at: Position) -> Callable[[Any, Any], object]:
    """Returns a function that repeats the step at this position on a copy of the model, with a stand-in Trainer."""
    flags = {"training": "training", "validating": "validation", "testing": "test", "predicting": "prediction"}
    facts = {name: getattr(trainer, name) for name in _PLAIN_FACTS}
    facts.update(current_epoch=at.epoch, global_step=at.step)
    stand_in = NoOp(**facts, **{flag: at.loop == name for flag, name in flags.items()})

    def run(cpu_model: Any, batch: Any) -> object:
        datamodule = copy.copy(facts["datamodule"])
        _cut_off(cpu_model, trainer, stand_in, datamodule)
        return _call_step(cpu_model, at, (_moved(batch, cpu_model, datamodule, at), at.batch, at.loader))

    return run


def step_in_a_fork(trainer: Trainer, at: Position, is_before_move: bool) -> RunStep:
    """Returns a function that repeats a recent step. Nothing leaves its process, so it may use the real Trainer."""

    def run(model: Any, args: Sequence[Any], on_loss: Callable[[Tensor], None]) -> None:
        _cut_off(model, trainer, trainer)
        vars(model)["manual_backward"] = lambda loss, *_, **__: on_loss(loss)
        vars(trainer).update(_loggers=[NoOp()] * len(trainer.loggers), save_checkpoint=NoOp())
        vars(trainer.strategy).update(dict.fromkeys(["reduce", "broadcast", "barrier"], _unchanged))
        vars(trainer.strategy)["all_gather"] = model.all_gather
        type(trainer).global_step, type(trainer).current_epoch = at.step, at.epoch  # type: ignore[assignment,method-assign]
        if is_before_move:
            args = _moved(args[0], model, trainer.datamodule, at), *args[1:]  # type: ignore[attr-defined]
        precision = trainer.precision_plugin
        if getattr(precision, "device", None) == "cuda":
            vars(precision)["device"] = "cpu"
        with torch.enable_grad() if at.loop == "training" else torch.no_grad(), precision.forward_context():
            output = _call_step(model, at, args)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if isinstance(loss, Tensor) and model.automatic_optimization:
            on_loss(loss)

    return run


def _moved(batch: Any, model: Any, datamodule: Any, at: Position) -> Any:
    """Runs the user's hooks that move a batch, with the CPU as the device."""
    if move := internals.user_hook(model, datamodule, "transfer_batch_to_device"):
        batch = move(batch, torch.device("cpu"), at.loader)
    if after := internals.user_hook(model, datamodule, "on_after_batch_transfer"):
        batch = after(batch, at.loader)
    return batch


def _call_step(model: Any, at: Position, args: Sequence[Any]) -> object:
    """Calls the step as the class defines it. torch.compile leaves steps on the instance, bound to the real model."""
    step = getattr(type(model), _STEPS.get(at.loop, "validation_step"))
    wanted = sum(p.kind is p.POSITIONAL_OR_KEYWORD for p in inspect.signature(step).parameters.values())
    return step(*(model, *args)[: wanted if wanted > 1 else 3])


def _cut_off(model: Any, trainer: Trainer, seen_as_trainer: object, datamodule: object = None) -> None:
    """Takes the open files, the logging, the optimizers and the collectives away from the model of a replay."""
    for module in [*model.modules(), *filter(None, [datamodule])]:
        internals.detach_for_replay(module, seen_as_trainer)
        vars(module).update({name: NoOp() for name, value in vars(module).items() if _is_for_writing(value)})
    optimizers = [NoOp(param_groups=optimizer.param_groups) for optimizer in trainer.optimizers]
    vars(model).update(
        dict.fromkeys(_SILENCED, NoOp()),
        optimizers=functools.partial(_one_or_all, optimizers),
        lr_schedulers=functools.partial(_one_or_all, [NoOp()] * len(trainer.lr_scheduler_configs)),
        all_gather=functools.partial(_gather, trainer.world_size),
    )


def _unchanged(value: object = None, *args: Any, **kwargs: Any) -> object:
    return value


def _is_for_writing(value: object) -> bool:
    """Tells whether a value is a database, or a file that is open for writing.

    An open database would fail in the sandbox, and where that is a thread, nothing else guards an open file.
    """
    if isinstance(value, io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom | io.FileIO):
        return not value.closed and value.writable()
    return any(base.__module__ == "sqlite3" and base.__name__ != "Row" for base in type(value).__mro__)


def _one_or_all(parts: list[NoOp], *args: Any, **kwargs: Any) -> NoOp | list[NoOp]:
    return parts if len(parts) > 1 else next(iter(parts), NoOp())


def _gather(world_size: int, data: Any, *args: Any, **kwargs: Any) -> Any:
    return map_tensors(data, lambda tensor: torch.stack([tensor] * world_size)) if world_size > 1 else data
