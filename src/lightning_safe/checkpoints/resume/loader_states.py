"""Loads the state of loaders that have ``state_dict``, for the interrupted epoch and for no later one."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import islice
from typing import Any

from pytorch_lightning import Trainer
from torch.utils.data import BatchSampler

from lightning_safe.checkpoints.contents import leaves
from lightning_safe.checkpoints.resume import attributes, loaders
from lightning_safe.checkpoints.resume.attributes import MISSING
from lightning_safe.checkpoints.resume.unsaved import Changes, is_empty
from lightning_safe.core import scoped
from lightning_safe.host import loop_internals

_MOST_PARTS = 1000


def load(
    trainer: Trainer, states: list[Any], start: Callable[[], None], changes: Changes, moved: Mapping[str, int] | None
) -> Callable[[], None]:
    """Loads the states and starts the iterator. Returns what to call when that iterator's epoch is over.

    Some datasets, such as Hugging Face's, keep a loaded state and begin every later epoch from it. So an attribute
    that has taken a part of the state is emptied again, if it was empty in the interrupted run.

    Args:
        moved: The digest of each attribute that the interrupted run had changed, if that is known.
            If not, only a whole state is taken for a leftover.
    """
    found = changes.attributes
    before = {path: dict(vars(holder)) for path, holder in found.holders() if path.startswith("loaders")}
    parts = {attributes.digest(part) for _, part in islice(leaves(states), _MOST_PARTS) if not is_empty(part)}
    loop_internals.load_loader_states(trainer, states)
    with ExitStack() as stack:
        for loader in filter(loaders.is_map_style, loop_internals.training_loaders(trainer)):
            stack.enter_context(_order_drawn_as_at_first(loader))
        start()
    kept = {
        path: (before[owner].get(name, MISSING), value)
        for owner, holder in found.holders()
        for name, value in vars(holder).items()
        if owner in before
        and (moved is not None or type(value) is dict)
        and not is_empty(value)
        and attributes.digest(value) in parts
        if is_empty(first := before[owner].get(name, inspect.getattr_static(type(holder), name, None)))
        if (moved or {}).get(path := f"{owner}.{name}") in (None, attributes.digest(first))
    }
    changes.exempt |= kept.keys()

    def forget() -> None:
        for path, (empty, loaded) in kept.items():
            holder, name = found.locate(path)
            if found.value(path) is not loaded:
                changes.exempt.discard(path)
            elif empty is MISSING:
                del vars(holder)[name]
            else:
                vars(holder)[name] = empty

    return forget


@contextmanager
def _order_drawn_as_at_first(loader: Any) -> Iterator[None]:
    """Lets the sampler start only as often as for a new iterator.

    A StatefulDataLoader starts its sampler again as it loads a state, and a sampler may shuffle at each start.
    """
    is_inside = isinstance(batcher := loader.batch_sampler, BatchSampler) and type(batcher).__module__.startswith(
        "torch"
    )
    owner, name = (loader.batch_sampler, "sampler") if is_inside else (loader, "batch_sampler")
    if (sampler := getattr(owner, name)) is None or loaders.is_stateful(sampler):
        yield
        return
    with _starting(owner, name, 2 if loader.num_workers else 1):  # As often as a new iterator starts it.
        yield


def order_not_drawn(loader: Any) -> AbstractContextManager[None]:
    """Keeps the sampler from starting while persistent workers start, since it may count its epochs."""
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    return nullcontext() if loaders.is_stateful(loader) else _starting(loader, name, 0)


@contextmanager
def _starting(owner: object, name: str, starts: int) -> Iterator[None]:
    stand_in = _Sampler(getattr(owner, name), starts)
    with scoped.attribute(owner, name, stand_in):
        yield
    stand_in.starts = math.inf


class _Sampler:
    """Starts a sampler only so many times, and after that gives the latest iterator again."""

    def __init__(self, sampler: Any, starts: float) -> None:
        self._sampler, self.starts = sampler, starts
        self._iterator: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        if self.starts:
            self.starts, self._iterator = self.starts - 1, iter(self._sampler)
        return self._iterator

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_sampler"), name)

    def __len__(self) -> int:
        return len(self._sampler)
