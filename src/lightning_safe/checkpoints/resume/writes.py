"""Sees which of the user's hooks act outside the process, by writing a file, starting a program or connecting.

Such a hook cannot be run a second time without harm.
"""

import functools
import operator
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from pytorch_lightning import Trainer

from lightning_safe.core import scoped
from lightning_safe.core.patches import Patches
from lightning_safe.host import internals

_EVENTS = {
    *("os.remove", "os.rename", "os.rmdir", "os.truncate", "os.link", "os.symlink", "shutil.rmtree"),
    *("os.system", "os.posix_spawn", "subprocess.Popen", "socket.connect", "sqlite3.connect"),
}
_WRITING = os.O_WRONLY | os.O_RDWR
# Compiled code, such as torch.save, opens files unseen. More bytes than this are not just a line in a log.
_MOST_LOGGED = 768
# Python cannot remove an audit hook. While nobody listens, ours is a built-in function that does nothing.
_audit = functools.partial(operator.is_)
_threads: dict[int, list[str]] = {}
_lock = threading.Lock()


def user_hooks(trainer: Trainer, name: str) -> dict[str, Any]:
    """Returns the callbacks and the model that have their own hook of this name, by the profiler's name for it."""
    model = trainer.lightning_module
    owners = [(f"[Callback]{c.state_key}", c) for c in trainer.callbacks if not internals.is_stock(getattr(c, name))]  # type: ignore[attr-defined]
    owners += [] if internals.is_stock(getattr(model, name)) else [(f"[LightningModule]{type(model).__name__}", model)]
    return {f"{label}.{name}": owner for label, owner in owners}


@contextmanager
def watching(trainer: Trainer, hooks: Collection[str], writers: set[str]) -> Iterator[None]:
    """Adds to ``writers`` each of these hooks that acts outside the process during the block.

    It listens through the profiler, so that the user's objects stay as they are, also in copies that a hook makes.
    """

    @contextmanager
    def watched(profile: Callable[[str], Any], action_name: str) -> Iterator[Any]:
        with profile(action_name) as result, _events() as events, _printing() as printed:
            written = _bytes_written()
            try:
                yield result
            finally:
                if events or _bytes_written() - written - sum(printed) > _MOST_LOGGED:
                    writers.add(action_name)

    def profile(proceed: Callable[[str], Any], action_name: str) -> Any:
        return watched(proceed, action_name) if action_name in hooks else proceed(action_name)

    with Patches() as patches:
        if hooks:
            patches.around(trainer.profiler, "profile", profile)  # type: ignore[attr-defined]
        yield


@contextmanager
def _printing() -> Iterator[list[int]]:
    """Gives the sizes of what this thread prints during the block."""
    sizes, thread = list[int](), threading.get_ident()

    def write(proceed: Callable[..., Any], text: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            sizes.append(len(str(text).encode(errors="replace")))
        return proceed(text, *args, **kwargs)

    with ExitStack() as stack:
        for stream in sys.stdout, sys.stderr:
            with suppress(Exception):  # It may be any object.
                stream.flush()  # Earlier lines in its buffer are not the block's.
                stack.enter_context(scoped.wrapped(stream, "write", write))
        yield sizes


@contextmanager
def _events() -> Iterator[list[str]]:
    _install()
    thread = threading.get_ident()
    with _lock:
        is_outermost = thread not in _threads
        events = _threads.setdefault(thread, [])
        _audit.__setstate__((_listen, (), None, None))  # type: ignore[attr-defined]
    try:
        yield events
    finally:
        with _lock:
            if is_outermost:
                del _threads[thread]
            if not _threads:
                _audit.__setstate__((operator.is_, (), None, None))  # type: ignore[attr-defined]


@functools.cache
def _install() -> None:
    sys.addaudithook(_audit)


def _listen(event: str, args: tuple[Any, ...]) -> None:
    if event == "open":
        path, _, flags = args
        acts = flags & _WRITING and not isinstance(path, int)
    elif event == "os.mkdir":
        acts = not os.path.isdir(args[0])
    else:
        acts = event in _EVENTS
    if acts and "__pycache__" not in str(args[0]):  # A first import caches its bytecode.
        _threads.get(threading.get_ident(), []).append(event)


def _bytes_written() -> int:
    """Returns how many bytes this thread has written to files and pipes. Only Linux counts them."""
    with suppress(OSError, IndexError), open("/proc/thread-self/io", "rb", buffering=0) as file:
        return int(file.read(256).split()[3])
    return 0
