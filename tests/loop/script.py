"""A healthy loop in plain torch, which each test changes in one place. It imports nothing of ours."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def rank():
    return int(os.environ.get("LOCAL_RANK", 0))


class Loop:
    device, epochs, at = "cpu", 3, None

    def __init__(self):
        torch.manual_seed(0)
        self.x, self.y = torch.randn(32, 4), torch.randint(3, (32,))
        self.model = self.network().to(self.device)
        self.optimizer = torch.optim.SGD(self.trained(), lr=0.1)

    def network(self):
        return nn.Sequential(nn.Linear(4, 8, bias=False), nn.Dropout(0.1), nn.Linear(8, 3, bias=False))

    def trained(self):
        return self.model.parameters()

    def loader(self):
        return DataLoader(TensorDataset(self.x, self.y), 4)

    def loss(self, x, y):
        return nn.functional.cross_entropy(self.model(x), y)

    def clear(self):
        self.optimizer.zero_grad()

    def step(self, x, y):
        self.clear()
        self.loss(x, y).backward()
        self.optimizer.step()

    def after_epoch(self):
        pass

    def run(self):
        batches = self.loader()
        for epoch in range(self.epochs):
            for index, (x, y) in enumerate(batches):
                self.at = epoch, index
                self.step(x.to(self.device), y.to(self.device))
            self.after_epoch()
        return self.device == "cpu" and [weight.tolist() for weight in self.model.parameters()]


class OnRanks(Loop):
    def __init__(self):
        dist.init_process_group("gloo", rank=rank(), world_size=2)
        super().__init__()
        self.x += rank()
        self.model = self.wrapped()

    def wrapped(self):
        return nn.parallel.DistributedDataParallel(self.model)

    def run(self):
        weights = super().run()
        dist.destroy_process_group()
        return weights


def watched(loop, **options):
    """Returns a program with the one line at its top. The loop's parts are freed when it returns."""

    def program():
        import lightning_safe

        lightning_safe.watch(**options)
        return loop().run()

    return program
