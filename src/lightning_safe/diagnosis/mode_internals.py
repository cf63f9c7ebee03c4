"""The private names of torch's stack of function modes."""

from torch import overrides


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
