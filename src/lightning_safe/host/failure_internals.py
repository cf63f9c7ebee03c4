"""Reads from the frames of Lightning's private functions what a run was doing when it raised."""

from contextlib import suppress

from pytorch_lightning import Trainer

from lightning_safe.check import Position
from lightning_safe.core.frames import Line, definition, stack, unwound, user_line
from lightning_safe.core.usercode import inherits
from lightning_safe.errors.failure import Failure
from lightning_safe.host import internals, sample_internals


def describe(trainer: Trainer, error: Exception, at: Position, is_set_up: bool) -> Failure:
    """Returns where the run was when it raised: the stage, the batch, its samples and the user's hook."""
    lines = unwound(error)
    batches = list(internals.batch_in_progress(lines))
    stage, caller, samples = f"{at.loop}, epoch {at.epoch}".lstrip(", "), "", None
    with suppress(Exception):  # A name that has gone costs only these refinements.
        caller = _caller(trainer, lines)
    with suppress(Exception):
        if batches:
            stage = str(at)
            samples = sample_internals.samples(trainer)
        elif not is_set_up:
            stage = f"set-up of {getattr(trainer.state.fn, 'value', 'the run')}"
        elif batch := _batch_being_loaded(lines):
            stage = f"{stage}, loading {batch}"
    position = f"rank {trainer.global_rank}, {stage}"
    return Failure(error, trainer.lightning_module, next(iter(batches), None), position, bool(batches), caller, samples)


def _batch_being_loaded(lines: list[Line]) -> str:
    for line in lines:
        owner = line.frame.f_locals.get("self") if line.in_framework and line.function == "__next__" else None
        if inherits(owner, "_Sequential"):
            loader = owner._iterator_idx  # type: ignore[union-attr]
            return f"batch {owner._idx}" + (f" of loader {loader}" if loader else "")  # type: ignore[union-attr]
        if inherits(owner, "_DataFetcher"):
            return f"batch {owner.fetched}"  # type: ignore[union-attr]
    return ""


def _caller(trainer: Trainer, lines: list[Line]) -> str:
    """Returns the hook that Lightning was calling if it is the user's, or else their call of the Trainer."""
    hook = ""
    for line in lines:
        variables = line.frame.f_locals
        if line.in_framework and line.function.startswith("_call_") and {"hook_name", "fn"} <= set(variables):
            name, owner = variables["hook_name"], getattr(variables["fn"], "__self__", None)
            step = getattr(type(trainer.lightning_module), name, None) if name.endswith("_step") else None
            if own := definition(variables["fn"]) or definition(step):
                return str(own)
            hook = f"{type(owner).__name__}.{name}" if "callback" in variables else ""
            break
    # A spawned worker's stack starts in a string of multiprocessing's.
    call = user_line(line for line in stack(lines[-1].frame) if line.file != "<string>") if lines else None
    return ", under ".join(filter(None, [hook, str(call or "")]))
