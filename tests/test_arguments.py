import inspect

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytorch_lightning import Trainer
from pytorch_lightning.accelerators import AcceleratorRegistry
from pytorch_lightning.strategies import StrategyRegistry

from lightning_safe.arguments import Context, resolve
from lightning_safe.arguments.resolve import REMOVED_ARGUMENTS


def check(arguments, gpus=2, **context):
    parameters = list(inspect.signature(Trainer).parameters)
    return resolve(arguments, Context(parameters, list(AcceleratorRegistry), list(StrategyRegistry), gpus, **context))


TRANSLATED = [
    (dict(gpus=1), dict(accelerator="gpu", devices=1)),
    (dict(gpus="1,"), dict(accelerator="gpu", devices=[1])),
    (dict(gpus="-1"), dict(accelerator="gpu", devices=-1)),
    (dict(gpus=0), dict(accelerator="cpu")),
    (dict(gpus=None), dict(accelerator="cpu")),
    (dict(gpus=None, accelerator="gpu"), dict(accelerator="gpu")),
    (dict(gpus=2, devices=[0, 1]), dict(accelerator="gpu", devices=2)),
    (dict(gpus=2, num_processes=1, tpu_cores=None), dict(accelerator="gpu", devices=2)),
    (dict(gpus=1, accelerator="safe_cuda"), dict(accelerator="safe_cuda", devices=1)),
    (dict(gpus=0, tpu_cores=8), dict(accelerator="tpu", devices=8)),
    (dict(tpu_cores=[1]), dict(accelerator="tpu", devices=[0])),
    (dict(num_processes=2), dict(accelerator="cpu", devices=2)),
    (dict(accelerator="ddp", gpus=2), dict(accelerator="gpu", devices=2, strategy="ddp")),
    (dict(accelerator="ddp", strategy="safe_ddp"), dict(strategy="safe_ddp")),
    (dict(accelerator="ddp_cpu", num_processes=2), dict(accelerator="cpu", devices=2, strategy="ddp_spawn")),
    (dict(distributed_backend="ddp_spawn"), dict(strategy="ddp_spawn")),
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
    (dict(progress_bar_refresh_rate=5, enable_progress_bar=False), "conflicting-arguments", "enable_progress_bar"),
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
    ],
    ids=str,
)
def test_a_modern_call_is_left_alone(arguments):
    call = check(arguments)
    assert (call.arguments, call.problems, call.repair()) == (arguments, [], None)


CHANGED_TRAINING = dict(
    amp_backend="apex",
    amp_level="O2",
    automatic_optimization=False,
    ipus=4,
    multiple_trainloader_mode="min_size",
    prepare_data_per_node=False,
    resume_from_checkpoint="last.ckpt",
    stochastic_weight_avg=True,
    terminate_on_nan=True,
    truncated_bptt_steps=2,
    weights_save_path="weights",
)
ADVISED = dict(
    auto_lr_find="lr_find",
    auto_scale_batch_size="scale_batch_size",
    auto_select_gpus="find_usable_cuda_devices",
    enable_pl_optimizer="use_pl_optimizer",
    flush_logs_every_n_steps="CSVLogger",
    log_gpu_memory="DeviceStatsMonitor",
    move_metrics_to_cpu=".cpu()",
    process_position="TQDMProgressBar",
    track_grad_norm="grad_norm",
)


def test_all_29_removed_arguments_are_covered_here():
    translated = {name for arguments, _ in TRANSLATED for name in arguments} & REMOVED_ARGUMENTS
    assert {*CHANGED_TRAINING, *ADVISED, *translated} == REMOVED_ARGUMENTS and len(REMOVED_ARGUMENTS) == 29


def test_what_changed_training_is_refused_and_all_problems_come_together():
    problems = check({**CHANGED_TRAINING, "max_epoch": 1, "gpus": 9}).problems
    assert [problem.id for problem in problems] == ["unknown-argument", "too-many-devices", *["removed-argument"] * 11]


@pytest.mark.parametrize("name", ADVISED)
def test_what_did_not_change_training_is_dropped_with_its_own_advice(name):
    call = check({name: 2})
    assert call.arguments == {} and ADVISED[name] in str(call.repair())


def test_the_modern_call_names_the_users_own_objects():
    arguments = dict(callbacks=[object()], logger=object(), progress_bar_refresh_rate=5)
    call = check(arguments, sources={"callbacks": "mine", "logger": "wandb"})
    assert call.repair().fix == "write Trainer(callbacks=[*mine, TQDMProgressBar(refresh_rate=5)], logger=wandb)"


def test_no_gpu_is_an_error_only_if_one_was_asked_for():
    assert [problem.id for problem in check(dict(gpus=1), gpus=0).problems] == ["gpu-unavailable"]
    assert check(dict(devices=2), gpus=0).problems == []


VALUES = st.sampled_from(
    [None, 0, 1, 2, -1, -2, 1.5, True, "", "0", "1,", "x", "ddp", "gpu", "cuda:0", [], [1], ["a"], {}]
)


@given(
    st.dictionaries(
        st.sampled_from(sorted({*REMOVED_ARGUMENTS, "accelerator", "strategy", "devices"})), VALUES, max_size=4
    )
)
def test_any_call_ends_in_problems_or_in_modern_arguments(arguments):
    call = check(arguments)
    assert call.problems or not REMOVED_ARGUMENTS & set(call.arguments)
