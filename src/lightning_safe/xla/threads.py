"""Serves replicas that are threads of one process, as on TPU v2 and v3 and on the CPU runtime's many devices."""

import io
import threading
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

Value = TypeVar("Value")
_this_thread = threading.local()
_lock = threading.Lock()


class HostCollectives:
    """Runs collectives through the host's memory.

    The CPU runtime pairs its own collectives by compiled program, which differs between threads, and then crashes.
    """

    def __init__(self, size: int) -> None:
        self._values: list[Any] = [None] * size
        self._gate = threading.Barrier(size)

    def exchange(self, rank: int, value: Value) -> list[Value]:
        """Returns every replica's value, in the order of their ranks."""
        self._values[rank] = value
        self._gate.wait()
        values = list(self._values)
        self._gate.wait()
        return values

    def broadcast(self, rank: int, value: Any, source: int) -> Any:
        """Broadcasts as Lightning does on a TPU: a scalar gains a dimension, and torch.load reads the rest."""
        if isinstance(value, Tensor):
            return self.exchange(rank, torch.atleast_1d(value.detach().cpu()))[source].to(value.device, copy=True)
        torch.save(value, saved := io.BytesIO())
        return torch.load(io.BytesIO(self.exchange(rank, saved.getvalue())[source]))

    def all_gather(self, rank: int, tensor: Tensor, sync_grads: bool) -> Tensor:
        gathered: Tensor = _Gather.apply(torch.atleast_1d(tensor if sync_grads else tensor.detach()), self, rank)
        return gathered

    @torch.no_grad()
    def average(self, rank: int, tensors: Iterable[Tensor]) -> None:
        for tensor, copies in self._pair_up(rank, list(tensors)):
            tensor.copy_(torch.stack(copies).mean(0))

    @torch.no_grad()
    def copy_from_first(self, rank: int, tensors: Iterable[Tensor]) -> None:
        for tensor, copies in self._pair_up(rank, list(tensors)):
            tensor.copy_(copies[0])

    def _pair_up(self, rank: int, tensors: list[Tensor]) -> Iterable[tuple[Tensor, tuple[Tensor, ...]]]:
        import torch_xla

        torch_xla.sync()  # One program for all of them, rather than one for each read.
        everyone = self.exchange(rank, [tensor.cpu() for tensor in tensors])
        return zip(tensors, zip(*everyone, strict=True), strict=True)


class _Gather(torch.autograd.Function):
    """Joins the replicas' tensors along the first dimension, as XLA does; each gets the sum of its gradients back."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, host: HostCollectives, rank: int) -> Tensor:
        context.host, context.rank = host, rank
        return torch.cat(host.exchange(rank, tensor.detach().cpu())).to(tensor.device)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        gradients = context.host.exchange(context.rank, gradient.cpu())
        own = torch.stack(gradients).sum(0).chunk(len(gradients))[context.rank]
        return own.to(gradient.device), None, None


class _RankKey(str):
    """Equals "rank" only in one replica's thread. A function's ``__dict__`` gets one such key for each replica.

    Users add to that rank, format it and write it to JSON, so it has to stay a real int. It is an attribute of a
    function, and so cannot be a property.
    """

    replica: int | None = None

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return type(other) is str and other == "rank" and self.replica == getattr(_this_thread, "replica", None)


def set_rank_for_this_thread(function: object, rank: int) -> None:
    """Sets ``rank_zero_only.rank`` for this thread only, since replicas that share a process would overwrite it.

    Threads that are no replica, such as a loader's, get the lowest rank of the process.
    """
    with _lock:
        entries = dict(vars(function))
        ranks = {rank, *(key.replica for key in entries if isinstance(key, _RankKey) and key.replica is not None)}
        entries = {key: value for key, value in entries.items() if str(key) != "rank"}
        for replica in (None, *ranks):
            key = _RankKey("rank")
            key.replica = replica
            entries[key] = min(ranks) if replica is None else replica
        function.__dict__ = entries  # In one step, since the other threads are reading it.
        _this_thread.replica = rank
