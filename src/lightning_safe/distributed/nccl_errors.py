"""Keeps torch's NCCL watchdog from aborting the process at a CUDA error, and does the rest of that job for it.

Its switch covers every error, so a collective that times out or fails would no longer end the process either.
"""

import os
import weakref
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from time import monotonic

from lightning_safe.core import scoped, torch_internals
from lightning_safe.core.builtin import BuiltinCheck
from lightning_safe.core.facts import BuiltinRun, RankFacts
from lightning_safe.distributed import flight_recorder, hang_findings, process_group, timeouts
from lightning_safe.distributed.children import Children, exit_with
from lightning_safe.distributed.process_group import GroupState
from lightning_safe.distributed.store import Ending

_NAME = "nccl-errors"
_RETHROW = "TORCH_NCCL_RETHROW_CUDA_ERRORS"
_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"


@contextmanager
def taking_over(rank: int, children: Children | None) -> Iterator[None]:
    """Handles NCCL's errors in torch's place, for the groups made in the block: the default one, and a mesh's."""
    stop = process_group.repeat(_NAME, _watch(None, None, rank, children))  # The block may make collectives too.
    try:
        with scoped.variables(_switches()):  # A group reads this when it is made.
            yield
    finally:
        stop()
        if process_group.is_initialised() and (state := process_group.current()).uses_nccl and _should_end():
            changed = weakref.WeakSet(torch_internals.process_groups())
            state.start_thread(_NAME, _watch(state, changed, rank, children))


def _switches() -> dict[str, str]:
    """Returns the variables that keep torch from aborting at a CUDA error.

    torch's new backend has no switch for CUDA errors, so it is told to leave the process alive at any error.
    """
    return {_HANDLING: "0"} if torch_internals.has_new_nccl() and _should_end() else {_RETHROW: "0"}


def _should_end() -> bool:
    """Returns false if the user has asked torch to leave the process alive."""
    variables = scoped.users_variables()
    handling = variables.get(_HANDLING, variables.get("NCCL_ASYNC_ERROR_HANDLING", ""))
    return handling.strip() not in ("0", "2")


def _watch(
    state: GroupState | None, changed: Container[object] | None, rank: int, children: Children | None
) -> Callable[[], None]:
    """Returns a tick that ends the process at a timeout or a failure, exactly where torch would have.

    torch's watchdog still notes each of them.
    """
    since = None

    def tick() -> None:
        nonlocal since
        groups = [group for group in torch_internals.process_groups() if changed is None or group in changed]
        errors = set(map(torch_internals.nccl_error, groups)) & {"TIMEOUT", "COMM_ERROR"}
        if not errors or (state.aborted is not None if state else not _should_end()):
            return
        if since is None:
            since = monotonic()
        elif monotonic() - since > timeouts.NCCL_GRACE:
            place = flight_recorder.describe_failed_call(state.recorded_before if state else {})
            finding = hang_findings.collective_failed(rank, place, timed_out="TIMEOUT" in errors)
            if state:
                state.post(Ending((finding,)), for_good=True)
            exit_with([finding], children)

    return tick


class NCCLErrors(BuiltinCheck):
    """Lets a CUDA error reach you under NCCL, where torch would abort the process. Enforces the group's timeout."""

    name = "nccl-errors"
    needs = (RankFacts, *torch_internals.STORE_NAMES, *torch_internals.COLLECTIVE_NAMES)

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        # With the variable set, the user has chosen what torch's watchdog does at a CUDA error.
        return run.device.type == "cuda" and run.makes_group and _RETHROW not in os.environ

    def before_rendezvous(self) -> None:
        self.patches.enter(taking_over(self.run.rank, self.run.children))

    def after_rendezvous(self) -> None:
        self.patches.remove()
