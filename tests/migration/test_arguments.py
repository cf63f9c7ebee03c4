import inspect

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytorch_lightning import Trainer
from pytorch_lightning.accelerators import AcceleratorRegistry
from pytorch_lightning.strategies import StrategyRegistry

from lightning_safe.migration import Context, changes, resolve
from lightning_safe.migration.rules import REMOVED_ARGUMENTS


def check(arguments, gpus=2, **context):
    parameters = list(inspect.signature(Trainer).parameters)
    return resolve(arguments, Context(parameters, list(AcceleratorRegistry), list(StrategyRegistry), gpus, **context))


DDP, SPAWN = "ddp_find_unused_parameters_true", "ddp_spawn_find_unused_parameters_true"
TRANSLATED = [
    (dict(gpus=1), dict(accelerator="gpu", devices=1)),
    (dict(gpus="1,"), dict(accelerator="gpu", devices=[1])),
    (dict(gpus="-1"), dict(accelerator="gpu", devices=-1, strategy=DDP)),
    (dict(gpus=0), dict(accelerator="cpu")),
    (dict(gpus=None), dict(accelerator="cpu")),
    (dict(gpus=None, accelerator="gpu"), dict(accelerator="gpu", strategy=DDP)),
    (dict(gpus=2, devices=[0, 1]), dict(accelerator="gpu", devices=2, strategy=DDP)),
    (dict(gpus=2, num_processes=1, tpu_cores=None), dict(accelerator="gpu", devices=2, strategy=DDP)),
    (dict(gpus=1, accelerator="safe_cuda"), dict(accelerator="safe_cuda", devices=1)),
    (dict(gpus=0, tpu_cores=8), dict(accelerator="tpu", devices=8)),
    (dict(tpu_cores=[1]), dict(accelerator="tpu", devices=[0])),
    (dict(num_processes=2), dict(accelerator="cpu", devices=2, strategy=DDP)),
    (dict(accelerator="ddp", gpus=2), dict(accelerator="gpu", devices=2, strategy=DDP)),
    (dict(accelerator="ddp", strategy="safe_ddp"), dict(strategy="safe_ddp")),
    (dict(accelerator="ddp_cpu", num_processes=2), dict(accelerator="cpu", devices=2, strategy=SPAWN)),
    (dict(distributed_backend="ddp_spawn"), dict(strategy=SPAWN)),
    (dict(accelerator="GPU"), dict(accelerator="gpu")),
    (dict(accelerator="cuda:1"), dict(accelerator="cuda", devices=[1])),
    (dict(devices=["cuda:1"]), dict(accelerator="gpu", devices=[1])),
    (dict(accelerator="gpu", devices="[0, 1]"), dict(accelerator="gpu", devices=[0, 1])),
    (dict(strategy=None), dict(strategy="auto")),
    (dict(strategy="fsdp_native"), dict(strategy="fsdp")),
    (dict(precision="fp32"), dict(precision="32-true")),
    (dict(precision="fp16-mixed"), dict(precision="16-mixed")),
    (dict(precision="bfloat16_true"), dict(precision="bf16-true")),
    (dict(max_steps=None), dict(max_steps=-1)),
    (dict(replace_sampler_ddp=False), dict(use_distributed_sampler=False)),
    (dict(reload_dataloaders_every_epoch=True), dict(reload_dataloaders_every_n_epochs=1)),
    (dict(checkpoint_callback=False), dict(enable_checkpointing=False)),
    (dict(progress_bar_refresh_rate=0), dict(enable_progress_bar=False)),
    (dict(weights_summary=None), dict(enable_model_summary=False)),
    (dict(resume_from_checkpoint=None, amp_backend="native", ipus=None), {}),
    # Devices
    (dict(gpus=None, accelerator="auto", devices=1), dict(accelerator="auto", devices=1)),
    (dict(gpus=None, accelerator="auto", num_processes=1), dict(accelerator="auto", strategy=DDP)),
    (dict(gpus=1, accelerator="auto"), dict(accelerator="auto", devices=1)),
    (dict(gpus=None, devices=[1]), dict(devices=[1])),
    (dict(gpus="[]"), dict(accelerator="cpu")),
    (dict(accelerator=None, devices=1, ipus=None), dict(accelerator="cpu", devices=1)),
    (dict(accelerator=None, devices=1), dict(accelerator="auto", devices=1)),
    (dict(tpu_cores="5"), dict(accelerator="tpu", devices=[4])),
    (dict(tpu_cores="8"), dict(accelerator="tpu", devices=8)),
    (dict(num_tpu_cores=8), dict(accelerator="tpu", devices=8)),
    # Strategies
    (dict(gpus=1, num_nodes=2), dict(accelerator="gpu", devices=1, num_nodes=2, strategy=DDP)),
    (dict(strategy="ddp", weights_summary="top"), dict(strategy=DDP)),
    (dict(strategy="ddp_find_unused_parameters_false", ipus=0), dict(strategy="ddp_find_unused_parameters_false")),
    (dict(strategy="ddp_cpu", devices=2), dict(accelerator="cpu", devices=2, strategy=SPAWN)),
    (dict(accelerator="ddp", plugins="deepspeed_stage_2"), dict(strategy="deepspeed_stage_2")),
    # An old default yields to a new argument, and the default of a new one to an old argument.
    (dict(replace_sampler_ddp=True, use_distributed_sampler=False), dict(use_distributed_sampler=False)),
    (dict(checkpoint_callback=True, enable_checkpointing=False), dict(enable_checkpointing=False)),
    (dict(checkpoint_callback=False, enable_checkpointing=True), dict(enable_checkpointing=False)),
    (dict(weights_summary="top", enable_model_summary=False), dict(enable_model_summary=False)),
    (dict(progress_bar_refresh_rate=5, enable_progress_bar=False), dict(enable_progress_bar=False)),
    (dict(progress_bar_refresh_rate=0, enable_progress_bar=True), dict(enable_progress_bar=False)),
    (dict(max_nb_epochs=1000, max_epochs=3), dict(max_epochs=3)),
    (dict(max_nb_epochs=3, max_epochs=1000), dict(max_epochs=3)),
    # Values
    (dict(accumulate_grad_batches=None), dict(accumulate_grad_batches=1)),
    (dict(profiler=True), dict(profiler="simple")),
    (dict(amp_level="O3", precision=16), dict(precision=16)),
    (dict(amp_backend="apex", amp_level="O1"), {}),
    (dict(logger=None, ipus=None), dict(logger=None)),
    (dict(resume_from_checkpoint="last.ckpt", terminate_on_nan=True), {}),
    # 0.x
    (dict(use_amp=True, precision=32), dict(precision="16-mixed")),
    (dict(gradient_clip=0.5, default_save_path="runs"), dict(gradient_clip_val=0.5, default_root_dir="runs")),
    (dict(min_nb_epochs=2, nb_sanity_val_steps=0), dict(min_epochs=2, num_sanity_val_steps=0)),
    (dict(row_log_interval=10, add_row_log_interval=None), dict(log_every_n_steps=10)),
    (dict(nb_gpu_nodes=1, overfit_pct=0.5), dict(num_nodes=1, overfit_batches=0.5)),
    (dict(train_percent_check=0.5, val_percent_check=0), dict(limit_train_batches=0.5, limit_val_batches=0.0)),
    (dict(test_percent_check=0.5, early_stop_callback=False), dict(limit_test_batches=0.5)),
    (dict(show_progress_bar=False, progress_bar_callback=True), dict(enable_progress_bar=False)),
]


@pytest.mark.parametrize(("given_", "modern"), TRANSLATED, ids=str)
def test_one_meaning_is_translated_and_the_modern_call_can_be_pasted(given_, modern):
    call = check(given_)
    assert (call.problems, call.arguments) == ([], modern)
    pasted = eval(call.repair().fix.removeprefix("write "), {"Trainer": dict})
    assert pasted == modern
    assert check(pasted).repair() is None


REFUSED = [
    (dict(gpus=1, devices=2), "conflicting-arguments", "gpus=1 and devices=2"),
    (dict(gpus=1, accelerator="cpu"), "conflicting-arguments", 'accelerator="cpu"'),
    (dict(gpus=0, accelerator="gpu"), "conflicting-arguments", "gpus=0"),
    (dict(gpus=1, tpu_cores=8), "conflicting-arguments", "tpu_cores=8"),
    (dict(gpus=1, strategy="xla"), "conflicting-arguments", 'strategy="xla"'),
    (dict(accelerator="cpu", strategy="xla"), "conflicting-arguments", 'strategy="xla"'),
    (dict(accelerator="ddp", strategy="fsdp"), "conflicting-arguments", 'strategy="fsdp"'),
    (dict(accelerator="cuda:1", devices=2), "conflicting-arguments", "devices=2"),
    (dict(replace_sampler_ddp=False, use_distributed_sampler=True), "conflicting-arguments", "replace_sampler_ddp"),
    (dict(max_nb_epochs=2, max_epochs=3), "conflicting-arguments", "max_nb_epochs=2"),
    (dict(plugins=["ddp"], strategy="fsdp"), "conflicting-arguments", "plugins="),
    (dict(plugins=["ddp", "fsdp"]), "conflicting-arguments", "several strategies"),
    (dict(plugins="ddp_sharded"), "removed-argument", 'strategy="fsdp"'),
    (dict(tpu_cores=[0]), "invalid-argument", "numbered them from 1"),
    (dict(val_percent_check="all"), "invalid-argument", "limit_val_batches"),
    (dict(resume_from_checkpoint=True), "invalid-argument", "not a path"),
    (dict(gpus="3"), "too-many-devices", "up to 1.4 it meant GPU number 3"),
    (dict(devices="0"), "ambiguous-argument", "devices=[0]"),
    (dict(gpus="0"), "ambiguous-argument", 'gpus="0"'),
    (dict(precision="fp16"), "ambiguous-argument", "16-mixed"),
    (dict(precision="bfloat16"), "ambiguous-argument", "bf16-true"),
    (dict(gpus=4), "too-many-devices", "gpus=4"),
    (dict(devices=[2]), "too-many-devices", "torch sees 2"),
    (dict(gpus=True), "invalid-argument", "gpus=True"),
    (dict(strategy="gpu"), "invalid-argument", 'accelerator="gpu"'),
    (dict(accelerator="cpu", devices=[0, 1]), "invalid-argument", "number of processes"),
    (dict(strategy="dp"), "removed-argument", 'strategy="ddp"'),
    (dict(accelerator="dp"), "removed-argument", 'accelerator="dp"'),
    (dict(max_epoch=3), "unknown-argument", "did you mean max_epochs?"),
    (dict(gpu=1), "unknown-argument", "gpu"),
    (dict(strategy="safe_dpp"), "unknown-argument", "did you mean safe_ddp?"),
    (dict(accelerator="cdua"), "unknown-argument", "did you mean cuda?"),
    (dict(precision="int8"), "unknown-argument", "32-true"),
    (dict(precision=""), "unknown-argument", "32-true"),
    (dict(tpu_cores=8, precision="16-true"), "xla-precision", "bf16-true"),
]


@pytest.mark.parametrize(("arguments", "finding_id", "words"), REFUSED, ids=str)
def test_refused(arguments, finding_id, words):
    [problem] = check(arguments).problems
    assert problem.id == finding_id and words in str(problem)


@pytest.mark.parametrize(
    "arguments",
    [
        dict(accelerator="gpu", devices="1"),
        dict(devices="0,"),
        dict(devices=(1, 0), strategy="DDP"),
        dict(accelerator="cpu", devices=8, precision=16),
        dict(accelerator="safe_gpu", devices=-1, precision="bf16"),
        dict(accelerator="tpu", devices=8, precision=32),
        dict(accelerator="gpu", devices=2, strategy="ddp", logger=None, profiler=False),
    ],
    ids=str,
)
def test_a_modern_call_is_left_alone(arguments):
    call = check(arguments)
    assert (call.arguments, call.problems, call.repair()) == (arguments, [], None)


CHANGED_TRAINING = dict(
    amp_backend="apex",
    automatic_optimization=False,
    ipus=4,
    multiple_trainloader_mode="min_size",
    prepare_data_per_node=False,
    stochastic_weight_avg=True,
    truncated_bptt_steps=2,
    weights_save_path="weights",
)
ADVISED = dict(
    auto_lr_find="lr_find",
    auto_scale_batch_size="scale_batch_size",
    auto_select_gpus="find_usable_cuda_devices",
    enable_pl_optimizer="use_pl_optimizer",
    flush_logs_every_n_steps="CSVLogger",
    log_save_interval="CSVLogger",
    print_nan_grads="detect_anomaly",
    log_gpu_memory="DeviceStatsMonitor",
    move_metrics_to_cpu=".cpu()",
    process_position="TQDMProgressBar",
    track_grad_norm="grad_norm",
)


def test_every_removed_argument_is_covered_here_and_has_its_replacement():
    translated = {name for arguments, _ in TRANSLATED for name in arguments} & REMOVED_ARGUMENTS
    assert {*CHANGED_TRAINING, *ADVISED, *translated} == REMOVED_ARGUMENTS
    assert {change.name for change in changes.every("keywords") if change.owner == "Trainer"} == REMOVED_ARGUMENTS


def test_what_changed_training_is_refused_and_all_problems_come_together():
    problems = check({**CHANGED_TRAINING, "max_epoch": 1, "gpus": 9, "precision": 16}).problems
    assert [problem.id for problem in problems] == ["unknown-argument", "too-many-devices", *["removed-argument"] * 8]


@pytest.mark.parametrize("name", ADVISED)
def test_what_did_not_change_training_is_dropped_with_its_own_advice(name):
    call = check({name: 2})
    assert call.arguments == {} and ADVISED[name] in str(call.repair())


def test_the_modern_call_names_the_users_own_objects():
    arguments = dict(callbacks=[object()], logger=object(), progress_bar_refresh_rate=5)
    call = check(arguments, sources={"callbacks": "mine", "logger": "wandb"})
    assert call.repair().fix == "write Trainer(callbacks=[*mine, TQDMProgressBar(refresh_rate=5)], logger=wandb)"


def test_gpus_as_text_gets_both_readings():
    call = check(dict(gpus="1"))
    assert call.arguments["devices"] == 1 and "up to 1.4 it meant GPU number 1, or devices=[1]" in str(call.repair())
    assert "1.4" not in str(check(dict(gpus=1)).repair())


def test_a_number_of_gpus_that_1x_may_not_have_used_is_named():
    for arguments, words in (dict(gpus="2"), "meant one GPU"), (dict(weights_summary=None), "all 2 GPUs"):
        [finding] = check(arguments).doubts
        assert finding.id == "changed-meaning" and words in finding.message
    sure = [dict(gpus=2), dict(gpus="1"), dict(gpus=0), dict(weights_summary=None, devices="auto"), {}]
    assert not any(check(arguments).doubts for arguments in [*sure, dict(weights_summary=None, devices=1)])
    assert not check(dict(weights_summary=None), gpus=1).doubts


def test_a_share_of_the_batches_is_never_read_as_a_count():
    assert repr(check(dict(train_percent_check=1)).arguments["limit_train_batches"]) == "1.0"


def test_the_strategy_that_is_added_suits_a_notebook_and_leaves_a_tpu_alone():
    assert check(dict(gpus=2), interactive=True).arguments["strategy"] == "ddp_notebook_find_unused_parameters_true"
    assert "strategy" not in check(dict(gpus=None, accelerator="auto", devices=8), gpus=None).arguments


@pytest.mark.parametrize(("place", "name"), [("interactive", "ddp_notebook"), ("unguarded", "ddp")])
def test_ddp_cpu_spawns_only_where_that_can_work(place, name):
    call = check(dict(accelerator="ddp_cpu", num_processes=2), **{place: True})
    assert call.arguments["strategy"] == f"{name}_find_unused_parameters_true"


def test_no_gpu_is_an_error_only_if_one_was_asked_for():
    assert [problem.id for problem in check(dict(gpus=1), gpus=0).problems] == ["gpu-unavailable"]
    assert check(dict(devices=2), gpus=0).problems == []


VALUES = st.sampled_from(
    [None, 0, 1, 2, -1, -2, 1.5, True, "", "0", "1,", "x", "ddp", "gpu", "cuda:0", [], [1], ["a"], {}]
)


@given(
    st.dictionaries(
        st.sampled_from(sorted({*REMOVED_ARGUMENTS, "accelerator", "strategy", "devices", "plugins"})),
        VALUES,
        max_size=4,
    )
)
def test_any_call_ends_in_problems_or_in_modern_arguments(arguments):
    call = check(arguments)
    assert call.problems or not REMOVED_ARGUMENTS & set(call.arguments)
