"""The state and the seed of the random number generators: the global ones, and those that the model or data keep."""

import functools
import os
import pickle
import random
import zlib
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

Snapshot = dict[str, Any]
_KINDS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
# The states that earlier fits of this process have left in generators that do not tell their seed.
_left_behind: deque[int] = deque(maxlen=256)


def is_generator(value: object) -> bool:
    return _is_generator_class(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _is_generator_class(kind: type) -> bool:
    return issubclass(kind, _KINDS) and not issubclass(kind, random.SystemRandom)


def global_generators(device: torch.device | None = None) -> dict[str, Any]:
    on_device = {device.type: device} if device is not None and device.type != "cpu" else {}
    return {"torch": torch.default_generator, "python": random, "numpy": np.random, **on_device}


def capture(generators: Mapping[str, Any]) -> Snapshot:
    """The state of each. It draws nothing, and `to_plain` makes it fit for a checkpoint."""
    distinct = {id(generator): generator for generator in generators.values()}
    states = {key: _state_of(generator) for key, generator in distinct.items()}
    return {name: states[id(generator)] for name, generator in generators.items()}


def restore(snapshot: Snapshot, generators: Mapping[str, Any]) -> list[str]:
    """Sets those that the snapshot has. Returns the names of any that are of another kind now."""
    refused = []
    for name in generators.keys() & snapshot.keys():
        try:
            _set_state(generators[name], snapshot[name])
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):
            refused.append(name)
    return sorted(refused)


def digest(generator: Any) -> int:
    state = _state_of(generator)
    return zlib.crc32(state.numpy().data if isinstance(state, Tensor) else pickle.dumps(to_plain(state)))


def chosen_seed(generator: Any) -> int | None:
    """The seed that the script gave a generator, or what stands for it; ``None`` if nothing shows that it gave one.

    A seed that a library draws for itself has 63 bits or more, and people choose 32 at most. A Mersenne Twister
    does not tell its seed, so its state stands for it, which fits only before the run has drawn from it.
    """
    if isinstance(generator, torch.Generator):
        return seed if (seed := generator.initial_seed()) < 2**32 else None
    if isinstance(generator, np.random.Generator):
        entropy = getattr(getattr(generator.bit_generator, "seed_seq", None), "entropy", None)
        return entropy if isinstance(entropy, int) and entropy < 2**32 else None
    if generator is np.random:  # seed_everything gives it torch's seed, and numpy's own seeding leaves a sequence.
        if "PL_GLOBAL_SEED" in os.environ or getattr(np.random.get_bit_generator(), "seed_seq", True):
            return None
    elif not isinstance(generator, random.Random | np.random.RandomState):
        return None
    return None if (state := digest(generator)) in _left_behind else state


def leave_behind(generators: Mapping[str, Any]) -> None:
    """Notes the states at the end of a fit, so that the next one in this process does not take them for new seeds."""
    twisters = (
        g for g in generators.values() if g is np.random or isinstance(g, random.Random | np.random.RandomState)
    )
    _left_behind.extend(map(digest, twisters))


def seed_in(state: Tensor) -> int:
    """The seed that a torch generator with this state was given."""
    return torch.Generator().set_state(state.cpu()).initial_seed()


def to_plain(value: Any) -> Any:
    """Turns numpy's arrays into lists, which its generators take too."""
    if isinstance(value, dict):
        return {name: to_plain(part) for name, part in value.items()}
    return value.tolist() if type(value).__module__ == "numpy" else value


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.device):
        return torch.get_device_module(generator).get_rng_state(generator)
    if isinstance(generator, torch.Generator):
        return generator.get_state()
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
