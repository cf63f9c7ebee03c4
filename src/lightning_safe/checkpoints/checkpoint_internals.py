"""Reads Lightning's checkpointing, private names included."""

import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from pytorch_lightning import Trainer

from lightning_safe.checkpoints.folders import Plan, local_path
from lightning_safe.checkpoints.load_errors import FailedLoad
from lightning_safe.core import torch_internals
from lightning_safe.core.frames import unwound
from lightning_safe.core.patches import Patches, unhooked
from lightning_safe.core.private import Private
from lightning_safe.core.usercode import inherits
from lightning_safe.host import internals, loop_internals

# Methods that are wrapped.
LINK = "_link_checkpoint"
PARSE_PATH = "_parse_ckpt_path"
SAVE_TOP_K = "_save_topk_checkpoint"
NAMES = (
    *loop_internals.CONNECTOR_NAMES,
    Private(".trainer.connectors.checkpoint_connector", PARSE_PATH),
    Private(".callbacks.model_checkpoint", f"{LINK} {SAVE_TOP_K} _find_last_checkpoints"),
    Private(".callbacks.model_checkpoint", "_enable_version_counter _every_n_train_steps _train_time_interval"),
    Private(".plugins.io.async_plugin", "_executor _error _WrappingCheckpointIO"),
    Private("lightning_fabric.plugins.io.torch_io", "_atomic_save"),
)
MODEL_NAMES = (Private("torch.nn.modules.module", "_state_dict_hooks"), *torch_internals.MODULE_NAMES)
_PACKAGES = ("pytorch_lightning.", "lightning.", "lightning_fabric.")


def torch_io(trainer: Trainer, method: str) -> Any:
    """Returns the CheckpointIO inside Lightning's wrappers, if this method of it is TorchCheckpointIO's own."""
    io: Any = trainer.strategy.checkpoint_io
    while _defined_as(getattr(io, method), f"AsyncCheckpointIO.{method}", f"_WrappingCheckpointIO.{method}"):
        io = io.checkpoint_io
    if not _defined_as(getattr(io, method), f"TorchCheckpointIO.{method}"):
        return None
    writer = unhooked(getattr(io, method)).__globals__.get("_atomic_save")  # A script may have replaced it.
    return None if method == "save_checkpoint" and writer and not _defined_as(writer, "_atomic_save") else io


def after_pending_saves(trainer: Trainer, action: Callable[[], None]) -> Future[None] | None:
    """Queues an action behind AsyncCheckpointIO's saves, to run if none has failed. ``None`` if there is no queue."""
    io: Any = trainer.strategy.checkpoint_io
    if not saves_in_background(trainer) or io._executor is None:
        return None
    try:
        queued: Future[None] = io._executor.submit(lambda: None if io._error else action())
    except RuntimeError:  # Lightning 2.4 keeps the executor after it has shut it down.
        return None
    return queued


def saves_in_background(trainer: Trainer) -> bool:
    return _defined_as(trainer.strategy.checkpoint_io.save_checkpoint, "AsyncCheckpointIO.save_checkpoint")


def saves_live_weights(trainer: Trainer) -> bool:
    """Tells whether training goes on while the weights are written.

    AsyncCheckpointIO copies them since Lightning 2.5.4.
    """
    save = unhooked(trainer.strategy.checkpoint_io.save_checkpoint)
    return saves_in_background(trainer) and "_clone_tensor" not in save.__globals__


def reads_with_torch(trainer: Trainer) -> bool:
    is_plain = _defined_as(trainer.strategy.load_checkpoint, "Strategy.load_checkpoint")
    return is_plain and torch_io(trainer, "load_checkpoint") is not None


def savers(trainer: Trainer) -> list[Any]:
    """Returns the Trainer's ModelCheckpoint callbacks."""
    return [callback for callback in trainer.checkpoint_callbacks if inherits(callback, "ModelCheckpoint")]


def linking_savers(trainer: Trainer) -> list[Any]:
    """Returns the ModelCheckpoints that make ``last.ckpt`` a link, with Lightning's own method."""
    linking = (saver for saver in savers(trainer) if saver.save_last == "link")
    return [saver for saver in linking if _defined_as(getattr(saver, LINK), f"ModelCheckpoint.{LINK}")]


def last_files(trainer: Trainer, among: list[Any]) -> list[Path]:
    """Returns the local names that ``ckpt_path="last"`` chooses from. A link among them may dangle."""
    local = (saver for saver in among if local_path(saver.dirpath or trainer.default_root_dir))
    return sorted(Path(name) for saver in local for name in saver._find_last_checkpoints(trainer))


def files_of(saver: Any) -> set[str]:
    return {saver.best_model_path, saver.last_model_path, *saver.best_k_models} - {""}


def plans(trainer: Trainer) -> Iterator[Plan]:
    """Yields the files that each ModelCheckpoint will write. It leaves out the user's, which may write anywhere."""
    is_plain = internals.is_stock(trainer.strategy.save_checkpoint) and _is_lightnings(type(trainer).save_checkpoint)
    is_trial = trainer.fast_dev_run  # type: ignore[attr-defined]
    if is_trial or not is_plain or torch_io(trainer, "save_checkpoint") is None:
        return
    may_end_early = any(inherits(callback, "EarlyStopping", "Timer") for callback in trainer.callbacks)  # type: ignore[attr-defined]
    for saver in savers(trainer):
        folder = local_path(saver.dirpath)
        if folder is None or not _is_lightnings(type(saver)) or not (saves := _saves_left(trainer, saver)):
            continue
        has_last = bool(saver.save_last) and not (saver.save_last == "link" and saver.save_top_k)
        top = saver.save_top_k if saver.save_top_k >= 0 else saves if saves < math.inf and not may_end_early else 1
        has_one_name = "{" not in (saver.filename or "{epoch}")
        replaced = files_of(saver) if saver.save_top_k >= 0 else set()
        if not saver._enable_version_counter:  # It also writes over the files of another run.
            top = min(top, 1) if has_one_name else top
            stems = [saver.CHECKPOINT_NAME_LAST] * has_last + [saver.filename] * bool(top and has_one_name)
            replaced |= {str(folder / f"{stem}{saver.FILE_EXTENSION}") for stem in stems}
        if kept := top + has_last:
            present = sum(os.path.isfile(name) and not os.path.islink(name) for name in replaced)
            # A file under a new name is written before the old one goes. One under the same name needs no more room.
            most = kept + (saver.save_top_k > 0 and not has_one_name and not saves_in_background(trainer)) - present
            files = max(0, min(most, saves * (bool(top) + has_last)))
            yield Plan(folder, int(files), saver.save_weights_only, saver._train_time_interval is None)


def _saves_left(trainer: Trainer, saver: Any) -> float:
    """Counts a callback's saves to come from the limits, since ``estimated_stepping_batches`` may build a loader."""
    per_epoch = max(1, _rounded_up(trainer.num_training_batches / trainer.accumulate_grad_batches))
    step, epoch = trainer.global_step, trainer.current_epoch
    last_step = trainer.max_steps if trainer.max_steps >= 0 else math.inf
    epochs = math.inf if trainer.max_epochs in (None, -1) else (trainer.max_epochs or 0) - epoch
    if last_step < math.inf:
        epochs = min(epochs, max(1, _rounded_up((last_step - step) / per_epoch)))
    last_step = min(last_step, (epoch + epochs) * per_epoch)
    for every, start, end in (
        (saver._every_n_train_steps, step, last_step),
        (saver.every_n_epochs, epoch, epoch + epochs),
    ):
        if every:
            return max(0, end // every - start // every) if end < math.inf else math.inf
    return math.inf if saver._train_time_interval is not None else 0


def _rounded_up(value: float) -> float:
    return math.ceil(value) if value < math.inf else value


def saves_model_as_it_is(trainer: Trainer) -> bool:
    """Tells whether none of the user's code can take weights or hyperparameters out of a checkpoint."""
    model = trainer.lightning_module
    hooks = [owner.on_save_checkpoint for owner in (model, *trainer.callbacks)]  # type: ignore[attr-defined]
    has_own_state = any(
        not type(layer).state_dict.__module__.startswith("torch.") or layer._state_dict_hooks
        for layer in model.modules()
    )
    return all(map(internals.is_stock, hooks)) and not has_own_state


def saved_buffers(trainer: Trainer) -> Iterator[object]:
    for layer in trainer.lightning_module.modules():
        yield from (value for name, value in layer._buffers.items() if name not in layer._non_persistent_buffers_set)


def hyperparameters(trainer: Trainer) -> Iterator[tuple[str, object]]:
    for owner in (trainer.lightning_module, trainer.datamodule):  # type: ignore[attr-defined]
        yield from dict(getattr(owner, "hparams", None) or {}).items()


def loads_weights_only(arguments: dict[str, Any]) -> bool:
    """Tells whether a call would load under ``weights_only``. Before it took that argument, Lightning never did."""
    is_forced = os.environ.get("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "").lower() in ("1", "y", "yes", "true")
    return not is_forced and arguments.get("weights_only", False) is not False


def after_local_saves(trainer: Trainer, patches: Patches, tell: Callable[[object, Path], None]) -> None:
    """Has ``tell`` called with each checkpoint that ``torch.save`` has written to a local file, perhaps in a thread."""

    def listener(checkpoint: object, path: object, *_: Any, **__: Any) -> None:
        if (file := local_path(path)) and os.path.isfile(file):
            tell(checkpoint, file)

    if (io := torch_io(trainer, "save_checkpoint")) is not None:
        patches.after(io, "save_checkpoint", listener, with_arguments=True)


def failed_load(trainer: Trainer, error: BaseException) -> FailedLoad | None:
    """Describes the restore that raised this error, or returns ``None`` if it came from elsewhere."""
    steps = {line.function for line in unwound(error) if line.file.endswith("checkpoint_connector.py")}
    if not trainer.ckpt_path or not steps & {"resume_start", "restore_model", "restore_optimizers_and_schedulers"}:
        return None
    file = local_path(trainer.ckpt_path) if reads_with_torch(trainer) else None
    contents = None if "resume_start" in steps else loop_internals.loaded_checkpoint(trainer)
    return FailedLoad(str(trainer.ckpt_path), file, contents)


def _defined_as(method: object, *names: str) -> bool:
    function = getattr(method := unhooked(method), "__func__", method)
    return getattr(getattr(function, "__code__", None), "co_qualname", None) in names and _is_lightnings(function)


def _is_lightnings(value: object) -> bool:
    return str(getattr(value, "__module__", "")).startswith(_PACKAGES)
