"""Holds one rank's state from a checkpoint, with what the parts of a resume share."""

from typing import Any

from lightning_safe.checkpoints.resume import stored
from lightning_safe.checkpoints.resume.recorder import Phase, Recorder
from lightning_safe.checkpoints.resume.unsaved import Losses
from lightning_safe.core import rng
from lightning_safe.findings import listed


class SavedRun:
    """Gives, by key, what `Recorder.state` recorded. Create it once Lightning has restored its own state.

    Attributes:
        differences: Why the run will not be the uninterrupted one's equal. Whoever reports one takes it out.
        reseeded: The generators to which the script has given another seed.
        stock_goes_on: Stock Lightning would count the saved epoch as unfinished, and load the loaders' states.
        has_lost_gradients: It was saved inside a step or an accumulation.
        is_old: It is of format 1.
    """

    def __init__(self, recorder: Recorder, state: dict[str, Any], world_size: int, differences: list[str]) -> None:
        self._recorder, self.state, self.differences = recorder, state, differences
        trainer = recorder.trainer
        self.phase, self.is_old = Phase(state["phase"]), "format 1" in state
        self.is_mid_epoch = self.phase not in (Phase.EPOCH_END, Phase.BETWEEN_EPOCHS)
        self.has_lost_gradients = self.is_mid_epoch and (self.phase is Phase.IN_STEP or state["accumulating"])
        self.had_last_batch = trainer.fit_loop.epoch_loop.batch_progress.is_last_batch and not self.has_lost_gradients
        self.stock_goes_on = trainer.fit_loop.restarting
        self.has_same_ranks = world_size == trainer.world_size
        self.losses = Losses(recorder.changes, state["unsaved"])
        self.reseeded: set[str] = set()
        differences += state["notes"]
        if not self.has_same_ranks:
            differences.append(f"it was saved by {world_size} rank(s), and this run has {trainer.world_size}")

    def __getitem__(self, name: str) -> Any:
        return self.state[name]

    def loader_states(self) -> list[Any] | None:
        """Returns this rank's own loader states. Lightning's part has those of the rank that wrote the file."""
        return stored.unpack(self["loaders"]) if self.state.get("loaders") else None

    def batches_ahead(self) -> list[Any]:
        """Returns the batches that Lightning had fetched ahead. Only format 1 kept them."""
        return self.state.get("ahead") or []

    def restore_random(self, snapshot: rng.Snapshot) -> None:
        """Restores the generators, except those that the script has given a new seed.

        A new seed for torch stands for all. With another number of ranks none is restored, so that no two ranks get one
        state.
        """
        if "torch" in self.reseeded or not self.has_same_ranks:
            return
        wanted = {name: value for name, value in snapshot.items() if name not in self.reseeded}
        if self.state.get("borrowed"):  # This rank's own was lost. Another's is its equal only by the same seed.
            wanted = {name: value for name, value in wanted.items() if self._has_same_seed(name)}
        if refused := rng.restore(wanted, self._recorder.generators):
            self.differences.append(f"the generator {listed(refused, 3)} is of another kind now, and starts anew")

    def _has_same_seed(self, name: str) -> bool:
        """Asks NumPy's seed for Python's, and torch's for the device's, since those cannot be read."""
        witness = {"python": "numpy", self._recorder.trainer.strategy.root_device.type: "torch"}.get(name, name)
        return witness not in self.reseeded and self["seeds"].get(witness, [None])[0] not in (None, rng.UNKNOWN)
