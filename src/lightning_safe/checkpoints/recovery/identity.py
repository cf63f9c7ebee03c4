"""Tells one fit from another by two digests: of the command, and of the model, data and settings that it has built.

They leave out what changes from one attempt to the next, such as the time and the number of workers.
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
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from operator import itemgetter
from pathlib import Path, PurePath
from types import FunctionType
from typing import Any

import numpy as np
import psutil
import torch
from pytorch_lightning import Trainer
from torch import Tensor, nn
from torch.utils.data import Dataset, DistributedSampler, Subset, SubsetRandomSampler

from lightning_safe.checkpoints.resume import attributes
from lightning_safe.core import rng, usercode
from lightning_safe.core.frames import is_installed
from lightning_safe.distributed.store import digest
from lightning_safe.host import loop_internals
from lightning_safe.records.job import working_folder

_CONFIGS, _LARGEST_CONFIG = (".yaml", ".yml", ".toml", ".json", ".gin", ".ini", ".cfg"), 2**18
_OF_ONE_ATTEMPT = re.compile(r"^(_|training$|ckpt_path$|resum|prefetch|pin_mem|world_size$)|workers$|(al|node)_rank$")
_FLAGS = ("max_epochs", "max_steps", "precision", "accumulate_grad_batches", "gradient_clip_val", "limit_train_batches")
# These keep the digests quick, whatever the size of the data.
_DEEPEST, _MOST_KEYS, _MOST_ITEMS, _MOST_NAMES, _LONGEST_TEXT = 4, 256, 32, 200_000, 10_000
_PRINTED = (numbers.Number, PurePath, enum.Enum, range)
_CLOCKS = (time.time, time.monotonic, time.perf_counter)
_STARTED = time.time()
with suppress(psutil.Error, OSError):
    _STARTED = psutil.Process().create_time()
# What each object held when a fit first saw it. A finished fit is not run again, so what it changes must not count.
_seen: dict[object, str] = {}


def of_command() -> str:
    """Returns a digest of the folder, the arguments, and the configuration files that they name."""
    folder, task = working_folder(), [os.environ.get("SLURM_ARRAY_TASK_ID")]
    names = [word.rpartition("=")[2] for word in map(str, sys.argv[1:])]
    with suppress(Exception):  # Hydra is not in use, or has not started the program.
        hydra = sys.modules["hydra.core.hydra_config"].HydraConfig.get()
        folder, task = [hydra.runtime.cwd], [*task, *hydra.overrides.task]
        names.append(f"{hydra.runtime.output_dir}/{hydra.output_subdir}/config.yaml")
    for name in (name for name in names if name.endswith(_CONFIGS)):
        with suppress(OSError):
            if 0 < (file := Path(*folder, name)).stat().st_size < _LARGEST_CONFIG:
                task.append(file.read_text(errors="replace"))
    return _steady([folder, sys.argv, task])


def of_setup(trainer: Trainer) -> str:
    """Returns a digest of what a fit is about to train. It calls none of the user's code."""
    model, datamodule = trainer.lightning_module, trainer.datamodule  # type: ignore[attr-defined]
    seed, data = rng.chosen_seed(torch.default_generator), attributes.Attributes()
    data.search({"loaders": loop_internals.given_loaders(trainer), "datamodule": datamodule})
    hyperparameters = [_plain(getattr(owner, "hparams", None), True) for owner in (model, datamodule)]
    chosen = [seed, [getattr(trainer, name) for name in _FLAGS], _values_in(model.configure_optimizers)]
    # Without a seed, the tensors in a layer's attributes may be drawn anew in each attempt.
    is_seeded = _has_drawn_from_seed()
    held = [_first_seen(layer, lambda part: _settings(part, is_seeded)) for layer in model.modules()]
    holders = (holder for _, holder in data.holders() if not isinstance(holder, DistributedSampler))
    held += [_first_seen(holder, lambda part: _samples(part, seed)) for holder in islice(holders, _MOST_KEYS)]
    return _steady([chosen, hyperparameters, shapes(model.named_parameters()), held])


def of_weights(model: nn.Module) -> str:
    """Returns a digest of some first weights, such as pretrained ones; or nothing if they may come by chance."""
    weights = [weight for weight in model.parameters() if weight.is_cpu]
    some = weights[:: len(weights) // 8 + 1]
    return _first_seen(model, lambda _: list(map(attributes.digest, some)) if _has_drawn_from_seed() else None)


def _has_drawn_from_seed() -> bool:
    """Tells whether torch has a seed, and it was not set after the model had been built."""
    seed = rng.chosen_seed(torch.default_generator)
    return seed is not None and not torch.Generator().manual_seed(seed).get_state().equal(torch.get_rng_state())


def _settings(layer: nn.Module, with_tensors: bool) -> object:
    return _plain(vars(layer), with_tensors, 1), [weight.requires_grad for weight in layer.parameters(recurse=False)]


def shapes(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, object]:
    return {name: None if nn.parameter.is_lazy(tensor) else tensor.shape for name, tensor in tensors}


def _first_seen(holder: Any, describe: Callable[[Any], object]) -> str:
    if (key := (id(holder), describe.__code__)) not in _seen:
        _seen[key] = _steady([type(holder).__name__, describe(holder)])
        weakref.finalize(holder, _seen.pop, key, None)
    return _seen[key]


def _samples(holder: Any, seed: int | None) -> object:
    """Describes a part of the data. Without a seed, the shuffled indices of a random_split are new in each attempt."""
    values = vars(holder)
    if isinstance(holder, Subset | SubsetRandomSampler) and type(keys := values.get("indices")) is list:
        keys = keys[:: len(keys) // _MOST_NAMES + 1]
        is_drawn = seed is None and set(map(type, keys)) == {int} and keys != sorted(keys)
        values = {"indices": len(keys) if is_drawn else [len(keys), digest(repr(keys[:: len(keys) // 997 + 1]))]}
    hidden = [value for name, value in values.items() if name[0] == "_" and type(value) in (Tensor, np.ndarray)]
    return _plain(values, True, 1), _plain(hidden, True)


def _values_in(method: Any) -> list[object]:
    """Returns the numbers and words that a function holds or names, such as a learning rate that nothing else shows."""
    function = inspect.unwrap(getattr(method, "__func__", method))
    if not inspect.isfunction(function):
        return []
    constants = function.__code__.co_consts
    values = [*usercode.globals_read_by(function), function.__code__.co_names]
    values += [
        os.environ.get(c) if type(c) is str else c
        for c in constants
        if type(c) is float or (type(c) is str and c.isidentifier())
    ]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It is not assigned yet.
            values.append(cell.cell_contents)
    return [_plain(value, False) for value in values if not isinstance(value, list)]


def _plain(value: Any, with_tensors: bool, depth: int = 0) -> object:
    """Returns the numbers and words in a value, and the type of anything else."""
    kind = type(value)
    if issubclass(kind, str):
        return str.__getitem__(value, slice(_LONGEST_TEXT))
    if kind is float and _is_reading_of_clock(value):
        return None
    if value is None or issubclass(kind, _PRINTED) or kind.__name__ == "DictConfig":
        return str(value)
    owner = value if issubclass(kind, type) else kind
    if not (issubclass(owner, nn.Module | Dataset | dict | list | tuple) or is_installed(str(owner.__module__))):
        value = {"": owner.__qualname__, **getattr(value, "__dict__", {})}  # Such as a class of settings.
    elif issubclass(kind, type) or kind is FunctionType:
        return value.__qualname__
    elif with_tensors and (rows := _rows_of(value)) is not None:
        return _plain(rows, with_tensors)
    if with_tensors and ((kind is Tensor and value.is_cpu) or kind is np.ndarray):
        return attributes.digest(value)
    if issubclass(kind, attributes.NAMESPACES) or (dataclasses.is_dataclass(kind) and kind.__dictoffset__):
        value = vars(value)
    value = [value.func, value.args, value.keywords] if kind is functools.partial else value
    inner = functools.partial(_plain, with_tensors=with_tensors, depth=depth + 1)
    if depth < _DEEPEST and issubclass(type(value), dict):
        items = ((str(k), v) for k, v in islice(dict.items(value), _MOST_KEYS) if type(k) in (str, int))
        return sorted(((key, inner(item)) for key, item in items if not _OF_ONE_ATTEMPT.search(key)), key=itemgetter(0))
    if depth < _DEEPEST and type(value) in (list, tuple):
        if _MOST_ITEMS < len(value) <= _MOST_NAMES and type(value[0]) is str:  # Files are listed in any order.
            names = (name[-99:].encode(errors="replace") for name in value if type(name) is str)
            return len(value), sum(map(zlib.crc32, names))
        return len(value), list(map(inner, value[:_MOST_ITEMS]))
    return kind.__name__


def _is_reading_of_clock(value: float) -> bool:
    """Tells whether some clock has shown this since the process began. One that is nearly new could show a rate."""
    return value > 10 and len(repr(value)) > 12 and any(0 <= now() - value < time.time() - _STARTED for now in _CLOCKS)


def _rows_of(table: Any) -> object:
    """Returns the size and a few rows of a table of pandas' or of Hugging Face's, and ``None`` for any other value."""
    name = f"{type(table).__module__.partition('.')[0]}.{type(table).__name__}"
    if name in ("pandas.DataFrame", "pandas.Series"):
        some = table.iloc[:: len(table) // 16 + 1]
        return table.shape, some.index.tolist(), some.to_numpy().tolist()
    if name == "datasets.Dataset":
        order = vars(table).get("_indices")
        some = order and order.column(0)[:: len(table) // 16 + 1].to_pylist()
        return len(table), some, table.data.slice(0, 1).to_pylist()
    return None


def _steady(value: object) -> str:
    """Returns a digest of a value's text, without the times of today, loggers' versions and temporary folders."""
    moments = time.localtime(_STARTED), time.localtime(), time.gmtime()
    days = "|".join(time.strftime(r"%Y\D?%m\D?%d|%b%d", moment) for moment in moments)
    times = rf"({days})\D{{0,2}}\d\d\D?\d\d(\D?\d\d([.-]\d{{6}})?)?|(?<!\d){_STARTED // 1e5:.0f}\d{{5}}(?!\d)"
    folders = map(os.environ.get, ("TMPDIR", "SLURM_TMPDIR"))
    scratch = [re.escape(folder) for folder in folders if folder and re.search(r"\d", folder)]
    return digest(re.sub("|".join([times, r"/version_\d+", *scratch]), "", repr(value)))
