import collections
import dataclasses
import functools
import random
import weakref

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from hypothesis import given
from pytorch_lightning.utilities import move_data_to_device

from lightning_safe import SafeDDPStrategy
from lightning_safe.batches import search
from lightning_safe.batches.loans import Loans
from lightning_safe.batches.transfer import Transfer
from lightning_safe.repairs.first_attempt import FirstAttempt, Writes
from tests.batches.test_batches import BATCHES, META, SHAPES, Derived, MovesInPlace, Plain, Rows
from tests.distributed.test_nccl import on_nccl
from tests.plugins.test_trainer import Frozen, frozen_loader
from tests.support.models import Net, findings_warned, notes, one_cpu, one_gpu, rows


@given(BATCHES)
def test_agrees_with_lightning_wherever_lightning_works(batch):
    assert repr(Transfer(META)(batch)) == repr(move_data_to_device(batch, META))


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_that_the_public_function_moves_arrives(shape):
    build, read = SHAPES[shape]
    batch = build(torch.ones(2))
    moved = Loans(META).lend(Transfer(META)(batch))
    assert type(moved) is type(batch) and read(moved).is_meta


@pytest.mark.parametrize(
    "shape", [shape for shape in SHAPES if shape not in ("mapping made on demand", "indexable batch")]
)
def test_every_shape_in_a_plain_object_is_lent_and_given_back(shape):
    build, read = SHAPES[shape]
    batch, loans = Plain(build(torch.ones(2))), Loans(META)
    tensor = read(batch.x)
    assert loans.lend(batch) is batch and read(batch.x).is_meta
    assert shape != "packed sequence" or batch.x.batch_sizes.is_cpu
    loans.give_back()
    assert read(batch.x) is tensor


def test_what_a_step_deletes_is_freed_and_what_it_takes_out_gets_its_tensors_back():
    batch, loans = {"kept": (kept := Plain(torch.ones(1), y=torch.ones(1))), "other": Plain(torch.ones(1))}, Loans(META)
    tensors = [weakref.ref(kept.y), weakref.ref(batch["other"].x)]
    loans.lend(batch)
    tensors += [weakref.ref(kept.y), weakref.ref(batch["other"].x)]
    del kept.y, batch["other"], batch["kept"]
    assert [tensor() for tensor in tensors] == [None] * 4
    loans.give_back()
    assert kept.x.is_cpu and not hasattr(kept, "y")


def test_counts_and_additions_are_undone():
    batch = {"part": (part := Plain(torch.ones(1), count=0, log=[1], notes={"a": 1}))}
    writes = Writes(batch)
    part.count, part.new, part.notes["a"], part.notes["b"] = 1, torch.ones(1), 2, 3
    part.log.append(2)
    assert writes.undo(batch)
    assert (part.count, part.log, part.notes, hasattr(part, "new")) == (0, [1], {"a": 1}, False)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    "write",
    [lambda b: b.x.add_(1), lambda b: setattr(b, "x", b.x + 1), lambda b: delattr(b, "x"), lambda b: b.log.pop()],
)
def test_nothing_is_undone_beside_a_write_that_cannot_be(write, inference):
    with torch.inference_mode(inference):
        writes = Writes(batch := Plain(torch.ones(1), is_scaled=False, log=[1]))
        write(batch)
    batch.is_scaled = True
    assert not writes.undo(batch) and batch.is_scaled


@dataclasses.dataclass
class Cached:
    x: torch.Tensor

    @functools.cached_property
    def doubled(self):
        return self.x * 2


def identities(move):
    """What a step could notice: which parts are the caller's own objects, and which are shared."""
    tensor, cached = torch.ones(1), Cached(torch.ones(1))
    assert cached.doubled.is_cpu
    others = [
        MovesInPlace(tensor),
        {1},
        frozenset("a"),
        Plain("text"),
        np.ones(1),
        [1],
        {"a": 1},
        collections.deque([1]),
    ]
    first, second, cached, *moved = move([tensor, tensor, cached, *others])
    return first is second, cached.doubled.device, [new is old for new, old in zip(moved, others, strict=True)]


def test_copies_and_shares_what_lightning_does():
    assert identities(Transfer(META)) == identities(lambda batch: move_data_to_device(batch, META))


def test_an_error_of_an_objects_own_to_arrives_after_one_call():
    calls = []

    class Refuses:
        def to(self, device):
            calls.append(device)
            raise ValueError("mine")

    with pytest.raises(ValueError, match="mine"):
        Transfer(META)(collections.OrderedDict(x=Refuses()))
    assert calls == [META]


def test_a_cycle_ends_and_a_dataset_stays():
    batch = {"x": torch.ones(1), "rows": Rows(torch.ones(1))}
    batch["self"] = batch
    moved = Transfer(META)(batch)
    assert moved["x"].is_meta and moved["rows"] is batch["rows"]


def trie(depth):
    return Plain([trie(depth - 1) for _ in range(10)] if depth else None)


@pytest.mark.parametrize(
    "large", [lambda: Plain({str(n): Plain([n]) for n in range(100_000)}), lambda: trie(5)], ids=["vocabulary", "trie"]
)
@pytest.mark.parametrize("wrap", [lambda x, large: (x, large), lambda x, large: Plain(x, large=large), Frozen])
def test_a_large_object_that_rides_along_is_hardly_looked_at(monkeypatch, large, wrap):
    large, loans, arrays, looks, items = large(), Loans(META), search.ArraySearch().arrays, [], search._items
    monkeypatch.setattr(search, "_items", lambda value: looks.append(value) or items(value))
    for _ in range(2):
        looks.clear()
        moved = loans.lend(Transfer(META)(batch := wrap(torch.ones(1), large)))
        assert len(list(arrays(batch))) == 1
    x, kept = moved if isinstance(moved, tuple) else vars(moved).values()
    assert x.is_meta and kept is large and 0 < len(looks) < 30


def test_the_search_does_not_keep_a_large_object_alive():
    arrays, large = search.ArraySearch().arrays, weakref.ref((batch := Plain(trie(4))).x)
    assert not list(arrays(batch))
    del batch
    assert large() is None


def test_what_a_dataclass_has_beside_its_fields_is_copied_as_lightning_does():
    (batch := Derived(torch.ones(1))).log = []
    assert Transfer(META)(batch).log is not batch.log and move_data_to_device(batch, META).log is not batch.log


def test_a_subclass_that_calls_super_is_repaired_too(cpu):
    class Own(SafeDDPStrategy):
        def batch_to_device(self, batch, *args, **kwargs):
            moved = super().batch_to_device(batch, *args, **kwargs)
            return moved.x, moved.y

    cpu.run(lambda: one_cpu(strategy=Own()).fit(Net(), frozen_loader())).healthy()


@pytest.mark.parametrize("precision", ["32-true", "64-true"])
def test_switched_off_it_is_lightnings_move(precision):
    with pytest.raises(ValueError, match="frozen dataclass"):
        one_cpu(disable="move-objects", precision=precision).fit(Net(), frozen_loader())


def episodes(count=3):
    return [Plain(rows(4)[0], y=rows(4)[1], lengths=torch.ones(4), visits=0, log=[]) for _ in range(count)]


class AnyStep(Net):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def training_step(self, batch, batch_idx):
        return self.step(self, batch)

    validation_step = predict_step = training_step


def test_a_program_that_works_on_stock_finds_its_objects_untouched(standin):
    def program():
        batches, steps = episodes(), []

        def step(model, batch):
            steps.append(batches.index(batch))
            batch.lengths += torch.ones(4)
            batch.log.append(float(batch.lengths.numpy().sum()))
            return model.loss((batch.x.to(model.device), batch.y.to(model.device)))

        one_gpu().fit(AnyStep(step), torch.utils.data.DataLoader(batches, batch_size=None))
        return steps, [batch.log for batch in batches]

    assert standin.run(program).healthy() == ([0, 1, 2] * 2, [[8, 12]] * 3)


def test_a_step_that_needs_them_on_the_gpu_gets_them_and_its_writes_arrive_once(standin):
    def program():
        batches, draws, devices = episodes(), [], set()
        lengths = [batch.lengths for batch in batches]

        def step(model, batch):
            batch.visits += 1
            batch.log.append(torch.rand(()).item())
            loss = model.loss((batch.x, batch.y))
            batch.lengths.copy_(torch.full((4,), float(batch.visits)))
            return batch if model.trainer.predicting else loss

        class Looks(pl.Callback):
            def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
                devices.add(batch.y.device.type)

        torch.manual_seed(0)
        draws += [torch.rand(()).item() for _ in range(6)]
        torch.manual_seed(0)
        one_gpu(callbacks=Looks(), max_epochs=1).fit(AnyStep(step), iter(batches))
        assert one_gpu().predict(AnyStep(step), iter(batches)) == batches
        assert [batch.log for batch in batches] == [draws[index::3] for index in range(3)]
        assert all(batch.lengths is own and batch.x.is_cpu for batch, own in zip(batches, lengths, strict=True))
        return devices, [(batch.visits, batch.lengths.tolist()) for batch in batches]

    assert standin.run(program).healthy() == ({"cuda"}, [(2, [2] * 4)] * 3)


def test_a_second_run_that_may_show_is_named_and_the_fix_works(standin):
    def program():
        def step(model, batch):
            model.seen = getattr(model, "seen", 0) + 1
            assert batch.x.is_cuda

        with findings_warned() as said:
            one_gpu().validate(AnyStep(step), iter(episodes()), verbose=False)
        Plain.to = lambda self, device: Plain(self.x.to(device))
        one_gpu().validate(model := AnyStep(step), iter(episodes()), verbose=False)
        return [str(finding) for finding in said], model.seen

    [said], seen = standin.run(program).healthy()
    assert "[moved-by-us]: validation_step failed with batch.x" in said and "run twice" in said and seen == 3


class OwnRandom(random.Random):
    pass


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: {"n": 0}, lambda seen: seen.update(n=1)),
        (lambda: {"losses": [[]]}, lambda seen: seen["losses"][0].append(1)),
        (lambda: [torch.zeros(1)], lambda seen: seen[0].add_(1)),
        (collections.deque, lambda seen: seen.append(1)),
        (lambda: Plain(0), lambda seen: setattr(seen, "x", 1)),
        (OwnRandom, OwnRandom.random),
    ],
)
def test_a_change_inside_an_attribute_of_the_model_is_noticed(make, change):
    (model := Net()).seen = make()
    attempt = FirstAttempt(batch := Plain(torch.ones(1)), model, torch.device("cpu"))
    change(model.seen)
    assert attempt.undo(batch) == (batch, False)


@pytest.mark.parametrize("is_in_batch", [False, True])
@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (torch.Generator, lambda generator: torch.rand((), generator=generator).item()),
        (random.Random, lambda generator: generator.gauss()),
        (np.random.default_rng, lambda generator: generator.random()),
        (np.random.RandomState, lambda generator: generator.random()),
    ],
)
def test_a_draw_from_a_generator_of_the_model_or_batch_is_undone(make, draw, is_in_batch):
    model, batch, generator = Net(), Plain(torch.ones(1)), make()
    (batch if is_in_batch else model).noise = Plain(generator)
    attempt = FirstAttempt(batch, model, torch.device("cpu"))
    first = draw(generator)
    assert attempt.undo(batch) == (batch, True) and draw(generator) == first


def test_the_hook_after_the_transfer_gets_them_too(standin):
    class Augments(Net):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch.x * self.net.weight[0].detach(), batch.y

    standin.run(lambda: one_gpu().fit(Augments(), iter(episodes()))).healthy()


def test_one_rank_alone_may_run_its_step_again(standin_nccl):
    def program():
        def step(model, batch):
            x = batch.x if model.global_rank else batch.x.to(model.device)
            return model.loss((x, batch.y.to(model.device)))

        (model := AnyStep(step)).register_buffer("scale", torch.ones(1))
        on_nccl(max_epochs=1).fit(model, iter(episodes()))

    for outcome in standin_nccl.run_ranks(program):
        outcome.healthy()


def test_a_step_that_fails_on_what_we_moved_is_told_so_and_the_switch_works(standin):
    def reads_lengths(model, batch):
        model(batch.x)
        batch.lengths.numpy()

    def fails_otherwise(model, batch):
        batch.visits += 1
        batch.lengths.view(5)

    def program():
        batches, told = episodes(), []
        for step, disable in (reads_lengths, ()), (fails_otherwise, ()), (reads_lengths, "move-objects"):
            with pytest.raises((TypeError, RuntimeError)) as raised:
                one_cpu(accelerator="cuda", devices=1, disable=disable).fit(AnyStep(step), iter(batches))
            told.append(notes(raised.value))
        return told, batches[0].visits, batches[0].lengths.sum()

    (blamed, other, stock), visits, total = standin.run(program).healthy()
    assert (
        "[moved-by-us]: lightning-safe moved" in blamed
        and "batch.lengths to cuda:0" in blamed
        and "move-objects" in blamed
    )
    assert other.startswith("lightning-safe[bad-reshape]") and stock.startswith("lightning-safe[tensor-on-cpu]")
    assert (visits, total) == (1, 4)


def test_the_second_call_has_the_fields_and_the_frozen_layers_that_the_first_had(standin):
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.critic, self.automatic_optimization = torch.nn.Linear(4, 1), False

        def training_step(self, batch, batch_idx):
            batch.pop("labels")
            for optimizer, part in zip(self.optimizers(), (self.net, self.critic), strict=True):
                self.toggle_optimizer(optimizer)
                self.manual_backward(part(batch["graph"].x).sum())
                optimizer.step(), optimizer.zero_grad(), self.untoggle_optimizer(optimizer)

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters(), lr=0.1) for part in (self.net, self.critic)]

    def program():
        batches = ({"labels": torch.zeros(4), "graph": Plain(torch.ones(4, 4))} for _ in range(3))
        (trainer := one_gpu(max_epochs=1)).fit(model := Model(), batches)
        return trainer.global_step, all(weight.requires_grad for weight in model.parameters())

    outcome = standin.run(program)
    assert "run twice" in outcome.warned_with("moved-by-us") and outcome.value == (6, True)


def test_the_first_error_is_shown_if_the_second_call_fails_too(standin):
    def step(model, batch):
        batch.lengths.numpy()
        model(torch.ones(4, 4))

    output = standin.run(lambda: one_gpu().fit(AnyStep(step), iter(episodes()))).output
    assert output.index("RuntimeError") < output.index("TypeError")
