"""Brings each rank's resume state to rank 0 through the store, since a save must make no further collective."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pytorch_lightning import Trainer

from lightning_safe.checkpoints.resume import stored
from lightning_safe.core.frames import stack
from lightning_safe.core.patches import Patches
from lightning_safe.distributed.connection import StoreLost
from lightning_safe.distributed.process_group import GroupState
from lightning_safe.distributed.store import Peers
from lightning_safe.host import loop_internals

# A checkpoint callback saves on every rank, and all are about to wait for rank 0.
WAIT_SECONDS = 10.0
# A script may save on rank 0 while the others wait in a barrier of their own.
_WAIT_FOR_SCRIPT_SECONDS = 3.0
_MOST_LOADER_BYTES = 4 * 2**20  # The store refuses a value of 8 MiB.


class Exchange:
    """Adds our key to the checkpoints of one run, on one rank."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._saves: Counter[int] = Counter()
        self._was_alone = self._has_loader_states = False

    def attach(self, trainer: Trainer, patches: Patches, add: Callable[[dict[str, Any]], None]) -> None:
        """Has ``add`` called for each full checkpoint before the user's hooks, which so have the last word."""
        patches.before(trainer.precision_plugin, "on_save_checkpoint", add, with_arguments=True)
        patches.around(loop_internals.checkpoint_connector(trainer), "dump_checkpoint", self._dump)

    def add(self, checkpoint: dict[str, Any], state: dict[str, Any], trainer: Trainer, peers: Peers | None) -> None:
        """Puts the resume state into a checkpoint. It is complete only on rank 0, which alone writes the file."""
        if peers is None or peers.world_size == 1:
            checkpoint[stored.KEY] = stored.entry(trainer, [stored.pack(state)])
            return
        self._has_loader_states = bool(loop_internals.loader_states_in(checkpoint))
        if peers.rank:  # Lightning saves the state of rank 0's loaders.
            state = state | {"loaders": packed_loader_states(trainer, checkpoint)}
        callers = [line for line in stack() if line.function.endswith("save_checkpoint")]
        # Trainer.save_checkpoint ends in a barrier. Any other call may be this rank's alone.
        is_collective = any(line.function == "save_checkpoint" for line in callers)
        is_scripts = not any(line.function == "_save_checkpoint" for line in callers) and not peers.signal
        states = self._gather(peers, state, trainer.global_step, is_scripts) if is_collective else []
        problem = "" if states else "not every rank took part in the save, or they were at different batches"
        checkpoint[stored.KEY] = stored.entry(trainer, states, problem)

    def _dump(self, proceed: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Builds the checkpoint, and drops the other ranks' loader states if the script has taken out rank 0's."""
        checkpoint = proceed(*args, **kwargs)
        entry = checkpoint.get(stored.KEY) if self._has_loader_states else None
        if entry and not loop_internals.loader_states_in(checkpoint):
            states = [
                stored.pack(stored.state_of(entry, rank) | {"loaders": None}) for rank in range(len(entry["sizes"]))
            ]
            entry |= stored.packed(states)
        return checkpoint

    def _gather(self, peers: Peers, state: dict[str, Any], step: int, is_scripts: bool) -> list[bytes]:
        """Sends this rank's state to rank 0. There it returns all states, if all came in time from the same batch."""
        self._saves[step] += 1
        store, count = peers.store, f"resume/{peers.run}/{self._name}/{step}/{self._saves[step]}"
        label, packed = f"{count}/{state['epoch']}/{state['batches']}\n".encode(), stored.pack(state)
        if peers.rank:
            store.set(f"resume/state/{peers.rank}", label + packed)  # type: ignore[arg-type]
            store.add(count, 1)
            return []
        seconds = WAIT_SECONDS if not is_scripts else 0.01 if self._was_alone else _WAIT_FOR_SCRIPT_SECONDS
        self._was_alone = not peers.wait(lambda: store.add(count, 0) >= peers.world_size - 1, seconds)
        store.delete_key(count)
        if self._was_alone:
            return []
        others = store.multi_get([f"resume/state/{rank}" for rank in range(1, peers.world_size)])  # type: ignore[union-attr]
        if not all(other.startswith(label) for other in others):
            return []
        return [packed, *(other[len(label) :] for other in others)]


def packed_loader_states(trainer: Trainer, checkpoint: dict[str, Any] | None = None) -> bytes | None:
    """Packs the loaders' states that a checkpoint holds, or else those that they have now."""
    try:
        now = {"loops": {"fit_loop": trainer.fit_loop.state_dict()}} if checkpoint is None else checkpoint
        packed = stored.pack(loop_internals.loader_states_in(now))
    except Exception:  # The resume says so.
        return None
    return packed if len(packed) <= _MOST_LOADER_BYTES else None


@dataclass
class LastRun:
    """Remembers where a fit ended, for a checkpoint that the script or ``on_exception`` saves after it."""

    counters: list[int]
    state: dict[str, Any]
    group: GroupState | None
    run: int
    exchange: Exchange = field(default_factory=lambda: Exchange("after"))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def add_to(self, checkpoint: dict[str, Any], trainer: Trainer) -> None:
        """Adds the last run's state to a checkpoint that has none, if the Trainer has not moved on since."""
        if stored.KEY not in checkpoint and self.counters == stored.counters(trainer):
            with suppress(StoreLost):
                peers = self.group.connect(self.run) if self.group else None
                self.exchange.add(checkpoint, self.state, trainer, peers)
