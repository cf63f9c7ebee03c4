"""The samples that every program trains on, and a search for them in a file."""

import struct

import torch

COUNT = 40
_generator = torch.Generator().manual_seed(0)
_INPUTS = torch.randn(COUNT, 4, generator=_generator)
_TARGETS = _INPUTS @ torch.randn(4, 2, generator=_generator) / 2
_TEXT = "private record"


def sample(number, noise=0.0):
    """Returns an input, a target, the number and a text. Noise spares half of the input, so it can still be found."""
    x = _INPUTS[number % COUNT].clone()
    x[2:] += noise
    return x, _TARGETS[number % COUNT].clone(), number, f"{_TEXT} {number}"


def _patterns():
    """Yields each value as a tensor or a pickle stores it. A pattern has 8 bytes or more, so none occurs by chance."""
    yield "a sample's text", _TEXT.encode()
    for name, table in ("an input", _INPUTS), ("a target", _TARGETS):
        for first, second, *_ in table.tolist():
            yield name, struct.pack("<2f", first, second)
            yield name, struct.pack("<2d", first, second)
            yield name, struct.pack(">d", first)


_PATTERNS = list(_patterns())


def found_in(content):
    """Names the parts of samples that these bytes hold. torch.save does not compress, so a checkpoint's will do."""
    return sorted({name for name, pattern in _PATTERNS if pattern in content})
