"""Where a rank is: the collectives that it has started, and the code that started them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch.distributed as dist

from lightning_safe import torch_internals
from lightning_safe.frames import Line, user_line

# In the others (gather, scatter, all_to_all) ranks may rightly pass different amounts.
_EQUAL_SIZES = {"all_reduce", "broadcast", "reduce"}
_TAIL = 16
_KNOWN_FUNCTIONS = {
    "_broadcast_sigterm_tensor": "the start of the next training step",
    "all_gather": "all_gather",
    "backward": "backward, which averages gradients",
    "configure_ddp": "the set-up of DDP",
    "log": "self.log",
    "log_dir": "trainer.log_dir",
    "metrics": "the end-of-epoch reduction",
    "prepare_data": "prepare_data",
    "reduce_boolean_decision": "a callback's vote, such as EarlyStopping's",
    "save_checkpoint": "trainer.save_checkpoint",
    "setup_data": "the set-up of a data loader",
    "_save_topk_checkpoint": "ModelCheckpoint",
    "_save_last_checkpoint": "ModelCheckpoint",
    "_pre_forward": "DDP's preparation of a forward pass",
    "_next_data": "the data loader",
}


@dataclass(frozen=True)
class Collective:
    """``number`` counts a group's collectives, but not its sends and receives, so it is the same on every member."""

    group: str
    number: int
    operation: str
    pending: bool

    @property
    def involves_all_ranks(self) -> bool:
        return self.group.endswith(" group 0")


@dataclass(frozen=True)
class Place:
    """Equal for ranks that are in the same place, which then share one line of a report."""

    code: str
    waiting: Collective | None = None
    remark: str = ""

    def __str__(self) -> str:
        if self.waiting is None:
            return f"busy {self.code}{self.remark}"
        call = f"{self.waiting.operation} (call {self.waiting.number} of {self.waiting.group})"
        return f"waiting in {call} {self.code}{self.remark}"


def operations_started() -> int:
    return sum(map(torch_internals.operations_started, torch_internals.process_groups()))


def uses_nccl() -> bool:
    return any("nccl" in dist.get_backend(group) for group in torch_internals.process_groups())


def recent_collectives(since_ns: int) -> list[Collective]:
    """The oldest pending collectives and those just before them; nothing where the backend keeps no record."""
    entries = torch_internals.flight_recorder(nccl=False)
    entries += torch_internals.flight_recorder(nccl=True) if uses_nccl() else []
    return parse_record(entries, since_ns)


def parse_record(entries: Sequence[dict[str, Any]], since_ns: int) -> list[Collective]:
    collectives: dict[tuple[str, int], Collective] = {}
    for entry in sorted(entries, key=lambda entry: entry["time_created_ns"]):
        # A group that is destroyed and made again has the same name and starts counting anew.
        if entry["is_p2p"] or entry["time_created_ns"] < since_ns:
            continue
        backend, _, operation = entry["profiling_name"].partition(":")
        if operation in _EQUAL_SIZES:
            operation += f" of {sum(math.prod(shape) for shape in entry['input_sizes'])} element(s)"
        # NCCL's watchdog retires finished work a little late; gloo never updates `state`.
        pending = not entry["retired"] and entry["state"] != "completed"
        # A group may have one backend for the CPU and one for the GPU, and each counts for itself.
        group = f"{backend} group {entry['process_group'][0]}"
        # The operations that NCCL coalesces into one share a number; the first stands for them all.
        number = entry["collective_seq_id"]
        collectives.setdefault((group, number), Collective(group, number, operation, pending))
    ordered = list(collectives.values())
    first_pending = next((index for index, collective in enumerate(ordered) if collective.pending), len(ordered))
    return ordered[max(0, first_pending - _TAIL) : first_pending + _TAIL]


def describe_code(lines: Sequence[Line]) -> str:
    """Gives, for example, "for the metric 'loss' in self.log, at train.py:41 in training_step"."""
    own = user_line(lines)
    inner = lines[: lines.index(own)] if own else lines
    known = [_KNOWN_FUNCTIONS[line.function] for line in inner if line.function in _KNOWN_FUNCTIONS]
    metric = next(filter(None, (metric_in(line.frame) for line in inner)), None)
    words = [metric and f"for the metric {metric!r}", known and f"in {known[-1]}", own and f"at {own}"]
    return " ".join(word for word in words if isinstance(word, str))


def metric_in(frame: FrameType) -> str | None:
    """The name of the logged metric that a frame is reducing.

    Reading a frame's locals keeps them alive, so only the few frames that can hold a metric are read.
    """
    if not frame.f_globals.get("__name__", "").endswith("logger_connector.result"):
        return None
    return getattr(getattr(frame.f_locals.get("self"), "meta", None), "name", None)
