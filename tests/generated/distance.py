"""Measures how far a resumed run is from the uninterrupted one, in things that are not a matter of chance.

The norm between the weights is no such thing: other dropout masks move it either way.
"""

from collections import Counter


def distance(runs, whole):
    """Returns a count for each sort of harm."""
    ranks = list(zip(runs.resumed.ranks, whole.ranks, strict=True))
    trained = _samples(step for rank in range(len(ranks)) for step in runs.history(rank))
    due = _samples(step for rank in whole.ranks for step in rank.steps)
    lost, extra = (due - trained).total(), (trained - due).total()
    if "random-order" in runs.program.traits:
        # Two new shuffles lose different numbers of samples by luck. Whether any is lost is not luck.
        samples = {
            "runs that lose or repeat a sample": int(lost + extra > 0),
            "samples too few or many": abs(lost - extra),
        }
    else:
        samples = {"samples lost": lost, "samples trained on too often": extra}
    written, due_lines = _lines(runs.resumed), _lines(whole)
    return {
        "crashes": int(runs.resumed.ending is not None),
        "ranks with non-finite weights": sum(not got.finite for got, _ in ranks),
        **samples,
        "optimizer steps too few or many": max(abs(got.global_step - want.global_step) for got, want in ranks),
        "schedule steps too few or many": max(abs(got.schedule_steps - want.schedule_steps) for got, want in ranks),
        "lines lost from the user's files": (due_lines - written).total(),
        "lines too many in the user's files": (written - due_lines).total(),
    }


def _samples(steps):
    return Counter(number for step in steps for number in step.samples)


def _lines(run):
    logs = {name: content for name, content in run.files.items() if name.endswith(".log")}
    return Counter((name, line) for name, content in logs.items() for line in content.splitlines())
