"""Reads and sets the state and the seed of random number generators: global ones, and the model's or data's."""

import ctypes
import functools
import random
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

Snapshot = dict[str, Any]
_KINDS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
UNKNOWN = -1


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


class _NumPyState:
    """Copies the state of NumPy's global generator, which is slow, only if its memory shows that it has moved."""

    _BYTES = 625 * 4  # The key and the position of a Mersenne Twister.

    def __init__(self) -> None:
        self._view: tuple[object, Any] = None, None  # The generator is held, so that its memory stays.
        self._last: tuple[bytes, Any, bool] = b"", None, False

    def __call__(self) -> Any:
        bits: Any = np.random.get_bit_generator()  # type: ignore[attr-defined]
        if bits is not self._view[0]:
            size = self._BYTES * (type(bits) is np.random.MT19937)
            self._view = bits, (ctypes.c_char * size).from_address(bits.ctypes.state_address)
        memory = self._view[1].raw
        last_memory, state, can_reuse = self._last
        if memory != last_memory or not can_reuse:
            state = np.random.get_state(legacy=False)
            # The second of a pair of normal numbers is kept elsewhere, and is taken with no change of that memory.
            self._last = memory, state, bool(memory) and memory != last_memory and not state["has_gauss"]
        return state

    def forget(self) -> None:
        self._last = b"", None, False


numpy_state = _NumPyState()


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.device):
        return torch.get_device_module(generator).get_rng_state(generator)
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if generator is np.random:
        return numpy_state()
    return generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.bit_generator.state


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.device):
        torch.get_device_module(generator).set_rng_state(state.cpu(), generator)
    elif isinstance(generator, torch.Generator):
        generator.set_state(state.cpu())
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    elif hasattr(generator, "set_state"):
        numpy_state.forget()
        generator.set_state(state)
    else:
        generator.bit_generator.state = state
