"""Sees the calls on torch that one real step makes. It runs nothing again, and keeps no tensor alive."""

import sys
import threading
import warnings
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from types import BuiltinFunctionType, FrameType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import mha
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lightning_safe.core import scoped, torch_internals
from lightning_safe.core.frames import Line, stack, user_line

# In eval mode these have fused kernels, which round differently and which torch does not use under a function mode.
_FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
# torch hands a mode whatever these hold under the called name. A wrapper that is found there would run a second time.
_OWNERS = (Tensor, nn.functional, nn.init, torch.functional, torch.autograd)
_BUILT_IN = (type, BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType)


class Marks:
    """Keeps a value for each tensor. It refers to none, since ``swap_tensors`` refuses one with a weak reference.

    A tensor is known by its id and shape among those of its storage, and is forgotten with that storage.
    """

    def __init__(self) -> None:
        self._by_storage = WeakIdKeyDictionary()

    def get(self, tensor: Tensor) -> Any:
        with suppress(RuntimeError):  # Some have no storage, as a sparse one.
            return self._by_storage.get(tensor.untyped_storage(), {}).get((id(tensor), tensor.shape))
        return None

    def put(self, tensor: Tensor, value: object) -> None:
        with suppress(RuntimeError):
            self._by_storage.setdefault(tensor.untyped_storage(), {})[id(tensor), tensor.shape] = value


class Observer(TorchFunctionMode):
    """Passes each call on unchanged, and then shows it to ``see``. It steps aside wherever torch would notice it."""

    def __init__(self, model: nn.Module) -> None:
        self._layers = {id(module): path for path, module in model.named_modules() if path}
        self._would_notice = any(isinstance(layer, _FUSED) and not layer.training for layer in nn.Module.modules(model))
        self._thread = threading.get_ident()
        self._hooks = ExitStack()
        self._first_layers: Container[int] = ()
        self._is_on = False
        self._functions: dict[tuple[object, str], object] = {}

    def see(self, name: str, inputs: list[Tensor], results: list[Tensor]) -> None:
        """Receives each call that gave a tensor; subclasses override it. ``name`` has no underscores around it."""

    def start(self, at_layers: Container[int] | None = None) -> None:
        """Begins now, or when a layer with one of these ids runs with gradients on."""
        # Compiled code would be compiled again, and a warning of torch's would seem to come from another module.
        raises = any(action == "error" and issubclass(UserWarning, kind) for action, _, kind, *_ in warnings.filters)
        if self._would_notice or torch_internals.may_compile() or raises:
            return
        self._functions = {(owner, name): getattr(owner, name, None) for owner in _OWNERS for name in dir(owner)}
        self._functions.pop((torch.autograd, "_engine_run_backward"), None)  # No mode is ever handed this one.
        if any(map(_is_foreign, self._functions.values())):
            return
        asks = mha.get_fastpath_enabled
        self._hooks.enter_context(scoped.wrapped(mha, "get_fastpath_enabled", self._before_attention))
        vars(mha.get_fastpath_enabled).setdefault("__prepare_scriptable__", lambda: asks)  # For TorchScript.
        if at_layers is None:
            self._enter()
        else:
            self._first_layers = at_layers
            # A hook on the layers themselves would be copied and pickled with them.
            self._hooks.enter_context(nn.modules.module.register_module_forward_pre_hook(self._before_layer))

    def stop(self) -> bool:
        """Returns False inside a call that it is passing on, where it has to stay on."""
        self._first_layers = ()
        self._is_on = self._is_on and not torch_internals.leave(self)
        if not self._is_on:
            self._hooks.close()
        return not self._is_on

    def place(self, lines: list[Line]) -> str:
        """Returns the user's line and the innermost layer."""
        owners = map(id, _receivers(lines, "_call_impl"))
        layer = next((self._layers[owner] for owner in owners if owner in self._layers), "")
        return ", ".join(filter(None, [str(user_line(lines) or ""), layer and f"layer {layer}"]))

    def here(self) -> str:
        return self.place(stack())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        # The step itself may have replaced one of torch's functions.
        if _is_foreign(func):
            func = next((old for key, old in self._functions.items() if getattr(*key, None) is func), func)
        kwargs = _left_out(func, len(args), sys._getframe(2)) | (kwargs or {})  # noqa: SLF001
        result = func(*args, **kwargs)
        with suppress(Exception):  # An error here would reach the user's step.
            name = (func.__self__ if func.__name__ == "__get__" else func).__name__
            if results := _tensors_in([args[0] if name == "__setitem__" else result]):
                self.see(name.strip("_"), _tensors_in([*args, *kwargs.values()]), results)
        return result

    def _before_layer(self, layer: nn.Module, _: object) -> None:
        if self._is_own_call() and id(layer) in self._first_layers and torch.is_grad_enabled():
            self._enter()

    def _before_attention(self, asks: Callable[[], bool]) -> bool:
        """Stops observing when a fused layer in eval mode is about to run.

        Each asks this before it chooses its kernels, also where it is called without its hooks.
        """
        if self._is_own_call():
            layer = next(_receivers(stack(), "forward"), None)
            if isinstance(layer, _FUSED) and not layer.training:
                self.stop()
        return asks()

    def _is_own_call(self) -> bool:
        return not torch.compiler.is_compiling() and threading.get_ident() == self._thread

    def _enter(self) -> None:
        """Turns the mode on, unless another mode is on or a backward pass runs. The end of either would take it off."""
        self._first_layers = ()
        if not torch_internals.is_any_mode_on() and torch_internals.number_of_running_backward() < 0:
            self.__enter__()
            self._is_on = True


def _receivers(lines: list[Line], method: str) -> Iterator[object]:
    """Yields the objects whose method is running, innermost first.

    Only torch's own frames are asked for their variables.
    """
    return (line.frame.f_locals.get("self") for line in lines if line.function == method and line.in_framework)


def _is_foreign(value: object) -> bool:
    """Tells whether it is a function that is not torch's.

    Its file tells, since ``functools.wraps`` copies the module.
    """
    if not callable(value) or isinstance(value, _BUILT_IN):
        return False
    module = getattr(value, "__module__", None) or ""
    if module in ("typing", "typing_extensions", "builtins", "collections.abc"):  # For torch's annotations.
        return False
    code = getattr(value, "__code__", None)
    return not (code and Path(code.co_filename).is_relative_to(torch.__path__[0]) and module.startswith("torch"))


def _left_out(func: Any, positional: int, caller: FrameType) -> dict[str, Any]:
    """Returns all keywords of a Python function that has handed its call to a mode.

    Some functions drop one, as l1_loss drops its weight.
    """
    if (code := caller.f_code) is not getattr(func, "__code__", None):
        return {}
    names = code.co_varnames[min(positional, code.co_argcount) : code.co_argcount + code.co_kwonlyargcount]
    return {name: caller.f_locals[name] for name in names}


def _tensors_in(values: Iterable[object]) -> list[Tensor]:
    """Returns the tensors in these values and their lists. Reading a subclass runs its code, so it is left out."""
    flat: list[Any] = [part for value in values for part in (value if type(value) in (list, tuple) else [value])]  # type: ignore[attr-defined]
    return [value for value in flat if type(value) in (Tensor, nn.Parameter)]
