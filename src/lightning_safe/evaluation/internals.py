"""Reads and sets the private parts of Lightning's evaluation loops, and of the metrics that they update."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import Tensor
from torch.nn import Module
from torch.utils.data import DataLoader
from torchmetrics import Metric

from lightning_safe.checkpoints.signals.signal_internals import EVALUATED_LOADER, EVALUATION_STEP
from lightning_safe.core import tensors
from lightning_safe.core.frames import is_framework
from lightning_safe.core.private import Private
from lightning_safe.core.scoped import silenced_warnings
from lightning_safe.evaluation.totals import Logged
from lightning_safe.host.loop_internals import EVALUATION_END

# Methods that are hooked.
STEP, LOADER_END, END = EVALUATION_STEP, EVALUATED_LOADER, EVALUATION_END
STEP_ARGUMENTS = "_build_step_args_from_hook_kwargs"
RESULT_NAMES = (
    Private(".loops.evaluation_loop", f"_results {STEP} {LOADER_END} {END}"),
    Private(".loops.training_epoch_loop", "_results"),
    Private("torchmetrics.metric", "_computed _defaults _forward_cache _reductions"),
)
EXACT_NAMES = (
    *RESULT_NAMES,
    Private(".loops.evaluation_loop", "_logged_outputs _max_batches _seen_batches_per_dataloader _is_sequential"),
    Private(".loops.evaluation_loop", "_combined_loader _data_fetcher"),
    Private(".trainer.trainer", "_data_connector _logger_connector"),
    Private(".trainer.connectors.data_connector", "_resolve_sampler"),
    Private(".trainer.connectors.logger_connector.logger_connector", "_callback_metrics _logged_metrics"),
    Private(".trainer.connectors.logger_connector.result", "_forked_name"),
    Private("lightning_fabric.utilities.distributed", "_sampler"),
    Private("torch.utils.data.dataloader", "_iterator"),
    Private("torch.nn.modules.module", "_forward_hooks _forward_pre_hooks"),
)
CHOICE_NAMES = (Private(".callbacks.model_checkpoint", "_every_n_train_steps"),)
PREDICTION_NAMES = (
    Private(".loops.prediction_loop", f"_combined_loader _predictions _return_predictions {STEP_ARGUMENTS}"),
    Private(".overrides.distributed", "_batch_sampler"),
    Private(".trainer.trainer", "_accelerator_connector"),
)
# Their lists have one tensor for each batch or image, and an empty tensor adds nothing.
_TAKE_EMPTY_PARTS = ("torchmetrics.detection.", "torchmetrics.image.", "torchmetrics.retrieval.")


def sampler_choice(trainer: Trainer) -> tuple[object, str]:
    """Returns the owner and the name of the method that advises evaluating on one device."""
    return trainer._data_connector, "_resolve_sampler"


def loaders_in_turn(loop: Any) -> list[Any]:
    """Returns the loop's loaders, unless it joins their batches."""
    return list(loop._combined_loader.flattened) if loop._is_sequential else []


def batch_counts(loop: Any) -> list[float]:
    return loop._max_batches  # type: ignore[no-any-return]


def fetches_ahead(loop: Any) -> bool:
    return loop._data_fetcher.length is None


def is_usual(sampler: object) -> bool:
    """Tells whether it is torch's DistributedSampler, or Lightning's, which divides a sampler of the user's."""
    cls = type(sampler)
    return cls.__name__ in ("DistributedSampler", "DistributedSamplerWrapper") and is_framework(cls.__module__)


def one_shot_copy(loader: DataLoader[Any]) -> DataLoader[Any]:
    vars(loader := copy.copy(loader)).update(_iterator=None, persistent_workers=False)
    return loader


def items_of(loop: Any) -> dict[str, Any]:
    """Returns, by key, what has been logged for the whole of the loop's present epoch."""
    return {key: item for key, item in loop._results.items() if item.meta.on_epoch and not item.has_reset}


def is_from_step(item: Any) -> bool:
    return "_step" in item.meta.fx or "_batch_" in item.meta.fx


def is_of_all_ranks(item: Any) -> bool:
    """Tells whether a plain number was logged that is not said to be of one rank, or of a group of them."""
    sync = item.meta.sync
    return item.is_tensor and tensors.is_dense(item.value) and not sync.rank_zero_only and sync.group is None


def logged_in_steps(loop: Any) -> dict[str, Logged]:
    """Returns what the steps of the loader that has just ended have logged."""
    results, logged = loop._results, {}
    for key, item in results.valid_items():
        if (meta := item.meta).on_epoch and is_from_step(item) and is_of_all_ranks(item) and not meta.enable_graph:
            value, count = tensors.numbers([item.value, getattr(item, "cumulated_batch_size", torch.tensor(0))])
            names = results._forked_name(item, False)
            logged[key] = Logged(meta.reduce_fx.__name__, value, count, bool(meta.sync.should), names, meta.logger)
    return logged


def set_value(loop: Any, key: str, value: float) -> None:
    """Gives a logged value its result, which Lightning then does not reduce."""
    loop._results[key]._computed = loop._results[key].value.new_tensor(value)


def add_value(loop: Any, logged: Logged, value: Tensor) -> None:
    """Adds to a loader's results a value that only other ranks' batches have logged."""
    connector = loop.trainer._logger_connector
    connector._callback_metrics.update(dict.fromkeys(logged.names, value))
    for values in (connector._logged_metrics, loop._logged_outputs[-1]) if logged.is_for_logger else ():
        values[logged.names[-1]] = value


def results_of(loop: Any) -> Any:
    return loop._results


def callback_values(trainer: Trainer) -> dict[str, Any]:
    """Unlike ``trainer.callback_metrics``, this computes nothing."""
    return trainer._logger_connector._callback_metrics


def save_intervals(saver: Any) -> tuple[int, int]:
    return saver._every_n_train_steps, saver.every_n_epochs or 0


def has_result(metric: Metric) -> bool:
    """Tells whether it has been computed since its last update."""
    return metric._computed is not None


def state_of(metric: Metric) -> dict[str, Any]:
    return {name: _copy(state) for name, state in metric.metric_state.items()}


def result_since(metric: Metric, before: dict[str, Any]) -> Any:
    """Computes a copy of the metric on this rank alone, without the sums and lists that it had before."""
    (part := copy.copy(metric)).distributed_available_fn, part._computed = bool, None
    for name, state in state_of(metric).items():
        is_sum = type(state) is not list and _reduction(metric, name) == "sum"
        setattr(part, name, state[len(before[name]) :] if type(state) is list else state - before[name] * is_sum)
    with silenced_warnings():
        return part.compute()


def latest_result(metric: Metric) -> Any:
    """Returns what the metric has last returned for a batch."""
    return metric._forward_cache


def forward_hooks(model: Module) -> list[Any]:
    layers = list(model.modules())
    return [hook for layer in layers for hook in (*layer._forward_pre_hooks.values(), *layer._forward_hooks.values())]


def list_states(metrics: Iterable[Metric]) -> Iterator[tuple[str, Metric, str]]:
    """Yields each state that is a list: a name that is the same on all ranks, the metric and its own name for it."""
    for number, metric in enumerate(metrics):
        names = (name for name, state in metric.metric_state.items() if type(state) is list)
        yield from ((f"{number} {type(metric).__name__}.{name}", metric, name) for name in names)


def list_lengths(metrics: Iterable[Metric]) -> dict[str, tuple[int, str, list[int]]]:
    """Returns for each list how many parts torchmetrics will gather, and their type and shape."""
    return {
        key: (1 if _reduction(metric, name) == "cat" else len(parts), str(parts[0].dtype), [*parts[0].shape[1:]])
        for key, metric, name in list_states(metrics)
        if (parts := getattr(metric, name)) and isinstance(parts[0], Tensor)
    }


def pad_lists(metrics: Iterable[Metric], lengths: dict[str, Any]) -> None:
    """Adds empty tensors. torchmetrics gathers a list part by part, and takes an empty list for one of floats."""
    for key, metric, name in list_states(metrics):
        (count, dtype, shape), parts = lengths.get(key, (0, "", ())), getattr(metric, name)
        for _ in range(len(parts), count):
            device = "cpu" if metric.compute_on_cpu else metric.device
            parts.append(torch.empty(0, *shape, dtype=getattr(torch, dtype.removeprefix("torch.")), device=device))


def needs_equal_shares(metric: Metric) -> bool:
    """Tells whether a metric's ranks must make the same updates, or its own gathering would be wrong or hang."""
    is_known = any(cls.__module__.startswith(_TAKE_EMPTY_PARTS) for cls in type(metric).__mro__)
    takes_empty = is_known and "segm" not in getattr(metric, "iou_type", ())
    states = ((_reduction(metric, name), type(state) is list) for name, state in metric.metric_state.items())
    return any(how == "mean" or (is_list and how != "cat" and not takes_empty) for how, is_list in states)


def _reduction(metric: Metric, state: str) -> str:
    return getattr(metric._reductions[state], "__name__", "").removeprefix("dim_zero_")


class Tally:
    """Remembers what has been logged, and the states of some metrics, so that the next step can be taken back."""

    def __init__(self, loop: Any, metrics: Iterable[Metric]) -> None:
        self._loop = loop
        self._progress, self._seen = loop.batch_progress.state_dict(), dict(loop._seen_batches_per_dataloader)
        self._logged = {key: item.metric_state for key, item in items_of(loop).items() if item.is_tensor}
        self._states = [(metric, state_of(metric)) for metric in metrics]

    def rewind(self) -> None:
        """Puts the loop's counts of batches back, for a step that is made again."""
        self._loop.batch_progress.load_state_dict(self._progress)
        self._loop._seen_batches_per_dataloader = defaultdict(int, self._seen)

    def take_back(self) -> None:
        """Leaves the counts of updates, so that all ranks still agree on which metrics have a value."""
        for item, logged in self._items():
            vars(item).update(logged)
        for metric, states in self._states:
            metric._computed = None
            for name, before in states.items():
                now = getattr(metric, name)
                if isinstance(before, Tensor) and isinstance(now, Tensor):  # It is gathered beside updated ones.
                    before = before.to(now)
                    is_joined = _reduction(metric, name) == "cat" and before.dim() == now.dim()
                    if before.shape != now.shape and before.numel() <= 1 and not is_joined:
                        before = before.expand_as(now) if before.numel() else now[:0]
                setattr(metric, name, _copy(before))

    def weigh(self, counted: int, size: int) -> None:
        """Gives the step less weight in each mean, unless the program has chosen its weight."""
        for item, before in self._items():
            if item.meta.is_mean_reduction and item.cumulated_batch_size - before["cumulated_batch_size"] == size:
                item.value = before["value"] + (item.value - before["value"]) * counted / size
                item.cumulated_batch_size = before["cumulated_batch_size"] + counted

    def _items(self) -> Iterator[tuple[Any, dict[str, Tensor]]]:
        for key, item in items_of(self._loop).items():
            if is_from_step(item) and is_of_all_ranks(item):
                before = self._logged.get(key) or item._defaults
                yield item, {name: state.to(getattr(item, name), copy=True) for name, state in before.items()}


def _copy(state: Any) -> Any:
    return state.clone() if isinstance(state, Tensor) else copy.copy(state)


def prediction_loaders(loop: Any) -> list[Any]:
    return list(loop._combined_loader.flattened) if loop._combined_loader is not None else []


def index_source(loader: DataLoader[Any]) -> tuple[Any, str]:
    """Returns the owner and the name of what gives a prediction's loader the indices of each batch."""
    if loader.batch_sampler is None:
        return loader, "sampler"
    is_wrapped = hasattr(loader.batch_sampler, "_batch_sampler")
    return (loader.batch_sampler, "_batch_sampler") if is_wrapped else (loader, "batch_sampler")


def keep_predictions(loop: Any) -> None:
    loop._return_predictions, loop._predictions = True, []


def take_predictions(loop: Any) -> list[list[Any]]:
    predictions, loop._predictions = loop._predictions, []
    return list(predictions)
