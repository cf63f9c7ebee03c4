"""Ranks whose models drift apart, and ranks or workers that read the same data."""

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import BackboneFinetuning
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks
from torch.utils.data import DataLoader, default_collate, get_worker_info

from lightning_safe.distributed import replicas
from tests.support import spies
from tests.support.models import Net, Stream, beside_stock, ddp, findings_warned, loader, only_finding, rank, rows

pytestmark = pytest.mark.compat


class Finetuned(Net):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Linear(4, 4)

    def forward(self, x):
        return self.net(self.backbone(x))

    def configure_optimizers(self):
        return torch.optim.SGD(self.net.parameters(), lr=0.1)


class Bare(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def run_backward(self, loss):
        loss.backward()

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.run_backward(self.loss(batch))
        self.optimizers().step()


class AveragedByHand(Bare):
    def on_train_epoch_end(self):
        for weight in self.parameters():
            dist.all_reduce(weight.data.div_(2))


def average(model):
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    dist.all_reduce(flat)
    nn.utils.vector_to_parameters(flat / 2, model.parameters())


class AveragedEveryThirdEpoch(Bare):
    def on_train_epoch_end(self):
        if self.current_epoch % 3 == 2:
            average(self)


class AveragedEveryFewSteps(Bare):
    def on_train_batch_start(self, *_):
        if self.global_step % 7 == 6:
            for weight in self.parameters():
                weight.data = self.all_gather(weight.data).mean(0)


class PulledTogether(Bare):
    def on_train_batch_end(self, *_):
        mean = self.trainer.strategy.reduce(self.net.weight.detach().clone())
        self.net.weight.data.lerp_(mean, 0.1)


class AveragedAtTheEnd(Bare):
    def on_fit_end(self):
        average(self)


class UnfrozenAndAveraged(Finetuned):
    on_train_end = average


class UnfrozenAndBroadcast(Finetuned):
    def on_train_epoch_end(self):
        self.backbone.load_state_dict(self.trainer.strategy.broadcast(self.backbone.state_dict()))


class BareAndLogged(Bare):
    def on_train_batch_end(self, *_):
        self.log("rows", 4.0, sync_dist=True, on_epoch=True)


class TwoOptimizersOneBackward(Bare):
    def configure_optimizers(self):
        return [torch.optim.SGD([weight], lr=0.1) for weight in self.parameters()]

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers():
            optimizer.step()

    def on_train_end(self):
        for weight in self.parameters():
            weight.data *= 1 + rank()


class ShareInTheStep(Net):
    def loss(self, batch):
        return super().loss([part.chunk(2)[rank()] for part in batch])


class ShareAfterTheTransfer(Net):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [part.chunk(2)[rank()] for part in batch]


class SharesGatheredForOneLoss(Net):
    def loss(self, batch):
        scores = self.all_gather(self(batch[0].chunk(2)[rank()]), sync_grads=True)
        return nn.functional.cross_entropy(scores.flatten(0, 1), batch[1])


def share_in_collate():
    return loader(collate_fn=lambda samples: default_collate(samples[rank() :: 2]))


class LocalSteps(Bare):
    def run_backward(self, loss):
        with self.trainer.model.no_sync():
            self.manual_backward(loss)


class OwnRate(Net):
    def on_train_start(self):
        self.optimizers().param_groups[0]["lr"] = 0.1 / (1 + rank())


class Shrunk(Net):
    def on_train_batch_end(self, *_):
        self.net.bias.data *= 1 - 0.1 * rank()


class ShrunkAndGathers(Net):
    def __init__(self, gathered):
        super().__init__()
        self.gathered = gathered

    def on_train_batch_end(self, *_):
        self.all_gather(self.gathered)
        self.net.weight.data *= 1 - 0.1 * rank()


class Ignored(Net):
    _ddp_params_and_buffers_to_ignore = ("net.bias",)


class Hooked(Net):
    def __init__(self, hook):
        super().__init__()
        self.hook = hook

    def on_fit_start(self):
        self.trainer.model.register_comm_hook(None, self.hook)


class BestOnRankZero(Net):
    def __init__(self):
        super().__init__(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)))

    def on_train_end(self):
        self.net[1].weight.data *= 1 + rank()


def own_rows():
    return loader(*(part[rank() :: 2] for part in rows()))


def unequal_rows():
    return loader(*rows(12 + 4 * rank()))


# One pair of processes runs them all, since starting one takes longer than a case.
CASES = [
    (Finetuned, dict(callbacks=BackboneFinetuning(1)), "backbone.weight: it was unfrozen or added after DDP"),
    (Bare, {}, "call self.manual_backward(loss)"),
    (Bare, dict(max_epochs=1), "call self.manual_backward(loss)"),
    (BareAndLogged, dict(enable_checkpointing=True), "after 8 batches, at the end of fit"),
    (Finetuned, dict(callbacks=BackboneFinetuning(1), max_epochs=20), "after 60 batches."),
    (OwnRate, dict(max_epochs=1), "their learning rates differ"),
    (OwnRate, {}, "their learning rates differ"),
    (Shrunk, {}, "something else changes it"),
    (lambda: ShrunkAndGathers(torch.arange(12)), {}, "something else changes it"),
    (lambda: ShrunkAndGathers(torch.ones(3)), {}, "something else changes it"),
    (Shrunk, dict(use_distributed_sampler=False, data=unequal_rows, max_epochs=-1, max_steps=14), "after 12 batches"),
    (Net, dict(use_distributed_sampler=False), "no sampler that divides it"),
    (AveragedByHand, {}, None),
    (AveragedEveryThirdEpoch, dict(max_epochs=4), None),
    (AveragedEveryFewSteps, {}, None),
    (PulledTogether, {}, None),
    (AveragedAtTheEnd, dict(max_epochs=20), None),
    (UnfrozenAndAveraged, dict(callbacks=BackboneFinetuning(1), max_epochs=4), None),
    (UnfrozenAndBroadcast, dict(callbacks=BackboneFinetuning(1), max_epochs=36, data=lambda: loader(*rows(56))), None),
    (TwoOptimizersOneBackward, dict(max_epochs=1), None),
    *(
        (model, dict(use_distributed_sampler=False), None)
        for model in (ShareInTheStep, ShareAfterTheTransfer, SharesGatheredForOneLoss)
    ),
    (Net, dict(use_distributed_sampler=False, data=share_in_collate), None),
    (LocalSteps, {}, None),
    (Ignored, {}, None),
    (lambda: Hooked(debugging_hooks.noop_hook), {}, None),
    (lambda: Hooked(default_hooks.fp16_compress_hook), {}, None),
    (BestOnRankZero, dict(accumulate_grad_batches=3), None),
    (Net, dict(use_distributed_sampler=False, data=own_rows), None),
]


def test_replicas_that_differ_and_those_that_may(cpu):
    def program():
        texts, compared = [], []
        spies.spy(replicas.ReplicaDrift, "_compare", lambda *_: compared.append(len(texts)))
        for model, flags, _ in CASES:
            data = flags.pop("data", loader)()
            with findings_warned() as said:
                ddp(**flags).fit(model(), data)
            texts.append([str(finding) for finding in said])
        assert set(compared) == set(range(len(CASES)))
        return texts

    first, second = (outcome.healthy() for outcome in cpu.run_ranks(program))
    for (model, _, words), *said in zip(CASES, first, second, strict=True):
        assert [words in text for texts in said for text in texts] == [True] * bool(words), (model, said)


def stream(indices):
    return DataLoader(Stream(indices), 4, num_workers=2)


def test_workers_that_each_read_the_whole_stream():
    assert "same-data-in-workers" in only_finding(Net(), stream(lambda: range(16)), max_epochs=1)


@pytest.mark.parametrize(
    "indices",
    [
        lambda: range(get_worker_info().id, 32, 2),
        lambda: [*range(12), *range(12 + get_worker_info().id, 32, 2)],
        lambda: [0, 1, 2, 3] * 3,
    ],
)
def test_workers_with_their_own_share_or_one_batch_to_overfit(indices):
    beside_stock(Net, lambda: stream(indices), max_epochs=1)
