"""The private names that tell when a function mode can be used, and that take one off."""

import sys

from torch import overrides


def may_compile() -> bool:
    """Whether ``torch.compile`` has been applied to anything, even if that has not run yet."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return frames is not None and any(map(callable, frames.cached_backends.values()))


def is_any_mode_on() -> bool:
    return bool(overrides._get_current_function_mode_stack())


def leave(mode: overrides.TorchFunctionMode) -> bool:
    """Takes a mode off this thread's stack, even from under others. False if it is not there, as while it runs."""
    modes = overrides._get_current_function_mode_stack()
    if not any(other is mode for other in modes):
        return False
    for _ in modes:
        overrides._pop_mode()
    for other in modes:
        if other is not mode:
            overrides._push_mode(other)
    return True
