"""Keeps our wrappers out of the traceback of the user's error."""

from types import TracebackType

_MOST_KEPT = 2


def hide_our_frames(error: BaseException) -> None:
    """Takes our frames out of an error's traceback, and out of those of the errors behind it.

    The last two stay, to show a fault of ours, unless they only passed a call on.
    """
    seen, pending = set[int](), [error]
    while pending:
        if id(current := pending.pop()) not in seen:
            seen.add(id(current))
            BaseException.with_traceback(current, _without_ours(current.__traceback__))
            pending += [cause for cause in (current.__cause__, current.__context__) if cause is not None]


def _without_ours(entry: TracebackType | None) -> TracebackType | None:
    """Links the entries anew, in place. Python cannot build one that has no line number, as after some signals."""
    entries = []
    while entry is not None:
        entries.append((entry, str(entry.tb_frame.f_globals.get("__name__"))))
        entry = entry.tb_next
    ours = [index for index, (_, module) in enumerate(entries) if module.startswith("lightning_safe.")]
    is_passing_on = not ours or entries[ours[-1]][1] == "lightning_safe.core.patches"
    hidden = {index for index in ours if is_passing_on or index <= ours[-1] - _MOST_KEPT}
    first = None
    for kept in reversed([entry for index, (entry, _) in enumerate(entries) if index not in hidden]):
        if kept.tb_next is not first:
            kept.tb_next = first
        first = kept
    return first
