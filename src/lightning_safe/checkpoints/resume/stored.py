"""Packs each rank's state into our part of a checkpoint, and unpacks it again.

Format 2 is a dict of ``format``, ``counters``, ``states``, ``sizes`` and ``problem``. ``states`` is a tensor of bytes
with one packed state after the other, so that rank 0 need not unpack the others' and each rank unpacks only its own.
If ``even-epochs`` has cut the run's epochs, ``cut`` holds its reason, the rank that gave it and the number of ranks.
After a validation on several ranks, ``evaluation`` says whether its steps draw random numbers, work across ranks, and
need stock's batches. ``job`` is the stamp by which ``auto-resume`` knows the file. In the save after a failure, a rank
that was lost has the writer's state, marked as ``borrowed``.
"""

import io
import pickle
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import Tensor

from lightning_safe.core.tensors import reading

KEY = "lightning_safe"
FORMAT = 2


def counters(trainer: Trainer) -> list[int]:
    """Returns Lightning's step, epoch and batch. If a script has edited them, our state is of another run."""
    return [trainer.global_step, trainer.current_epoch, trainer.fit_loop.epoch_loop.batch_progress.current.ready]


def entry(trainer: Trainer, states: list[bytes], problem: str = "") -> dict[str, Any]:
    """Returns the value of our key: every rank's packed state, or else the reason why there is none."""
    return {"format": FORMAT, "counters": counters(trainer), "problem": problem, **packed(states)}


def packed(states: list[bytes]) -> dict[str, Any]:
    """Joins the ranks' packed states into the ``states`` and ``sizes`` of an entry."""
    data = torch.frombuffer(bytearray().join([*states, b"."]), dtype=torch.uint8)  # It must not be empty.
    return {"states": data, "sizes": list(map(len, states))}


def state_of(entry: dict[str, Any], rank: int) -> dict[str, Any]:
    start = sum(entry["sizes"][:rank])
    state: dict[str, Any] = unpack(entry["states"][start : start + entry["sizes"][rank]].cpu().numpy().tobytes())
    return state


def pack(value: object) -> bytes:
    """Serialises plain types and dense tensors, and raises ``PicklingError`` for anything else.

    ``torch.save`` would take a hundred times as long for the many small tensors of metrics.
    """
    with reading():
        _Packer(buffer := io.BytesIO(), protocol=4).dump(value)
    return buffer.getvalue()


def unpack(data: bytes) -> Any:
    return _Unpacker(io.BytesIO(data)).load()


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if value is tensor_from:
            return NotImplemented
        if not isinstance(value, Tensor) or value.layout is not torch.strided:
            raise pickle.PicklingError(f"a {type(value).__name__} is not a plain type")
        dtype = str(value.dtype).removeprefix("torch.")
        if not value.dim() and not value.is_complex():
            return tensor_from, (dtype, None, value.item())
        data = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        return tensor_from, (dtype, tuple(value.shape), data)


class _Unpacker(pickle.Unpickler):
    """Calls no function but `tensor_from`, so a file can run no code, as under ``weights_only``."""

    def find_class(self, module: str, name: str) -> Any:
        if name != "tensor_from":
            raise pickle.UnpicklingError(f"{module}.{name} has no place in a resume state")
        return lambda *args: tensor_from(*args)


def tensor_from(dtype: str, shape: tuple[int, ...] | None, data: Any) -> Tensor:
    """Rebuilds a packed tensor. Its name and arguments are part of the format."""
    kind = getattr(torch, dtype)
    if shape is None or not data:
        return torch.tensor(data, dtype=kind, device="cpu") if shape is None else torch.empty(shape, dtype=kind)
    return torch.frombuffer(bytearray(data), dtype=kind).view(shape)
