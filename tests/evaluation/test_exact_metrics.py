"""Several ranks report the numbers of one device, or keep stock's batches and say so."""

import functools
import io
import logging
import os
import random
import warnings
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
import torchmetrics.segmentation
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, DistributedSampler, SubsetRandomSampler, TensorDataset

import lightning_safe
from lightning_safe.distributed import timeouts
from lightning_safe.distributed.flight_recorder import operations_started
from lightning_safe.evaluation import totals
from tests.evaluation.models import (
    METRICS,
    Plain,
    Scored,
    close_to,
    from_every_rank,
    numbered,
    on_one_device,
    on_ranks,
    stock_ddp,
)
from tests.support.models import QUIET, Net, Stream, ddp, findings_warned, loader, rank, rows, weights
from tests.support.spies import impatient, until_every_watchdog_has_looked

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CASES = int(os.environ.get("TESTS_EVALUATIONS", 12))


def drawn_case(seed):
    draw = random.Random(seed)
    options = draw.choice([{}, {"sync_dist": True}, {"sync_dist": True, "on_step": True, "on_epoch": True}])
    sizes = [draw.choice([draw.randint(1, 6), draw.randint(1, 40)]) for _ in range(draw.choice([1, 1, 2]))]
    batch_size = draw.choice([1, 2, 3, 4, 8, 64])
    metrics = draw.sample(sorted(METRICS), 3) if len(sizes) == 1 else ()
    drop_last = draw.random() < 0.2 and min(sizes) >= 4 * batch_size
    data = [numbered(size, batch_size=batch_size, drop_last=drop_last) for size in sizes]
    return Scored(metrics=metrics, **options), data


@pytest.mark.parametrize("ranks", [pytest.param(2, marks=pytest.mark.compat), 3, 4])
def test_any_number_of_ranks_reports_one_devices_values(cpu, ranks):
    seeds = range(1000 * ranks, 1000 * ranks + CASES)
    outcomes = cpu.run_ranks(lambda: [on_ranks(*drawn_case(seed), ranks) for seed in seeds], ranks)
    for seed, *got in zip(seeds, *(outcome.healthy() for outcome in outcomes), strict=True):
        assert got == [(close_to(on_one_device(*drawn_case(seed))), [])] * ranks, seed
    assert "recommended to use" not in outcomes[0].output


def on_both(cpu, cases):
    """Runs each case on two ranks of one job, and gives its result on each."""
    outcomes = cpu.run_ranks(lambda: {name: case() for name, case in cases.items()})
    assert [outcome.code for outcome in outcomes] == [0, 0], outcomes[0]
    return {name: [outcome.value[name] for outcome in outcomes] for name in cases}


class ByClass(Net):
    """With sorted data, a rank's batches may lack a class."""

    def validation_step(self, batch, batch_idx):
        for label in batch[1].unique().tolist():
            chosen = batch[1] == label
            loss = self.loss([part[chosen] for part in batch])
            self.log(f"class {label}", loss, batch_size=int(chosen.sum()), sync_dist=True)
            self.log(f"count {label}", float(chosen.sum()), reduce_fx="sum")


class InADict(Net):
    def __init__(self):
        super().__init__()
        self.scores = {"auroc": torchmetrics.AUROC("multiclass", num_classes=3)}

    def validation_step(self, batch, batch_idx):
        for metric in self.scores.values():
            metric.update(self(batch[0]), batch[1])

    def on_validation_start(self):
        next(iter(self.trainer.val_dataloaders))

    def on_validation_epoch_end(self):
        self.log("auroc", self.scores["auroc"].compute(), sync_dist=True)


class MetricForEachClass(Net):
    def __init__(self):
        super().__init__()
        self.losses = nn.ModuleList(torchmetrics.MeanMetric() for _ in range(3))

    def validation_step(self, batch, batch_idx):
        for label, metric in enumerate(self.losses):
            if (chosen := batch[1] == label).any():
                metric.update(self.loss([part[chosen] for part in batch]), chosen.sum())
                self.log(f"class {label}", metric)


class SyncsIfDistributed(Net):
    def validation_step(self, batch, batch_idx):
        self.log("root", self.loss(batch).sqrt(), sync_dist=self.trainer.world_size > 1)


class Segments(Net):
    """The metric learns the size of its state from its first batch."""

    def __init__(self):
        super().__init__()
        self.metric = torchmetrics.segmentation.MeanIoU()

    def validation_step(self, batch, batch_idx):
        self.metric.update((batch[0] > 0).view(-1, 2, 2), (batch[0] > 0.5).view(-1, 2, 2))
        self.log("iou", self.metric)


class OnRankZero(pl.Callback):
    def on_validation_batch_end(self, trainer, module, outputs, batch, *_):
        self.last = batch


def same_rows():
    return loader(torch.ones(8, 4), torch.ones(8).long())


def own_sampler(count):
    data = TensorDataset(*rows(count))
    return DataLoader(data, 4, sampler=DistributedSampler(data, 2, rank(), shuffle=False))


def test_other_loaders_and_ways_to_log(cpu):
    def stream(indices):
        return DataLoader(Stream(lambda: indices), 4)

    in_order = lambda: loader(rows(12)[0], torch.arange(12) // 4)  # noqa: E731
    backwards = lambda: numbered(11, sampler=range(10, -1, -1))  # noqa: E731
    pairs = {
        "unequal streams": (Plain, lambda: stream(range(*[(0, 9), (9, 11)][rank()])), stream(range(11))),
        "an empty stream": (Plain, lambda: stream(range(11 * rank())), stream(range(11))),
        "one stream on both": (Plain, lambda: stream(range(11)), stream(range(11))),
        "a sampler of the user's": (Scored, backwards, backwards()),
        "a DistributedSampler of the user's": (Scored, lambda: own_sampler(11), numbered(11)),
        "shuffled": (Plain, lambda: numbered(11, shuffle=True), numbered(11)),
        "workers": (Scored, lambda: numbered(11, num_workers=1, persistent_workers=True), numbered(11)),
        "no batches": (Plain, lambda: DataLoader(list(numbered(11)), None), numbered(11)),
        "keys that a rank lacks": (ByClass, in_order, in_order()),
        "a metric for each class": (MetricForEachClass, in_order, in_order()),
        "asks for the number of ranks": (SyncsIfDistributed, lambda: numbered(11), numbered(11)),
        "a state that gets its size late": (Segments, lambda: numbered(4), numbered(4)),
        "shuffled on each rank": (Plain, lambda: numbered(11, sampler=SubsetRandomSampler(range(11))), numbered(11)),
        "one sample": (Plain, lambda: numbered(1), numbered(1)),
        "equal samples": (Plain, same_rows, same_rows()),
        "a metric in a dict": (InADict, lambda: numbered(12), numbered(12)),
    }
    cases = {name: lambda model=model, data=data: on_ranks(model(), data()) for name, (model, data, _) in pairs.items()}
    for name, got in on_both(cpu, cases).items():
        assert got == [(close_to(on_one_device(pairs[name][0](), pairs[name][2])), [])] * 2, name


def test_a_last_stream_that_is_empty_on_one_rank_and_a_callback_that_one_rank_has(cpu):
    def streams():
        data = [
            DataLoader(Stream(indices), 4) for indices in (lambda: range(rank(), 8, 2), lambda: range(5 - 5 * rank()))
        ]
        return on_ranks(Plain(), data)[0]

    got = on_both(cpu, {1: streams, 2: lambda: on_ranks(Plain(), numbered(12), callbacks=[OnRankZero()][rank() :])})
    whole = [DataLoader(Stream(lambda count=count: range(count)), 4) for count in (8, 5)]
    assert got[1][0] == close_to(on_one_device(Plain(), whole))
    assert got[2] == [(close_to(on_one_device(Plain(), numbered(12))), [])] * 2


def test_callbacks_and_schedules_follow_the_whole_sets_value_in_a_fit(cpu):
    class Model(Scored):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "monitor": "loss"}}

    def build():
        return Model(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), ["auroc"])

    def program():
        saver = pl.callbacks.ModelCheckpoint(".", "best", monitor="loss")
        trainer = lightning_safe.SafeTrainer(max_epochs=3, devices=2, accelerator="cpu", callbacks=saver)
        trainer.fit(build(), loader(), numbered(17))
        return float(saver.best_model_score), trainer.lr_scheduler_configs[0].scheduler.best

    outcomes = cpu.run_ranks(program)
    (model := build()).load_state_dict(torch.load("best.ckpt")["state_dict"])
    wanted = pytest.approx(on_one_device(model, numbered(17))[0]["loss"], abs=1e-6)
    assert [outcome.healthy() for outcome in outcomes] == [(wanted, wanted)] * 2
    assert "sync_dist=True" not in outcomes[0].output


def test_under_fsdp2(cpu):
    class Sharded(Scored):
        def configure_model(self):
            torch.distributed.fsdp.fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def program():
        strategy = pl.strategies.ModelParallelStrategy(2, 1, process_group_backend="gloo")
        trainer = lightning_safe.SafeTrainer(**QUIET, accelerator="cpu", devices=2, strategy=strategy)
        predicted = lightning_safe.predict(trainer, Predicts(), numbered(11))
        return trainer.test(Sharded(metrics=["auroc"]), numbered(11), verbose=False), predicted

    class Predicts(Sharded):
        def predict_step(self, batch, batch_idx):
            return self(batch[0]).tolist()

    first, second = (outcome.healthy() for outcome in cpu.run_ranks(program))
    assert first[0] == second[0] == close_to(on_one_device(Scored(metrics=["auroc"]), numbered(11)))
    assert (first[1], second[1]) == ([Net()(x).tolist() for x, _ in numbered(11)], None)


class Noisy(Dataset):
    def __len__(self):
        return 11

    def __getitem__(self, index):
        x, y = rows(11)
        return x[index] + 0 * torch.rand(int(y[index])).sum(), y[index]


class Masks:
    """A collate function with a generator of its own, which training and validation share."""

    def __init__(self):
        self.generator = random.Random(0)

    def __call__(self, samples):
        x, y = torch.utils.data.default_collate(samples)
        return x * torch.tensor([[self.generator.random()] for _ in samples]), y


def sum_of(labels):
    return int(labels.sum())


def none_of(labels):
    return 0


class Draws(Plain):
    def __init__(self, count):
        super().__init__(nn.Sequential(nn.Dropout(0.2), nn.Linear(4, 3)))
        self.count = count

    def validation_step(self, batch, batch_idx):
        super().validation_step((batch[0] + 0 * torch.rand(self.count(batch[1])).sum(), batch[1]), batch_idx)


def test_training_draws_stocks_random_numbers_and_the_values_are_exact(cpu):
    def fit(build, count, data, sanity):
        pl.seed_everything(0, verbose=False)
        (trainer := build(num_sanity_val_steps=sanity)).fit(model := Draws(count), loader(shuffle=True), data())
        return weights(model), {name: float(value) for name, value in trainer.callback_metrics.items()}

    def both(*args):
        return fit(stock_ddp, *args), fit(ddp, *args)

    cases = {
        "by size": functools.partial(both, len, lambda: numbered(11), 0),
        "by content": functools.partial(both, sum_of, lambda: numbered(11), 2),
        "in the dataset": functools.partial(both, none_of, lambda: DataLoader(Noisy(), 4), 0),
        "with workers": functools.partial(both, len, lambda: DataLoader(Noisy(), 4, num_workers=1), 0),
    }
    for name, results in on_both(cpu, cases).items():
        for (stock_weights, _), (own_weights, values) in results:
            (model := Draws(len)).load_state_dict({key: torch.tensor(value) for key, value in own_weights.items()})
            assert own_weights == stock_weights and [values] == close_to(on_one_device(model, numbered(11))), name


def test_a_generator_that_training_shares_goes_on_as_on_stock(cpu):
    def fit(build):
        build().fit(model := Plain(), loader(collate_fn=(masks := Masks())), numbered(13, collate_fn=masks))
        return weights(model)

    def draws(build):
        build(num_sanity_val_steps=2).fit(model := Sobol(), loader(), numbered(20))
        return model.engine.num_generated

    for outcome in cpu.run_ranks(lambda: [run(ddp) == run(stock_ddp) for run in (fit, draws)]):
        assert outcome.healthy() == [True, True]


class Keeps(Plain):
    def __init__(self):
        super().__init__()
        self.outputs = {"validation": []}

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        kept = self.outputs["validation"]
        kept.append(batch[0][:, 0])

    def seen(self):
        return self.all_gather(torch.cat(self.outputs["validation"])).tolist()


class Gathers(Plain):
    gather = staticmethod(from_every_rank)

    def validation_step(self, batch, batch_idx):
        self.log("samples", float(len(self.gather(batch[1]))), reduce_fx="sum")

    def seen(self):
        return float(self.trainer.callback_metrics["samples"])


class GathersUnseen(Gathers):
    """No name in its code shows it."""

    def validation_step(self, batch, batch_idx):
        self.log("samples", float(len(globals()["from_" + "every_rank"](batch[1]))), reduce_fx="sum")


class Writes(Plain):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        with open(f"{id(self)}-{self.global_rank}", "a") as file:
            file.write(f"{batch[0][:, 0].tolist()}\n")

    def seen(self):
        (path := Path(f"{id(self)}-{self.global_rank}")).rename(done := Path(f"{path}.done"))
        return done.read_text()


class DrawsAndPrints(Plain):
    def __init__(self):
        super().__init__()
        self.file = io.StringIO()

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch) + torch.rand(len(batch[0])).mean())
        print(batch[1], file=self.file)

    def seen(self):
        return self.file.getvalue()


log = logging.getLogger("rows")


class Reports(Plain):
    def on_validation_start(self):
        self.rows = []
        log.filters[:] = [lambda record: self.rows.append(record.msg)]

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        log.warning(batch[0].tolist())

    def seen(self):
        return self.rows


class Meter:
    total = 0.0

    def update(self, value):
        self.total += value


class Counts(Plain):
    def __init__(self):
        super().__init__()
        self.meters = [Meter()]

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        for meter in self.meters:
            meter.update(float(batch[0].sum()))

    def seen(self):
        return self.meters[0].total


class NeedsThree(Plain):
    """Stock's batches have 4 and 3 samples on both ranks; one device's last has 1."""

    def validation_step(self, batch, batch_idx):
        self.log("loss", self(batch[0]).squeeze().max(1).values.mean())

    def seen(self):
        return self.trainer.validate_loop.batch_progress.total.completed


class Sobol(Plain):
    """Nothing in the code shows that a draw changes the engine."""

    def __init__(self):
        super().__init__()
        self.engine = torch.quasirandom.SobolEngine(1)

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch) + self.engine.draw(len(batch[0])).mean())


class Observes(Plain):
    """As an observer for quantisation does, a layer learns from the validation."""

    def __init__(self):
        super().__init__(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)))

    def on_validation_model_eval(self):
        pass

    def seen(self):
        return bool(self.net[1].running_mean.any())


class Texts(Plain):
    def __init__(self):
        super().__init__()
        self.metric = Sentences()

    def validation_step(self, batch, batch_idx):
        self.metric.update(batch[0][:, 0])
        self.log("mean", self.metric)

    def seen(self):
        return float(self.trainer.callback_metrics["mean"])


class Sentences(torchmetrics.Metric):
    """Gathers one number for each sample, as ROUGE does, so the ranks need equally many."""

    def __init__(self):
        super().__init__()
        self.add_state("scores", [], dist_reduce_fx=None)

    def update(self, scores):
        self.scores += list(scores)

    def compute(self):
        return torch.stack(self.scores).mean()


@pytest.mark.compat
def test_a_program_that_would_notice_keeps_stocks_batches_and_is_told_of_repeats(cpu):
    def both(model, count):
        stock_ddp().validate(stock := model(), numbered(count), verbose=False)
        _, said = on_ranks(own := model(), numbered(count))
        return stock.seen() == own.seen(), said

    sizes = {Keeps: (7, 12, 13), Gathers: (7, 12), GathersUnseen: (13,), Writes: (5, 12), Counts: (5, 12)}
    sizes |= {DrawsAndPrints: (11,), Reports: (12,), NeedsThree: (13,), Observes: (19,), Texts: (9, 12)}
    cases = {(m.__name__, n): functools.partial(both, m, n) for m, counts in sizes.items() for n in counts}
    for (name, count), (first, second) in on_both(cpu, cases).items():
        assert first[0] and second[0] and first[1] + second[1] == ["samples-repeated"] * (count % 2), (name, count)


def test_with_stocks_batches_the_values_come_as_near_as_they_can(cpu):
    got = on_both(cpu, {count: lambda count=count: on_ranks(Keeps(), numbered(count)) for count in (9, 11, 12)})
    for count in 9, 12:  # The repeated sample is a batch by itself, or there is none.
        assert got[count] == [(close_to(on_one_device(Plain(), numbered(count))), [])] * 2
    losses = functional.cross_entropy(Net()(rows(11)[0]), rows(11)[1], reduction="none").tolist()
    wanted = (sum(losses) - losses[9] + (losses[9] + losses[0]) / 2) / 11
    assert [results[0]["loss"] for results, _ in got[11]] == [pytest.approx(wanted)] * 2


def test_a_figure_from_one_ranks_share_gets_a_warning(cpu):
    def by_hand(name="mean", collect=lambda model, values: values, **options):
        class Model(Keeps):
            def on_validation_epoch_end(self):
                self.log(name, collect(self, torch.cat(self.outputs["validation"])).mean(), **options)

        return lambda: on_ranks(Model(), numbered(12))[1]

    cases = {
        "share": by_hand(),
        "gathered": by_hand(collect=lambda model, values: model.all_gather(values)),
        "synced": by_hand(sync_dist=True),
        "own": by_hand(rank_zero_only=True),
        "of the machine": by_hand("epoch_time"),
    }
    said = {name: first + second for name, (first, second) in on_both(cpu, cases).items() if first + second}
    assert said == {"share": ["metric-of-one-rank"]}


class OfOneRank(Scored):
    def validation_step(self, batch, batch_idx):
        self.log(f"of rank {self.global_rank}", float(self.global_rank))
        self.log("own", float(self.global_rank), rank_zero_only=True)
        self.log("loss", self.loss(batch), on_step=True, on_epoch=True, sync_dist=True)


def test_values_of_one_rank_stay_and_no_collective_is_added(cpu):
    def operations(build):
        before = operations_started()
        [results] = build().validate(OfOneRank(), numbered(43), verbose=False)
        return operations_started() - before, {name: results[name] for name in results if "loss" not in name}

    def program():
        ddp().validate(OfOneRank(), numbered(2), verbose=False)
        return operations(stock_ddp), operations(ddp)

    for number, outcome in enumerate(cpu.run_ranks(program)):
        stock, own = outcome.healthy()
        assert own[0] <= stock[0] and own[1] == stock[1] == {f"of rank {number}": number, "own": number}


def test_turned_off_it_gives_stocks_values_and_advice(cpu):
    def program():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            own = ddp({"disable": "exact-metrics"}).validate(Scored(), numbered(11), verbose=False)
        advice = any("devices=1" in str(warning.message) for warning in caught)
        return own == stock_ddp().validate(Scored(), numbered(11), verbose=False), advice

    assert cpu.run_ranks(program)[0].healthy() == (True, True)


def test_a_rank_that_validates_alone_is_not_kept_waiting(cpu):
    class Model(Plain):
        def on_train_start(self):
            self.trainer.limit_val_batches = 0 if self.global_rank else 1.0

    def program():
        timeouts.IDLE, timeouts.TICK = 0.3, 0.05
        with findings_warned() as said:
            (trainer := ddp(max_epochs=3)).fit(Model(), loader(), numbered(16))
        return trainer.global_step, "loss" in trainer.callback_metrics, said

    assert [outcome.healthy() for outcome in cpu.run_ranks(program)] == [(12, True, []), (12, False, [])]


def test_a_rank_that_comes_late_to_a_validation_is_waited_for(cpu):
    class Late(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if trainer.is_global_zero and trainer.is_last_batch and trainer.current_epoch:
                until_every_watchdog_has_looked()

    def program():
        impatient()
        totals.WAIT_SECONDS = 0.01
        (trainer := ddp(callbacks=Late())).fit(model := Scored(metrics=["auroc"]), loader(), numbered(3))
        return {name: float(value) for name, value in trainer.callback_metrics.items()}, model.net

    for values, net in (outcome.healthy() for outcome in cpu.run_ranks(program)):
        assert [values] == close_to(on_one_device(Scored(net, ["auroc"]), numbered(3)))
