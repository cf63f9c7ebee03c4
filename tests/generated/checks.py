"""The checks on a program's runs. Each yields one short text for each thing that is wrong."""

import csv
import io
import itertools
import pickle
from collections import Counter

import torch

from tests.generated import samples
from tests.generated.distance import distance


def uninterrupted(ours, stock):
    """An uninterrupted run gives stock's results and files, and no finding."""
    got, want = ours.uninterrupted, stock.uninterrupted
    yield from (f"false alarm: {finding}" for finding in got.findings)
    if difference := _first_difference(got, [rank.steps for rank in got.ranks], want):
        yield difference
    if names := got.files.keys() ^ want.files.keys():
        yield f"files that only one side has: {sorted(names)}"
    for name in got.files.keys() & want.files.keys():
        has_ranks = name.endswith("metrics.csv") and len(got.ranks) > 1
        own, theirs = (_training_values(run.files[name]) if has_ranks else run.files[name] for run in (got, want))
        if not name.endswith(".ckpt") and own != theirs:
            yield f"{name} has other contents"


def _training_values(table):
    """On several ranks, the reference for a validation's values is one device, as in tests/evaluation."""
    rows = csv.DictReader(table.decode().splitlines())
    return [{name: bool(value) if name.startswith("val_") else value for name, value in row.items()} for row in rows]


def calls(ours, stock):
    """An uninterrupted run calls each function of the program as often as stock does."""
    for rank, (got, want) in enumerate(zip(ours.uninterrupted.ranks, stock.uninterrupted.ranks, strict=True)):
        for name in sorted(got.calls.keys() | want.calls.keys()):
            made, due = got.calls[name], want.calls[name]
            if made.total() != due.total():
                yield f"{name} on rank {rank}: {made.total()} calls for {due.total()}, from {_callers(made, due)}"


def stop(ours, stock):
    """The stopped run ends as its kind of stop should, and says nothing but that a signal came."""
    expected = "SIGTERMException(143)" if "signal" in ours.program.traits else None
    if wrong := {rank.ending for rank in ours.stopped.ranks} - {expected}:
        yield f"ended with {wrong.pop()}, not {expected}"
    if ours.stopped is not ours.uninterrupted:
        yield from _false_alarms(ours.stopped, allowed="stopped-by-signal" if expected else None)


def exact(ours, stock):
    """A resumed run is exact or says why not. If all its kinds must be exact, it is exact and silent."""
    strict = ours.program.must_be_exact
    yield from _false_alarms(ours.resumed, allowed=None if strict else "resume-inexact")
    if difference := inexactness(ours, stock):
        if strict:
            yield f"must be exact, but {difference}"
        elif "resume-inexact" not in ours.resumed.outcome.ids:
            yield f"says nothing, but {difference}"


def never_further(ours, stock):
    """A resumed run is in no respect further from the uninterrupted run than stock's resume is."""
    harm = distance(ours, stock.uninterrupted)
    if any(harm.values()):  # If not, stock cannot be closer, which saves its two runs.
        harm_on_stock = distance(stock, stock.uninterrupted)
        if harm_on_stock["crashes"]:  # That run has no result to be further from.
            return
        for name, amount in harm.items():
            if amount > harm_on_stock[name]:
                yield f"{name}: {amount}, and {harm_on_stock[name]} on stock"


def checkpoints(ours, stock):
    """A checkpoint holds no sample, and loads with `weights_only=True`."""
    folders = ours.uninterrupted.files, ours.files_at_the_stop, ours.resumed.files
    saved = {content: name for files in folders for name, content in files.items() if name.endswith(".ckpt")}
    for content, name in saved.items():
        yield from faults_of_checkpoint(name, content)


CHECKS = [uninterrupted, calls, stop, exact, never_further, checkpoints]


def faults_of_checkpoint(name, content):
    if found := samples.found_in(content):
        yield f"{name} holds {' and '.join(found)}"
    try:
        torch.load(io.BytesIO(content), weights_only=True)
    except pickle.UnpicklingError:
        yield f"{name} needs {torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(content))} to load"


def inexactness(ours, stock):
    """Returns the first difference between the resumed run and stock's uninterrupted one, or None."""
    histories = [ours.history(rank) for rank in range(len(ours.resumed.ranks))]
    return _first_difference(ours.resumed, histories, stock.uninterrupted)


def _callers(made, due):
    """Names the lines behind a difference in calls. A wrapper of ours that only passes a call on is left out."""
    surplus = Counter()
    for origin in made | due:
        surplus[origin[0]] += made[origin] - due[origin]
    return ", ".join(sorted({ours or theirs for theirs, ours in (made - due) | (due - made) if surplus[theirs]}))


def _false_alarms(run, allowed):
    return (f"false alarm: {text}" for text in run.findings if not text.startswith(f"lightning-safe[{allowed}]"))


def _first_difference(run, histories, reference):
    if run.ending:
        return f"it ended with {run.ending}"
    for rank, (got, steps, want) in enumerate(zip(run.ranks, histories, reference.ranks, strict=True)):
        for number, (step, due) in enumerate(itertools.zip_longest(steps, want.steps)):
            if step != due:
                return f"batch {number} of rank {rank} is {step}, not {due}"
        for what, values, due in ("weight", got.weights, want.weights), ("metric", got.metrics, want.metrics):
            for name in values | due:
                if values.get(name) != due.get(name):
                    return f"{what} {name} of rank {rank} is {_unlike(values.get(name), due.get(name))}"
    return None


def _unlike(value, due):
    if isinstance(value, list) and isinstance(due, list):
        value, due = next(pair for pair in itertools.zip_longest(value, due) if pair[0] != pair[1])
    return f"{value}, not {due}"
