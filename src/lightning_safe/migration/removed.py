"""Translates, drops with advice, or refuses each old argument that does not choose hardware."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from lightning_safe.core.objects import inherits, items_of
from lightning_safe.migration.call import Call, NewCallback
from lightning_safe.migration.changes import replacement

Rule = Callable[[Call, str, Any], None]


def _advice(name: str) -> str:
    return replacement("keywords", "Trainer", name)


def _dropped(*defaults: Any) -> Rule:
    """Makes the rule for an argument that had no effect on what was learned."""

    def rule(call: Call, name: str, value: Any) -> None:
        if not value or value in defaults:
            call.drop_default(name)
        else:
            call.translate(name, _advice(name).removesuffix("."))

    return rule


def _search(what: str) -> Rule:
    """Makes the rule for an argument that has the Tuner search for a value."""

    def rule(call: Call, name: str, value: Any) -> None:
        _dropped()(call, name, value)
        if value:
            call.doubt(
                f"{call.quote(name)} searches for nothing, so fit uses the {what} that your code sets. "
                "Before Lightning 1.0, fit ran that search itself.",
                _advice(name),
            )

    return rule


def _refused(*harmless: Any) -> Rule:
    """Makes the rule for an argument that changed training, unless it has a value that changed nothing."""

    def rule(call: Call, name: str, value: Any) -> None:
        if value is None or value in harmless:
            call.drop_default(name)
        else:
            message = f"{call.quote(name)} was removed from the Trainer, and leaving it out would change the run."
            call.refuse("removed-argument", message, _advice(name))

    return rule


def _renamed(modern: str, convert: Callable[[Any], Any], *defaults: Any, beside: tuple[Any, ...] = ()) -> Rule:
    """Makes the rule for an argument that has a new name. If both are given, the one with only its default yields.

    Args:
        modern: Today's name.
        convert: Gives today's value.
        defaults: Those that the old name had.
        beside: Those that today's name had in the versions that took both.
    """

    def rule(call: Call, name: str, value: Any) -> None:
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

    return rule


def _same(value: Any) -> Any:
    return value


def _switch(modern: str) -> Rule:
    """Makes the rule for an argument that could only turn off what is on by default."""

    def rule(call: Call, name: str, value: Any) -> None:
        if value or value is None:
            call.drop_default(name)
        else:
            call.translate(name, "", **{modern: False})

    return rule


def _checkpoint_callback(call: Call, name: str, value: Any) -> None:
    if value is None or isinstance(value, int):
        _switch("enable_checkpointing")(call, name, value)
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
        _refused("native")(call, name, value.lower() if isinstance(value, str) else value)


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


RULES: dict[str, Rule] = {
    "amp_backend": _amp_backend,
    "amp_level": _amp_level,
    "auto_lr_find": _search("learning rate"),
    "auto_scale_batch_size": _search("batch size"),
    "auto_select_gpus": _dropped(),
    "automatic_optimization": _refused(True),
    "checkpoint_callback": _checkpoint_callback,
    "enable_pl_optimizer": _dropped(),
    "flush_logs_every_n_steps": _dropped(100),
    "ipus": _refused(0),
    "log_gpu_memory": _dropped(),
    "move_metrics_to_cpu": _dropped(),
    "multiple_trainloader_mode": _refused("max_size_cycle"),
    "prepare_data_per_node": _refused(True),
    "process_position": _dropped(),
    "progress_bar_refresh_rate": _refresh_rate,
    "reload_dataloaders_every_epoch": _renamed(
        "reload_dataloaders_every_n_epochs", lambda value: int(bool(value)), False, beside=(0,)
    ),
    "replace_sampler_ddp": _renamed("use_distributed_sampler", bool, True),
    "resume_from_checkpoint": _resume_from_checkpoint,
    "stochastic_weight_avg": _refused(False),
    "terminate_on_nan": _terminate_on_nan,
    "track_grad_norm": _dropped(-1),
    "truncated_bptt_steps": _refused(0),
    "weights_save_path": _refused(""),
    "weights_summary": _weights_summary,
    # Gone before 1.0. A share of the batches is a float today, since the integer 1 would mean one batch.
    "add_row_log_interval": _renamed("log_every_n_steps", _same),
    "default_save_path": _renamed("default_root_dir", _same),
    "early_stop_callback": _early_stop_callback,
    "gradient_clip": _renamed("gradient_clip_val", _same, beside=(0,)),
    "log_save_interval": _dropped(100),
    "max_nb_epochs": _renamed("max_epochs", _same, 1000, beside=(1000,)),
    "min_nb_epochs": _renamed("min_epochs", _same, 1, beside=(1,)),
    "nb_gpu_nodes": _renamed("num_nodes", _same, 1, beside=(1,)),
    "nb_sanity_val_steps": _renamed("num_sanity_val_steps", _same, 5, beside=(2, 5)),
    "overfit_pct": _renamed("overfit_batches", float, 0, beside=(0,)),
    "print_nan_grads": _dropped(),
    "progress_bar_callback": _progress_bar,
    "row_log_interval": _renamed("log_every_n_steps", _same, 10, 50),
    "show_progress_bar": _progress_bar,
    "test_percent_check": _renamed("limit_test_batches", float, 1, beside=(1,)),
    "train_percent_check": _renamed("limit_train_batches", float, 1, beside=(1,)),
    "use_amp": _renamed("precision", lambda value: "16-mixed" if value else "32-true", False, beside=(16, 32)),
    "val_percent_check": _renamed("limit_val_batches", float, 1, beside=(1,)),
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
