"""Knows the models, optimizers and schedulers of a program, and keeps none of them alive."""

import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from lightning_safe.core import tensors, torch_internals
from lightning_safe.core.usercode import inherits

# These pass each call on to the user's model.
_WRAPPERS = ("DistributedDataParallel", "_FabricModule", "OptimizedModule", "DeepSpeedEngine")
_BLANK = vars(Module())


class Parts:
    """Holds each part by its id. A root is a model that is no layer of another.

    Attributes:
        loose: The optimizers' weights that are in no known model.
    """

    def __init__(self) -> None:
        self.roots = weakref.WeakValueDictionary[int, Module]()
        self.optimizers = weakref.WeakValueDictionary[int, Optimizer]()
        self.schedulers = weakref.WeakValueDictionary[int, Any]()
        self.scaler: Callable[[], Any] = lambda: None
        self.wrapper: Callable[[], Any] = lambda: None
        self.loose: dict[str, Any] = {}
        self._layers = weakref.WeakValueDictionary[int, Module]()
        self._trained: dict[str, weakref.ref[Module]] | None = None

    def add_root(self, module: Module) -> bool:
        """Takes a module as a root, unless it is a known layer, a wrapper or has no weights."""
        if id(module) in self._layers or inherits(module, *_WRAPPERS) or next(Module.parameters(module), None) is None:
            return False
        for layer in Module.modules(module):
            self._layers[id(layer)] = layer
            self.roots.pop(id(layer), None)
        self.roots[id(module)] = module
        weakref.finalize(module, self.changed).atexit = False
        self.changed()
        return True

    def changed(self) -> None:
        self._trained, self.loose = None, {}

    def trained(self) -> dict[str, weakref.ref[Module]]:
        """Names the roots that share a weight with an optimizer, or all if there is none. Others only give a loss."""
        if self._trained is None:
            held = {id(weight): weight for weight in tensors.held_by(self.optimizers.values())}
            roots = [r for r in self.roots.values() if not held or any(id(w) in held for w in Module.parameters(r))]
            owned, kinds = {id(w) for root in roots for w in Module.parameters(root)}, Counter[str]()
            self.loose = {f"weight {n}": weight for n, (key, weight) in enumerate(held.items()) if key not in owned}
            self._trained = {}
            for root in roots:
                kinds[kind := type(root).__name__] += 1
                self._trained[kind + f"#{kinds[kind]}" * (kinds[kind] > 1)] = weakref.ref(root)
        return self._trained

    def models(self) -> list[Module]:
        return [root for reference in self.trained().values() if (root := reference()) is not None]

    def model(self) -> Module:
        """Returns the trained model. Several, or loose weights, come in a module that is made for the moment."""
        roots = {name: root for name, reference in self.trained().items() if (root := reference()) is not None}
        if len(roots) == 1 and not self.loose:
            return roots.popitem()[1]
        vars(whole := object.__new__(Module)).update(_BLANK, _modules=roots, _parameters=self.loose)
        return whole

    def device(self) -> torch.device:
        return next((weight.device for weight in Module.parameters(self.model())), torch.device("cpu"))

    def is_sharded(self) -> bool:
        layers = list(Module.modules(self.model()))
        is_split = any(
            hasattr(weight, "to_local") or hasattr(weight, "ds_id") for weight in Module.parameters(layers[0])
        )
        return is_split or any(inherits(layer, "FullyShardedDataParallel", "FSDPModule") for layer in layers)

    def schedules(self) -> list[Any]:
        """Returns the schedulers that have an optimizer to themselves. Of several, each may be waiting for its turn."""
        every = list(self.schedulers.values())
        counts = Counter(id(scheduler.optimizer) for scheduler in every)
        return [
            one for one in every if counts[id(one.optimizer)] == 1 and len(torch_internals.parts_of_schedule(one)) == 1
        ]
