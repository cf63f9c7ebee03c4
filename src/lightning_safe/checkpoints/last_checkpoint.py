"""What ``ckpt_path="last"`` finds: no damaged file, and one of ours only until training has passed it."""

import functools
import itertools
import os
import pickletools
import re
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_fabric.utilities.cloud_io import get_filesystem
from pytorch_lightning import Trainer

from lightning_safe.checkpoints import checkpoint_internals, files, folders, load_errors
from lightning_safe.checkpoints.signals import signal_internals
from lightning_safe.core.patches import Patches
from lightning_safe.core.reporting import Reporter
from lightning_safe.findings import Finding
from lightning_safe.host import internals
from lightning_safe.host.run import Repair, TrainerRun

_CAUSES = "-(?:signal|failure)-"
# What this process has saved after a failure. A script that catches an error and goes back wants its own file.
hidden: set[Path] = set()
_REMOVAL = "the removal of a checkpoint that a signal or a failure has left"


class LastCheckpoint(Repair):
    """Has `ckpt_path="last"` load the newest valid file, if the last one is cut short or its link dangles."""

    name = "last-checkpoint"
    needs = (TrainerRun, *checkpoint_internals.NAMES)

    def on_connected(self) -> None:
        """Reports the choice. Lightning makes it before the run, when the ranks cannot yet compare notes."""
        guard, run = internals.guard_of(self.run.trainer), self.run
        if getattr(guard, "fallback", None) is None:
            return
        (file, finding), guard.fallback = guard.fallback, None
        name = Path(file).name
        if run.group is not None and set((run.peers.all_gather(self.name, name) or {0: None}).values()) != {name}:
            differ = f"rank {run.rank} would load {name} instead, but not every rank sees the same files."
            run.report.stop(replace(finding, details=(differ,)))
        run.report.warn(finding)


def instead_of_dangling_link(trainer: Trainer, for_training: bool) -> tuple[str, Finding] | None:
    """Chooses another file if every "last" is a dangling link. Lightning would start again from nothing."""
    names = checkpoint_internals.last_files(trainer, checkpoint_internals.savers(trainer))
    all_dangle = names and all(name.is_symlink() and not os.path.exists(name) for name in names)
    return _instead_of(trainer, names[0], for_training) if all_dangle else None


def instead_of_damaged_file(trainer: Trainer, chosen: object, for_training: bool) -> tuple[str, Finding] | None:
    path = folders.local_path(chosen)
    return _instead_of(trainer, path, for_training) if path and files.kind_of(path) == "damaged" else None


def _instead_of(trainer: Trainer, path: Path, for_training: bool) -> tuple[str, Finding] | None:
    if not checkpoint_internals.reads_with_torch(trainer) or not (other := files.newest_valid(path, for_training)):
        return None
    instead = f'ckpt_path="last" loads {other} instead, the newest valid file beside it.'
    return str(other), replace(load_errors.unreadable(path), details=(instead,))


class EmergencyFiles:
    """Names the checkpoints that signals and failures leave, and takes them away once training has passed them.

    Their names begin as the callback's ``last.ckpt`` does, so Lightning finds them, and end in the step.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._has_saved = False
        self.earlier: dict[str, int] = {}

    def watch(self, patches: Patches, report: Reporter) -> None:
        """Has each save remove the files that it passes."""

        def save(proceed: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
            proceed(filepath, *args, **kwargs)
            with report.optional(_REMOVAL):
                self.after_save(filepath, args[0] if args else kwargs.get("weights_only"))

        with report.optional(_REMOVAL):
            self.find_earlier()
        if self.earlier:
            patches.around(self._trainer, "save_checkpoint", save)

    def find_earlier(self) -> None:
        """Lists those in the callbacks' folders, and the one that is resumed from, wherever it is."""
        trainer = self._trainer
        for saver in self._savers():
            names = [trainer.ckpt_path] if trainer.ckpt_path else []
            with suppress(OSError):
                names += [_within(saver, name) for name in _listing(saver.dirpath)]
            steps = ((name, _signal_step(saver, name)) for name in names if is_emergency_file(name))
            self.earlier |= {folders.name_of(name): step for name, step in steps if step is not None}

    def new_path(self, cause: str) -> str | None:
        """Returns a name that no file has, or ``None`` if the run saves no checkpoints."""
        if not (savers := self._savers()):
            return None
        saver = next((saver for saver in savers if saver.save_last), savers[0])
        stem = f"{saver.CHECKPOINT_NAME_LAST}-{cause}-{self._trainer.global_step}"
        names = (f"{stem}{f'-v{version}' if version else ''}{saver.FILE_EXTENSION}" for version in itertools.count())
        return next(path for name in names if not exists(path := _within(saver, name)))

    def after_save(self, path: object, weights_only: bool | None) -> None:
        """Removes the files that a save has passed, if it can be resumed from and lies with the run's checkpoints."""
        trainer = self._trainer
        passed = [name for name, step in self.earlier.items() if step <= trainer.global_step]
        if not passed or internals.is_tuning():
            return
        self._has_saved = True
        place = folders.name_of(path)
        homes = (folders.name_of(s.dirpath) for s in self._savers())
        if weights_only or not any(place.startswith(os.path.join(home, "")) for home in homes):
            return
        with suppress(OSError):
            if signal_internals.wait_for_writes(trainer) is None and exists(place):
                for name in set(passed) - {place}:
                    del self.earlier[name]
                    trainer.strategy.remove_checkpoint(name)

    def after_training(self) -> None:
        """Puts what is left out of the reach of "last". A file that no save has passed is only renamed."""
        for name, step in self.earlier.items():
            with suppress(OSError):
                if self._has_saved and step < self._trainer.global_step:
                    self._trainer.strategy.remove_checkpoint(name)
                elif step != self._trainer.global_step:
                    folder, file = os.path.split(name)
                    get_filesystem(name).mv(name, os.path.join(folder, f"old-{file}"), recursive=True)

    def _savers(self) -> list[Any]:
        is_trial = self._trainer.fast_dev_run or internals.is_tuning()  # type: ignore[attr-defined]
        return [] if is_trial else [saver for saver in checkpoint_internals.savers(self._trainer) if saver.dirpath]


def is_emergency_file(path: object) -> bool:
    return bool(re.search(_CAUSES, os.path.basename(str(path))))


def exists(path: str) -> bool:
    return bool(get_filesystem(path).exists(path))


def hide_stale_signal_files(trainer: Trainer, patches: Patches) -> None:
    """Hides from "last" a signal's checkpoint that is unfinished, or that a process passed without removing it."""

    def find(saver: Any, proceed: Callable[..., set[str]], *args: Any) -> set[str]:
        return {name for name in proceed(*args) if not _is_stale(Path(name), _signal_step(saver, name))}

    for saver in checkpoint_internals.savers(trainer):
        if folders.local_path(saver.dirpath or trainer.default_root_dir):
            patches.around(saver, signal_internals.FIND_LAST, functools.partial(find, saver))


def _listing(folder: str) -> list[str]:
    return [os.path.basename(name.rstrip("/")) for name in get_filesystem(folder).ls(str(folder), detail=False)]


def _within(saver: Any, name: str) -> str:
    return os.path.join(saver.dirpath, name)


def _signal_step(saver: Any, path: object) -> int | None:
    pattern = rf"{re.escape(saver.CHECKPOINT_NAME_LAST)}{_CAUSES}(\d+)(-v\d+)?{re.escape(saver.FILE_EXTENSION)}"
    match = re.fullmatch(pattern, Path(str(path)).name)
    return int(match[1]) if match else None


def _is_stale(path: Path, step: int | None) -> bool:
    if step is None:
        return False
    if path in hidden:
        return True
    # Lightning's sharded strategies write meta.pt last, and DeepSpeed writes "latest".
    if path.is_dir() and files.kind_of(path / "meta.pt") in ("missing", "damaged") and not (path / "latest").exists():
        return True
    for other in path.parent.glob(f"[!.]*{path.suffix}"):
        with suppress(OSError):
            if other.stat().st_mtime_ns > path.stat().st_mtime_ns and _step_in(other) > step:
                return True
    return False


def _step_in(path: Path) -> int:
    """Reads a checkpoint's ``global_step`` without unpickling it. Returns -1 if it has none."""
    with suppress(OSError, ValueError, StopIteration, zipfile.BadZipFile):
        pickled = files.pickle_in(path / "meta.pt" if path.is_dir() else path)
        values = (value for code, value, _ in pickletools.genops(pickled) if "PUT" not in code.name and code.arg)
        if "global_step" in values and isinstance(step := next(values), int):
            return step
    return -1
