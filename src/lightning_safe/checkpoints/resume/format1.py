"""Reads a resume state of format 1 as one of the current format.

Format 1 has ``ranks``, a list with each rank's state. It recorded neither how the epoch began nor what the hooks and
steps had changed. So the guesses with which it was written still stand in for that evidence.
"""

import hashlib
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import Tensor

from lightning_safe.batches import fields
from lightning_safe.checkpoints.resume import loaders, settings, stored, writes
from lightning_safe.checkpoints.resume.unsaved import callbacks_by_path
from lightning_safe.core import rng
from lightning_safe.core.frames import definition
from lightning_safe.host import internals, loop_internals


def world_size(entry: dict[str, Any]) -> int:
    """Returns the number of ranks that saved, or 0 if their states do not belong together."""
    ranks = entry["ranks"]
    return 0 if None in ranks or len({(own["epoch"], own["batches"]) for own in ranks}) > 1 else len(ranks)


def state_of(entry: dict[str, Any], rank: int, trainer: Trainer) -> dict[str, Any]:
    """Returns one rank's state, converted to the current format."""
    old: dict[str, Any] = entry["ranks"][rank]
    callbacks = dict(enumerate(callbacks_by_path(trainer)))

    def renamed(snapshot: dict[str, Any]) -> dict[str, Any]:
        return {_path(name, callbacks): state for name, state in snapshot.items()}

    state = old | {name: renamed(old.get(name, {})) for name in ("random", "iter", "hooks")}
    seeds = [rng.seed_in(state[name]["torch"]) for name in ("random", "iter") if "torch" in state[name]]
    hooks = writes.user_hooks(trainer, "on_train_epoch_start")
    if (old["epoch"] or not state["iter"]) and _may_seed(trainer):  # The file may not show the script's first seed.
        seeds = []
    every = trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
    if state["hooks"] and 0 < every <= old["epoch"] - old["reloaded"]:  # It was recorded before this epoch's reload.
        state["reloaded"] = old["epoch"]
    return state | {
        "fetches": {done: renamed(snapshot) for done, snapshot in old.get("fetches", {}).items()},
        "load": state["hooks"],
        "sizes": {"batch size": old["sizes"]["batch size"], "number of batches": [old["limit"]]},
        "seeds": {"torch": seeds} if seeds else {},
        "next batch": old.get("next batch") or None,
        "loaders": stored.pack(old["loaders"]) if "loaders" in old else None,
        "notes": [f"its {name} could not be saved" for name in old["left out"] if name not in ("ahead", "loaders")],
        "restoring hooks": [label for label, owner in hooks.items() if _restores_itself(trainer, owner)],
        "unsaved": {"digests": {}, "harmless": [], "by steps": [], "trained": {}, "compiled": False},
        **{name: old.get(name, {}) for name in ("metrics", "logged", "latest")},
        **{name: [] for name in ("metrics left out", "writers", "rates", "configured rates", "patience used")},
        **dict.fromkeys(
            ["split", "indices", "ended", "stopped early", "by signal", "has other weights", "validation reloaded"]
        ),
        "all logged": True,
        "format 1": True,
    }


def begins_alike(state: dict[str, Any], trainer: Trainer) -> bool:
    """Guesses whether the data begins as it did, which is so if the sizes are the same.

    The exception is a script that may have brought a stream or a sampler of its own to its place.
    """

    def is_torchs(loader: Any) -> bool:
        if not loaders.is_map_style(loader):
            return isinstance(loader, Sequence)
        samplers = [loader.batch_sampler, getattr(loader.batch_sampler, "sampler", loader.sampler)]
        own = [loop_internals.unwrapped_sampler(sampler) for sampler in samplers if sampler is not None]
        return all(type(s).__module__.startswith("torch.") for s in own) and not loaders.is_stateful(loader.dataset)

    is_plain = all(map(is_torchs, loop_internals.training_loaders(trainer))) or not _script_restores(trainer)
    return is_plain and state["sizes"] == settings.sizes(trainer)


def _path(old: str, callbacks: dict[int, str]) -> str:
    root, _, rest = old.replace("model..", "model.").replace("._modules.", ".").partition(".")
    if root != "callbacks":
        return f"{root}.{rest}" if rest else root
    index, _, rest = rest.partition(".")
    return f"{callbacks.get(int(index))}.{rest}"


def _may_seed(trainer: Trainer) -> bool:
    """Tells whether a method of the model or a callback names a function that seeds torch."""
    owners = [trainer.lightning_module, *trainer.callbacks]  # type: ignore[attr-defined]
    lines = (definition(method) for owner in owners for base in type(owner).__mro__ for method in vars(base).values())
    return any({"manual_seed", "seed_everything"} & {*line.frame.f_code.co_names} for line in lines if line)


def _script_restores(trainer: Trainer) -> bool:
    datamodule = trainer.datamodule  # type: ignore[attr-defined]
    hooks = [trainer.lightning_module.on_load_checkpoint, *([datamodule.load_state_dict] if datamodule else ())]
    return not all(map(internals.is_stock, hooks))


def _restores_itself(trainer: Trainer, owner: Any) -> bool:
    if owner is trainer.lightning_module:
        return _script_restores(trainer)
    return not (internals.is_stock(owner.load_state_dict) and internals.is_stock(owner.on_load_checkpoint))


def fingerprint(batches: list[Any]) -> str:
    """Returns format 1's checksum of the batch that was fetched ahead."""
    digest = hashlib.blake2b(digest_size=8)
    for _, value in islice(fields(batches), 64):
        if type(value) is Tensor and value.is_cpu and value.layout is torch.strided and not value.is_nested:
            digest.update(repr(value.detach().flatten()[:4096].tolist()).encode())
    return digest.hexdigest()
