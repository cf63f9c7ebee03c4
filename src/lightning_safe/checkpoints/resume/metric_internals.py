"""Reads and sets what ``self.log`` and torchmetrics have accumulated. Neither has a public way to do so."""

import sys
from itertools import islice
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from lightning_safe.batches import map_tensors
from lightning_safe.core.private import Private

_OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx", "metric_attribute")
_SUMS = ("dim_zero_sum", "dim_zero_mean", "dim_zero_min", "dim_zero_max")
_LATEST = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
NAMES = (
    Private(".trainer.connectors.logger_connector.logger_connector", " ".join(_LATEST)),
    Private(".trainer.connectors.logger_connector.result", "_Metadata _Sync _ResultMetric"),
    Private(".loops.training_epoch_loop", "_results"),
    Private("torchmetrics.metric", "_defaults _reductions _update_count _computed"),
)
# These keep a save quick and small, whatever is logged.
_MOST_STATES, _MOST_STATE_BYTES, _MOST_SUMS, _MOST_LATEST = 128, 2**18, 64, 64


def training_results(trainer: Trainer) -> Any:
    return trainer.fit_loop.epoch_loop._results


def state_of(metric: Metric) -> dict[str, Any]:
    """Returns a copy of a metric's state. It stays on the metric's device, so this does not wait for a GPU."""
    values = {name: getattr(metric, name) for name in metric._defaults}
    copies = {name: v.detach().clone() if isinstance(v, Tensor) else list[Tensor]() for name, v in values.items()}
    return {"values": copies, "updates": metric._update_count}


def set_state(metric: Metric, state: dict[str, Any], device: torch.device | None = None) -> bool:
    """Gives a metric a saved state.

    Returns False if the metric is of another kind now. A scalar may have grown by broadcasting, and still fits.
    """
    values, defaults = state["values"], metric._defaults
    if values.keys() != defaults.keys() or any(
        isinstance(default, Tensor) and default.dim() and default.shape != getattr(values[name], "shape", None)
        for name, default in defaults.items()
    ):
        return False
    for name, value in values.items():
        setattr(metric, name, map_tensors(value, lambda tensor: tensor.to(device or metric.device, copy=True)))
    metric._update_count, metric._computed = state["updates"], None
    return True


def model_metrics(trainer: Trainer) -> dict[str, Metric]:
    """Returns the metrics of the model and of the callbacks, by path."""
    modules = list(trainer.lightning_module.named_modules())
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        for name, value in vars(callback).items():
            if isinstance(value, Metric | MetricCollection):
                modules += value.named_modules(prefix=f"{callback.state_key}.{name}")
    return {path: module for path, module in modules if isinstance(module, Metric)}


def states_of(metrics: dict[str, Metric], trainer: Trainer, epoch_is_over: bool) -> tuple[dict[str, Any], list[str]]:
    """Returns the states that may be saved, and the paths of the other metrics that have one.

    Lightning is about to reset those that were logged, if the epoch is over.
    """
    logged = {id(item.value) for item in training_results(trainer).values() if epoch_is_over and not item.is_tensor}
    states, left_out, count, size = {}, list[str](), 0, 0
    for path, metric in metrics.items():
        if not metric._update_count or id(metric) in logged:
            continue
        own = _bytes_of_sums(metric) if count + len(metric._defaults) <= _MOST_STATES else None
        if own is not None and size + own <= _MOST_STATE_BYTES:
            states[path], count, size = state_of(metric), count + len(metric._defaults), size + own
        elif len(left_out) < _MOST_STATES:
            left_out.append(path)
    return states, left_out


def _bytes_of_sums(metric: Metric) -> int | None:
    """Returns the size of a metric's state, or ``None`` if it keeps samples, labels or predictions.

    It would keep them in a list, or in a tensor that grows.
    """
    size = 0
    for name, default in metric._defaults.items():
        value = getattr(metric, name)
        if type(value) is list and not value:
            continue
        if type(value) is not Tensor or not isinstance(default, Tensor) or value.layout is not torch.strided:
            return None
        is_joined = getattr(metric._reductions[name], "__name__", "") not in _SUMS
        if is_joined and value.shape != default.shape and not (value.numel() == 1 == default.numel()):
            return None
        size += value.nbytes
    return size


def logged_values(trainer: Trainer) -> tuple[dict[str, Any], bool]:
    """Returns the logged values that are being summed over the training epoch, and whether that is all of them."""
    summed = (
        (key, item) for key, item in training_results(trainer).items() if item.meta.on_epoch and not item.has_reset
    )
    values = {
        key: {
            "options": {name: getattr(item.meta, name) for name in _OPTIONS},
            "reduction": item.meta.reduce_fx.__name__,
            "sync": [bool(item.meta.sync.should), bool(item.meta.sync.rank_zero_only)],
            "state": state_of(item) if item.is_tensor else None,
        }
        for key, item in islice(summed, _MOST_SUMS)
    }
    return values, next(summed, None) is None


def continue_sum(trainer: Trainer, key: str, saved: dict[str, Any]) -> None:
    """Gives a value that a step is logging the sum that it had at the save."""
    item = training_results(trainer)[key]
    if item.is_tensor and saved["state"] is not None:
        set_state(item, saved["state"], item.value.device)


def add_logged_value(trainer: Trainer, key: str, saved: dict[str, Any]) -> None:
    """Restores a logged value that no step of the resumed epoch has logged."""
    results, options = training_results(trainer), saved["options"]
    classes = sys.modules[type(results).__module__]
    metric = model_metrics(trainer).get(options["metric_attribute"])
    if saved["state"] is None and not any(part._update_count for part in _metrics_in(metric)):
        return
    meta = classes._Metadata(**options, reduce_fx=saved["reduction"])
    meta.sync = classes._Sync(trainer.strategy.reduce, *saved["sync"])
    item = results[key] = classes._ResultMetric(meta, saved["state"] is not None)
    if item.is_tensor:
        set_state(item, saved["state"], trainer.strategy.root_device)
    else:
        item.value, item._update_count = metric, 1


def _metrics_in(metric: Metric | None) -> list[Metric]:
    return [part for part in metric.modules() if isinstance(part, Metric)] if metric is not None else []


def monitors(trainer: Trainer) -> list[str]:
    """Returns the names of the logged values that callbacks and schedulers act on."""
    owners = [*trainer.callbacks, *trainer.lr_scheduler_configs]  # type: ignore[attr-defined]
    return [name for owner in owners if isinstance(name := vars(owner).get("monitor"), str)]


def has_monitored_values(trainer: Trainer, names: list[str]) -> bool:
    """Tells whether each name has been logged, or will be when Lightning computes the training epoch's values."""
    summed = {item.meta.forked_name(on_step=False) for item in training_results(trainer).values()}
    return set(names) <= {*summed, *trainer._logger_connector._callback_metrics, "epoch", "step"}


def latest_values(trainer: Trainer, epoch_is_over: bool) -> dict[str, dict[str, Any]]:
    """Returns the monitored values, and the first of the others.

    Unlike ``trainer.callback_metrics``, this computes nothing.
    """
    latest, monitored = {}, monitors(trainer)
    results = training_results(trainer).values() if epoch_is_over else ()
    # Until Lightning has computed this epoch's value, it has the epoch's before.
    stale = {r.meta.forked_name(False) for r in results if r.meta.on_epoch and not r.has_reset and r._computed is None}
    for kind in _LATEST:
        values = getattr(trainer._logger_connector, kind)
        names = [
            name for name in (*monitored, *islice(values, _MOST_LATEST)) if type(name) is str and name not in stale
        ]
        latest[kind] = {name: value for name in names if _is_number(value := values.get(name))}
    return latest


def _is_number(value: object) -> bool:
    return type(value) in (int, float) or (type(value) is Tensor and value.numel() == 1)


def set_latest_values(trainer: Trainer, values: dict[str, dict[str, Any]]) -> None:
    device = trainer.strategy.root_device
    for name in _LATEST:
        getattr(trainer._logger_connector, name).update(map_tensors(values.get(name, {}), lambda t: t.to(device)))
