"""Knows which checkpoint files hold better weights than the latest save, and keeps them."""

import functools
import itertools
import os
import posixpath
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from fsspec.core import url_to_fs
from pytorch_lightning import Trainer
from torch import nn

from lightning_safe.checkpoints import atomic_save, checkpoint_internals, contents, folders
from lightning_safe.checkpoints.folders import name_of
from lightning_safe.checkpoints.resume import stored
from lightning_safe.distributed.connection import StoreLost
from lightning_safe.findings import Finding, listed
from lightning_safe.host.run import Repair, TrainerRun

Faults = set[tuple[str, str]]


class KeepGoodCheckpoint(Repair):
    """Keeps the last good checkpoint once the weights contain NaN, and keeps `last.ckpt` from dangling."""

    name = "keep-good-checkpoint"
    needs = (TrainerRun, *checkpoint_internals.NAMES)
    fit_only = True

    def start(self) -> None:
        """Hooks the files on rank 0, which alone writes them, and the callbacks' state on every rank."""
        self._files: GoodFiles | None = None
        self._saving: Any = None  # The callback that is saving one of its top k.
        self._best_before = ""
        self._best_after: str | None = None
        self._stock_best: dict[int, str] = {}  # By callback, while `best_model_path` names an older, good file.
        self._postponed: dict[str, Callable[[], None]] = {}
        self._queued: list[Future[None]] = []
        trainer, patches = self.run.trainer, self.patches
        self._savers = checkpoint_internals.savers(trainer)
        self._linking = checkpoint_internals.linking_savers(trainer) if atomic_save.IS_SUPPORTED else []
        for saver in self._savers if self.run.layout != "sharded" else ():
            patches.around(saver, checkpoint_internals.SAVE_TOP_K, functools.partial(self._save_top_k, saver))
        if self.run.rank == 0:
            patches.around(trainer.strategy.checkpoint_io, "save_checkpoint", self._save)
            patches.around(trainer.strategy.checkpoint_io, "remove_checkpoint", self._remove)
            for saver in self._linking:
                patches.around(saver, checkpoint_internals.LINK, self._link)

    def on_epoch_start(self) -> None:
        if self._files is None and self.run.rank == 0 and self.run.layout != "sharded":
            earlier = [name for saver in self._savers for name in checkpoint_internals.files_of(saver)]
            names = map(name_of, filter(None, [*earlier, self.run.trainer.ckpt_path]))
            self._files = GoodFiles(self.run.model, names, self.run.scaler is not None, self._wait_for_saves)

    def on_success(self) -> None:
        self._remove_postponed()

    def _save_top_k(self, saver: Any, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Lets the callback save, then points `best_model_path` at the good file if there is no monitor.

        While it saves, the callback has stock's state, on which the file names and its collectives depend.
        """
        self._saving, self._best_before, self._best_after = saver, saver.best_model_path, None
        if id(saver) in self._stock_best:
            saver.best_model_path = self._stock_best.pop(id(saver))
        try:
            return proceed(*args, **kwargs)
        finally:
            self._saving = None
            if saver.monitor is None and saver.save_top_k and (good := self.guarded(self._read_best, saver)):
                self._stock_best[id(saver)], saver.best_model_path = saver.best_model_path, good

    def _topic(self, saver: Any) -> str:
        return f"{self.name}/{self._savers.index(saver)}/{self.run.trainer.global_step}"

    def _read_best(self, saver: Any) -> str | None:
        """Reads rank 0's choice. That was posted before the save's barrier, so there is no wait."""
        return self.run.peers.read(self._topic(saver)) if self.run.rank else self._best_after

    def _save(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if len(args) < 2:  # Lightning passes both by position.
            return proceed(*args, **kwargs)
        name = name_of(args[1])
        finding = self.guarded(self._before_save, args[0], name)
        result = proceed(*args, **kwargs)
        self._postponed.pop(name, None)
        if self._files:
            self._files.written(name, checkpoint_internals.saves_live_weights(self.run.trainer))
        if finding:  # Only now, since `stop_on` makes it an error.
            self.run.report.warn(finding)
        return result

    def _before_save(self, checkpoint: Any, name: str) -> Finding | None:
        """Keeps the good file that this save would replace, or push out of `best_model_path`."""
        if self._files is None or not self._files.examine(checkpoint):
            return None
        if self._files.new_faults():  # No job is to go on from it by itself.
            checkpoint.get(stored.KEY, {}).pop("job", None)
        saver, best = self._saving, name_of(self._best_before)
        is_best = saver is not None and saver.monitor is None and self._files.is_good(best)
        kept = finding = None
        if self._is_last_good(name):
            finding = self._finding(name, kept := self._files.copy(name))
        if is_best and best != name:
            # Room for this save and the next, unless the file stays on stock too.
            kept = self._best_before if self._files.spare(best, saves=0 if saver.save_top_k < 0 else 2) else None
            finding = self._finding(best, kept)
        if is_best and kept:
            self._best_after = kept
            with suppress(StoreLost):
                self.run.peers.post(self._topic(saver), kept)
            if isinstance(state := checkpoint.get("callbacks", {}).get(saver.state_key), dict):
                state["best_model_path"] = kept
        return finding

    def _is_last_good(self, name: str) -> bool:
        """Tells whether the weights are worse than this file's, and no other of the callback's top k is good."""
        others = set(map(name_of, self._saving.best_k_models if self._saving else ())) - {name}
        return self._files is not None and self._files.is_good(name) and not any(map(self._files.is_good, others))

    def _finding(self, name: str, kept: str | None) -> Finding:
        faults = self._files.new_faults() if self._files else []
        where = listed([f"{weight} holds {value}" for weight, value in faults], most=3)
        fix = "train again with a lower learning rate or gradient_clip_val."
        if kept:
            outcome = f"the last good checkpoint is kept as {kept}"
            fix += (
                " If the loss was still normal there, resume from that file. A resume brings back its learning rate, "
                "so load only the weights with load_from_checkpoint, or, with no scheduler, set the new rate in "
                "on_train_start."
            )
        else:
            outcome = f"there is no room or permission to keep the good {name}"
        return Finding(
            "non-finite-checkpoint",
            f"the weights are no longer finite, and {outcome}.",
            evidence=f"confirmed at step {self.run.trainer.global_step}: {where}.",
            fix=fix,
        )

    def _remove(self, proceed: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
        if self.guarded(self._spares, name := name_of(path)):
            return
        remove = functools.partial(proceed, path, *args, **kwargs)
        if self._linking and self.guarded(self._is_linked, name):
            self._postponed[name] = remove  # Lightning removes the old file before it moves the link.
        elif not checkpoint_internals.saves_in_background(self.run.trainer) or folders.has_room(name, 1):
            self._after_saves(remove)
        else:  # An asynchronous save may need this file's room.
            remove()

    def _spares(self, name: str) -> bool:
        if self._files is None:
            return False
        if self._is_last_good(name):
            is_spared = self._files.spare(name, saves=1)
            self.run.report.warn(self._finding(name, name if is_spared else None))
            if is_spared:
                return True
        self._files.forget(name)
        return False

    def _link(self, proceed: Callable[..., None], trainer: Trainer, filepath: str, linkpath: str) -> None:
        link = Path(linkpath)
        is_other_file = os.path.abspath(filepath) != os.path.abspath(link)
        if is_other_file and atomic_save.link(os.path.relpath(filepath, link.parent), link):
            trainer.strategy.barrier()
        else:  # Lightning can also replace a folder, and copies where there are no links.
            proceed(trainer, filepath, linkpath)
        self._remove_postponed()

    def _is_linked(self, name: str) -> bool:
        links = filter(Path.is_symlink, checkpoint_internals.last_files(self.run.trainer, self._linking))
        return not os.path.islink(name) and os.path.realpath(name) in map(os.path.realpath, links)

    def _remove_postponed(self) -> None:
        while self._postponed:
            self._after_saves(self._postponed.popitem()[1])

    def _after_saves(self, remove: Callable[[], None]) -> None:
        """Removes a file after the pending saves. AsyncCheckpointIO would do it while it still writes the new one."""
        while self._queued and self._queued[0].done():
            self._queued.pop(0).result()  # An error is raised one save late, as AsyncCheckpointIO raises its own.
        if not self.guarded(self._queue, remove):
            remove()

    def _queue(self, remove: Callable[[], None]) -> bool:
        if queued := checkpoint_internals.after_pending_saves(self.run.trainer, remove):
            self._queued.append(queued)
        return queued is not None

    def _wait_for_saves(self) -> None:
        if queued := checkpoint_internals.after_pending_saves(self.run.trainer, lambda: None):
            queued.result()


class GoodFiles:
    """Records the faults of each file: the weights that hold NaN, or an infinity that an overflow has made.

    A fault that the model and every file have always had, such as a NaN as a placeholder, counts for nothing.

    Args:
        earlier: The files of the run that this one continues. They are read only if a save has faults.
        scales_gradients: Whether a GradScaler skips the steps whose gradients overflow.
        wait_for_saves: Returns once every file that was reported as written is there.
    """

    def __init__(
        self, model: nn.Module, earlier: Iterable[str], scales_gradients: bool, wait_for_saves: Callable[[], None]
    ) -> None:
        self._wait_for_saves = wait_for_saves
        self._model, self._unread, self._scales_gradients = model, set(earlier), scales_gradients
        self._latest: Faults = set()
        self._at_start = self._always = self._faults_in({"state_dict": contents.weights_of(model)})
        self._files: dict[str, Faults] = {}
        self._kept: set[str] = set()
        self._unchecked: set[str] = set()

    def examine(self, checkpoint: object) -> bool:
        """Reads the weights that are about to be saved, and returns whether they have a fault."""
        self._latest = self._faults_in(checkpoint, with_gradients=not self._scales_gradients)
        self._always = self._always & self._latest
        return bool(self._latest)

    def written(self, name: str, from_live_weights: bool) -> None:
        """Records a save. Live weights may change before they reach the file, which is then read if it matters."""
        self.forget(name)
        self._files[name] = self._latest
        if from_live_weights:
            self._unchecked.add(name)

    def forget(self, name: str) -> None:
        self._unread.discard(name)
        self._kept.discard(name)
        self._unchecked.discard(name)
        self._files.pop(name, None)

    def new_faults(self) -> list[tuple[str, str]]:
        return sorted(self._latest - self._always)

    def is_good(self, name: str) -> bool:
        """Tells whether the latest save has faults, and this file has none."""
        if self._latest and name in self._unread:
            self._unread.remove(name)
            self._files[name] = self._read(name, if_unreadable=self._at_start)
            self._always = self._always & self._files[name]
        if name not in self._files or not self._files[name] <= self._always < self._latest:
            return False
        if name not in self._kept:
            self._wait_for_saves()
        if name in self._unchecked:
            self._unchecked.remove(name)
            self._files[name] = self._files[name] | self._read(name, if_unreadable=set())
        return self._files[name] <= self._always and _exists(name)

    def spare(self, name: str, saves: int) -> bool:
        """Decides to keep a file, unless that leaves no room for so many saves, which must not fail for it."""
        if name in self._kept or folders.has_room(name, saves):
            self._kept.add(name)
            return True
        self.forget(name)
        return False

    def copy(self, name: str) -> str | None:
        """Copies a file to ``good-<name>`` beside it. Returns that name, or ``None`` if the folder does not take it.

        A hard link would change with a write in place, and a rename would leave no ``last.ckpt`` for a moment.
        """
        if not folders.has_room(name, 2):
            return None
        folder, file = posixpath.split(name)
        stem, suffix = posixpath.splitext(file)
        versions = (f"-v{number}" if number else "" for number in itertools.count())
        copy = next(c for v in versions if not _exists(c := posixpath.join(folder, f"good-{stem}{v}{suffix}")))
        if not _copy(name, copy):
            return None
        self._files[copy] = self._files[name]
        self._kept.add(copy)
        return copy

    def _faults_in(self, checkpoint: Any, with_gradients: bool = False) -> Faults:
        """Finds the faults. An infinite parameter, such as a pruned logit, is none unless its gradient overflowed."""
        saved = checkpoint.get("state_dict") if isinstance(checkpoint, dict) else None
        weights = contents.weights_of(self._model)
        found = contents.non_finite({name: saved[name] for name in weights if name in saved} if saved else {})
        return {
            (name, value)
            for name, value in found
            if value == "nan"
            or not isinstance(weights[name], nn.Parameter)
            or (with_gradients and ((name, value) in self._latest or contents.gradient_overflowed(weights[name])))
        }

    def _read(self, name: str, if_unreadable: Faults) -> Faults:
        with suppress(Exception):
            system, path = url_to_fs(name)
            if not system.isfile(path):  # Opening a pipe would block.
                return if_unreadable
            with system.open(path) as file:
                # A load that is refused halfway leaves its sparse tensors for the user's next load to validate.
                if not torch.serialization.get_unsafe_globals_in_checkpoint(file):
                    file.seek(0)
                    source, mmap = (name, True) if folders.local_path(name) else (file, False)
                    return self._faults_in(torch.load(source, "cpu", weights_only=True, mmap=mmap))
        return if_unreadable


def _exists(name: str) -> bool:
    try:
        system, path = url_to_fs(name)
        return bool(system.exists(path))
    except Exception:  # The user's CheckpointIO may have a kind of URL of its own.
        return False


def _copy(name: str, copy: str) -> bool:
    system, source = url_to_fs(name)
    target = url_to_fs(copy)[1]
    try:
        if not system.isfile(source):
            return False
        system.cp_file(source, target)
    except Exception:  # Each file system has errors of its own, and none may stop the save.
        with suppress(Exception):
            system.rm_file(target)
        return False
    return True
