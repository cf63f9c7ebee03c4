"""Explains a CUDA error: tells a dead context from low memory from a library fault."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_safe.batches import fields
from lightning_safe.core import signatures, tensors, torch_internals
from lightning_safe.core.builtin import BuiltinCheck
from lightning_safe.core.facts import BuiltinRun, LearningFacts, ReplayFacts
from lightning_safe.core.signatures import Allocation, allocation_in, squash
from lightning_safe.cuda import environment_rules, facts, warmup
from lightning_safe.errors import holders
from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding, in_units, summarise

_LOW_MEMORY = 512 * 2**20
_HELD_BYTES = 2**24


def _allocation(failure: Failure, gpu: facts.GPU) -> Allocation | None:
    found = allocation_in(squash(str(failure.error)))
    return found and Allocation(found.size, gpu.total or found.capacity)


def _garbage_size(failure: Failure, device: torch.device, allocation: Allocation) -> Finding:
    size = "more than 1EB" if allocation.size >= 2**60 else in_units(allocation.size)
    has = f", which has {in_units(allocation.capacity)}" if allocation.capacity else ""
    return Finding(
        "garbage-size",
        f"one allocation asked for {size} on {device}{has}. The size is what is wrong, not the free memory.",
        where=failure.where,
        evidence="likely mismatched collectives, after which a rank takes another call's data for the size of an "
        "object; or else a tensor of the wrong shape.",
        fix="with several ranks, make each call the same collectives in the same order: look before this line for "
        "sync_dist, all_gather or save_checkpoint on some ranks only. Otherwise print the shapes at this line.",
    )


def _sticky_error(device: torch.device) -> str | None:
    """Tests whether the context is dead.

    A failed kernel makes every later call fail; a failed library call does not.
    """
    try:
        torch.cuda.synchronize(device)
    except RuntimeError as error:
        return summarise(error)
    return None


def _dead_context(failure: Failure, death: str, replayed: str) -> Finding:
    blocking = "AMD_SERIALIZE_KERNEL=3" if torch.version.hip else "CUDA_LAUNCH_BLOCKING=1"
    return Finding(
        "cuda-context-dead",
        "an earlier kernel failed and left the GPU unusable. CUDA reports late, so the error above may be only the "
        f"first call to notice: {summarise(failure.error)}",
        where=failure.where,
        evidence=f"confirmed: synchronize() raises {death}; {replayed}.",
        fix=f"run once with {blocking} to get the true line, and look above for a kernel's own assertion.",
    )


def _library_fault(
    failure: Failure, device: torch.device, setup: str, fault: warmup.Fault | None, replayed: str
) -> Finding:
    if fault and not fault.falls_back:
        evidence = f"confirmed: a small {fault.route} in {fault.dtype} now fails too, so your model is not the cause"
        fix = "run `lightning-safe doctor`; try a fresh environment, then another GPU."
    else:
        evidence = "likely: the context is alive and small GEMMs work, so the fault may be tied to this one shape"
        fix = "try another batch size or sequence length (a multiple of 8), another precision, or another torch build."
    return Finding(
        "cuda-library-fault",
        f"a CUDA library failed on {device}: {summarise(failure.error)}",
        details=(setup,),
        where=failure.where,
        evidence=f"{evidence}; {replayed}.",
        fix=fix,
    )


def _out_of_memory(failure: Failure, run: BuiltinRun, gpu: facts.GPU, evidence: str) -> Finding:
    device, weights = run.device, list(failure.model.parameters())
    shares = {
        "weights": _bytes_on(device, [*weights, *failure.model.buffers()]),
        "gradients": _bytes_on(device, [weight.grad for weight in weights]),
        "optimizer state": _bytes_on(device, [list(optimizer.state.values()) for optimizer in run.optimizers()]),
    }
    fixed = sum(shares.values())
    if usage := facts.allocator_usage(device):
        allocated, reserved = usage
        shares |= {"activations and other tensors": max(0, allocated - fixed), "torch's cache": reserved - allocated}
    if gpu.total and (allocation := _allocation(failure, gpu)) and allocation.size > gpu.total:
        fix = (
            f"one tensor of {in_units(allocation.size)} cannot fit even on the empty GPU. Check the shapes at this "
            "line for an unintended broadcast; if they are right, make the batch or its samples that much smaller."
        )
    elif gpu.total and fixed > gpu.total / 2:
        fix = 'the model itself takes most of it: try precision="bf16-true", strategy="fsdp" or a smaller model.'
    else:
        fix = "lower batch_size and accumulate gradients, use mixed precision, and detach outputs that you keep."
    sizes = {**shares, "other processes": gpu.held_by_others, "free": gpu.free}
    details = [", ".join(f"{name} {in_units(size)}" for name, size in sizes.items() if size is not None)]
    if held := holders.largest(run.owners(), device, _HELD_BYTES):
        details.append(f"{held}: is it ever emptied?")
    return Finding(
        "out-of-memory",
        f"{device} ran out of memory{f' ({in_units(gpu.total)} in all)' if gpu.total else ''}.",
        details=tuple(details),
        where=failure.where,
        evidence=evidence,
        fix=fix,
    )


def _bytes_on(device: torch.device, holder: object) -> int:
    tensors = (item for _, item in fields(holder) if isinstance(item, Tensor) and item.device == device)
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


class GPUErrors(BuiltinCheck):
    """Keeps what is needed of the last few batches from the host, and after a CUDA error runs them again on the CPU."""

    name = "gpu-errors"
    needs = (LearningFacts, ReplayFacts, *torch_internals.MODULE_NAMES)

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return run.device.type == "cuda"

    def on_batch(self, batch: object) -> None:
        self.run.recent_batches.add(batch, self.run.position(), self.run.samples())

    def before_training_step(self, args: Sequence[Any]) -> None:
        if not tensors.is_capturing(self.run.device):
            self.run.recent_batches.let_go()  # A move from memory that is not pinned has waited for the last step.

    def on_batch_end(self) -> None:
        self.run.recent_batches.end_step()

    def explain(self, failure: Failure) -> Iterable[Finding]:
        if not signatures.is_from_gpu(failure.error):
            return ()
        return self._causes(failure) or environment_rules.why_no_gpu(facts.collect())

    def close(self) -> None:
        self.run.recent_batches.close()

    def _causes(self, failure: Failure) -> list[Finding]:
        device, dtype, text = self.run.device, self.run.compute_dtype, str(failure.error)
        environment = facts.collect()
        gpu = facts.gpu_in_use(environment, device)
        setup = environment_rules.why_gpu_fails(environment, gpu, str(dtype).removeprefix("torch."))
        if not torch.cuda.is_initialized():
            return setup
        if (allocation := _allocation(failure, gpu)) and allocation.is_garbage:
            return [_garbage_size(failure, device, allocation)]
        if warmup.OUT_OF_MEMORY.search(text):
            evidence = "confirmed: the allocator refused the request."
            return [_out_of_memory(failure, self.run, gpu, evidence), *environment_rules.memory_held(gpu)]
        death = _sticky_error(device)
        if death is None and "out-of-memory" in failure.suspects:
            nearly_full = gpu.free is not None and gpu.free < _LOW_MEMORY
            if nearly_full or warmup.ALLOCATION_FAILED.search(text):
                verdict = "confirmed" if nearly_full else "likely"
                evidence = f"{verdict}: the context is alive, and {summarise(failure.error)}"
                return [_out_of_memory(failure, self.run, gpu, evidence), *setup]
        outcome = self._replay()
        if isinstance(outcome, Finding):
            return [outcome]
        if death is not None:
            return [_dead_context(failure, death, outcome), *(each for each in setup if each.id != "gpu-memory-held")]
        convolution = any(library in text.lower() for library in ("cudnn", "miopen"))
        fault = warmup.first_fault(device, dict.fromkeys([torch.float32, dtype]), convolution)
        return [_library_fault(failure, device, environment.describe(gpu), fault, outcome), *setup]

    def _replay(self) -> Finding | str:
        run, recent = self.run, self.run.recent_batches.held
        if not recent:
            return "the CPU replay was inconclusive: no batch was kept, as they were on the GPU already or too large"
        # Its classes derive from private ones of torch, so it is imported where a failure costs only this check.
        from lightning_safe.cuda.cpu_replay import Step, find_fault

        steps = [
            Step(held.batch(), f"rank {run.rank}, {held.at}", run.replay_step(held.at), held.samples) for held in recent
        ]
        return find_fault(run.model, steps)
