"""Imports torch and Lightning once, then forks a process for each program that a test sends."""

import atexit
import gc
import importlib
import json
import os
import sys
from pathlib import Path

import cloudpickle
import pytorch_lightning
import torch._dynamo

from tests.support.programs import fork_workers_by_default

# Importing us wraps Lightning's Trainer, so a server whose programs stand for stock Lightning must not.
if not os.environ.get("TESTS_STOCK"):
    import lightning_safe.distributed.timeouts  # noqa: F401


def become(request):
    """Behaves as a script's process would, down to its excepthook and exit handlers."""
    folder = Path(request["folder"])
    os.setsid()
    (folder / "pid").write_text(str(os.getpid()))
    os.chdir(request["cwd"])
    log = os.open(request["log"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(request["variables"], TESTS_LOG=request["log"])
    # A script would have read its rank while importing Lightning.
    pytorch_lightning.utilities.rank_zero_only.rank = int(os.environ.get("LOCAL_RANK", 0))
    # No launcher ends these ranks when one exits, so none needs to hold back. Rank 0 still does: it has the store.
    if int(os.environ.get("LOCAL_RANK", 0)) and "lightning_safe.distributed.timeouts" in sys.modules:
        sys.modules["lightning_safe.distributed.timeouts"].HOLD_BACK = 0
    torch.seed()
    code = 0
    try:
        interpret(folder)
    except SystemExit as stop:
        code = stop.code or 0
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def interpret(folder):
    try:
        (folder / "value").write_bytes(cloudpickle.dumps(cloudpickle.loads((folder / "program").read_bytes())()))
    except SystemExit:
        raise
    except BaseException as error:
        sys.last_value = error
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)


def supervise(request):
    """Forks the program, waits for it, and writes down its exit code."""
    if (program := os.fork()) == 0:
        become(request)
    code = os.waitstatus_to_exitcode(os.waitpid(program, 0)[1])
    Path(request["folder"], "draft").write_text(str(code))
    Path(request["folder"], "draft").rename(Path(request["folder"], "code"))


def serve():
    fork_workers_by_default()
    for module in os.environ.get("TESTS_PRELOAD", "").split():
        importlib.import_module(module)
    gc.freeze()  # A collection in a fork would copy every page that it reads.
    for line in sys.stdin:
        request = json.loads(line)
        # The two forks that let programs run side by side take half as long as a tiny fit.
        if os.environ.get("TESTS_ONE_AT_A_TIME") and "LOCAL_RANK" not in request["variables"]:
            supervise(request)
            continue
        if (waiter := os.fork()) == 0:
            if os.fork() == 0:
                supervise(request)
            os._exit(0)
        os.waitpid(waiter, 0)


if __name__ == "__main__":
    serve()
