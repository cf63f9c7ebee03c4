"""Fits that overlap in threads, as in a sweep: each is stock's, and together they leave the process as it was."""

import itertools
import os
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import _utils, dataloader

from lightning_safe import SafeTrainer
from lightning_safe.checkpoints.resume.tripwires import Tripwire
from lightning_safe.core import scoped
from lightning_safe.core.patches import Patches
from lightning_safe.cuda import warmup
from tests.support.models import Net, loader, weights

pytestmark = pytest.mark.compat
SECONDS = 60


def process_state():
    owners = [_utils.signal_handling, dataloader._BaseDataLoaderIter, sys.stdout, sys.stderr, Overlapping]
    return {
        "attributes": [dict(vars(owner)) for owner in owners],
        "signals": list(map(signal.getsignal, signal.valid_signals())),
        "variables": dict(os.environ),
        "hooks": (sys.excepthook, sys.stdout, sys.stderr, dict(ForkingPickler._extra_reducers)),
        "warnings": (list(warnings.filters), warnings.showwarning, warnings._showwarnmsg_impl),
        "threads": [thread.name for thread in threading.enumerate() if thread.name.startswith("lightning-safe")],
        "files": len(os.listdir("/proc/self/fd")) if sys.platform == "linux" else None,
    }


class Overlapping(Net):
    """Meets the other fit inside a hook that we watch, where every patch is in place."""

    def __init__(self, meet=lambda: None):
        super().__init__()
        self.meet = meet

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.meet()


def trained(trainer_class, folder, meet=lambda: None):
    trainer = trainer_class(accelerator="cpu", max_epochs=2, default_root_dir=folder, enable_progress_bar=False)
    trainer.fit(model := Overlapping(meet), loader())
    return weights(model)


def overlap(fit, main, ends_first):
    """Fit 0 begins before fit 1. ``main`` is the one on the main thread, if either is."""
    began, ended = [threading.Event(), threading.Event()], [threading.Event(), threading.Event()]

    def run(number):
        def meet():
            began[number].set()
            assert began[1].wait(SECONDS) and (number == ends_first or ended[ends_first].wait(SECONDS))

        assert number == 0 or began[0].wait(SECONDS)
        try:
            return fit(str(number), meet)
        finally:
            ended[number].set()

    with ThreadPoolExecutor() as pool:
        others = [pool.submit(run, number) for number in (0, 1) if number != main]
        return ([] if main is None else [run(main)]) + [other.result() for other in others]


def test_in_any_order_both_fits_are_stocks_and_nothing_is_left(cpu):
    def program():
        stock = trained(pl.Trainer, "stock")
        trained(SafeTrainer, "first")  # What is imported on first use may add a filter or a variable.
        before = process_state()
        for main, ends_first in itertools.product([0, 1, None], [0, 1]):
            assert overlap(lambda *args: trained(SafeTrainer, *args), main, ends_first) == [stock, stock]
            after = process_state()
            assert not [name for name in before if before[name] != after[name]], (main, ends_first, before, after)
        # The exit ends a persistent worker with SIGTERM, and waits for it.
        sys.kept_until_the_exit = loader(num_workers=1, persistent_workers=True)
        assert len(list(sys.kept_until_the_exit)) == 8

    cpu.run(program).healthy()


def test_a_warm_up_leaves_the_warnings_of_other_threads_alone():
    def product(*factors):
        warnings.warn("ours", stacklevel=1)
        with ThreadPoolExecutor() as other:
            other.submit(warnings.warn, "theirs").result()
        return torch.mm(*factors)

    route = warmup.Route("GEMM", product, ((2, 2), (2, 2)))
    with warnings.catch_warnings(record=True, action="always") as caught:
        before = list(warnings.filters)
        assert warmup._try(route, torch.device("cpu"), torch.float32) is None and warnings.filters == before
    assert {str(warning.message) for warning in caught} == {"theirs"}


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_shared_changes_can_end_in_any_order(order):
    module, owner = SimpleNamespace(call=list), Net()
    stacks, left = [ExitStack() for _ in order], list(range(3))
    for number, stack in enumerate(stacks):
        stack.enter_context(scoped.wrapped(module, "call", lambda call, number=number: [*call(), number]))
        stack.enter_context(scoped.variables({"TESTS_SHARED": str(number)}))
        (hooks := Patches()).before(owner, "forward", print)
        stack.callback(hooks.remove)
    for number in order:
        assert (module.call(), os.environ["TESTS_SHARED"]) == (left, str(left[-1]))
        assert "TESTS_SHARED" not in scoped.users_variables()
        stacks[number].close()
        left.remove(number)
    assert module.call is list and "TESTS_SHARED" not in os.environ and "forward" not in vars(owner)


def test_a_wrapper_that_the_user_puts_around_ours_stays_and_ours_goes_quiet():
    module = SimpleNamespace(call=list)
    with scoped.wrapped(module, "call", lambda call: ["ours"]):
        module.call = theirs = lambda inner=module.call: [*inner(), "theirs"]
    assert module.call is theirs and module.call() == ["theirs"]


def test_a_resumed_fit_that_ends_leaves_the_tripwire_to_another_of_its_class():
    class Counter:
        def __init__(self):
            self.seen = 0

    first, second, reads = Counter(), Counter(), []
    wire = Tripwire.watch(first, "seen", lambda: reads.append("first"))
    Tripwire.watch(second, "seen", lambda: reads.append("second"))
    wire.forget(first)
    assert first.seen == second.seen == 0 and reads == ["second"] and "seen" not in vars(Counter)
