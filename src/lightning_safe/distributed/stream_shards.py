import math
from collections.abc import Sized

from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_safe.batches.checksum import checksum_of
from lightning_safe.core import tensors, torch_internals
from lightning_safe.core.builtin import BuiltinCheck
from lightning_safe.core.facts import BuiltinRun, DataFacts, RankFacts
from lightning_safe.distributed.flight_recorder import operations_started, sizes_sent
from lightning_safe.distributed.store import digest
from lightning_safe.findings import Finding

# Ranks may well begin alike, as with a few batches for calibration.
_BATCHES_COMPARED = 8


class StreamShards(BuiltinCheck):
    """Warns if a stream, or a loader without a distributed sampler, has every rank train on the same batches."""

    name = "stream-shards"
    needs = (DataFacts, RankFacts, *torch_internals.COLLECTIVE_NAMES)

    def __init__(self, run: BuiltinRun) -> None:
        super().__init__(run)
        self._checksums: list[int] | None = []
        self._losses: list[Tensor] = []
        self._has_samples = False
        self._operations = 0

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return run.stage == "fit" and run.group is not None and run.splits_data

    def on_epoch_start(self) -> None:
        if self._checksums is not None and all(map(_is_divided, self.run.loaders())):
            self._checksums = None

    def on_batch(self, batch: object) -> None:
        if self._checksums is None:
            return self.sleep()
        if self.run.position().loop != "training":
            return
        if len(self._checksums) == _BATCHES_COMPARED:
            return self.on_epoch_end()
        if (checksum := checksum_of(batch)) is None:
            self._checksums, self._losses = None, []
            return
        if not self._checksums:
            self._operations = operations_started()
        self._checksums.append(checksum.value)
        self._has_samples |= checksum.has_samples

    def before_backward(self, loss: Tensor) -> None:
        """Keeps the loss, which differs if a rank takes its own share of the batch in a hook or in the step."""
        if self._checksums and tensors.is_plain(loss) and loss.numel() == 1 and not tensors.is_capturing(loss.device):
            self._losses.append(loss.detach().clone())

    def on_epoch_end(self) -> None:
        """Reports this rank's batches and losses. Only the last rank to do so can find that all agree."""
        checksums, kept, self._checksums, self._losses = self._checksums, self._losses, None, []
        # One batch again and again is a placeholder, as where the step makes its own data.
        if not (checksums and kept and self._has_samples) or len(set(checksums)) < min(2, len(checksums)):
            return
        losses = tensors.numbers(kept)
        if self.run.peers.count(f"stream/{digest(str([checksums, losses]))}") < self.run.world_size:
            return
        # Ranks that gather each other's shares, as for a contrastive loss, also come to one loss.
        if not any(loss and math.isfinite(loss) for loss in losses) or sizes_sent(self._operations):
            return
        evidence = f"the first {len(checksums)} training batch(es), and their losses, were identical on every rank."
        if any(map(_is_stream, self.run.loaders())):
            finding = Finding(
                "unsharded-stream",
                "every rank has trained on the same data: Lightning cannot divide an iterable dataset between them.",
                evidence=evidence,
                fix="in __iter__, yield only this rank's share, of the same size on every rank: "
                "itertools.islice(items, rank, count - count % world_size, world_size).",
            )
        else:
            finding = Finding(
                "same-data-on-ranks",
                "every rank has trained on the same data, as the loader has no sampler that divides it between them.",
                evidence=evidence,
                fix="leave use_distributed_sampler on, or give the loader a DistributedSampler.",
            )
        self.run.report.warn(finding)


def _is_divided(loader: object) -> bool:
    return isinstance(getattr(loader, "sampler", None), DistributedSampler)


def _is_stream(loader: object) -> bool:
    """Tells whether Lightning cannot divide a loader. It divides only a DataLoader with an indexed dataset."""
    source = loader.dataset if isinstance(loader, DataLoader) else loader
    return isinstance(source, IterableDataset) or not isinstance(loader, Sized)
