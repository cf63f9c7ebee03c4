"""Which error of a log is its root."""

import io
import itertools

import pytest

from lightning_safe.errors import logs
from lightning_safe.errors.logs import read_log

ECHO = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:4711"
TIMEOUT = "RuntimeError: Timed out waiting 1800000ms for recv operation to complete"
NO_GRAPH = "RuntimeError: element 0 of tensors does not require grad and does not have a grad_fn"
MISSING = "FileNotFoundError: [Errno 2] No such file or directory: 'a.png'"
PREFIXES = [
    "",
    "[pod/trainer-{rank}/main] ",
    "worker-{rank}  | ",
    "trainer  | ",
    "node{rank:02}: ",
    "gpu-a: ",
    "2026-03-01T10:00:00.{tick:06}+01:00 ",
    "2026-03-01T10:00:00.{tick:06}-0800 stderr F ",
    "Mar 01 10:00:{rank:02} host python[{rank}]: ",
    "[2026-03-01T10:00:00.{tick:06}Z] fa88a9df [rank={rank}] || ",
    "(RayTrainWorker pid={rank}, ip=10.0.0.2) ",
]


def traceback(error):
    return ["Traceback (most recent call last):", '  File "train.py", line 9, in step', "    step()", error]


def root_of(*lines):
    """Its line's text, and the id of its first cause."""
    reading = read_log(io.BytesIO("\n".join(lines).encode()))
    if reading.root is None:
        return reading.unknown and reading.unknown.text, None
    return reading.known[reading.root].text, reading.root.causes[0][0]


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize("error", ["AssertionError", "data.BadShard: 7 is empty", "Diverged"])
def test_the_users_error_beats_any_number_of_echoes(prefix, error):
    ticks = itertools.count()
    lines = [
        f"{prefix.format(rank=rank, tick=next(ticks))}{line}"
        for rank in range(60)
        for line in traceback(error if rank == 59 else ECHO.replace("4711", str(4000 + rank)))
    ]
    assert root_of(*lines) == (error, None)
    assert root_of(*lines[:-4])[1] == "rank-failed"


def test_a_cause_is_found_after_thousands_of_errors_that_were_survived(monkeypatch):
    monkeypatch.setattr(logs, "CHUNK", 2**14)
    survived = [f"BadShard{'x' * (n % 50)}Error: {'y' * (n // 50)}" for n in range(3000)]
    assert root_of(*survived, *traceback(NO_GRAPH)) == (NO_GRAPH, "loss-without-graph")


def test_ranks_that_write_at_once_are_told_apart():
    own, echo = ([f"[rank{rank}]: {line}" for line in traceback(it)] for rank, it in enumerate(["Diverged", ECHO]))
    lines = [line for pair in zip(echo, own, strict=True) for line in (*pair, "[rank2]: Saving")]
    assert root_of(*lines) == ("Diverged", None)


def test_a_timeout_yields_only_to_an_earlier_error():
    assert root_of(*traceback("Diverged"), *traceback(TIMEOUT)) == ("Diverged", None)
    assert root_of(*traceback(TIMEOUT), *traceback("Diverged")) == (TIMEOUT, "deadlock")


def test_a_general_error_that_was_survived_yields_to_a_cause():
    assert root_of(MISSING, *traceback(NO_GRAPH)) == (NO_GRAPH, "loss-without-graph")
    assert root_of(*traceback(MISSING), *traceback(ECHO)) == (MISSING, "missing-file")


@pytest.mark.parametrize(
    ("wrapper", "error", "cause"),
    [
        ("Caught FileNotFoundError in DataLoader worker process 0.", MISSING, "missing-file"),
        ("Caught BadShard in DataLoader worker process 0.", "BadShard: 7", "sample-failed"),
        ("Caught KeyError in replica 3 on device 3.", "KeyError: 'mask'", None),
        ("Caught RuntimeError in replica 0 on device 0.", NO_GRAPH, "loss-without-graph"),
    ],
)
def test_a_wrapped_error_is_the_root(wrapper, error, cause):
    assert root_of(*traceback(f"RuntimeError: {wrapper}"), *traceback(error)) == (error, cause)


def test_a_warning_is_the_root_only_where_nothing_failed():
    warning = "x.py:3: UserWarning: cumsum does not have a deterministic implementation, but you set warn_only=True"
    assert root_of(warning, *traceback("KeyError: 'mask'")) == ("KeyError: 'mask'", None)
    assert root_of(warning)[1] == "unsupported-operation"


def test_a_warning_about_the_driver_explains_the_error_after_it():
    warning = "x.py:3: UserWarning: CUDA initialization: The NVIDIA driver on your system is too old"
    assert root_of(warning, *traceback("RuntimeError: No CUDA GPUs are available"))[1] == "driver-too-old"


@pytest.mark.parametrize(
    "frame",
    [
        ["     40     raise ValueError('Attempting to unscale FP16 gradients.')", "---> 41 scale = found[key]"],
        ["│    40 │   raise ValueError('Attempting to unscale FP16 gradients.') │", "│ ❱  41 │ scale = found[key] │"],
    ],
    ids=["IPython", "Rich"],
)
def test_source_that_is_only_shown_is_no_error(frame):
    assert root_of(*frame, "KeyError: 'mask'") == ("KeyError: 'mask'", None)


def test_old_code_beats_the_cleanup_that_it_broke():
    old = "TypeError: Trainer.__init__() got an unexpected keyword argument 'auto_lr_find'"
    cleanup = "NameError: name 'trainer' is not defined"
    assert root_of(*traceback(old), *traceback(cleanup)) == (old, "legacy-argument")
    assert root_of(cleanup) == (cleanup, "hidden-error")


@pytest.mark.parametrize(
    ("error", "replacement"),
    [
        ("AttributeError: 'Trainer' object has no attribute 'lr_schedulers'", "lr_scheduler_configs"),
        ("ModuleNotFoundError: No module named 'pytorch_lightning.metrics'", "torchmetrics"),
        ("ImportError: cannot import name 'DDPPlugin' from\n'pytorch_lightning.plugins'", "DDPStrategy"),
        ("__init__() got an unexpected keyword argument 'resume_from_checkpoint'", "ckpt_path"),
    ],
)
def test_something_removed_gets_its_own_replacement(error, replacement):
    reading = read_log(io.BytesIO(error.encode()))
    assert replacement in reading.changes[reading.root].fix
