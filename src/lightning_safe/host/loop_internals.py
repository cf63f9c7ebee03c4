"""Reads and sets the private parts of Lightning's loops, fetcher and connectors that repairs need."""

import math
import signal
import sys
from collections.abc import Callable, Iterator, Sized
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

from pytorch_lightning import Trainer
from torch.utils._pytree import tree_leaves
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from lightning_safe.core import scoped
from lightning_safe.core.patches import Patches
from lightning_safe.core.private import Private
from lightning_safe.core.usercode import inherits
from lightning_safe.host.internals import is_stock

# Methods that are hooked.
BEFORE_FIRST_ITER = "_load_combined_loader_states"
LOADER_STATES = "_state_dicts"
EVALUATION_END = "_on_evaluation_end"

CONNECTOR_NAMES = (
    Private(".trainer.trainer", "_checkpoint_connector"),
    Private(".trainer.connectors.checkpoint_connector", "_loaded_checkpoint"),
)
# What reads how far an epoch has come, and whether a validation or a save follows.
EPOCH_NAMES = (
    *CONNECTOR_NAMES,
    Private(".loops.fit_loop", "_combined_loader _data_fetcher _can_stop_early"),
    Private(".loops.training_epoch_loop", "_should_check_val_fx _num_ready_batches_reached _should_accumulate"),
    Private(".loops.training_epoch_loop", "_broadcast_sigterm_tensor", since=(2, 5, 2)),
    Private(".callbacks.model_checkpoint", "_should_save_on_train_epoch_end"),
)
# What puts the loops and the loaders back where they were.
RESUME_NAMES = (
    *EPOCH_NAMES,
    Private(".trainer.trainer", "_logger_connector _signal_connector"),
    Private(".trainer.call", "_call_lightning_module_hook _call_callback_hooks"),
    Private(".trainer.connectors.logger_connector.logger_connector", "_first_loop_iter"),
    Private(".loops.loop", "_restarting"),
    Private(".loops.loop", "_loaded_from_state_dict", since=(2, 5)),
    Private(".loops.loop", "_resuming_from_checkpoint", since=(2, 5, 3)),
    Private(".loops.fit_loop", f"_data_source _combined_loader_states_to_load {BEFORE_FIRST_ITER}"),
    Private(".loops.fit_loop", "_last_train_dl_reload_epoch _should_reload_train_dl"),
    Private(".loops.training_epoch_loop", "_batches_that_stepped _on_before_fetch _on_after_fetch"),
    Private(".loops.evaluation_loop", f"_combined_loader _last_val_dl_reload_epoch {EVALUATION_END}"),
    Private(".loops.fetchers", "_start_profiler _stop_profiler"),
    Private(".utilities.combined_loader", f"_iterator _idx _flattened _load_state_dicts {LOADER_STATES}"),
    Private(".callbacks.model_checkpoint", "_every_n_train_steps _last_global_step_saved _save_checkpoint"),
    Private("lightning_fabric.utilities.distributed", "_sampler"),
    Private("torch.utils.data.dataloader", "_iterator _next_index _num_yielded"),
)


def training_loaders(trainer: Trainer) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return list(combined.flattened) if combined is not None else []


def given_loaders(trainer: Trainer) -> list[Any]:
    """Returns the training loaders; before Lightning has set them up, those that were passed to ``fit``."""
    source = trainer.fit_loop._data_source
    is_passed = not source.is_module() and type(source.instance) is not list  # A list may be the batches themselves.
    return training_loaders(trainer) or (tree_leaves(source.instance) if is_passed else [])


def limits(trainer: Trainer) -> list[float]:
    """Returns how many batches Lightning takes from each training loader."""
    return list(trainer.fit_loop._combined_loader.limits)  # type: ignore[union-attr,arg-type]


def knows_length(trainer: Trainer) -> bool:
    """Tells whether every training loader has a length. None is asked, since ``__len__`` may draw random numbers."""
    return all(map(math.isfinite, limits(trainer))) and all(map(_offers_length, training_loaders(trainer)))


def _offers_length(source: object) -> bool:
    """Tells from the classes whether there is a length. Under ``limit_train_batches``, the count does not show it."""
    if type(source) is BatchSampler:
        return _offers_length(source.sampler)
    if isinstance(source, DataLoader) and type(source).__len__ is DataLoader.__len__:
        indices = source.sampler if source.batch_sampler is None else source.batch_sampler
        return _offers_length(source.dataset if isinstance(source.dataset, IterableDataset) else indices)
    return isinstance(source, Sized)


def iterators_of(fetcher: Any) -> list[Any]:
    return list(getattr(fetcher.combined_loader._iterator, "iterators", ()))


def unwrapped_sampler(sampler: object) -> object:
    """Returns the user's sampler from inside Lightning's sampler for several ranks, and any other as it is."""
    return getattr(getattr(sampler, "dataset", None), "_sampler", sampler)


def loader_states_in(checkpoint: dict[str, Any]) -> list[Any]:
    with suppress(KeyError, TypeError):
        return list(checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"])
    return []


def load_loader_states(trainer: Trainer, states: list[dict[str, Any]]) -> None:
    trainer.fit_loop._combined_loader._load_state_dicts(states)  # type: ignore[union-attr]


def take_loader_states(trainer: Trainer) -> list[dict[str, Any]]:
    """Takes rank 0's loader states from Lightning's part of the checkpoint. Lightning then no longer loads them."""
    states, trainer.fit_loop._combined_loader_states_to_load = trainer.fit_loop._combined_loader_states_to_load, []
    return states


def reload_epoch(trainer: Trainer) -> float:
    """Returns the epoch in which the training loaders were last made."""
    return trainer.fit_loop._last_train_dl_reload_epoch


def set_reload_epoch(trainer: Trainer, epoch: float) -> None:
    trainer.fit_loop._last_train_dl_reload_epoch = epoch


def is_reloading(trainer: Trainer) -> bool:
    """Tells whether the loaders are of the kind that is made anew, and that is about to happen."""
    loop = trainer.fit_loop
    is_due = loop._combined_loader is None or loop._should_reload_train_dl
    return bool(trainer.reload_dataloaders_every_n_epochs and is_due)  # type: ignore[attr-defined]


def in_epoch(trainer: Trainer, epoch: int) -> AbstractContextManager[None]:
    """Sets ``trainer.current_epoch`` for a ``with`` block."""
    stack = ExitStack()
    for name in ("processed", "completed"):
        stack.enter_context(scoped.attribute(trainer.fit_loop.epoch_progress.current, name, epoch))
    return stack  # type: ignore[return-value]


def validates_now(trainer: Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._should_check_val_fx(trainer.fit_loop._data_fetcher)  # type: ignore[arg-type]


def validation_due(trainer: Trainer, is_due: bool) -> Patches:
    """Decides, for a ``with`` block, whether a validation follows the step."""
    (patches := Patches()).around(trainer.fit_loop.epoch_loop, "_should_check_val_fx", lambda *_, **__: is_due)
    return patches


def set_epoch(trainer: Trainer, epoch: int) -> None:
    """Gives the epoch in progress another number."""
    progress, change = trainer.fit_loop.epoch_progress, epoch - trainer.current_epoch
    for tracker in (progress.current, progress.total):
        vars(tracker).update({name: count + change for name, count in vars(tracker).items()})


def validates_only_to_stop(trainer: Trainer) -> bool:
    """Tells whether the validation that begins would not have been due if the run went on."""
    if not trainer.should_stop:
        return False
    with scoped.attribute(trainer, "should_stop", False):
        return not validates_now(trainer)


def end_epoch_without_hooks(trainer: Trainer) -> None:
    trainer._logger_connector.epoch_end_reached()
    trainer._logger_connector.reset_results()
    trainer.fit_loop.epoch_progress.increment_processed()
    trainer.fit_loop.epoch_progress.increment_completed()


def starts_epoch_again(trainer: Trainer) -> bool:
    """Tells whether stock's resume inside an epoch calls ``on_train_epoch_start``, as Lightning 2.4 does."""
    return not hasattr(trainer.fit_loop, "restarted_mid_epoch")


def validation_reload_epoch(trainer: Trainer) -> float:
    return trainer.fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch


def set_validation_reload_epoch(trainer: Trainer, epoch: float) -> None:
    trainer.fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch = epoch


def drop_iterator(loader: Any) -> None:
    """Ends a loader's persistent workers, so that the next epoch starts new ones."""
    loader._iterator = None


def epoch_is_exhausted(trainer: Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def is_accumulating(trainer: Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._should_accumulate()


def forget_restart(trainer: Trainer) -> None:
    """Clears the loops' restart flags, so that they take the path of a run that was never stopped."""
    epoch_loop = trainer.fit_loop.epoch_loop
    for loop in (trainer.fit_loop, epoch_loop, epoch_loop.val_loop):
        for name in {"_restarting", "_loaded_from_state_dict", "_resuming_from_checkpoint"} & vars(loop).keys():
            setattr(loop, name, False)


def set_count(progress: Any, count: int) -> None:
    """Sets the tracker to ``count`` completed items."""
    total = progress.total.completed + count - progress.current.completed
    for tracker, value in ((progress.current, count), (progress.total, total)):
        vars(tracker).update(dict.fromkeys(vars(tracker), value))


def enter_epoch(trainer: Trainer) -> None:
    """Has Lightning profile its fetches, and take logged values for a step's, as after an epoch's start."""
    trainer._logger_connector._first_loop_iter = False
    loop, fetcher = trainer.fit_loop.epoch_loop, trainer.fit_loop._data_fetcher
    fetcher._start_profiler, fetcher._stop_profiler = loop._on_before_fetch, loop._on_after_fetch  # type: ignore[union-attr]


def finish_validated_step(trainer: Trainer) -> None:
    """Does what Lightning does between a validation and the next batch."""
    trainer.fit_loop.epoch_loop.update_lr_schedulers("step", update_plateau_schedulers=True)
    count_logged_step(trainer)


def count_logged_step(trainer: Trainer) -> None:
    loop = trainer.fit_loop.epoch_loop
    loop._batches_that_stepped += not loop._should_accumulate()


def call_model_hook(trainer: Trainer, name: str, *args: Any) -> None:
    sys.modules[type(trainer._checkpoint_connector).__module__].call._call_lightning_module_hook(trainer, name, *args)


def mark_step_as_saved(trainer: Trainer) -> None:
    """Tells the callbacks that save by steps that this step is saved.

    They would otherwise save it again, in the middle of the next accumulation.
    """
    for callback in trainer.checkpoint_callbacks:
        if getattr(callback, "_every_n_train_steps", 0):
            callback._last_global_step_saved = trainer.global_step  # type: ignore[attr-defined]


def epochs_and_steps_left(trainer: Trainer) -> tuple[float, float]:
    epochs, steps = (math.inf if n is None or n == -1 else n for n in (trainer.max_epochs, trainer.max_steps))
    return epochs - trainer.current_epoch, steps - trainer.global_step


def saves_at_epoch_end(trainer: Trainer) -> bool:
    """Tells whether Lightning's own ModelCheckpoint is due at the end of this epoch. Saving is a collective."""
    callbacks: list[Any] = trainer.checkpoint_callbacks
    return any(
        inherits(callback, "ModelCheckpoint")
        and is_stock(callback.on_train_epoch_end)
        and callback.save_top_k
        and callback.every_n_epochs == 1
        and callback._should_save_on_train_epoch_end(trainer)
        for callback in callbacks
    )


def has_workers_running(loader: object) -> bool:
    return isinstance(loader, DataLoader) and loader._iterator is not None


def skip_by_index(fetcher: Any, count: int) -> None:
    """Draws the indices of so many batches, and loads none of them."""
    for iterator in iterators_of(fetcher):
        with suppress(StopIteration):
            for _ in range(count):
                iterator._next_index()
        iterator._num_yielded += count
    fetcher.combined_loader._iterator._idx += count
    fetcher.fetched += count
    fetcher.done = fetcher.fetched >= fetcher.length


def stopped_by_sigterm(trainer: Trainer) -> BaseException:
    """Marks the run as stopped by SIGTERM, and returns the exception to raise.

    That is of this Trainer's namespace, and has the exit code by which a scheduler knows an unfinished job.
    """
    trainer._signal_connector.received_sigterm = True
    error: BaseException = sys.modules[type(trainer.validate_loop).__module__].SIGTERMException(128 + signal.SIGTERM)
    return error


class _Unread:
    """Stands for a loader, with its length and no batch."""

    def __init__(self, loader: object) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]


@contextmanager
def loaders_unread(trainer: Trainer) -> Iterator[None]:
    """Hides the training loaders in the block: a new iterator takes nothing from them and starts no worker."""
    combined = trainer.fit_loop._combined_loader
    assert combined is not None
    with scoped.attribute(combined, "_flattened", list(map(_Unread, combined._flattened))):
        yield


@contextmanager
def second_pass(fetcher: Any) -> Iterator[Callable[[], object]]:
    """Lets a block start the loaders again. They then return to the first pass, unless it calls what this gives."""
    with ExitStack() as stack:
        stack.callback(setattr, fetcher.combined_loader, "_iterator", fetcher.combined_loader._iterator)
        yield stack.pop_all


def checkpoint_connector(trainer: Trainer) -> Any:
    return trainer._checkpoint_connector


def loaded_checkpoint(trainer: Trainer) -> dict[str, Any]:
    return trainer._checkpoint_connector._loaded_checkpoint
