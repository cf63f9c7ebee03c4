"""Explains an error in loading a batch: a sample that cannot be read or collated, or a worker that died or hung."""

import dis
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations, islice
from types import CodeType
from typing import Any

from torch.utils.data import default_collate

from lightning_safe.batches.shapes import SCALARS
from lightning_safe.core import catalogue, loader_internals
from lightning_safe.core.frames import Line, definition, is_from_signal_handler, printed, user_line
from lightning_safe.core.samples import Samples, name_of
from lightning_safe.errors import rereading
from lightning_safe.errors.failure import Failure
from lightning_safe.errors.known_errors import with_known_cause
from lightning_safe.findings import Finding, listed, name_ending, summarise

_READ_AGAIN = "confirmed by reading this batch again, outside the worker."
_NOT_A_SAMPLES_FAULT = {"shared-memory-full", "too-many-open-files", "host-memory-full", "cuda-in-dataset"}
_MOST_PARTS = 200
_MOST_KINDS = 64
_DEEPEST = 4
_TYPE_NAMES = {"None": "NoneType", "text": "str", "a mapping": "dict"}
_FIXES = {
    "sample-shapes": "resize, crop or pad to one size in the dataset, or pass a collate_fn that pads.",
    "sample-type": "return tensors, arrays, numbers or strings, laid out alike in every sample; or pass a collate_fn.",
}
# The evidence and the fix, where the signal comes from outside.
_BY_SIGNAL = {
    "SIGKILL": (
        "likely the system's out-of-memory killer, or the job's memory limit; dmesg or the scheduler would say so.",
        "lower num_workers and prefetch_factor, or ask for more memory. Each worker copies the data that it touches.",
    ),
    "SIGBUS": (
        "likely a full /dev/shm, through which workers pass their batches.",
        "give the container more (--shm-size=8g or --ipc=host), or lower num_workers.",
    ),
    "SIGTERM": (
        "likely a scheduler or a launcher that is ending the job, and no fault of the dataset.",
        "look in its log for a time limit, a pre-emption or another rank's error.",
    ),
}


def bad_sample(failure: Failure) -> Finding | None:
    """Finds the sample that could not be read, or that could not be put in a batch with the others."""
    fetch = loader_internals.failed_fetch(failure.lines)
    if fetch is None or _NOT_A_SAMPLES_FAULT & failure.suspects or is_from_signal_handler(failure.error):
        return None
    # A worker's start-up and the sampler raise through the same call as a worker's batch.
    functions = [line.function for line in failure.lines_with_workers]
    if "fetch" not in functions:
        return None
    samples, items = fetch
    if items is not None:
        finding = _cannot_collate(samples, items, failure, failure.summary, "confirmed by looking at the samples.")
    elif key := _being_read(samples, failure.lines):
        finding = _unreadable(samples, key, failure, "confirmed: the dataset was reading it.")
    else:
        finding = rereading.attempt(lambda: _load_again(samples, failure)) if samples.one_by_one else None
    is_in_collate = any("collate" in function for function in functions)
    if finding is None and failure.suspects & _FIXES.keys() and is_in_collate:
        finding_id = "sample-shapes" if "sample-shapes" in failure.suspects else "sample-type"
        finding = Finding(
            finding_id,
            f"the {samples.name(samples.keys, most=32)} cannot be put in one batch: {failure.summary}",
            evidence="confirmed: the collate function raised.",
            fix=_FIXES[finding_id],
        )
    finding = finding or Finding(
        "sample-failed",
        f"loading {samples.one_of()} raised {failure.summary}",
        evidence="confirmed for the batch; the error could not be traced to one sample.",
        fix="load these samples by hand, with dataset[index] and then the collate function.",
    )
    if finding.id == "sample-failed":
        finding = with_known_cause(finding, failure)
    has_line = user_line(failure.lines_with_workers)
    return finding if has_line else replace(finding, where=failure.at(samples.reader))


def _being_read(samples: Samples, lines: Sequence[Line]) -> list[Any]:
    """Returns the key that the outermost ``__getitem__`` was given, unless that has assigned to its argument."""
    line = next((line for line in reversed(lines) if line.function == "__getitem__"), None)
    if line is None or (code := line.frame.f_code).co_argcount < 2:
        return []
    if code.co_varnames[1] in _assigned_in(code):
        return []
    dataset, index = map(line.frame.f_locals.get, code.co_varnames[:2])
    given = Samples.of(dataset, index, None).keys
    return [
        key for key in samples.keys if any(owner is dataset and (own,) == given for owner, own in samples.sources(key))
    ][:1]


def _assigned_in(code: CodeType) -> Iterator[str]:
    """Yields the local variables that some code assigns.

    From Python 3.13 on, one instruction can assign two variables, or assign one and load another.
    """
    for step in dis.get_instructions(code):
        if step.opname in ("STORE_FAST", "STORE_DEREF"):
            yield step.argval
        elif step.opname.startswith("STORE_FAST_"):
            yield from step.argval[: step.opname.count("STORE_")]


def _unreadable(samples: Samples, keys: list[Any], failure: Failure, evidence: str) -> Finding:
    return Finding(
        "sample-failed",
        f"reading {samples.name(keys)} raised {failure.summary}",
        evidence=evidence,
        fix=f"repeat it with dataset[{keys[0]!r}], then fix the code or that sample.",
    )


def _load_again(samples: Samples, failure: Failure) -> Finding | None:
    """Reads and collates the samples again, to find the one that fails.

    Only the same error counts: the sandbox has no network, no open file and other random numbers.
    """
    items = []
    for key in samples.keys:
        try:
            items.append(samples.read(key))
        except Exception as error:
            return _unreadable(samples, [key], failure, _READ_AGAIN) if _is_same(error, failure) else None
    try:
        samples.collate(items)
    except Exception as error:  # In a worker torch stacks into shared memory, and words its errors differently.
        if not any(line.function.startswith("__getitem") for line in printed(failure.worker_traceback)):
            return _cannot_collate(samples, items, failure, summarise(error), _READ_AGAIN)
    return None


def _is_same(error: Exception, failure: Failure) -> bool:
    """Tells whether an error is the one that was raised, apart from addresses, which differ between processes."""
    ours, theirs = (re.sub(r"0x[0-9a-f]+", "", text)[:200] for text in (summarise(error), failure.summary))
    return ours == theirs


def _cannot_collate(samples: Samples, items: Any, failure: Failure, error: str, evidence: str) -> Finding | None:
    """Finds the part in which the samples differ, or whose type torch cannot put in a batch."""
    if not samples.one_by_one or not isinstance(items, list) or len(items) != len(samples.keys):
        return None
    is_default = samples.collate is default_collate
    layouts = [dict(_layout(item, "", is_default or "sample-shapes" in failure.suspects)) for item in items]
    for path in dict.fromkeys(path for layout in layouts for path in layout):
        found = [layout.get(path, "missing") for layout in layouts]
        if pair := next((pair for pair in _differences(found) if is_default or _is_about(error, path, *pair)), None):
            (odd, usual), count = pair, found.count(pair[1])
            keys = [key for key, text in zip(samples.keys, found, strict=True) if text == odd]
            like = samples.name([samples.keys[found.index(usual)]]) if count == 1 else f"{count} others of the batch"
            differs_in_size = all(text.startswith(("of shape", "of length")) for text in (odd, usual))
            finding_id = "sample-shapes" if differs_in_size else "sample-type"
            part = f"sample{path}" if path else "the sample"
            message = f"{part} is {odd} in {samples.name(keys)}, but {usual} in {like}."
            return Finding(finding_id, message, evidence=evidence, fix=_FIXES[finding_id])
    refused = re.search(r"found <class '(?:[\w.]+\.)?(\w+)'>", failure.summary)
    if is_default and refused and layouts:
        kind = "None" if refused[1] == "NoneType" else f"of type {refused[1]}"
        if paths := [f"sample{path}" for path, text in layouts[0].items() if text == kind]:
            message = f"{listed(paths)} is {kind} in {samples.name(samples.keys)}, which torch cannot put in a batch."
            return Finding("sample-type", message, evidence=evidence, fix=_FIXES["sample-type"])
    return None


def _differences(found: list[str]) -> Iterator[tuple[str, str]]:
    """Yields pairs of an odd description and a more usual one, the most usual first."""
    ranked = [text for text, _ in Counter(found).most_common(_MOST_KINDS)]
    return ((odd, usual) for usual, odd in combinations(ranked, 2))


def _is_about(error: str, path: str, *texts: str) -> bool:
    """Tells whether the error names this difference. A collate function of the user's may be made for others."""
    if all(text.startswith("of shape") for text in texts):
        shapes = [re.findall(r"\d+", shape) for shape in re.findall(r"[\[(][\d, ]*[\])]", error)]
        return all(re.findall(r"\d+", text) in shapes for text in texts)
    if all(text.startswith("of length") for text in texts):
        return "length" in error and all(re.search(rf"\b{text.split()[-1]}\b", error) for text in texts)
    if "missing" in texts:
        return error.startswith("KeyError: ") and path.endswith(f"[{error.removeprefix('KeyError: ')}]")
    names = {_TYPE_NAMES.get(text, text.removeprefix("of type ")) for text in texts}
    return not names.isdisjoint(re.findall(r"\w+", error))


def _layout(value: Any, path: str, with_sizes: bool, depth: int = 0) -> Iterator[tuple[str, str]]:
    """Describes each part of a sample. Sizes are optional, as a collate function of the user's may take any."""
    if value is None:
        yield path, "None"
    elif isinstance(value, str | bytes):
        yield path, "text"
    elif type(value) in SCALARS or hasattr(value, "shape"):
        yield path, f"of shape {tuple(getattr(value, 'shape', ()))}" if with_sizes else "numeric"
    elif isinstance(value, Mapping | list | tuple):
        is_mapping = isinstance(value, Mapping)
        yield path, "a mapping" if is_mapping else f"of length {len(value)}" if with_sizes else "a sequence"
        inner = value.items() if isinstance(value, Mapping) else enumerate(value if with_sizes else ())
        for key, item in islice(inner, _MOST_PARTS if depth < _DEEPEST else 0):
            yield from _layout(item, f"{path}[{key!r}]", with_sizes, depth + 1)
    else:
        yield path, f"of type {type(value).__name__}"


def dead_worker(failure: Failure) -> Finding | None:
    """Says how a loader's worker died, and on which sample if that can be found."""
    if not (pids := _pids(failure)) or not (worker := loader_internals.dead_worker(pids)):
        return None
    samples = worker.unfinished
    message = f"worker {worker.number} of the loader of {name_of(worker.dataset)} {name_ending(worker.code)}"
    line = samples.reader if samples else definition(getattr(type(worker.dataset), "__iter__", None))
    # The error strikes wherever the main process happens to be, so that line is not to blame.
    where = failure.at(line) if line else failure.position
    died = partial(Finding, "loader-worker-died", where=where)
    if known := _BY_SIGNAL.get(name_ending(worker.code).split()[-1]):
        return died(f"{message}.", evidence=known[0], fix=known[1])
    fix = "run with num_workers=0 under `python -X faulthandler` to see the line"
    if samples and (keys := rereading.that_crashes(samples)):
        evidence = "confirmed: reading that sample ends another process too."
        return died(f"{message} on {samples.name(keys)}.", evidence=evidence, fix=f"{fix}, or leave it out.")
    evidence = "confirmed by its exit status. What it printed, if anything, is above."
    details = (f"it had not delivered {samples.name(samples.keys, most=32)}",) if samples else ()
    return died(f"{message}.", evidence=evidence, fix=f"{fix}.", details=details)


def _pids(failure: Failure) -> list[int]:
    if named := re.search(r"DataLoader worker \(pid(?:\(s\))? ([\d, ]+)\)", str(failure.error)):
        return list(map(int, re.findall(r"\d+", named[1])))
    return loader_internals.dying_workers(failure.error)


def slow_worker(failure: Failure) -> Finding | None:
    """Names the samples that a worker did not deliver within the loader's timeout."""
    if "loader-timeout" not in failure.suspects or not (samples := loader_internals.awaited_samples(failure.lines)):
        return None
    return Finding(
        "loader-timeout",
        f"a worker did not deliver {samples.name(samples.keys, most=32)} within the loader's timeout.",
        where=failure.at(samples.reader),
        evidence="confirmed: the loader was waiting for this batch.",
        fix=catalogue.entries()["loader-timeout"].fix,
    )
