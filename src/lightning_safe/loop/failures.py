"""Describes an error that ends a loop, and explains one that has come out of a replica of ``nn.DataParallel``."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn import DataParallel, Module

from lightning_safe.core import signatures
from lightning_safe.core.frames import stack, unwound
from lightning_safe.errors.causes import find_cause
from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding, summarise
from lightning_safe.loop.training import Training
from lightning_safe.loop.words import OF_TRAINER
from lightning_safe.replay.step import RecordedStep, Replay, analyse_step

_FAILS = re.compile(r"raise\b|[\w.]*exit\([1-9]")


def diagnose(training: Training, error: Exception) -> tuple[Failure, list[Finding]]:
    """Returns where the loop was when it raised, and the causes that are known."""
    run, lines, feed = training.describe(), unwound(error), training.watcher.feed
    models = (line.frame.f_locals.get("self") for line in reversed(lines) if line.function == "_call_impl")
    model, outermost = (
        run.model,
        next((one for one in models if isinstance(one, Module) and [*Module.parameters(one)]), None),
    )
    if outermost is not None and set(map(id, Module.modules(model))).isdisjoint(map(id, Module.modules(outermost))):
        model = outermost
    is_loading = any(line.module == "torch.utils.data.dataloader" for line in lines)
    in_step = not is_loading and bool(outermost is not None or run.is_in_loop(lines) or training.is_open)
    step, stage = training.batch.kept_alive() if in_step else None, str(training.at) if in_step else ""
    if in_step and (step is None or step.args[0] is None):  # Not all inputs are kept.
        calls = (line.frame.f_locals for line in lines if line.function == "_call_impl")
        step = next(
            (RecordedStep([call.get("kwargs") or call.get("args")]) for call in calls if call.get("self") is outermost),
            step,
        )
    if is_loading:
        stage = f"epoch {training.at.epoch}, loading batch {feed.count}"
    position = ", ".join(filter(None, [f"rank {run.rank}", stage]))
    failure = Failure(error, model, step and step.args[0], position, in_step, "", run.samples() if step else None)
    for value in (v for line in lines if not line.in_framework for v in [*line.frame.f_locals.values()]):
        if type(value) is Tensor and value.is_cuda and not value.dim():  # The loss of a first step.
            training.forward.find_labels(value, training.held_batches())
    findings = training.checks.explain(failure) or training.watcher.job.checks.explain(failure)
    findings = [one for one in findings if one.id != "hook-failed" and not OF_TRAINER.search(one.message)]
    return failure, list(_in_replica(failure, findings)) or findings


def is_handled(error: BaseException) -> bool:
    """Tells whether an error is an exit with no failure, or is in or on its way to a handler that may go on."""
    if isinstance(error, SystemExit) or error.__traceback__ is None:
        return not getattr(error, "code", None)
    first, *callers = stack(error.__traceback__.tb_frame)
    names = {kind.__name__ for kind in type(error).__mro__}
    for line in [first, *(line for line in callers if not (line.in_framework or line.installed))]:
        for block in (node for node in line.syntax() if isinstance(node, ast.Try)):
            is_inside = block.lineno <= line.number <= (block.body[-1].end_lineno or 0)
            for handler in (one for one in block.handlers if not _FAILS.match(ast.unparse(one.body[-1]))):
                caught = re.findall(r"\w+", ast.unparse(handler.type)) if handler.type else names
                is_running = handler.lineno <= line.number <= (handler.end_lineno or 0)
                if is_running or (is_inside and not names.isdisjoint(caught)):
                    return True
    return not first.syntax()


def _in_replica(failure: Failure, findings: list[Finding]) -> Iterator[Finding]:
    """Yields the cause, and then the replica's own error. torch keeps only its text, so the replica is run again."""
    calls = {
        line.function: line.frame.f_locals for line in failure.lines if line.module.startswith("torch.nn.parallel")
    }
    place = re.search(r"in (replica (\d+) on device \d+)", str(failure.error))
    if not place or not isinstance(wrapper := calls.get("forward", {}).get("self"), DataParallel):
        return
    given = calls["forward"]["inputs"][int(place[2])], calls["forward"]["module_kwargs"][int(place[2])]

    def cause(replay: Replay) -> Finding | None:
        try:
            replay.run(lambda _: None)
        except Exception as error:
            return find_cause(Failure(error, replay.model, replay.batch), [], []) if _is_alike(error, failure) else None
        return None

    def forward(model: Module, args: Any, _: object) -> None:
        model(*args[0][0], **args[0][1])

    if not signatures.is_from_gpu(failure.error):
        found = analyse_step(RecordedStep([given]), wrapper.module, wrapper.src_device_obj, forward, cause)
        findings = [replace(found, where=failure.where)] if isinstance(found, Finding) else findings
    yield from (finding for finding in findings if finding.id != "step-failed")
    yield Finding(
        "replica-failed",
        f"nn.DataParallel's {place[1]} failed with {failure.summary}",
        where=failure.where,
        fix="correct that error first. Then move to DistributedDataParallel, with one process for each GPU and the "
        "dataset on the CPU: it is faster, and its errors come as they are.",
    )


def _is_alike(error: Exception, failure: Failure) -> bool:
    return summarise(error).partition(":")[0] == failure.summary.partition(":")[0]
