"""Knows which checkpoint files hold better weights than the latest save, and keeps them."""

import itertools
import posixpath
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from fsspec.core import url_to_fs
from torch import nn

from lightning_safe.checkpoints import contents, folders

Faults = set[tuple[str, str]]


def name_of(path: object) -> str:
    """Spells a local path in one way, and leaves a URL as it is."""
    return str(folders.local_path(path) or path)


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
        """Whether the latest save has faults, and this file has none."""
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
