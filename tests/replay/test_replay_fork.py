"""The program does not notice the fork in which a NaN's step is replayed."""

import gc
import os
import signal
import subprocess
import sys

import pytest

from tests.support.models import Net, loader, one_cpu, place_of


class Divides(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) / (batch_idx != 3)  # the fault


@pytest.mark.parametrize("freezes", [False, True])
def test_no_handler_for_a_fork_or_a_child_runs(cpu, freezes):
    def program():
        calls = []
        handlers = {name: lambda name=name: calls.append(name) for name in ("before", "after_in_parent")}
        os.register_at_fork(**handlers, after_in_child=lambda: os._exit(1))
        signal.signal(signal.SIGCHLD, lambda *_: calls.append("SIGCHLD"))
        if freezes:
            gc.freeze()
        one_cpu().fit(Divides(), loader())
        during_the_fit = calls.copy()
        return during_the_fit, os.waitstatus_to_exitcode(os.waitpid(os.fork(), 0)[1]), sorted(calls)

    outcome = cpu.run(program)
    assert place_of("the fault") in outcome.warned_with("non-finite-loss")
    assert outcome.value == ([], 1, ["SIGCHLD", "after_in_parent", "before"])


def test_the_end_of_the_programs_own_child_is_not_missed(cpu):
    def program():
        from lightning_safe.replay import forking

        calls = []
        signal.signal(signal.SIGCHLD, lambda *_: calls.append("SIGCHLD"))
        with forking.child_running(lambda: os._exit(0)):
            own = subprocess.Popen([sys.executable, "-S", "-c", ""])
            os.waitid(os.P_PID, own.pid, os.WEXITED | os.WNOWAIT)
        return calls, own.wait()

    assert cpu.run(program).healthy() == (["SIGCHLD"], 0)


def test_a_refused_fork_costs_only_the_line(cpu):
    def program():
        def refuse(event, _):
            if event == "os.fork":
                raise BlockingIOError(11, "Resource temporarily unavailable")

        sys.addaudithook(refuse)
        one_cpu().fit(Divides(), loader())

    finding = cpu.run(program).warned_with("non-finite-loss")
    assert "at step 3" in finding and "no process could be started" in finding
