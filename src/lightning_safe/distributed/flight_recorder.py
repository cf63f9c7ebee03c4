"""Finds out where a rank is: the collectives that it has started, and the code that started them."""

import math
import os
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch.distributed as dist

from lightning_safe.core import torch_internals
from lightning_safe.core.frames import Line, handled_signals, recorded, user_line
from lightning_safe.findings import name_ranks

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
# Lightning's handlers, which make collectives wherever the signal finds a rank.
_KNOWN_HANDLERS = {"_sigterm_notifier_fn": "SIGTERM", "_slurm_sigusr_handler_fn": "SLURM's requeue signal"}
# The functions from which DDP, logged values, torchmetrics and Lightning's loops start theirs.
_NOT_OWN = {
    "backward",
    "_pre_forward",
    "_post_forward",
    "log",
    "metrics",
    "_sync_dist",
    "barrier",
    "broadcast_object_list",
    "reduce_boolean_decision",
    "_broadcast_sigterm_tensor",
}


@dataclass(frozen=True)
class Collective:
    """Describes one collective of one rank.

    ``number`` counts a group's collectives, but not its sends and receives, so it is the same on every member.
    """

    group: str
    number: int
    operation: str
    pending: bool

    @property
    def involves_all_ranks(self) -> bool:
        return self.group.endswith(" group 0")

    @property
    def is_nccl(self) -> bool:
        return self.group.startswith("nccl")


@dataclass(frozen=True)
class Whereabouts:
    """Says where a rank is. It is equal for ranks in the same place, which then share one line of a report.

    Attributes:
        signal: The signal whose handler the rank is in, or has been in.
        evaluation: The name of the loop in whose step the rank is, if that loop is an evaluation.
        batches: How many batches the rank's latest evaluation has had.
    """

    code: str
    waiting: Collective | None = None
    remark: str = ""
    signal: str = ""
    evaluation: str = ""
    batches: int = 0

    def __str__(self) -> str:
        if self.waiting is None:
            return f"busy {self.code}{self.remark}"
        call = f"{self.waiting.operation} (call {self.waiting.number} of {self.waiting.group})"
        return f"waiting in {call} {self.code}{self.remark}"


def operations_started() -> int:
    """Counts the collectives, sends and receives that this rank has started in all groups."""
    return sum(map(torch_internals.operations_started, torch_internals.process_groups()))


def uses_nccl() -> bool:
    return any("nccl" in dist.get_backend_config(group) for group in torch_internals.process_groups())


def latest_times() -> dict[bool, int]:
    """Returns when each recorder (``True`` is NCCL's) last noted a call, by its own clock, not the wall's.

    A group that is destroyed and made again has the same name and starts counting anew.
    """
    return {
        nccl: max((entry["time_created_ns"] for entry in torch_internals.flight_recorder(nccl)), default=-1)
        for nccl in {False, uses_nccl()}
    }


def _entries(before: Mapping[bool, int], frames: bool = False, p2p: bool = False) -> list[dict[str, Any]]:
    # On torch 2.8 and 2.9, the sibling groups of a device mesh have one name, so their members tell them apart.
    members = {name: f" of {name_ranks(ranks)}" for name, ranks in torch_internals.members_of_groups().items()}
    return [
        {**entry, "members": members.get(entry["process_group"][0], f" of process {os.getpid()}")}
        for nccl in {False, uses_nccl()}
        for entry in torch_internals.flight_recorder(nccl, frames)
        if entry["time_created_ns"] > before.get(nccl, -1) and (p2p or not entry["is_p2p"])
    ]


def _key(entry: dict[str, Any]) -> tuple[str, int]:
    """Returns the name of an entry's group and the number of its call.

    A group may have one backend for the CPU and one for the GPU, and each counts for itself.
    """
    backend, name = entry["profiling_name"].partition(":")[0], entry["process_group"][0]
    return f"{backend} group {name}{'' if name == '0' else entry['members']}", entry["collective_seq_id"]


def may_wait_for_nccl(before: Mapping[bool, int]) -> bool:
    """Returns false if the record shows that each NCCL group's latest collective, send or receive is over."""
    if not uses_nccl():
        return False
    latest = {group: entry for entry in _entries(before, p2p=True) if (group := _key(entry)[0]).startswith("nccl")}
    return not latest or not all(entry["retired"] or entry["state"] == "completed" for entry in latest.values())


def calls_started(before: Mapping[bool, int]) -> dict[str, int]:
    """Returns the number of the latest collective in each group."""
    return dict(map(_key, _entries(before)))


def recent_collectives(before: Mapping[bool, int]) -> list[Collective]:
    """Returns the oldest pending collectives and those just before them, if the backend keeps a record."""
    blocking = os.environ.get("TORCH_NCCL_BLOCKING_WAIT", os.environ.get("NCCL_BLOCKING_WAIT", ""))
    return parse_record(_entries(before), blocking.lower() in ("1", "y", "yes", "t", "true"))


def parse_record(entries: Sequence[dict[str, Any]], blocking_wait: bool = False) -> list[Collective]:
    """Turns the flight recorder's entries into the collectives around the first pending one."""
    entries = sorted((entry for entry in entries if not entry["is_p2p"]), key=lambda entry: entry["time_created_ns"])
    # NCCL runs a group's calls in order. That settles those which torch never retires: the parts of a coalesced call,
    # and all of them under blocking waits, where only the latest can be in progress.
    over: dict[str, int] = {}
    for entry in entries:
        group, number = _key(entry)
        # NCCL's watchdog retires finished work a little late; gloo never updates `state`.
        is_over = entry["retired"] or entry["state"] == "completed"
        if group.startswith("nccl") and (is_over or blocking_wait):
            over[group] = max(over.get(group, -1), number if is_over else number - 1)
    collectives: dict[tuple[str, int], Collective] = {}
    for entry in entries:
        group, number = _key(entry)
        operation = entry["profiling_name"].partition(":")[2]
        if operation in _EQUAL_SIZES:
            operation += f" of {sum(math.prod(shape) for shape in entry['input_sizes'])} element(s)"
        pending = not entry["retired"] and number > over.get(group, -1)
        # The operations that NCCL coalesces into one share a number; the first stands for them all.
        collectives.setdefault((group, number), Collective(group, number, operation, pending))
    ordered = list(collectives.values())
    first_pending = next((index for index, collective in enumerate(ordered) if collective.pending), len(ordered))
    return ordered[max(0, first_pending - _TAIL) : first_pending + _TAIL]


def lines_of(waiting: Collective | None, live: list[Line]) -> list[Line]:
    """Returns the calls that started a collective.

    One of NCCL's returns at once, and its rank blocks somewhere later.
    """
    if waiting is None or not waiting.is_nccl:
        return live
    entries = [entry for entry in _entries({}, frames=True) if _key(entry) == (waiting.group, waiting.number)]
    lines = recorded(entries[-1].get("frames", ())) if entries else live
    if not lines:  # Only autograd's thread, where DDP averages the gradients, has no frames.
        return recorded([{"filename": "<frozen autograd>", "name": "backward", "line": 0}])
    # Live frames also tell the name of a metric.
    return (
        live if [(line.file, line.number) for line in lines] == [(line.file, line.number) for line in live] else lines
    )


def describe_failed_call(before: Mapping[bool, int]) -> str:
    """Describes the first pending NCCL collective and the code that started it."""
    waiting = next((call for call in recent_collectives(before) if call.pending and call.is_nccl), None)
    return str(Whereabouts(describe_code(lines_of(waiting, [])), waiting)) if waiting else ""


def signal_in(lines: Sequence[Line]) -> str:
    """Returns the name of the signal whose handler these calls are in, or an empty string."""
    given = [line.frame.f_locals.get("signum") for line in lines if line.function in _KNOWN_HANDLERS]
    numbers = [number for number in [*given, *handled_signals(lines)] if number in set(signal.Signals)]
    known = [_KNOWN_HANDLERS[line.function] for line in lines if line.function in _KNOWN_HANDLERS]
    return signal.Signals(numbers[0]).name if numbers else next(iter(known), "")


def describe_code(lines: Sequence[Line]) -> str:
    """Describes calls in words, such as "for the metric 'loss' in self.log, at train.py:41 in training_step"."""
    own = user_line(lines)
    inner = lines[: lines.index(own)] if own else lines
    known = [_KNOWN_FUNCTIONS[line.function] for line in inner if line.function in _KNOWN_FUNCTIONS]
    metric = next(filter(None, (_metric_in(line.frame) for line in inner)), None)
    words = [metric and f"for the metric {metric!r}", known and f"in {known[-1]}", own and f"at {own}"]
    return " ".join(word for word in words if isinstance(word, str))


def _metric_in(frame: FrameType) -> str | None:
    """Returns the name of the logged metric that a frame is reducing.

    Reading a frame's locals keeps them alive, so only the few frames that can hold a metric are read.
    """
    if not frame.f_globals.get("__name__", "").endswith("logger_connector.result"):
        return None
    return getattr(getattr(frame.f_locals.get("self"), "meta", None), "name", None)


def sizes_sent(since: int, integers: bool = True) -> set[int]:
    """Returns the element counts of the tensors in the user's own collectives.

    It looks as far back as the flight recorder goes. Reading that takes tens of ms.

    Args:
        since: What ``operations_started`` gave at the time from which they count.
        integers: Whether tensors such as labels count. Bytes always do, since they may be pickled weights.
    """
    entries = [entry for nccl in {False, uses_nccl()} for entry in torch_internals.flight_recorder(nccl, frames=True)]
    entries.sort(key=lambda entry: entry["time_created_ns"], reverse=True)
    return {
        math.prod(shape)
        for entry in entries[: max(operations_started() - since, 0)]
        # Only autograd's thread, where DDP averages the gradients on a GPU, has no frames.
        if entry.get("frames") and _NOT_OWN.isdisjoint(frame["name"] for frame in entry["frames"])
        for shape, dtype in zip(entry["input_sizes"], entry["input_dtypes"], strict=False)
        if integers or dtype not in ("Long", "Int", "Short", "Bool")
    }
