"""Records what the script has chosen for a run, so that a resume can tell when it has chosen otherwise."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import Subset, SubsetRandomSampler, TensorDataset

from lightning_safe.checkpoints.resume import loaders
from lightning_safe.checkpoints.resume.attributes import Attributes, digest
from lightning_safe.core import rng, torch_internals
from lightning_safe.core.tensors import reading
from lightning_safe.core.usercode import inherits
from lightning_safe.findings import listed
from lightning_safe.host import loop_internals


class Seeds:
    """Records the seeds that a run's generators were seen with. A run may change them as it goes."""

    def __init__(self) -> None:
        self._first: dict[str, int | None] = {}
        self._latest: dict[str, tuple[int, int | None]] = {}
        self._at_start: int | None = None

    def note(self, found: Mapping[str, Any]) -> None:
        for name, generator in found.items():
            if self._latest.get(name, (0,))[0] != id(generator):
                self._latest[name] = id(generator), rng.chosen_seed(generator)
                self._first.setdefault(name, self._latest[name][1])

    def note_start(self) -> None:
        """Notes torch's seed after ``on_train_start``, where many scripts set it."""
        self._at_start = rng.chosen_seed(torch.default_generator)

    def record(self) -> dict[str, list[int | None]]:
        seeds = {name: [seed, self._latest[name][1]] for name, seed in self._first.items()}
        seeds["torch"] += [self._at_start, rng.chosen_seed(torch.default_generator)]
        return seeds

    def changed(self, recorded: Mapping[str, list[int | None]]) -> set[str]:
        """Returns the generators to which this run has given a seed that the recorded run never had."""
        now = [*self._first.items(), ("torch", self._at_start)]
        chosen = ((name, seed) for name, seed in now if seed not in (None, rng.UNKNOWN) and name in recorded)
        return {name for name, seed in chosen if {seed, rng.UNKNOWN}.isdisjoint(recorded[name])}


def sizes(trainer: Trainer) -> dict[str, Any]:
    training = loop_internals.training_loaders(trainer)
    return {"batch size": list(map(loaders.batch_size, training)), "number of batches": [trainer.num_training_batches]}


def other_data(state: Mapping[str, Any], sizes_now: Mapping[str, Any], split_now: int | None) -> Iterator[str]:
    """Yields how the sizes or the samples of the training data differ from the saved run's."""

    def shown(values: list[Any]) -> str:
        return " and ".join("unknown" if value in (None, float("inf")) else str(value) for value in values)

    if name := next((name for name, now in sizes_now.items() if state["sizes"][name] != now), None):
        yield f"the {name} was {shown(state['sizes'][name])}, and is now {shown(sizes_now[name])}"
    if None not in (state["split"], split_now) and state["split"] != split_now:
        yield (
            "the training set holds other samples than before. If it comes from a split with no seed, the "
            "validation now sees samples that were trained on"
        )


def split(attributes: Attributes) -> int | None:
    """Returns a checksum of which samples are trained on, in any order, as far as torch's own classes show that."""
    parts: list[object] = []
    for path, holder in attributes.holders():
        if isinstance(holder, Subset | SubsetRandomSampler) and not path.startswith("validation"):
            indices: Any = holder.indices.tolist() if hasattr(holder.indices, "tolist") else holder.indices
            if isinstance(indices, list | tuple) and indices and type(indices[0]) is int:
                parts.append((len(indices), sum(indices)))
        elif isinstance(holder, TensorDataset) and path.startswith("loaders") and holder.tensors[0].is_cpu:
            parts.append(digest(holder.tensors[0]))
    return loaders.checksum(parts or None)


def learning_rates(trainer: Trainer, key: str = "lr") -> list[float]:
    """Returns each group's learning rate. The key ``initial_lr`` gives it without the schedulers' factors."""
    rates = (group.get(key, group.get("lr")) for optimizer in trainer.optimizers for group in optimizer.param_groups)
    with reading():
        return [float(rate) for rate in rates if isinstance(rate, int | float | Tensor)]


def overruled_rates(state: Mapping[str, Any], configured: list[float], now: list[float]) -> Iterator[str]:
    """Yields a note if the checkpoint's learning rate has replaced a new one from the script.

    There is none if the script has set the rates again after the load.
    """
    rates = zip(state["configured rates"], configured, now, strict=False)
    if now == state["rates"] and (other := [(new, used) for old, new, used in rates if new not in (old, used)]):
        yield (
            f"the script sets the learning rate {other[0][0]:g}, but the checkpoint's {other[0][1]:g} is used: "
            "set it in on_train_start to change it"
        )


def versions(model: LightningModule) -> dict[str, int]:
    """Returns how often each parameter that is trained has been written."""
    trained = ((name, p) for name, p in model.named_parameters() if p.requires_grad and not nn.parameter.is_lazy(p))
    return {name: torch_internals.version_of(parameter) for name, parameter in trained}


def unloaded(before: Mapping[str, int], after: Mapping[str, int], in_file: Mapping[str, Any]) -> Iterator[str]:
    """Yields a note if there are trained parameters that the checkpoint lacks and that nothing else has set."""
    if names := [name for name in before if name not in in_file and before[name] == after.get(name)]:
        yield f"the checkpoint does not hold {listed(names, 3)}, so that is trained from its initial values"


def has_stopped_early(trainer: Trainer) -> bool:
    return any(
        c.stopped_epoch or c.wait_count >= max(1, c.patience) or getattr(c, "stopping_reason_message", None)
        for c in _stoppers(trainer)
    )


def patience_used(trainer: Trainer) -> list[Any]:
    """Returns what each EarlyStopping has counted. It counts the end of an epoch that was cut short too."""
    return [(c.state_key, c.wait_count, torch.as_tensor(c.best_score)) for c in _stoppers(trainer)]


def set_patience_used(trainer: Trainer, used: list[Any]) -> None:
    for callback in _stoppers(trainer):
        for key, count, best in used:
            if key == callback.state_key:
                callback.wait_count, callback.best_score = count, best


def _stoppers(trainer: Trainer) -> list[Any]:
    return [callback for callback in trainer.callbacks if inherits(callback, "EarlyStopping")]  # type: ignore[attr-defined]


def has_cudnn_dropout(trainer: Trainer) -> bool:
    """Tells whether cuDNN runs dropout between an RNN's layers. torch cannot save that dropout's random state."""
    if trainer.strategy.root_device.type != "cuda" or not torch.backends.cudnn.enabled:
        return False
    layers = (layer for layer in trainer.lightning_module.modules() if isinstance(layer, nn.RNNBase))
    return any(layer.training and layer.dropout and layer.num_layers > 1 for layer in layers)
