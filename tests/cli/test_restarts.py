"""`run --restarts`, on scripts that need no torch."""

import signal
from pathlib import Path

import psutil
import pytest

from tests.support.programs import run_commands, write_script

SUPERVISOR = """
import subprocess, sys
from lightning_safe.cli import main, restarts
restarts.FIRST_PAUSE = restarts._SECONDS_ALONE = 0.1
given_by_the_shell = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
code = main(sys.argv[1:])
assert given_by_the_shell.poll() is None
sys.exit(code)
"""
SCRIPT = """
import os, signal, subprocess, sys
from pathlib import Path
assert os.environ["LIGHTNING_SAFE_RESUME"] == "1" and sys.argv[1:] == ["--", "-x"]
with open("attempts", "a") as file:
    file.write("x")
attempt = len(Path("attempts").read_text())
"""


def supervised(code, restarts=3):
    script = write_script(SCRIPT + code)
    [outcome] = run_commands(["-c", SUPERVISOR, "run", "--restarts", restarts, script, "--", "-x"])
    return outcome, len(Path("attempts").read_text())


@pytest.mark.parametrize(
    ("code", "exit_code", "attempts"),
    [
        ("if attempt == 1: os.kill(os.getpid(), signal.SIGKILL)\nassert attempt == 3", 0, 3),
        ("sys.exit(10 + attempt)", 14, 4),
        ("{}[attempt]", 1, 2),
        ("sys.exit(2)", 2, 1),
        ("from lightning_safe.findings import ArgumentError\nraise ArgumentError()", 1, 1),
        ("os.kill(os.getpid(), signal.SIGTERM)", 143, 1),
        ("raise KeyboardInterrupt", 130, 1),
        ("signal.signal(15, lambda *_: sys.exit(5))\nos.kill(os.getppid(), 15)\nwhile True: pass", 5, 1),
    ],
)
def test_when_it_restarts(code, exit_code, attempts):
    outcome, made = supervised(code)
    assert (outcome.code, made) == (exit_code, attempts), outcome
    assert ("0.1 s" in outcome.output, "0.2 s" in outcome.output) == (attempts > 1, attempts > 2), outcome


def test_the_same_error_at_another_step_is_restarted():
    code = 'Path(os.environ["LIGHTNING_SAFE_ATTEMPT"], "step").write_text(str(min(attempt, 3)))\n{}[0]'
    outcome, made = supervised(code, restarts=9)
    assert made == 4 and "twice in the same way" in outcome.output


def test_no_process_of_an_earlier_attempt_is_left():
    code = """
if attempt == 1:
    Path("left").write_text(str(subprocess.Popen(["sleep", "100"], start_new_session=True, env={}).pid))
    sys.exit(1)
assert not os.path.exists(f"/proc/{Path('left').read_text()}")
"""
    outcome, made = supervised(code)
    if psutil.pid_exists(left := int(Path("left").read_text())):
        psutil.Process(left).send_signal(signal.SIGKILL)
    assert (outcome.code, made) == (0, 2), outcome
