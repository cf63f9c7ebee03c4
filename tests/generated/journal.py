"""Records what a program does in this process: the calls into its code, and the samples of each training step.

The record is kept outside the model and off the disk, so that it is no part of the state that a resume has to handle.
"""

import re
import sys
from collections import Counter, defaultdict
from typing import NamedTuple

_LIBRARY = re.compile(r".*/((?:lightning_safe|pytorch_lightning)/.*)")


class Step(NamedTuple):
    epoch: int
    global_step: int
    samples: list[int]


steps: list[Step] = []
# For each function of the program, how often each line of Lightning's or ours has called it.
calls: dict[str, Counter] = defaultdict(Counter)


def count():
    """Counts a call of the function that calls this. A decorator would hide that function's code and signature."""
    frame = sys._getframe(1)
    name = frame.f_code.co_qualname
    while frame and not (library := _LIBRARY.match(frame.f_code.co_filename)):
        frame = frame.f_back
    calls[name][f"{library[1]}:{frame.f_lineno}" if frame else "the script"] += 1
