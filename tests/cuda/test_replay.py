"""The replay once the context is dead, on the stand-in."""

import pytest
import torch
from torch.nn import functional

from lightning_safe.replay import sandbox
from tests.cuda import replay_cases as cases
from tests.support.cuda_standin import kill_context
from tests.support.models import Net, rows

pytestmark = pytest.mark.compat


@pytest.mark.parametrize("case", cases.CASES)
def test_on_a_dead_context(standin, case):
    standin.run(lambda: case(kill_context)).healthy()


def test_cuda_calls_where_the_replay_is_a_thread(standin):
    def program():
        sandbox.can_fork = lambda: False
        cases.bad_label_after_cuda_calls(kill_context)

    standin.run(program).healthy()


def entropy(model, batch, labels, **options):
    return functional.cross_entropy(model(batch[0]), labels, **options)


def in_place(model, batch):
    batch[1][:].sub_(model.first)
    return entropy(model, batch, batch[1])


def after_reading_activations(model, batch):
    model(batch[0]).argmax().item(), model.scale.item(), torch.rand(1).item()
    return entropy(model, batch, batch[1].int().long())


LOST, LIKELY, CONFIRMED = "[cuda-context-dead]", "evidence: likely", "evidence: confirmed by running"
# The labels are 1, 2 and 3, for three classes.
STEPS = {
    "through a number": (lambda m, b: entropy(m, b, b[1] - int(m.first)), LOST),
    "through a list": (lambda m, b: entropy(m, b, b[1] - torch.tensor(m.first.tolist())), LOST),
    "in place": (in_place, LOST),
    "into gather": (lambda m, b: m(b[0]).gather(1, (b[1] - m.first)[:, None]), LOST),
    "into one_hot": (lambda m, b: functional.one_hot(b[1] - m.first, 3), LOST),
    "as the label to ignore": (lambda m, b: entropy(m, b, b[1], ignore_index=int(m.first) * 3), LIKELY),
    "as the number of classes": (lambda m, b: functional.cross_entropy(m(b[0])[:, : m.first + 2], b[1]), LIKELY),
    "straight into gather": (lambda m, b: (m(b[0]) * m.first).gather(1, b[1][:, None]), CONFIRMED),
    "through a static input": (lambda m, b: entropy(m, b, m.static.copy_(b[1])), CONFIRMED),
    "computed from the batch": (lambda m, b: entropy(m, b, b[1] * 2 + torch.zeros_like(m.first)), CONFIRMED),
    "after reading activations": (after_reading_activations, CONFIRMED),
}


@pytest.mark.slow
def test_only_what_the_replay_did_not_invent_is_confirmed(standin):
    def note_on(step):
        def loss(model, batch):
            return Net.loss(model, batch) if batch[0].is_cuda else step(model, batch)

        return lambda: cases.note_after(
            cases.Dies(kill_context, loss, first=1, scale=1.0, static=[0] * 4), rows()[1] + 1
        )

    said = {name: standin.run(note_on(step)).healthy() for name, (step, _) in STEPS.items()}
    assert {name: note for name, note in said.items() if STEPS[name][1] not in note} == {}
    assert all("value at that step is lost" in said[name] for name in STEPS if STEPS[name][1] != CONFIRMED), said
