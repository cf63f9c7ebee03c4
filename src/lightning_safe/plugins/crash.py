"""Gathers what the Trainer knows about an error, and hands it to the rules."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lightning_safe.cuda import facts
from lightning_safe.cuda.crash import explain_gpu_error
from lightning_safe.cuda.rules import why_no_gpu
from lightning_safe.diagnosis import signatures
from lightning_safe.diagnosis.replay import Step, replay
from lightning_safe.diagnosis.rules import find_cause
from lightning_safe.diagnosis.scene import Scene
from lightning_safe.findings import Finding
from lightning_safe.frames import unwound
from lightning_safe.plugins import internals
from lightning_safe.plugins.rehearsal import rehearsal
from lightning_safe.plugins.transfer import HeldBatch

_STAGES = {"train": "training", "sanity_check": "sanity check", "validate": "validation", "predict": "prediction"}
_DTYPES = {"16": torch.float16, "bf16": torch.bfloat16, "64": torch.float64}


def compute_dtype(trainer: Any) -> torch.dtype:
    return _DTYPES.get(str(trainer.precision).partition("-")[0], torch.float32)


def scene_of(trainer: Any, error: BaseException, held: Sequence[HeldBatch]) -> Scene:
    for batch in internals.batch_in_progress(unwound(error)):
        # A step that takes `dataloader_iter` fetches for itself, unseen.
        return Scene(error, trainer.lightning_module, batch, _position(trainer, held[-1] if held else None))
    # A device that works lazily may report a batch's error only when the next is fetched.
    return Scene(error, trainer.lightning_module, held[-1].batch if held else None, _position(trainer, None))


def causes(trainer: Any, scene: Scene, held: Sequence[HeldBatch]) -> list[Finding]:
    if finding := find_cause(scene, internals.active_loaders(trainer), _unprepared(trainer)):
        return [finding]
    device = trainer.strategy.root_device
    recognised = signatures.recognise(signatures.text_of(scene.error))
    if device.type != "cuda" or not any(signature.on_gpu for signature in recognised):
        return []
    steps = [Step(entry.batch, _position(trainer, entry), rehearsal(trainer, entry)) for entry in held]
    findings = explain_gpu_error(
        scene,
        device,
        compute_dtype(trainer),
        trainer.optimizers,
        lambda: replay(scene.model, steps) if steps else "there was no batch to replay on the CPU",
    )
    return findings or why_no_gpu(facts.collect())


def _position(trainer: Any, held: HeldBatch | None) -> str:
    stage = getattr(held.stage if held else trainer.state.stage, "value", None)
    words = [f"rank {trainer.global_rank}", _STAGES.get(stage or "", stage)]
    words.append(f"epoch {held.epoch if held else trainer.current_epoch}")
    if held:
        words.append(f"batch {held.number}" + (f" of loader {held.loader}" if held.loader else ""))
    return ", ".join(filter(None, words))


def _unprepared(trainer: Any) -> Iterator[object]:
    for owner in (trainer.datamodule, trainer.lightning_module):
        if owner is not None and (trainer.local_rank or (trainer.node_rank and not owner.prepare_data_per_node)):
            yield owner
