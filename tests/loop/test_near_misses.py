"""Healthy programs that look like a mistake, or that use what the watch hooks."""

import copy
import gc
import mmap
import pickle
import sys
import weakref
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules import module
from torch.utils.data import DataLoader, TensorDataset

from lightning_safe.cli import main
from tests.loop.script import Loop, OnRanks, rank, watched
from tests.support.versions import scripted


class Attacks(Loop):
    def run(self):
        super().run()
        self.model.eval()
        for x, y in (batch for _ in range(7) for batch in self.loader()):
            self.loss(x.requires_grad_(), y).backward()


class CollectsGradients(Loop):
    def run(self):
        super().run()
        for x, y in (batch for _ in range(7) for batch in self.loader()):
            self.loss(x, y).backward()


class HeadThenAll(Loop):
    stages = (slice(2, 3), slice(3))

    def run(self):
        for layers in self.stages:
            del self.optimizer
            self.optimizer = torch.optim.SGD(self.model[layers].parameters(), 0.1)
            super().run()


class AllThenHead(HeadThenAll):
    stages = HeadThenAll.stages[::-1]


class ProbesItsEncoder(Loop):
    def run(self):
        super().run()
        self.model = nn.Sequential(self.model, nn.Linear(3, 3))
        self.optimizer = torch.optim.SGD(self.model[1].parameters(), 0.1)
        return super().run()


class ItsInputIsOptimalAlready(Loop):
    def run(self):
        optimizer = torch.optim.SGD([point := torch.zeros(1, 4, requires_grad=True)], 0.1)
        del self.optimizer
        for _ in range(20):
            optimizer.zero_grad()
            (self.model(point).square().sum() + 1).backward()
            optimizer.step()


class HasAMixin(Loop):
    def run(self):
        class Halves(nn.Module):
            def __call__(self, x):
                return super().__call__(x) / 2

            def __del__(self):
                freed.append(True)

        class Block(nn.Sequential, Halves):
            pass

        freed = []
        super().run()
        return Block(nn.Identity())(torch.ones(())).item(), freed


class ShadowsMethods(Loop):
    def network(self):
        class Net(nn.Sequential):
            def parameters(self):
                calls.append(1)
                return list(super().parameters())

        calls = self.calls = []
        (net := Net(*super().network())).modules = []
        return net

    def run(self):
        for _ in range(20):
            self.step(self.x, self.y)
        return self.calls


class IsScripted(Loop):
    def network(self):
        return scripted(super().network())


class CallsItself(Loop):
    def run(self):
        class Tree(nn.Linear):
            def forward(self, x, depth):
                return self(x, depth - 1) if depth else x

        del self.optimizer
        return Tree(1, 1)(1, sys.getrecursionlimit() // 4 - 15)


class Pickles(Loop):
    def run(self):
        super().run()
        call, function = pickle.loads(pickle.dumps((self.model.eval().__call__, dist.destroy_process_group)))
        return call(self.x).tolist(), function is dist.destroy_process_group


class HasOddVariables(Loop):
    def run(self):
        class Lazy:
            __class__ = property(lambda _: looks.append(1))

        looks, proxy = [], Lazy()
        variables = sys._getframe().f_locals
        super().run()
        return looks, variables["proxy"] is proxy


class FreesItsData(Loop):
    def run(self):
        class Cache:
            pass

        class Net(nn.Linear):
            def forward(self, x, cache=None):
                return super().forward(x)

        model, table, cache = Net(4, 3), torch.ones(2**20, 4), Cache()
        model(table[:4]).sum().backward()
        with torch.no_grad():
            model(self.x, cache)
        other = nn.utils.parametrizations.weight_norm(nn.Linear(4, 3))
        other(self.x)
        parts = [weakref.ref(part) for part in (table, cache, other)]
        del table, cache, other
        gc.collect()
        return [part() is None for part in parts]


class ClosesItsMap(Loop):
    def run(self):
        with mmap.mmap(-1, 512) as memory:
            memory.write(self.x.numpy().tobytes())
            for first in range(0, 512, 64):
                self.step(torch.from_numpy(np.frombuffer(memory, np.float32, 16, first)).view(4, 4), self.y[:4])
        return memory.closed


class FreesItsInputs(Loop):
    def run(self):
        class Head(nn.Linear):
            def forward(self, _):
                return super().forward(torch.ones(4))

        class Holder(SimpleNamespace):
            pass

        head, freed = Head(4, 3), []
        self.optimizer.add_param_group({"params": head.parameters()})
        for wrap in namedtuple("One", "x"), lambda x: Holder(x=x), lambda x: [x] * 100:
            output = weakref.ref(features := self.model(self.x))
            head(wrap(features))
            del features
            freed.append(output() is None)
        return freed


class SwapsALearntInput(Loop):
    def run(self):
        class Prompt(nn.Parameter):
            pass

        self.step(prompt := Prompt(self.x), self.y)
        torch.utils.swap_tensors(prompt, Prompt(self.x * 2))
        return prompt.tolist()


class RebuildsItsClass(Loop):
    def network(self):
        return type("Net", (nn.Sequential,), {})(*super().network())

    def run(self):
        super().run()
        self.model.__class__ = type("Rebuilt", (nn.Sequential,), dict(vars(type(self.model))))
        return self.model(self.x).tolist()


class HasALooseWeight(Loop):
    def trained(self):
        self.scale = nn.Parameter(torch.ones(()))
        return [*super().trained(), self.scale]

    def loss(self, x, y):
        return super().loss(x * self.scale, y)

    def run(self):
        return super().run(), len(module._global_forward_pre_hooks)


LOOPS = [Attacks, HeadThenAll, AllThenHead, ItsInputIsOptimalAlready, HasAMixin, ShadowsMethods, IsScripted]
LOOPS += [CallsItself, Pickles, HasOddVariables, FreesItsData, HasALooseWeight]
LOOPS += [CollectsGradients, ProbesItsEncoder, ClosesItsMap, FreesItsInputs, SwapsALearntInput, RebuildsItsClass]


@pytest.mark.parametrize("loop", LOOPS)
def test_it_runs_as_on_stock(cpu, loop):
    assert cpu.run(watched(loop)).healthy() == cpu.run(lambda: loop().run()).healthy()


def test_a_layer_that_no_stage_trains_is_still_found(cpu):
    cpu.run(watched(type("Head", (HeadThenAll,), {"stages": [slice(2, 3)]}))).warned_with("not-in-optimizer")


def test_a_nan_in_a_slice_of_a_large_table_is_found(cpu):
    class Slices(Loop):
        def run(self):
            (table := torch.ones(2**20, 4))[9, 2] = torch.nan
            for first in range(0, 32, 4):
                self.step(table[first : first + 4], self.y[:4])

    assert "nan in row 1" in cpu.run(watched(Slices)).warned_with("non-finite-loss")


@pytest.mark.parametrize("wrap", [namedtuple("One", "x"), lambda x: [torch.from_numpy(x.numpy())]])
def test_a_nan_in_an_input_that_is_not_kept_is_found(cpu, wrap):
    class Net(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs[0])

    class Wraps(Loop):
        def network(self):
            self.x[9, 2] = torch.nan
            return Net(4, 3)

        def run(self):
            for x, y in zip(self.x.split(4), self.y.split(4), strict=True):
                self.step(wrap(x), y)

    assert "nan in row 1" in cpu.run(watched(Wraps)).warned_with("non-finite-loss")


def test_layers_that_are_called_one_by_one_cost_no_more_each(cpu):
    class Layers(Loop):
        def network(self):
            return nn.ModuleList(nn.Linear(4, 4) for _ in range(200))

        def run(self):
            before = len(weakref.finalize._registry)
            sum(layer(self.x) for layer in self.model).sum().backward()
            return len(weakref.finalize._registry) - before

    assert cpu.run(watched(Layers)).healthy() < 1000


class EvaluatesAnAverage(OnRanks):
    """Rank 0 loads other weights for a pass of its own, and then puts the trained ones back."""

    def loader(self):
        return vars(self).setdefault("batches", super().loader())

    def after_epoch(self):
        if rank() == 0:
            trained = copy.deepcopy((model := self.model.module).state_dict())
            model.load_state_dict({name: weight / 2 for name, weight in trained.items()})
            self.evaluate(model)
            model.load_state_dict(trained)
        dist.barrier()

    def evaluate(self, model):
        for x, _ in self.loader():
            model(x)


class ProbesAnAverage(EvaluatesAnAverage):
    def evaluate(self, model):
        optimizer = torch.optim.SGD((head := nn.Linear(3, 3)).parameters(), 0.5)
        for x, y in self.loader():
            optimizer.zero_grad()
            nn.functional.cross_entropy(head(model(x).detach()), y).backward()
            optimizer.step()


class HeadBeforeTheGroup(Loop):
    def run(self):
        self.optimizer = torch.optim.SGD(self.model[2].parameters(), 0.1)
        super().run()
        dist.init_process_group("gloo", rank=rank(), world_size=2)
        self.model = nn.parallel.DistributedDataParallel(self.model)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        super().run()
        dist.destroy_process_group()


@pytest.mark.parametrize("loop", [EvaluatesAnAverage, ProbesAnAverage, HeadBeforeTheGroup])
def test_ranks_with_passes_of_their_own_get_no_warning(cpu, loop):
    for outcome in cpu.run_ranks(watched(loop)):
        outcome.healthy()


def test_a_ranks_loader_workers_may_call_a_model(cpu):
    class Features(TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return nn.Linear(4, 4)(x).detach(), y

    class Extracts(OnRanks):
        def loader(self):
            return DataLoader(Features(self.x, self.y), 4, num_workers=1)

    cpu.run_ranks(watched(Extracts))[0].healthy()


class Stops(OnRanks):
    def run(self):
        batches = iter(self.loader())
        try:
            while True:
                self.step(*next(batches))
        except StopIteration:
            dist.destroy_process_group()


class RaisesOnlyOthers(OnRanks):
    def run(self):
        try:
            self.train()
        except LookupError as error:
            if "pruned" not in str(error):
                raise
            if dist.is_initialized():
                dist.destroy_process_group()

    def train(self):
        Loop.run(self)
        raise KeyError("pruned")


class IsCaughtFurtherOut(RaisesOnlyOthers):
    def train(self):
        try:
            super().train()
        finally:
            dist.destroy_process_group()


@pytest.mark.parametrize("loop", [Stops, RaisesOnlyOthers, IsCaughtFurtherOut])
def test_a_group_that_is_destroyed_after_a_caught_error_has_not_failed(cpu, loop, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("LIGHTNING_SAFE_HOME", str(tmp_path))
    cpu.run_ranks(watched(loop), LIGHTNING_SAFE_HOME=tmp_path)[0].healthy()
    assert main(["report"]) == 0 and "and finished" in capsys.readouterr().out
