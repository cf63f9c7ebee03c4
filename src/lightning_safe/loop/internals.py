"""Hooks torch, and tells the watcher what the program does.

It runs at the end of ``import torch``, so it imports nothing of ours that imports torch. No hook is put on a model,
where a copy, a file or TorchScript would take it along.
"""

import atexit
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from threading import get_ident, main_thread
from types import MethodType
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.nn import Module

from lightning_safe.core import scoped
from lightning_safe.core.frames import hide_our_frames
from lightning_safe.core.import_hook import when_imported
from lightning_safe.core.options import Options
from lightning_safe.core.private import Private
from lightning_safe.core.reporting import Reporter, must_arrive
from lightning_safe.findings import summarise

NAMES = (
    Private("torch.autograd", "_engine_run_backward"),
    Private("torch.optim.lr_scheduler", "_initial_step"),
    Private("torch.multiprocessing.spawn", "_wrap"),
    Private("torch.utils.data.dataloader", "_BaseDataLoaderIter"),
)
WHAT = "the watch over the program's own loop"
options = Options()
# The ids of the models whose calls are told.
roots: set[int] = set()
_watcher: Any = None
# The thread that is watched. There is none while we are at work ourselves, or a Trainer is.
_thread: int | None = None
_is_on = _is_compiling = False
_hooks, _search = ExitStack(), ExitStack()
# The classes that have a `_Method` of each name.
_classes = {name: weakref.WeakSet[type]() for name in ("__call__", "__del__")}


def tell(event: str, *args: Any) -> Any:
    """Calls a method of the watcher, out of the compiler's sight. An error of ours ends the watch, and not the run."""
    global _thread, _watcher
    if _thread != get_ident():
        return None
    _thread, compiler = None, torch._C._dynamo.eval_frame.set_eval_frame(None)
    try:
        _watcher = _watcher or import_module("lightning_safe.loop.watcher").Watcher()
        return getattr(_watcher, event)(*args)
    except Exception as error:
        if must_arrive(error):
            raise
        stop()
        return Reporter(options.ignore).unavailable(WHAT, summarise(error))
    finally:
        _thread = get_ident() if _is_on else None
        torch._C._dynamo.eval_frame.set_eval_frame(compiler)


def start(given: Options, thread: int | None) -> None:
    """Hooks torch for good, unless that has been done. The options add to those of earlier calls."""
    global options, _thread, _is_on
    options |= given
    if _is_on or not (report := Reporter(options.ignore)).finds(WHAT, NAMES):
        return
    _is_on, _thread, optimizer, scaler = True, thread, torch.optim.Optimizer, torch.amp.GradScaler
    table: list[tuple[object, str, Callable[..., Any]]] = [
        (torch.autograd, "_engine_run_backward", _backward),
        (torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", _fetch),
        (sys.modules["torch.multiprocessing.spawn"], "_wrap", _in_rank),
        (optimizer, "add_param_group", partial(_after, "on_optimizer")),
        (optimizer, "__setstate__", partial(_after, "on_optimizer")),
        (torch.optim.lr_scheduler.LRScheduler, "_initial_step", partial(_after, "on_scheduler")),
        (torch.nn.parallel.DistributedDataParallel, "__init__", partial(_after, "on_wrapper")),
        (scaler, "scale", partial(_after, "on_scale")),
        (scaler, "step", partial(_after, "on_scaler_step")),
    ]
    if torch.distributed.is_available():
        table += [(torch.distributed, "init_process_group", _meet), (torch.distributed, "destroy_process_group", _part)]
    with report.optional(WHAT):
        for owner, name, wrapper in table:
            _hooks.enter_context(scoped.wrapped(owner, name, wrapper))
            if owner is torch.distributed:  # pickle looks a function up by its module.
                getattr(owner, name).__module__ = "torch.distributed"
        search(True)
        if "torch._dynamo" in sys.modules:  # The program may have begun, since each optimizer imports that.
            tell("catch_up")
        when_imported("torch._dynamo", _hide_from_compiler)
        last_word()
    with suppress(AttributeError, KeyError):
        events = sys.modules["IPython"].get_ipython().events
        events.register("post_run_cell", lambda result: _watcher and tell("on_cell_end", result.error_in_exec))


def start_in_main_thread() -> None:
    start(Options(), main_thread().ident)


def stop() -> None:
    global _is_on, _thread, _watcher
    _is_on, _thread, watcher, _watcher = False, None, _watcher, None
    for hooks in (_search, _hooks):
        hooks.close()
    for name in _classes:
        _take_off(name)
    with suppress(Exception):
        watcher.close(failed=True)


def is_listening() -> bool:
    """Tells whether this is the watched thread, and no Trainer is running in it."""
    return _thread == get_ident()


def keep(context: Any) -> None:
    """Enters a context for as long as the watch lasts."""
    _hooks.enter_context(context)


def last_word() -> None:
    """Has the watcher hear of the exit before the exit handlers that there are by now."""
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)


def _at_exit() -> None:
    if _watcher or getattr(sys, "last_value", None):
        tell("on_exit")
    stop()


@contextmanager
def stepping_aside(has_ranks: bool) -> Iterator[None]:
    """Leaves the block to a Trainer's own host."""
    global _thread
    if is_watched := _thread == get_ident():
        _watcher and tell("on_trainer", has_ranks)
        search(False)
        _thread = None
    try:
        yield
    finally:
        _thread = get_ident() if is_watched and _is_on else _thread


def search(is_on: bool) -> None:
    """Turns on or off the global hook that finds models."""
    _search.close()
    if is_on and not _is_compiling:
        _search.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(_any_call))


def _any_call(module: Module, args: Any) -> None:
    if _thread == get_ident():  # torch gives a global hook no keywords.
        tell("on_any_call", module, args, (caller := sys._getframe(1)).f_locals.get("kwargs", {}), caller)


class _Method:
    """Stands in a class for a method that it inherits, and is that method for all but the followed objects."""

    def __init__(self, cls: type, name: str, function: Callable[..., Any]) -> None:
        self._cls, self.__name__, self._function = cls, name, function
        setattr(cls, name, self)
        _classes[name].add(cls)

    def __set_name__(self, owner: type, name: str) -> None:
        """Stays out of a class that is made from another's attributes."""
        delattr(owner, name)

    def __get__(self, instance: object, owner: Any = None) -> Any:
        return MethodType(self, instance) if id(instance) in roots else self._inherited(instance, owner)

    def __call__(self, instance: object, /, *args: Any, **kwargs: Any) -> Any:
        inherited = self._inherited(instance, None)
        if (key := id(instance)) not in roots or _thread != get_ident():
            return inherited(*args, **kwargs)
        self._function(instance, args, kwargs, sys._getframe(1))
        roots.discard(key)  # A model that calls itself goes as deep as on stock.
        try:
            return inherited(*args, **kwargs)
        finally:
            roots.add(key)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (Module, "__call__") if self.__name__ == "__call__" else (object, "__init__")

    def _inherited(self, instance: object, owner: Any) -> Any:
        return getattr(super(self._cls, owner if instance is None else instance), self.__name__, _nothing)


def _before_free(part: object, *_: object) -> None:
    tell("before_free", part)


def _nothing(*_: object) -> None:
    """Stands for a ``__del__`` that is not there."""


_OF_A_METHOD = _Method.__get__, _Method.__call__, _Method._inherited, _nothing, _before_free


def _take_off(name: str) -> None:
    while _classes[name]:
        if type(vars(cls := _classes[name].pop()).get(name)) is _Method:
            delattr(cls, name)


def follow(part: Module | torch.optim.Optimizer) -> None:
    """Has the calls of a model or the steps of an optimizer told, and the moment before it is freed."""
    cls: Any = type(part)
    if not hasattr(cls, "__del__"):
        _Method(cls, "__del__", _before_free)
    if isinstance(part, Module):
        if cls.__call__ is Module.__call__ and "__call__" not in vars(cls) and not _is_compiling:
            _Method(cls, "__call__", partial(tell, "on_call"))
    elif cls.__getstate__ is torch.optim.Optimizer.__getstate__:  # Any other might save its hooks.
        with suppress(AttributeError):  # A wrapper of an optimizer may have no hooks.
            part.register_step_pre_hook(_before_step)
    if id(part) not in roots:
        roots.add(id(part))
        weakref.finalize(part, roots.discard, id(part)).atexit = False


def _before_step(optimizer: object, args: Any, kwargs: Any) -> None:
    if not is_compiling():
        tell("before_step", optimizer, any(map(callable, (*args[1:], *kwargs.values()))))


def _after(event: str, proceed: Callable[..., Any], owner: object, /, *args: Any, **kwargs: Any) -> Any:
    result = proceed(owner, *args, **kwargs)
    if not is_compiling():
        tell(event, owner, result, *args[:1])
    return result


def _backward(proceed: Callable[..., Any], outputs: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Tells of a backward pass that fills gradients, and of nothing that happens inside one."""
    global _thread
    if _thread != get_ident() or not kwargs.get("accumulate_grad") or is_compiling() or is_traced():
        return proceed(outputs, *args, **kwargs)
    tell("before_backward", outputs[0] if outputs else None)
    thread, _thread = _thread, None
    try:
        result = proceed(outputs, *args, **kwargs)
    finally:
        _thread = thread
    tell("after_backward")
    return result


def is_traced() -> bool:
    """Tells whether operations are being traced or counted, so that ours would be too."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state())


def _fetch(proceed: Callable[..., Any], iterator: object) -> Any:
    tell("before_fetch", iterator)
    try:
        batch = proceed(iterator)
    except StopIteration:
        tell("after_fetch", None, None)
        raise
    tell("after_fetch", iterator, batch)
    return batch


def _meet(proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    make = partial(proceed, *args, **kwargs)
    return (tell("before_group", make) or make)()


def _part(proceed: Callable[..., Any], group: Any = None) -> Any:
    if group is None or group is torch.distributed.group.WORLD:
        tell("before_parting", sys.exception())
    return proceed(group)


def _in_rank(proceed: Callable[..., Any], function: Callable[..., Any], *args: Any) -> Any:
    return proceed(as_rank()(function), *args)


@contextmanager
def as_rank() -> Iterator[None]:
    """Ends the watch inside a rank that a parent has forked or spawned, since its error leaves it as text."""
    tell("on_rank_start")
    try:
        yield
    except Exception as error:
        cause = tell("end", error) or error
        hide_our_frames(error)
        if cause is error:
            raise
        raise cause from None
    tell("end")


def _hide_from_compiler(_: str) -> None:
    """Has the hooks run as they are in compiled code, and those of the models go before anything is compiled."""
    with Reporter(options.ignore).optional("the hiding of our hooks from torch.compile"):
        frames = sys.modules["torch._dynamo.eval_frame"]
        for function in (tell, _before_step, _after, _backward, is_traced, _fetch, *_OF_A_METHOD):
            frames.skip_code(function.__code__)
        frames.skip_code(torch.autograd._engine_run_backward.__code__)  # It is that of every `scoped.wrapped`.
        keep(scoped.wrapped(frames.OptimizeContext, "__call__", _compile))
        if any(map(callable, frames.cached_backends.values())):
            _compile(lambda *_: None, None, None)


def _compile(proceed: Callable[..., Any], context: object, compiled: Any) -> Any:
    global _is_compiling
    _is_compiling = True
    search(False)
    _take_off("__call__")
    if not is_compiling():
        tell("on_compile", getattr(compiled, "__self__", compiled))
    return proceed(context, compiled)


def ignored_label(node: Any) -> int:
    """Returns the ``ignore_index`` of a loss's autograd node. torch hands a negative one back as an unsigned number."""
    return int((node._saved_ignore_index + 2**63) % 2**64 - 2**63)


def _in_fork() -> None:
    """Starts afresh, since a fork has none of the parent's threads. The parent's watcher must not be freed here."""
    global _watcher, _thread
    if _watcher is not None and _thread == get_ident():
        _hooks.callback(id, _watcher)
        # The group that it has inherited is the parent's.
        _watcher, _thread = (None, None) if _watcher.job.group else (_watcher.for_fork(), _thread)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_fork)
