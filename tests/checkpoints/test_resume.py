"""The reference for a resumed run is the uninterrupted run on stock Lightning."""

import functools
import shutil
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from pytorch_lightning.callbacks import GradientAccumulationScheduler
from torch.utils.data import DataLoader, RandomSampler

from lightning_safe.checkpoints.resume import exchange
from tests.support.models import Net, findings_warned, loader, one_gpu, rank, weights
from tests.support.resumable import (
    EVERY_EPOCH,
    EVERY_STEP,
    Counting,
    Learner,
    Noisy,
    assert_continues,
    fit,
    resumed,
    resumes_exactly,
    saver,
    shuffled,
    stateful,
    stream,
)

pytestmark = [pytest.mark.compat, pytest.mark.filterwarnings("ignore::UserWarning:pytorch_lightning")]


def own_generator():
    data = Noisy()
    return DataLoader(data, 4, sampler=RandomSampler(data, generator=torch.Generator().manual_seed(1)))


class OneCycle(Learner):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class WithHooks(Learner):
    """One hook sets what is saved and what is not, and the other runs after the save."""

    def on_train_epoch_start(self):
        self.net[1].p = torch.rand(()).item() / 2
        self.net[0].bias.data += 1

    def on_train_batch_end(self, outputs, batch, batch_idx):
        super().on_train_batch_end(outputs, batch, batch_idx)
        self.net[0].weight.data *= 0.99


class Annealed(Learner):
    scale = 1.0

    def on_train_epoch_start(self):
        self.scale /= 2

    def forward(self, x):
        return self.net(x) * self.scale

    def on_save_checkpoint(self, checkpoint):
        checkpoint["scale"] = self.scale

    def on_load_checkpoint(self, checkpoint):
        self.scale = checkpoint["scale"]


CASES = {
    "every step": dict(steps=range(1, 12)),
    "epoch ends": dict(steps=[4, 8], when=EVERY_EPOCH),
    "no validation": dict(steps=[4, 5], validation=None),
    "workers": dict(steps=[2, 4, 6], data=functools.partial(shuffled, num_workers=2)),
    "persistent validation": dict(steps=[6], validation=lambda _: loader(num_workers=1, persistent_workers=True)),
    "a stream": dict(steps=[1, 3, 4, 6], data=stream),
    "a stream in workers": dict(steps=[6], data=functools.partial(stream, num_workers=1)),
    "own generator": dict(steps=[2, 4, 6], data=own_generator),
    "accumulation": dict(steps=[1, 2, 3], accumulate_grad_batches=3),
    "validation inside": dict(steps=[2, 4, 6], val_check_interval=2, when=EVERY_EPOCH),
    "estimated steps": dict(steps=[2, 6], model=OneCycle, data=functools.partial(shuffled, num_workers=1)),
    "by steps": dict(steps=[3, 4, 6], max_epochs=-1, max_steps=11),
    "reloads": dict(steps=[2, 4, 6], reload_dataloaders_every_n_epochs=1),
    "two loaders": dict(steps=[3, 7], data=lambda: {"main": shuffled(), "other": shuffled(8)}),
    "two equal loaders": dict(steps=[2, 6], data=lambda: {"main": shuffled(), "other": shuffled()}),
    "a hook with saved state": dict(steps=[2, 6], model=Annealed),
    "hooks": dict(steps=[2, 4, 6], model=WithHooks),
    "a callback's schedule": dict(steps=[5], callbacks=lambda: [GradientAccumulationScheduler({1: 2})]),
}


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_is_the_uninterrupted_one(case):
    resumes_exactly(**CASES[case])


@pytest.mark.parametrize(("source", "when"), [(Noisy, EVERY_STEP), (Noisy, EVERY_EPOCH), (Counting, EVERY_EPOCH)])
def test_a_stateful_loader(source, when):
    resumes_exactly([4] if when is EVERY_EPOCH else [2, 4, 6], when, data=lambda: stateful(source))


@pytest.mark.parametrize("data", [lambda: shuffled(32, num_workers=1), lambda: stateful(Noisy, 32)])
def test_on_two_ranks(cpu, data):
    def program():
        resumes_exactly([3, 4, 6], data=data, devices=2, strategy="ddp")

    for outcome in cpu.run_ranks(program):
        outcome.healthy()


def test_a_resume_between_epochs_takes_nothing_extra_from_a_queue():
    queue, trained = list(range(12)), []

    class FromQueue:
        def __iter__(self):
            return (queue.pop(0) for _ in range(3))

    class Model(Net):
        def training_step(self, batch, batch_idx):
            trained.append(batch)
            return self.net.bias.sum()

    for epochs, path in (2, None), (4, "saved/step=6.ckpt"):
        fit(True, FromQueue, Model, path, validation=None, max_epochs=epochs, callbacks=saver(EVERY_EPOCH))
    assert trained == list(range(12))


def test_a_run_that_is_resumed_twice():
    whole = fit(False, accumulate_grad_batches=2)
    fit(True, callbacks=saver(), accumulate_grad_batches=2)
    for step in (1, 3):
        shutil.copy(f"saved/step={step}.ckpt", "chosen.ckpt"), shutil.rmtree("saved")
        assert_continues(fit(True, path="chosen.ckpt", callbacks=saver(), accumulate_grad_batches=2), whole)
        assert not Path(f"saved/step={step}.ckpt").exists()


def test_a_run_that_max_steps_ended_goes_on_inside_its_epoch():
    fit(True, max_steps=6, callbacks=saver(EVERY_EPOCH), validation=None)
    rest = fit(True, path="saved/step=6.ckpt", validation=None)
    assert len(rest.steps) == 6
    assert_continues(rest, fit(False, validation=None))


def test_a_save_in_mid_accumulation_repeats_those_batches():
    class Model(Learner):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if (self.current_epoch, batch_idx) == (0, 2) and not self.trainer.ckpt_path:
                self.trainer.save_checkpoint("early.ckpt")

    whole = fit(True, model=Model, accumulate_grad_batches=2)
    with findings_warned() as said:
        rest = fit(True, model=Model, path="early.ckpt", accumulate_grad_batches=2)
    assert "accumulated" in str(*said) and rest.steps[:2] == whole.steps[2:4]


def test_another_number_of_ranks(cpu):
    cpu.run_ranks(lambda: fit(True, callbacks=saver(), devices=2, strategy="ddp") and None)[0].healthy()
    with findings_warned() as said:
        rest = fit(True, path="saved/step=3.ckpt")
    assert "saved by 2 rank(s)" in str(*said) and weights(rest) == weights(fit(False, path="saved/step=3.ckpt"))


def test_a_rank_that_does_not_hand_over_its_state_costs_only_ours(cpu):
    def program():
        exchange.WAIT_SECONDS = 0.01
        flags = dict(callbacks=saver(), devices=2, strategy="ddp", max_epochs=1)
        fit(True, disable=["exact-resume"] if rank() else [], **flags)

    cpu.run_ranks(program)[0].healthy()
    with findings_warned() as said:
        fit(True, path="saved/step=1.ckpt")
    assert "only Lightning's own state" in str(*said)


def test_stock_resumes_from_ours_as_from_its_own():
    ends = []
    for safe in (True, False):
        fit(safe, callbacks=saver(EVERY_EPOCH))
        ends.append(weights(fit(False, path="saved/step=4.ckpt")))
        assert ("lightning_safe" in torch.load("saved/step=4.ckpt", weights_only=True)) == safe
        shutil.rmtree("saved")
    assert ends[0] == ends[1]


def edited(**changes):
    fit(True, callbacks=saver())
    checkpoint = torch.load("saved/step=6.ckpt")
    checkpoint["lightning_safe"].update(changes)
    torch.save(checkpoint, "edited.ckpt")
    return "edited.ckpt"


def test_a_later_format_costs_only_our_part():
    path = edited(format=3, ranks="unknown")
    with findings_warned() as said:
        ours = fit(True, path=path)
    assert [finding.id for finding in said] == ["resume-format"] and weights(ours) == weights(fit(False, path=path))


def test_a_script_that_resets_the_counters_gets_what_it_asked_for():
    class FineTuned(Learner):
        def on_load_checkpoint(self, checkpoint):
            del checkpoint["loops"]

    assert len(fit(True, model=FineTuned, path=edited()).steps) == 12


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_save_after_fit_goes_on_like_a_longer_run(cpu, ranks):
    def program():
        flags = dict(devices=ranks, strategy="ddp" if ranks > 1 else "auto")
        fit(True, max_epochs=1, **flags).trainer.save_checkpoint("after.ckpt")
        assert_continues(fit(True, path="after.ckpt", **flags), fit(False, **flags))

    for outcome in cpu.run_ranks(program, ranks):
        outcome.healthy()


@pytest.mark.skipif(not hasattr(pl.callbacks, "WeightAveraging"), reason="needs a later Lightning")
def test_a_moving_average_is_not_taken_for_the_weights():
    resumes_exactly([2, 6], callbacks=lambda: [pl.callbacks.WeightAveraging()])


def test_a_learning_rate_that_the_script_sets_on_resuming_stands():
    class Model(WithHooks):
        def on_train_start(self):
            self.optimizers().param_groups[0]["lr"] = 1e-4

    assert fit(True, model=Model, path=edited()).steps[0][3] == 1e-4


def test_a_metric_of_another_shape_starts_empty():
    class Model(Learner):
        def __init__(self):
            super().__init__()
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3, average="macro")

    with findings_warned() as said:
        fit(True, model=Model, path=edited())
    assert "the metric accuracy has another shape" in str(*said)


def test_a_dataset_need_not_have_a_length():
    class Unsized(Noisy):
        def __len__(self):
            raise RuntimeError("only the sampler knows")

    resumes_exactly([2], data=lambda: DataLoader(Unsized(), 4, sampler=range(16)))


class Attends(Learner):
    def forward(self, x):
        heads = x.repeat(1, 8).view(1, 1, -1, 32)
        return self.net(
            torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.2)[0, 0, :, :4]
        )


class Compiled(Learner):
    def __init__(self):
        super().__init__()
        self.net.compile()


@pytest.mark.gpu
def test_on_a_gpu_whose_generator_the_dropout_uses(real_gpus):
    real_gpus.run(lambda: resumes_exactly([2, 4, 6], accelerator="cuda")).healthy()


@pytest.mark.gpu
@pytest.mark.parametrize("model", [Attends, Compiled])
def test_on_a_gpu_with_attention_or_compilation(real_gpus, model):
    def program():
        resumes_exactly([2, 6], model=model, accelerator="cuda", deterministic=True)

    real_gpus.run(program).healthy()


@pytest.mark.gpu
@pytest.mark.parametrize("layers", [1, 2])
def test_the_dropout_between_a_cudnn_rnns_layers_is_named(real_gpus, layers):
    class Recurrent(Learner):
        def __init__(self):
            super().__init__()
            self.rnn = torch.nn.LSTM(4, 4, layers, dropout=0.5 * (layers - 1))

        def forward(self, x):
            return self.net(self.rnn(x)[0])

    def program():
        return resumed(6, model=Recurrent, accelerator="cuda")

    text, is_exact = real_gpus.run(program).healthy()
    assert ("cuDNN" in text, is_exact) == (layers == 2, layers == 1)


def test_the_gpus_generator_is_saved_and_restored(standin):
    class Model(Net):
        def on_train_batch_start(self, batch, batch_idx):
            self.seeds = [*getattr(self, "seeds", []), torch.cuda.initial_seed()]
            torch.cuda.manual_seed(self.seeds[-1] + 1)

    def seeds(path=None):
        pl.seed_everything(0)
        one_gpu(enable_checkpointing=True, callbacks=saver()).fit(model := Model(), loader(), ckpt_path=path)
        return model.seeds

    assert standin.run(lambda: [seeds(), seeds("saved/step=3.ckpt")]).healthy() == [[*range(16)], [*range(3, 16)]]
