"""Holds what the released classes share."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch

from lightning_safe.core.frames import stack, user_place
from lightning_safe.core.options import Options
from lightning_safe.core.reporting import Reporter
from lightning_safe.findings import ArgumentError
from lightning_safe.host.namespaces import Portable
from lightning_safe.migration import unknown_arguments


class SafePlugin(Portable):
    """Turns every check on for the Trainer that it is given to."""

    # On the class, so that a stock object can become a safe one without being built again.
    ignore: frozenset[str] = frozenset()
    safe_options = Options()

    def _accept(self, options: Options, given: Iterable[str] = (), *takers: Any) -> None:
        """Refuses any argument that none of the ``takers`` names; the parents would swallow it, or fail much later."""
        self.ignore, self.safe_options = options.ignore, options
        parameters = [p for taker in takers for p in inspect.signature(taker).parameters.values()]
        known = [p.name for p in parameters if p.name != "self" and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        problems = unknown_arguments(type(self).__name__, given, known, user_place(stack()))
        if problems := Reporter(self.ignore).wanted(problems):
            raise ArgumentError(*problems)


class SafeStrategy(SafePlugin):
    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        return self.lightnings_batch_to_device(batch, device, dataloader_idx)

    def lightnings_batch_to_device(self, batch: Any, device: torch.device | None, dataloader_idx: int) -> Any:
        """Moves a batch as Lightning does. ``move-objects`` hooks this, to repair a subclass's ``super()`` call too."""
        return super().batch_to_device(batch, device, dataloader_idx)
