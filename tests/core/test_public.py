"""A user's own check, and the options."""

import signal

import pytest
import torch

from lightning_safe import ArgumentError, Check, Finding, LightningSafeError, SafeDDPStrategy, SafeTrainer
from tests.support import spies
from tests.support.models import AllStages, Net, ddp, findings_warned, loader, notes, one_cpu, rank, weights

pytestmark = pytest.mark.compat
EVENTS = ["start", "on_batch", "before_backward", "before_optimizer_step", "on_epoch_end", "close"]


class Grumbles(Check):
    name = "grumbles"
    ids = ("too-loud",)

    def before_backward(self, loss):
        if self.run.rank == self.run.world_size - 1:
            self.run.report.warn(Finding("too-loud", f"at step {self.run.position().step}"))


def test_the_events_and_facts_of_a_run():
    seen = []

    def record(event):
        return lambda self, *args: seen.append((event, tuple(self.run.position()), args, self.run))

    check = type("Recorder", (Check,), {"name": "recorder", **{event: record(event) for event in EVENTS}})
    trainer = one_cpu(
        checks=[check], max_epochs=1, limit_train_batches=2, limit_val_batches=1, accumulate_grad_batches=2
    )
    trainer.fit(model := AllStages(), loader(), loader())
    assert [entry[:2] for entry in seen[1:-2]] == [
        ("on_batch", ("training", 0, 0, 0, 0)),
        ("before_backward", ("training", 0, 0, 0, 0)),
        ("on_batch", ("training", 0, 1, 0, 0)),
        ("before_backward", ("training", 0, 1, 0, 0)),
        ("before_optimizer_step", ("training", 0, 1, 0, 0)),
        ("on_batch", ("validation", 0, 0, 1, 0)),
    ]
    assert [seen[index][0] for index in (0, -2, -1)] == ["start", "on_epoch_end", "close"]
    assert seen[2][2][0] == Net().loss(next(iter(loader()))) / 2 and seen[5][2] == tuple(trainer.optimizers)
    run = seen[0][3]
    assert (run.model, run.device.type, run.stage, run.layout, run.world_size) == (model, "cpu", "fit", "single", 1)


def test_a_name_that_only_our_own_checks_use_means_nothing_on_the_users():
    stages = []

    class Mine(Check):
        name = "mine"
        fit_only = True
        needs = "a GPU"

        def start(self):
            stages.append(self.run.stage)

    one_cpu(checks=[Mine]).test(AllStages(), loader(), verbose=False)
    assert stages == ["test"]


@pytest.mark.parametrize("event", ["applies", "__init__", *EVENTS])
@pytest.mark.parametrize("error", [ZeroDivisionError, StopIteration, BaseException])
def test_a_check_that_raises_is_dropped_with_one_warning(event, error):
    calls = []

    def fail(*_):
        calls.append(event)
        raise error("broken")

    check = type(
        "Broken", (Check,), {"name": "broken", event: staticmethod(fail) if event in ("applies", "start") else fail}
    )
    one_cpu().fit(unwatched := Net(), loader())
    with findings_warned() as said:
        one_cpu(checks=[check, Grumbles]).fit(model := Net(), loader())
    assert sorted(finding.id for finding in said) == ["check-unavailable", "too-loud"] and calls == [event]
    assert "the check broken" in str(said) and "test_public.py" in str(said) and weights(model) == weights(unwatched)


def test_a_check_dropped_inside_another_checks_call_is_not_called_again():
    calls = []

    class MovesABatch(Check):
        name = "moves"

        def before_backward(self, loss):
            calls.append("moves")
            trainer.strategy.batch_to_device(torch.zeros(1))

    class Broken(Check):
        name = "broken"

        def on_batch(self, batch):
            if calls:
                raise ValueError("broken")

        def before_backward(self, loss):
            calls.append("broken")

    trainer = one_cpu(checks=[MovesABatch, Broken], max_steps=1)
    with findings_warned() as said:
        trainer.fit(Net(), loader())
    assert [finding.id for finding in said] == ["check-unavailable"] and calls == ["moves"]


def test_an_interrupt_that_lands_in_a_check_still_ends_the_run():
    class Interrupted(Check):
        name = "interrupted"

        def on_batch(self, batch):
            raise SystemExit(3)

    with pytest.raises(SystemExit):
        one_cpu(checks=[Interrupted]).fit(Net(), loader())


def test_the_error_of_a_signal_handler_is_not_taken_for_the_checks(cpu):
    class Signalled(Check):
        name = "signalled"

        def on_batch(self, batch):
            signal.raise_signal(signal.SIGALRM)

    def program():
        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            one_cpu(checks=[Signalled]).fit(Net(), loader())

    cpu.run(program).healthy()


def test_an_explanation_is_added_and_a_broken_one_changes_nothing():
    class Explains(Check):
        name = "explains"

        def explain(self, failure):
            yield Finding(self.name, f"{len(failure.batch[0])} rows", where=failure.where)
            assert not isinstance(failure.error, KeyError)

    for error in ValueError("mine"), KeyError("mine"):
        model = Net()
        model.loss = lambda batch, error=error: (_ for _ in ()).throw(error)
        with pytest.raises(type(error)) as raised:
            one_cpu(checks=[Explains]).fit(model, loader())
        assert ("[explains]: 4 rows" in notes(raised.value)) == isinstance(error, ValueError)
        assert "[step-failed]" in notes(raised.value)


def test_a_warning_is_given_once_for_all_ranks_and_steps(cpu):
    class Everywhere(Grumbles):
        def before_backward(self, loss):
            self.run.report.warn(Finding("too-loud", f"on rank {self.run.rank}: {loss}"))

    cpu.run_ranks(lambda: ddp({"checks": [Everywhere]}).fit(Net(), loader()))[0].warned_with("too-loud")


@pytest.mark.parametrize("by_variable", [False, True])
def test_stop_on_and_disable(monkeypatch, by_variable):
    def trainer(option, value):
        if by_variable:
            monkeypatch.setenv(f"LIGHTNING_SAFE_{option.upper()}", value)
        return one_cpu(checks=[Grumbles], **{} if by_variable else {option: value})

    with pytest.raises(LightningSafeError, match="too-loud"):
        trainer("stop_on", "stall, too-loud").fit(model := Net(), loader())
    assert weights(model) == weights(Net())
    trainer("disable", "loss,grumbles").fit(model, loader())
    assert weights(model) != weights(Net())


def test_stop_on_reaches_every_rank_even_if_each_catches_it(cpu):
    def program():
        spies.impatient()
        with pytest.raises(LightningSafeError) as raised:
            ddp({"checks": [Grumbles], "stop_on": "too-loud"}).fit(Net(), loader())
        spies.say(f"rank {rank()} is done")
        spies.until_every_watchdog_has_looked()
        return raised.value.findings[-1].id

    assert [outcome.healthy() for outcome in cpu.run_ranks(program)] == ["too-loud"] * 2


def test_the_options_of_several_parts_add_up():
    strategy = SafeDDPStrategy(stop_on="too-loud", disable="loss")
    options = SafeTrainer(strategy=strategy, accelerator="cpu", checks=[Grumbles], disable="watchdog")._run.options
    assert (options.stop_on, options.disable, options.checks) == ({"too-loud"}, {"loss", "watchdog"}, (Grumbles,))


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        (dict(ignore=["deadlok"]), "did you mean deadlock"),
        (dict(stop_on="non-finite-los"), "did you mean non-finite-loss"),
        (dict(disable="even_epochs"), "did you mean even-epochs"),
        (dict(disable="uneven-batches"), "even-epochs"),
        (dict(checks=[Grumbles(None)]), "pass the class itself"),
        (dict(checks=[Check]), "has no name"),
        (dict(checks=[torch.nn.Linear]), "not a subclass of Check"),
    ],
)
def test_what_cannot_be_meant_is_refused(options, advice):
    with pytest.raises(ArgumentError, match=advice):
        SafeTrainer(**options)


@pytest.mark.parametrize(("option", "word"), [("IGNORE", "stal"), ("STOP_ON", "stal"), ("DISABLE", "watchdg")])
def test_a_misspelt_variable_is_warned_of(monkeypatch, option, word):
    monkeypatch.setenv(f"LIGHTNING_SAFE_{option}", word)
    with findings_warned() as said:
        one_cpu()
    assert [finding.id for finding in said] == ["unknown-argument"] and "did you mean" in said[0].fix
