"""Changes two of Python's settings for a moment, for a thread of ours. What the program sets meanwhile stands."""

import gc
import os
import sys

USUAL_SWITCH, _QUICK_SWITCH = 0.005, 0.000_093
_SLACK = 20_011
_threshold = 0


def put_off_collections() -> None:
    """Keeps this thread's objects from setting off a garbage collection, until `restore`.

    It would finalise the program's objects in this thread. For those of Tk, such as a figure, that aborts the process.
    """
    global _threshold
    if not _threshold and (_threshold := gc.get_threshold()[0]):
        gc.set_threshold(_threshold + _SLACK)


def switch_threads_sooner() -> bool:
    """Shortens the time for which a thread may keep the others out, until `restore`, unless the program has set it."""
    if is_usual := sys.getswitchinterval() == USUAL_SWITCH:
        sys.setswitchinterval(_QUICK_SWITCH)
    return is_usual


def restore() -> None:
    global _threshold
    if abs(sys.getswitchinterval() - _QUICK_SWITCH) < 2e-6:
        sys.setswitchinterval(USUAL_SWITCH)
    if _threshold and gc.get_threshold()[0] == _threshold + _SLACK:
        gc.set_threshold(_threshold)
    _threshold = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=restore)
