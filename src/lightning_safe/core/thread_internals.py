"""Reads the stack of another thread, which may be running."""

import gc
import sys
from collections import deque
from functools import partial
from itertools import chain, compress
from operator import attrgetter, call, itemgetter
from types import FrameType
from typing import Any

from lightning_safe.core.frames import Line, detached


def stack_of(thread: int | None, with_variables: bool = False) -> list[Line]:
    """Returns the calls of a thread, innermost first; or those of all threads, in no order.

    Python 3.11 crashes if that thread moves on while a frame object is being made for it, which a garbage collection
    can allow. So the walk runs no bytecode, which keeps other threads out, and collections are off meanwhile.

    Args:
        with_variables: Gives the frames themselves, which keep their tensors alive.
    """
    frames, rows, collects = list[FrameType](), list[Any](), list[bool]()
    current: Any = map(call, [sys._current_frames])
    innermost = map(itemgetter(thread), current) if thread else chain.from_iterable(map(dict.values, current))
    kept = frames if with_variables else map(attrgetter("f_code", "f_globals"), frames)
    steps: list[Any] = [
        partial(collects.extend, map(call, [gc.isenabled])),
        gc.disable,
        partial(frames.extend, chain(innermost, filter(None, map(attrgetter("f_back"), frames)))),
        partial(rows.extend, zip(kept, map(attrgetter("f_lineno"), frames), strict=True)),
        frames.clear,
    ]
    try:
        deque(map(call, chain(steps, compress([gc.enable], collects))), maxlen=0)
    except BaseException:
        if any(collects):
            gc.enable()
        raise
    return [Line(frame if with_variables else detached(*frame), number) for frame, number in rows]
