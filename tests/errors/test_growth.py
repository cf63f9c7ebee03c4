"""The work of a diagnosis, counted in calls, grows no faster than the batch or the model."""

import sys

import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

from lightning_safe.errors.causes import find_cause
from lightning_safe.errors.failure import Failure
from lightning_safe.replay.cpu_model import cpu_copy_of
from tests.support.models import Net


class Holder(Dataset):
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __len__(self):
        return 1


class Sample:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def failure_of(function, model, batch=None):
    with pytest.raises(RuntimeError) as raised:
        function()
    return Failure(raised.value, model, batch)


def with_locals(count, statement, **names):
    """A function whose frame holds this many tensors."""
    exec(f"def step():\n {'; '.join(f'v{n} = torch.ones(1)' for n in range(count))}\n {statement}", names)
    return names["step"]


def float64_among(count):
    model, batch = Net(), [*(torch.ones(1) for _ in range(count)), torch.ones(4).double()]
    step = with_locals(count, "wide = batch[-1]; model(wide * 2)", torch=torch, model=model, batch=batch)
    failure = failure_of(step, model, batch)
    return lambda: find_cause(failure, [], []).message.startswith(f"batch[{count}]: float64")


def left_on_the_cpu_among(count):
    model = Net()
    model.tables = [torch.ones(1) for _ in range(count)]
    error = RuntimeError(
        "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu"
    )
    names = {"torch": torch, "error": error, "__name__": "torch.library"}
    inner = with_locals(count, "held = last; raise error", last=model.tables[-1], **names)
    failure = failure_of(lambda: inner(), model)
    return lambda: find_cause(failure, [], []).message.startswith(f"self.tables[{count - 1}] is not registered")


def subsets_of_one_dataset(count):
    def fail():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")

    whole = Holder(rows={n: torch.ones(1) for n in range(count)})
    loader = DataLoader(ConcatDataset([ConcatDataset([Subset(whole, [0])] * 2) for _ in range(count // 4)]))
    failure = failure_of(fail, Net())
    return lambda: "cuda-in-dataset" in failure.suspects and find_cause(failure, [loader], []) is None


def layers_that_share_a_vocabulary(count):
    vocabulary, model = {n: Sample(word=n) for n in range(count)}, nn.Sequential(*(nn.ReLU() for _ in range(count)))
    for layer in model:
        layer.sample = Sample(ids=torch.ones(1), meta={"vocabulary": vocabulary})
    return lambda: cpu_copy_of(model, torch.zeros_like)[-1].sample.ids.item() == 0


def calls_of(function):
    calls = 0

    def count(*_):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        assert function()
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize(
    "case", [float64_among, left_on_the_cpu_among, subsets_of_one_dataset, layers_that_share_a_vocabulary]
)
def test_four_times_the_size_is_at_most_five_times_the_work(case):
    case(8)()  # Whatever is loaded once.
    assert calls_of(case(400)) < 5 * calls_of(case(100))
