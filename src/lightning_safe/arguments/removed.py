"""The 1.x arguments that do not choose hardware: each is translated, dropped with advice, or refused."""

from collections.abc import Callable
from typing import Any

from lightning_safe.arguments.call import Call, NewCallback

Rule = Callable[[Call, str, Any], None]


def _dropped(advice: str) -> Rule:
    """For an argument that had no effect on what was learned."""
    return lambda call, name, value: call.translate(name, advice if value else "")


def _refused(advice: str, harmless: tuple[Any, ...] = (None, False)) -> Rule:
    """For an argument that changed training, unless it has the value that changed nothing."""

    def rule(call: Call, name: str, value: Any) -> None:
        if value in harmless:
            call.translate(name)
        else:
            message = f"{call.quote(name)} was removed from the Trainer, and leaving it out would change the run."
            call.refuse("removed-argument", message, advice)

    return rule


def _renamed(modern: str, convert: Callable[[Any], Any] = bool) -> Rule:
    def rule(call: Call, name: str, value: Any) -> None:
        if call.arguments.get(modern) not in (None, convert(value)):
            call.refuse_conflict(name, modern)
        else:
            call.translate(name, **{modern: convert(value)})

    return rule


def _checkpoint_callback(call: Call, name: str, value: Any) -> None:
    if value is None:
        call.translate(name)
    elif isinstance(value, int):
        _renamed("enable_checkpointing")(call, name, value)
    else:
        _as_callback(call, name, value, "enable_checkpointing")


def _refresh_rate(call: Call, name: str, value: Any) -> None:
    if value is None:
        call.translate(name)
    elif value == 0:
        _renamed("enable_progress_bar")(call, name, value)
    else:
        _as_callback(call, name, NewCallback("TQDMProgressBar", {"refresh_rate": value}), "enable_progress_bar")


def _weights_summary(call: Call, name: str, value: Any) -> None:
    if value == "full":
        _as_callback(call, name, NewCallback("ModelSummary", {"max_depth": -1}), "enable_model_summary")
    else:
        _renamed("enable_model_summary")(call, name, value)


def _as_callback(call: Call, name: str, callback: object, switch: str) -> None:
    if call.arguments.get(switch) is False:
        call.refuse_conflict(name, switch)
    else:
        call.add_callback(name, callback)


_APEX = 'Apex is gone: remove the argument and pass precision="16-mixed" or precision="bf16-mixed".'

RULES: dict[str, Rule] = {
    "amp_backend": _refused(_APEX, harmless=(None, "native")),
    "amp_level": _refused(_APEX, harmless=(None, "O0")),
    "auto_lr_find": _dropped("it acted only in trainer.tune(), so call Tuner(trainer).lr_find(model) before fit"),
    "auto_scale_batch_size": _dropped(
        "it acted only in trainer.tune(), so call Tuner(trainer).scale_batch_size(model) before fit"
    ),
    "auto_select_gpus": _dropped("to pick free GPUs, pass devices=find_usable_cuda_devices(count)"),
    "automatic_optimization": _refused(
        "set self.automatic_optimization = False in the module's __init__.", harmless=(None, True)
    ),
    "checkpoint_callback": _checkpoint_callback,
    "enable_pl_optimizer": _dropped("self.optimizers(use_pl_optimizer=...) makes that choice now"),
    "flush_logs_every_n_steps": _dropped("give it to the logger, as in CSVLogger(flush_logs_every_n_steps=...)"),
    "ipus": _refused('Lightning 2 has no IPU support of its own: choose accelerator="gpu", "tpu" or "cpu".'),
    "log_gpu_memory": _dropped("add the DeviceStatsMonitor callback to log GPU memory"),
    "move_metrics_to_cpu": _dropped("call .cpu() on the values that you keep"),
    "multiple_trainloader_mode": _refused(
        'return CombinedLoader(loaders, mode="min_size") from train_dataloader.', harmless=(None, "max_size_cycle")
    ),
    "prepare_data_per_node": _refused(
        "set self.prepare_data_per_node = False in the data module's __init__.", harmless=(None, True)
    ),
    "process_position": _dropped("pass TQDMProgressBar(process_position=...) in callbacks="),
    "progress_bar_refresh_rate": _refresh_rate,
    "reload_dataloaders_every_epoch": _renamed("reload_dataloaders_every_n_epochs", lambda value: int(bool(value))),
    "replace_sampler_ddp": _renamed("use_distributed_sampler"),
    "resume_from_checkpoint": _refused("give the path to fit: trainer.fit(model, ckpt_path=...).", harmless=(None, "")),
    "stochastic_weight_avg": _refused("add StochasticWeightAveraging(swa_lrs=...) to callbacks=."),
    "terminate_on_nan": _refused(
        "pass detect_anomaly=True (slow, and names the operation), or add EarlyStopping(monitor, check_finite=True)."
    ),
    "track_grad_norm": _dropped("log grad_norm(self, norm_type=2) from on_before_optimizer_step"),
    "truncated_bptt_steps": _refused("split the sequence in training_step, with manual optimisation."),
    "weights_save_path": _refused("add ModelCheckpoint(dirpath=...) to callbacks=, or pass default_root_dir=."),
    "weights_summary": _weights_summary,
}


def translate_removed(call: Call) -> None:
    for name, value in call.given.items():
        if name in RULES:
            RULES[name](call, name, value)
    if call.given.get("max_steps", -1) is None:
        call.translate("max_steps", max_steps=-1)
