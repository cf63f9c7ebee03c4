"""Tells one fit from another by two digests: of the command, and of the model, data and settings that it has built.

They leave out what changes from one attempt to the next, such as the folder, the time and the number of workers.
"""

import dataclasses
import enum
import functools
import inspect
import numbers
import os
import re
import sys
import time
import weakref
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePath
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import nn
from torch.utils.data import Subset, SubsetRandomSampler, TensorDataset

from lightning_safe.checkpoints.resume import attributes
from lightning_safe.core import rng, usercode
from lightning_safe.distributed.store import digest
from lightning_safe.host import loop_internals
from lightning_safe.records.job import working_folder

_CONFIGS, _LARGEST_CONFIG = (".yaml", ".yml", ".toml", ".json", ".gin", ".ini", ".cfg"), 2**18
_OF_ONE_ATTEMPT = re.compile(r"^_|^training$|workers|prefetch|pin_mem|(local|global|node)_rank|world_size|resum|ckpt_p")
_FLAGS = ("max_epochs", "max_steps", "precision", "accumulate_grad_batches", "gradient_clip_val", "limit_train_batches")
_DEEPEST, _MOST_ITEMS = 5, 256
_FIRST_DAY = time.localtime()
# What each object held when a fit first saw it. A finished fit is not run again, so what it changes must not count.
_first_seen: dict[int, str] = {}


def of_command() -> str:
    """Returns a digest of the folder, the arguments, and the configuration files that they name."""
    folder, task = working_folder(), [os.environ.get("SLURM_ARRAY_TASK_ID")]
    if (hydra := sys.modules.get("hydra.core.hydra_config")) and hydra.HydraConfig.initialized():
        folder, task = [hydra.HydraConfig.get().runtime.cwd], [*task, *hydra.HydraConfig.get().overrides.task]
    for name in (word.rpartition("=")[2] for word in map(str, sys.argv[1:])):
        with suppress(OSError):
            if name.endswith(_CONFIGS) and 0 < (file := Path(*folder, name)).stat().st_size < _LARGEST_CONFIG:
                task.append(file.read_text(errors="replace"))
    return _steady([folder, sys.argv, task])


def of_setup(trainer: Trainer) -> str:
    """Returns a digest of what a fit is about to train. It calls none of the user's code."""
    model, datamodule = trainer.lightning_module, trainer.datamodule  # type: ignore[attr-defined]
    seed, data = rng.chosen_seed(torch.default_generator), attributes.Attributes()
    data.search({"loaders": loop_internals.given_loaders(trainer), "datamodule": datamodule})
    holders = [*model.modules(), *(holder for _, holder in islice(data.holders(), _MOST_ITEMS))]
    shapes = [(name, nn.parameter.is_lazy(p) or p.shape) for name, p in model.named_parameters()]
    chosen = [seed, [getattr(trainer, name) for name in _FLAGS], _values_in(model.configure_optimizers)]
    held = [_held_by(holder, seed is not None) for holder in holders]
    return _steady([chosen, [_plain(getattr(owner, "hparams", None)) for owner in (model, datamodule)], shapes, held])


def _held_by(holder: object, is_seeded: bool) -> str:
    if id(holder) not in _first_seen:
        values = [type(holder).__name__, _plain(vars(holder), _DEEPEST - 1)]
        if isinstance(holder, TensorDataset):
            values += [attributes.digest(tensor) for tensor in holder.tensors if tensor.is_cpu]
        elif isinstance(holder, Subset | SubsetRandomSampler):
            first = holder.indices[:_MOST_ITEMS] if isinstance(holder.indices, list) else None
            # Without a seed, random_split gives each attempt other samples. A fold's are in order.
            if is_seeded or first is None or first == sorted(first):
                values.append(attributes.digest(torch.as_tensor(holder.indices)) if first != [] else 0)
        _first_seen[id(holder)] = repr(values)
        weakref.finalize(holder, _first_seen.pop, id(holder), None)
    return _first_seen[id(holder)]


def _values_in(method: Any) -> list[object]:
    """Returns the numbers and words that a function holds or names, such as a learning rate that nothing else shows."""
    function = inspect.unwrap(getattr(method, "__func__", method))
    if not inspect.isfunction(function):
        return []
    values = [*usercode.globals_read_by(function), *(c for c in function.__code__.co_consts if type(c) is float)]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It is not assigned yet.
            values.append(cell.cell_contents)
    return [_plain(value) for value in values if not isinstance(value, list)]


def _plain(value: Any, depth: int = 0) -> object:
    """Returns the numbers and words in a value, and the type of anything else."""
    kind = type(value)
    if kind is float and abs(value) > 1 and len(repr(value)) > 12:  # A clock's reading.
        return None
    if value is None or issubclass(kind, numbers.Number | str | PurePath | enum.Enum) or kind.__name__ == "DictConfig":
        return str(value)
    if issubclass(kind, attributes.NAMESPACES) or (dataclasses.is_dataclass(kind) and kind.__dictoffset__):
        value = vars(value)
    value = value.keywords if kind is functools.partial else value
    if depth < _DEEPEST and isinstance(value, dict):
        items = islice(dict.items(value), _MOST_ITEMS)
        return sorted((k, _plain(v, depth + 1)) for k, v in items if type(k) is str and not _OF_ONE_ATTEMPT.search(k))
    if depth < _DEEPEST and kind in (list, tuple):
        return [_plain(item, depth + 1) for item in value[:_MOST_ITEMS]]
    return kind.__name__


def _steady(value: object) -> str:
    """Returns a digest of a value's text, without the times of today and the names of temporary folders."""
    days = "|".join(time.strftime(r"%Y\D?%m\D?%d", day) for day in (_FIRST_DAY, time.localtime(), time.gmtime()))
    folders = map(os.environ.get, ("TMPDIR", "SLURM_TMPDIR"))
    scratch = [re.escape(folder) for folder in folders if folder and re.search(r"\d", folder)]
    return digest(re.sub("|".join([rf"({days})\D{{0,2}}\d\d\D?\d\d(\D?\d\d)?", *scratch]), "", repr(value)))
