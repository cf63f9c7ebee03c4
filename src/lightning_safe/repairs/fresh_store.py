import os
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from lightning_safe.core import scoped
from lightning_safe.core.facts import BuiltinRun
from lightning_safe.distributed.process_group import PREFIX
from lightning_safe.distributed.store import Peers
from lightning_safe.host.run import Repair, TrainerRun

_USED = f"{PREFIX}/used"


class FreshStore(Repair):
    """Gives each of torchrun's attempts its own keys in the agent's store, which keeps the dead ranks' addresses."""

    name = "fresh-store"
    needs = (TrainerRun,)
    _store: Any = None

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return run.world_size > 1 and run.device.type != "xla"

    def before_rendezvous(self) -> None:
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            self.patches.enter(scoped.wrapped(dist.distributed_c10d, "rendezvous", self._meet))

    def after_rendezvous(self) -> None:
        self.patches.remove()

    def before_setup(self) -> None:
        """Marks the store as used. All ranks have passed a barrier, so none of this attempt will still look."""
        if self._store is not None and self.run.local_rank == 0:
            self._store.set(_USED, "yes")
        self._store = None

    def on_failure(self) -> None:
        self.before_setup()

    def _meet(self, proceed: Callable[..., Iterator[Any]], *args: Any, **kwargs: Any) -> Iterator[Any]:
        for self._store, rank, world_size in proceed(*args, **kwargs):
            name = self.guarded(self._new_prefix, rank, world_size)
            yield dist.PrefixStore(name, self._store) if name else self._store, rank, world_size

    def _new_prefix(self, rank: int, world_size: int) -> str | None:
        """Returns one name on all ranks. If some rank does not take part in time, all get ``None``."""
        if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0" and not self._store.check([_USED]):
            return None
        peers = Peers(dist.PrefixStore(f"{PREFIX}/attempts", self._store), rank, world_size)
        return name if (name := peers.draw_name()) and peers.vote(name, 0, 0) else None
