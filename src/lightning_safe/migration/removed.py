"""Translates, drops with advice, or refuses each old argument that does not choose hardware."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from lightning_safe.core.usercode import inherits, items_of
from lightning_safe.migration.call import Call, NewCallback
from lightning_safe.migration.changes import replacement

# These had no effect on what was learned. Each has its old defaults, beside any value that is false.
_DROPPED: dict[str, tuple[Any, ...]] = {
    "auto_lr_find": (),
    "auto_scale_batch_size": (),
    "auto_select_gpus": (),
    "enable_pl_optimizer": (),
    "flush_logs_every_n_steps": (100,),
    "log_gpu_memory": (),
    "log_save_interval": (100,),
    "move_metrics_to_cpu": (),
    "print_nan_grads": (),
    "process_position": (),
    "track_grad_norm": (-1,),
}
# What two of those had the Tuner search for.
_SEARCHES = {"auto_lr_find": "learning rate", "auto_scale_batch_size": "batch size"}
# These changed training. Each has the value that changed nothing.
_REFUSED = {
    "automatic_optimization": True,
    "ipus": 0,
    "multiple_trainloader_mode": "max_size_cycle",
    "prepare_data_per_node": True,
    "stochastic_weight_avg": False,
    "truncated_bptt_steps": 0,
    "weights_save_path": "",
}


class _NewName(NamedTuple):
    """Describes an argument that has a new name.

    Attributes:
        modern: Today's name.
        defaults: Those that the old name had.
        beside: Those that today's name had in the versions that took both.
        convert: Gives today's value.
    """

    modern: str
    defaults: tuple[Any, ...] = ()
    beside: tuple[Any, ...] = ()
    convert: Callable[[Any], Any] = lambda value: value


_RENAMED = {
    "reload_dataloaders_every_epoch": _NewName(
        "reload_dataloaders_every_n_epochs", (False,), (0,), lambda value: int(bool(value))
    ),
    "replace_sampler_ddp": _NewName("use_distributed_sampler", (True,), convert=bool),
    # Gone before 1.0. A share of the batches is a float today, since the integer 1 would mean one batch.
    "add_row_log_interval": _NewName("log_every_n_steps"),
    "default_save_path": _NewName("default_root_dir"),
    "gradient_clip": _NewName("gradient_clip_val", beside=(0,)),
    "max_nb_epochs": _NewName("max_epochs", (1000,), (1000,)),
    "min_nb_epochs": _NewName("min_epochs", (1,), (1,)),
    "nb_gpu_nodes": _NewName("num_nodes", (1,), (1,)),
    "nb_sanity_val_steps": _NewName("num_sanity_val_steps", (5,), (2, 5)),
    "overfit_pct": _NewName("overfit_batches", (0,), (0,), float),
    "row_log_interval": _NewName("log_every_n_steps", (10, 50)),
    "test_percent_check": _NewName("limit_test_batches", (1,), (1,), float),
    "train_percent_check": _NewName("limit_train_batches", (1,), (1,), float),
    "use_amp": _NewName("precision", (False,), (16, 32), lambda value: "16-mixed" if value else "32-true"),
    "val_percent_check": _NewName("limit_val_batches", (1,), (1,), float),
}


def _advice(name: str) -> str:
    return replacement("keywords", "Trainer", name)


def _drop(call: Call, name: str, value: Any) -> None:
    if not value or value in _DROPPED[name]:
        call.drop_default(name)
        return
    call.translate(name, _advice(name).removesuffix("."))
    if name in _SEARCHES:
        call.doubt(
            f"{call.quote(name)} searches for nothing, so fit uses the {_SEARCHES[name]} that your code sets. "
            "Before Lightning 1.0, fit ran that search itself.",
            _advice(name),
        )


def _refuse(call: Call, name: str, value: Any, harmless: Any) -> None:
    if value in (None, harmless):
        call.drop_default(name)
    else:
        message = f"{call.quote(name)} was removed from the Trainer, and leaving it out would change the run."
        call.refuse("removed-argument", message, _advice(name))


def _rename(call: Call, name: str, value: Any) -> None:
    """Gives an argument its new name. If both are given, the one with only its default yields."""
    modern, defaults, beside, convert = _RENAMED[name]
    other = call.arguments.get(modern)
    if value is None or (value in defaults and (other is not None or value == call.context.defaults.get(modern))):
        call.drop_default(name)
        return
    try:
        converted = convert(value)
    except (TypeError, ValueError):
        call.refuse("invalid-argument", f"{call.quote(name)} has no meaning in any version.", _advice(name))
        return
    if other is None or other == converted or other in beside:
        call.translate(name, **{modern: converted})
    else:
        call.refuse_conflict(name, modern)


def _checkpoint_callback(call: Call, name: str, value: Any) -> None:
    if value is None or (isinstance(value, int) and value):
        call.drop_default(name)
    elif isinstance(value, int):
        call.translate(name, enable_checkpointing=False)
    elif call.arguments.get("enable_checkpointing") is False:
        call.refuse_conflict(name, "enable_checkpointing")
    else:
        call.add_callback(name, value)


def _early_stop_callback(call: Call, name: str, value: Any) -> None:
    if not value:
        call.drop_default(name)
    elif value is True:
        call.add_callback(name, NewCallback("EarlyStopping", {"monitor": "val_loss", "patience": 3, "verbose": True}))
    else:
        call.add_callback(name, value)


def _display(call: Call, name: str, callback: object | None, base: str, switch: str) -> None:
    """Sets up a progress bar or a summary. As in 1.x, the user's own callback and the off switch come first."""
    if call.has_callback(base):
        call.translate(name, "your own callback is used")
    elif callback is None:
        call.translate(name, "", **{switch: False})
    elif call.arguments.get(switch) is False:
        call.translate(name, f"{call.quote(switch)} turns it off")
    else:
        call.add_callback(name, callback)


def _refresh_rate(call: Call, name: str, value: Any) -> None:
    if value in (None, 1):
        call.drop_default(name)
    else:
        bar = NewCallback("TQDMProgressBar", {"refresh_rate": value}) if value else None
        _display(call, name, bar, "ProgressBar", "enable_progress_bar")


def _progress_bar(call: Call, name: str, value: Any) -> None:
    if value in (None, True):
        call.drop_default(name)
    else:
        _display(call, name, value or None, "ProgressBar", "enable_progress_bar")


def _weights_summary(call: Call, name: str, value: Any) -> None:
    if value and value != "full":
        call.drop_default(name)
    else:
        summary = NewCallback("ModelSummary", {"max_depth": -1}) if value else None
        _display(call, name, summary, "ModelSummary", "enable_model_summary")


def _amp_backend(call: Call, name: str, value: Any) -> None:
    is_mixed = str(call.arguments.get("precision")).startswith("16")
    if str(value).lower() == "apex" and not is_mixed:
        call.translate(name, "it acted only with precision=16")
    else:
        _refuse(call, name, value.lower() if isinstance(value, str) else value, "native")


def _amp_level(call: Call, name: str, value: Any) -> None:
    if value in (None, "O1", "O2"):
        call.drop_default(name)
    else:
        call.translate(name, "only Apex read it")


def _resume_from_checkpoint(call: Call, name: str, value: Any) -> None:
    if not value:
        call.drop_default(name)
    elif isinstance(value, str | os.PathLike):
        call.resume_path = value
        call.translate(name, "the first fit resumes from it, so write trainer.fit(model, ckpt_path=...)")
    else:
        call.refuse("invalid-argument", f"{call.quote(name)} is not a path.", _advice(name))


def _terminate_on_nan(call: Call, name: str, value: Any) -> None:
    if not value:
        call.drop_default(name)
    else:
        call.terminate_on_nan = True
        call.translate(name, f"this run still stops as it did in 1.x. In its place, {_advice(name).removesuffix('.')}")


RULES: dict[str, Callable[[Call, str, Any], None]] = {
    **dict.fromkeys(_DROPPED, _drop),
    **dict.fromkeys(_RENAMED, _rename),
    **{name: partial(_refuse, harmless=harmless) for name, harmless in _REFUSED.items()},
    "amp_backend": _amp_backend,
    "amp_level": _amp_level,
    "checkpoint_callback": _checkpoint_callback,
    "early_stop_callback": _early_stop_callback,
    "progress_bar_callback": _progress_bar,
    "progress_bar_refresh_rate": _refresh_rate,
    "resume_from_checkpoint": _resume_from_checkpoint,
    "show_progress_bar": _progress_bar,
    "terminate_on_nan": _terminate_on_nan,
    "weights_summary": _weights_summary,
}


def translate_removed(call: Call) -> None:
    """Applies the rule of each removed argument and value in the call."""
    for name, value in call.given.items():
        if name in RULES:
            RULES[name](call, name, value)
    _removed_values(call)
    if call.is_old:
        _default_precision(call)


def _removed_values(call: Call) -> None:
    """Translates old values of arguments that are still there. Lightning 2 fails on each, some only in a step."""
    for name, default in ("max_steps", -1), ("accumulate_grad_batches", 1), ("num_nodes", 1):
        if call.arguments.get(name, default) is None:
            call.drop_default(name, default)
            call.has_old_value = True
    if call.given.get("profiler") is True:
        call.translate("profiler", profiler="simple")
        call.has_old_value = True
    if isinstance(schedule := call.given.get("accumulate_grad_batches"), Mapping):
        if call.has_callback("GradientAccumulationScheduler"):
            call.refuse_conflict("accumulate_grad_batches", "callbacks", "both hold a schedule of accumulation")
        else:
            scheduler = NewCallback("GradientAccumulationScheduler", {"scheduling": dict(schedule)})
            call.add_callback("accumulate_grad_batches", scheduler)
            call.has_old_value, call.accumulation = True, dict(schedule)


def _default_precision(call: Call) -> None:
    """Drops ``precision=32`` beside a precision plugin. In a call that is known to be old, it was only the default."""
    plugins = items_of(call.arguments.get("plugins"))
    if call.arguments.get("precision") == 32 and any(inherits(plugin, "Precision") for plugin in plugins):
        call.drop_default("precision")
