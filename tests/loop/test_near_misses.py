"""Healthy programs that look like a mistake, or that use what the watch hooks."""

import gc
import pickle
import sys
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules import module
from torch.utils.data import DataLoader, TensorDataset

from lightning_safe.cli import main
from tests.loop.script import Loop, OnRanks, watched
from tests.support.versions import scripted


class Attacks(Loop):
    def run(self):
        super().run()
        self.model.eval()
        for x, y in (batch for _ in range(7) for batch in self.loader()):
            self.loss(x.requires_grad_(), y).backward()


class HeadThenAll(Loop):
    stages = (slice(2, 3), slice(3))

    def run(self):
        for layers in self.stages:
            del self.optimizer
            self.optimizer = torch.optim.SGD(self.model[layers].parameters(), 0.1)
            super().run()


class AllThenHead(HeadThenAll):
    stages = HeadThenAll.stages[::-1]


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


def test_a_group_that_is_destroyed_after_a_caught_error_has_not_failed(cpu, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("LIGHTNING_SAFE_HOME", str(tmp_path))
    cpu.run_ranks(watched(Stops), LIGHTNING_SAFE_HOME=tmp_path)[0].healthy()
    assert main(["report"]) == 0 and "and finished" in capsys.readouterr().out
