"""Finds a run's loaders, and the samples of the batch in progress, through Lightning's private fetchers."""

from dataclasses import replace
from typing import Any

from pytorch_lightning import Trainer

from lightning_safe.core import loader_internals
from lightning_safe.core.loader_internals import latest_samples
from lightning_safe.core.private import Private
from lightning_safe.core.samples import Samples
from lightning_safe.host import internals

_BATCH_HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer")
LOADER_NAMES = tuple(
    Private(f".loops.{loop}_loop", "_combined_loader _data_fetcher") for loop in ("fit", "evaluation", "prediction")
)
SAMPLE_NAMES = (*LOADER_NAMES, Private(".utilities.combined_loader", "_iterator"), *loader_internals.NAMES)


def samples(trainer: Trainer) -> Samples | None:
    """Returns the samples of the batch in progress; ``None`` if unknown, or if it joins several loaders' batches."""
    fetcher = getattr(internals.active_loop(trainer), "_data_fetcher", None)
    if fetcher is None or fetcher.iterator is None:
        return None
    iterators = getattr(fetcher.iterator._iterator, "iterators", [])
    # For a loader with no length Lightning is a batch ahead, and that may come from the next loader.
    ahead = len(getattr(fetcher, "batches", ()))
    if len(iterators) != 1 or (ahead and len(fetcher.combined_loader.flattened) > 1):
        return None
    found, owners = latest_samples(iterators[0], ahead), (trainer.lightning_module, trainer.datamodule)  # type: ignore[attr-defined]
    if found and any(internals.user_hook(*owners, hook) for hook in _BATCH_HOOKS):
        return replace(found, rearranged=True)
    return found


def loaders_without_batches(trainer: Trainer) -> list[Any]:
    """Returns the loaders that are the reason why the run's main loop has had no batch, if it has had none."""
    stage = getattr(trainer.state.fn, "value", "")
    loops = {"validate": trainer.validate_loop, "test": trainer.test_loop, "predict": trainer.predict_loop}
    loop: Any = loops.get(stage, trainer.fit_loop)
    owners = (trainer.lightning_module, trainer.datamodule)  # type: ignore[attr-defined]
    is_allowed = any(getattr(owner, "allow_zero_length_dataloader_with_multiple_devices", False) for owner in owners)
    if is_allowed or loop._combined_loader is None or getattr(loop, "epoch_loop", loop).batch_progress.total.ready:
        return []
    if stage == "fit" and 0 in (trainer.max_epochs, trainer.max_steps):
        return []
    loaders, fetcher = list(loop._combined_loader.flattened), loop._data_fetcher
    has_run_dry = stage == "fit" and fetcher is not None and fetcher.done and not fetcher.fetched
    return loaders if has_run_dry and len(loaders) == 1 else _counted_as_empty(loop)


def empty_validation_loaders(trainer: Trainer) -> list[Any]:
    return _counted_as_empty(trainer.fit_loop.epoch_loop.val_loop)


def _counted_as_empty(loop: Any) -> list[Any]:
    """Returns a loop's empty loaders, by Lightning's own counts, since a ``__len__`` may draw random numbers."""
    if (combined := loop._combined_loader) is None:
        return []
    is_training = hasattr(loop, "epoch_loop")
    counts = zip(combined.flattened, combined.limits if is_training else loop.max_batches, strict=False)
    # An empty list is how a data module says that it has no loaders for an evaluation.
    return [one for one, count in counts if not count and (is_training or type(one) not in (list, tuple, dict))]
