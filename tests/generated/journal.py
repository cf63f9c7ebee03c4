"""Records what a program does in this process: the calls into its code, and the samples of each training step.

The record is kept outside the model and off the disk, so that it is no part of the state that a resume has to handle.
"""

import re
import sys
from collections import Counter, defaultdict
from typing import NamedTuple

_LIBRARY = re.compile(r".*/(lightning_safe|pytorch_lightning)/(.*)")


class Step(NamedTuple):
    epoch: int
    global_step: int
    samples: list[int]


steps: list[Step] = []
# For each function of the program, its calls by origin: the nearest line of Lightning's, and any line of ours after it.
calls: dict[str, Counter[tuple[str, str]]] = defaultdict(Counter)


def count():
    """Counts a call of the function that calls this. A decorator would hide that function's code and signature."""
    frame = sys._getframe(1)
    name, lines = frame.f_code.co_qualname, {}
    while frame and "pytorch_lightning" not in lines:
        if found := _LIBRARY.match(frame.f_code.co_filename):
            lines.setdefault(found[1], f"{found[1]}/{found[2]}:{frame.f_lineno}")
        frame = frame.f_back
    calls[name][lines.get("pytorch_lightning", "the script"), lines.get("lightning_safe", "")] += 1
