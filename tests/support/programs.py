"""Runs a test's program in a process of its own, as a user would, and collects what the user would see."""

import contextlib
import copyreg
import importlib
import itertools
import json
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import psutil
import torch

# cloudpickle fails on a function that names one of these.
for special in torch.backends, torch.backends.cudnn:
    copyreg.pickle(type(special), lambda module: (importlib.import_module, (module.__name__,)))

ROOT = Path(__file__).parents[2]
LIMIT = 120
_FINDING = re.compile(r"lightning-safe\[([a-z0-9-]+)\]")
# A port that the system chose could go to a parallel test before a rank binds it. So each of pytest's processes has
# its own block, below the range that the system hands out.
_BLOCK_SIZE = 200
_FIRST_PORT = 10_000 + os.getpid() % 100 * _BLOCK_SIZE
_PORTS = itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + _BLOCK_SIZE))


def fork_workers_by_default():
    """Python 3.14 starts them from a fork server, which imports torch anew and cannot get a test's local classes.

    A test of those workers names their start method, or runs a script.
    """
    if multiprocessing.get_all_start_methods()[0] == "forkserver":
        multiprocessing.set_start_method("fork", force=True)


def free_port():
    for port in itertools.islice(_PORTS, _BLOCK_SIZE):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError(f"all {_BLOCK_SIZE} ports from {_FIRST_PORT} on are taken")


def environment(**variables):
    path = os.pathsep.join(
        filter(None, [str(ROOT), str(ROOT / "tests/support/quick_start"), os.environ.get("PYTHONPATH")])
    )
    defaults = {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "MASTER_PORT": str(free_port())}
    return {**os.environ, **defaults, **{name: str(value) for name, value in variables.items()}}


@dataclass
class Outcome:
    code: int
    output: str
    value: object = None

    @property
    def ids(self):
        """The id of each finding that was printed, in order."""
        return _FINDING.findall(self.output)

    def findings(self, finding_id):
        """The text of each finding with this id."""
        text = re.sub(r"(?m)^\[rank\d+\]: ", "", self.output)
        return re.findall(rf"lightning-safe\[{finding_id}\].*(?:\n  .*)*", text)

    def finding(self, finding_id):
        """The text of a finding that must have been printed exactly once."""
        assert self.ids.count(finding_id) == 1, self.output
        return self.findings(finding_id)[0]

    def stopped_with(self, finding_id):
        assert self.code != 0, self.output
        finding = self.finding(finding_id)
        assert finding.splitlines()[0] in "\n".join(self.output.splitlines()[-25:]), self.output
        return finding

    def warned_with(self, finding_id):
        from tests.support.models import assert_marked_as_warnings  # A stock server must not import us.

        assert_marked_as_warnings(finding_id)
        assert (self.code, self.ids) == (0, [finding_id]), self.output
        return self.finding(finding_id)

    def healthy(self):
        assert (self.code, self.ids) == (0, []), self.output
        return self.value

    def __repr__(self):
        return f"exit code {self.code}\n{self.output[-6000:]}"


def _is_alive(group):
    """Whether any process of the group still runs. Only its own members are read from /proc."""
    for pid in psutil.pids():
        with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
            if os.getpgid(pid) == group and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                return True
    return False


def wait_for(condition, seconds=LIMIT / 2):
    """Polls until the condition holds or the time is up, and returns its last value."""
    started = time.monotonic()
    while not (met := condition()) and (waited := time.monotonic() - started) < seconds:
        time.sleep(min(0.005 + waited / 50, 0.03))
    return met


def wait_until_printed(words):
    """Holds a forked program back until any rank has printed this. A sleep cannot order ranks on a busy machine."""
    log = Path(os.environ["TESTS_LOG"])
    if not wait_for(lambda: words in log.read_text(errors="replace")):
        raise TimeoutError("no rank printed the words that this one waits for")


def _settle(groups, ended, log):
    """Fails for a hang or for a process left behind, and ends the groups either way."""
    finished = wait_for(ended, LIMIT)
    gone = finished and wait_for(lambda: not any(map(_is_alive, groups())), 10)
    for group in groups():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)
    output = log.read_text(errors="replace")
    assert finished, f"it hangs:\n{output}"
    assert gone, f"it leaves processes behind:\n{output}"
    return output


class Server:
    """A fresh interpreter takes seconds to import torch, so programs are forked from one that already has."""

    def __init__(self, **variables):
        command = [sys.executable, "-m", "tests.support.server"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, text=True, env=environment(**variables))

    def close(self):
        self.process.stdin.close()
        self.process.wait(LIMIT)

    def run(self, program, **variables):
        return self._run_together(program, [variables])[0]

    def run_ranks(self, program, count=2, start=None, **variables):
        """Starts ranks as a cluster's launcher would, with one log. Returns each rank's outcome."""
        ranks = range(count) if start is None else start
        return self._run_together(program, [{"LOCAL_RANK": rank, **variables} for rank in ranks])

    def _run_together(self, program, settings):
        port = free_port()
        with tempfile.TemporaryDirectory() as name:
            log, folders = Path(name, "log"), [Path(name, str(index)) for index in range(len(settings))]
            log.touch()
            for folder, variables in zip(folders, settings, strict=True):
                folder.mkdir()
                (folder / "program").write_bytes(cloudpickle.dumps(program))
                variables = {key: str(value) for key, value in {"MASTER_PORT": port, **variables}.items()}
                request = {"folder": str(folder), "cwd": os.getcwd(), "log": str(log), "variables": variables}
                print(json.dumps(request), file=self.process.stdin, flush=True)
            output = _settle(
                lambda: [int((folder / "pid").read_text()) for folder in folders if (folder / "pid").exists()],
                lambda: all((folder / "code").exists() for folder in folders),
                log,
            )
            return [Outcome(int((folder / "code").read_text()), output, _value(folder)) for folder in folders]


def _value(folder):
    return cloudpickle.loads((folder / "value").read_bytes()) if (folder / "value").exists() else None


def run_commands(*commands, **variables):
    """Runs commands side by side in fresh interpreters, with one log. Returns each one's outcome."""
    with tempfile.NamedTemporaryFile("a") as log:
        settings = dict(env=environment(**variables), stdout=log, stderr=log, stdin=subprocess.DEVNULL)
        processes = [
            subprocess.Popen([sys.executable, *map(str, words)], start_new_session=True, **settings)
            for words in commands
        ]
        output = _settle(
            lambda: [process.pid for process in processes],
            lambda: all(process.poll() is not None for process in processes),
            Path(log.name),
        )
    return [Outcome(process.returncode, output) for process in processes]


def write_script(source, name="train.py"):
    Path(name).write_text(textwrap.dedent(source))
    return name


def run_script(source, *arguments, **variables):
    return run_commands([write_script(source), *arguments], **variables)[0]
