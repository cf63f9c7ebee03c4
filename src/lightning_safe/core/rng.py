"""Reads and sets the state and the seed of random number generators: global ones, and the model's or data's."""

import ctypes
import functools
import random
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

Snapshot = dict[str, Any]
_KINDS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
UNKNOWN = -1
# The RandomState behind the functions of `np.random`.
_LEGACY: Any = getattr(np.random.mtrand, "_rand", None)
# The same for `random`.
_PYTHON: Any = random.getstate.__self__  # type: ignore[attr-defined]


def is_generator(value: object) -> bool:
    return _is_generator_class(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _is_generator_class(kind: type) -> bool:
    return issubclass(kind, _KINDS) and not issubclass(kind, random.SystemRandom)


def global_generators(device: torch.device | None = None) -> dict[str, Any]:
    on_device = {device.type: device} if device is not None and device.type != "cpu" else {}
    return {"torch": torch.default_generator, "python": random, "numpy": np.random, **on_device}


def capture(generators: Mapping[str, Any]) -> Snapshot:
    """Returns each generator's state. It draws nothing, and `to_plain` makes it fit for a checkpoint."""
    snapshot, states = {}, dict[int, Any]()
    for name, generator in generators.items():
        if (key := id(generator)) not in states:
            states[key] = _state_of(generator)
        snapshot[name] = states[key]
    return snapshot


def restore(snapshot: Snapshot, generators: Mapping[str, Any]) -> list[str]:
    """Sets the generators that the snapshot has. Returns the names of any that are of another kind now."""
    refused = []
    for name in generators.keys() & snapshot.keys():
        try:
            _set_state(generators[name], snapshot[name])
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):
            refused.append(name)
    return sorted(refused)


def is_same(state: Any, other: Any) -> bool:
    """Compares two states of one generator. NumPy's global one is the same object until it changes."""
    if type(state) is tuple:  # Python's, whose digest is slow.
        return bool(state == other)
    return state is other or digest_of_state(state) == digest_of_state(other)


def digest(generator: Any) -> int:
    return digest_of_state(_state_of(generator))


def digest_of_state(state: Any) -> int:
    return zlib.crc32(state.cpu().numpy().data if isinstance(state, Tensor) else repr(to_plain(state)).encode())


def chosen_seed(generator: Any) -> int | None:
    """Returns the seed that the script gave a generator: ``None`` if none, and `UNKNOWN` if that cannot be told.

    A seed that a library draws for itself has 63 bits or more, and people choose 32 at most. A Mersenne Twister
    shows its seed only until the first number is drawn from it.
    """
    if isinstance(generator, torch.Generator):
        return seed if (seed := generator.initial_seed()) < 2**32 else None
    if isinstance(generator, np.random.Generator):
        entropy = getattr(getattr(generator.bit_generator, "seed_seq", None), "entropy", None)
        return entropy if isinstance(entropy, int) and entropy < 2**32 else None
    if isinstance(generator, random.Random):
        words = generator.getstate()[1]
        return digest(generator) if (words[0], words[-1]) == (2**31, 624) else UNKNOWN
    if generator is np.random or isinstance(generator, np.random.RandomState):
        first, second = map(int, generator.get_state(legacy=False)["state"].get("key", (0, 0))[:2])
        return first if second == (1812433253 * (first ^ first >> 30) + 1) % 2**32 else UNKNOWN
    return UNKNOWN


def seed_in(state: Tensor) -> int:
    """Returns the seed that a torch generator with this state was given."""
    return torch.Generator().set_state(state.cpu()).initial_seed()


def to_plain(value: Any) -> Any:
    """Turns numpy's arrays into lists, which its generators take too."""
    if isinstance(value, dict):
        return {name: to_plain(part) for name, part in value.items()}
    return value.tolist() if type(value).__module__ == "numpy" else value


class _GlobalState:
    """Copies the state of a global generator, which is slow, only if the memory that holds it has changed.

    Args:
        owner: Returns the object that has the memory now. It is held, so that its memory stays.
        places: Returns the addresses and lengths of that memory, if they are known.
    """

    def __init__(self, read: Callable[[], Any], owner: Callable[[], Any], places: Callable[[Any], list[Any]]) -> None:
        self._read, self._owner, self._places = read, owner, places
        self._held: object = None
        self._views: list[Any] = []
        self._last: tuple[list[bytes], Any] = [], None

    def __call__(self) -> Any:
        if (owner := self._owner()) is not self._held:
            self._views = [(ctypes.c_char * length).from_address(start) for start, length in self._places(owner)]
            self._held = owner
        memory, (last_memory, state) = [view.raw for view in self._views], self._last
        if memory != last_memory or not memory:
            self._last = memory, (state := self._read())
        return state


def _fields_of(value: object, kind: type) -> tuple[int, int]:
    return id(value) + object.__basicsize__, kind.__basicsize__ - object.__basicsize__


def _numpy_places(bits: Any) -> list[tuple[int, int]]:
    """Returns the twister's key and position, and the RandomState, which keeps the second of two normal numbers."""
    is_known = type(bits) is np.random.MT19937
    return [(bits.ctypes.state_address, 625 * 4), _fields_of(_LEGACY, type(_LEGACY))] if is_known else []


numpy_state = _GlobalState(
    lambda: np.random.get_state(legacy=False), lambda: getattr(_LEGACY, "_bit_generator", None), _numpy_places
)
_twister_state = _GlobalState(
    lambda: _PYTHON.getstate()[:2], lambda: _PYTHON, lambda own: [_fields_of(own, random.Random.__mro__[1])]
)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.device):
        return torch.get_device_module(generator).get_rng_state(generator)
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if generator is random:
        return (*_twister_state(), _PYTHON.gauss_next)
    if generator is np.random:
        return numpy_state()
    if hasattr(generator, "getstate"):
        return generator.getstate()
    return generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.bit_generator.state


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.device):
        torch.get_device_module(generator).set_rng_state(state.cpu(), generator)
    elif isinstance(generator, torch.Generator):
        generator.set_state(state.cpu())
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state
