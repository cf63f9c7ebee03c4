"""The table against errors that torch and Python really raise."""

import copy
import io
import json
import os
import random
import threading
import tomllib
import traceback
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, default_collate

from lightning_safe.core.signatures import candidates, recognise, signatures, text_of
from lightning_safe.errors.logs import read_log


def leaf():
    return torch.ones(3, requires_grad=True)


def twice():
    loss = leaf().exp().sum()
    loss.backward()
    loss.backward()


def unset(name="CIFAR10"):
    if name == "cifar10":
        dataset = []
    return dataset


def past_the_epoch():
    batches = iter(DataLoader([1]))
    return [next(batches), next(batches)]


def without_masks():
    batch = {"image": 0}
    return batch["mask"]


def without_a_rate():
    config = {"epochs": 1}
    return config["lr"]


def adam_with_sgds_state():
    weight = leaf()
    weight.sum().backward()
    adam = torch.optim.Adam([weight])
    adam.load_state_dict(torch.optim.SGD([weight]).state_dict())
    adam.step()


def unscale_twice():
    weight, scaler = leaf(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD([weight])
    scaler.scale(weight.sum()).backward()
    scaler.unscale_(optimizer)
    scaler.unscale_(optimizer)


def error_of(mistake):
    with pytest.raises(Exception) as caught:
        mistake()
    return caught.value


def explained(error):
    reading = read_log(io.BytesIO("".join(traceback.format_exception(error)).encode()))
    return reading.root and reading.root.causes[0][0]


LABELS = torch.zeros(2, dtype=torch.long)
TELLING = [
    ("negative-size", lambda: torch.zeros(2 - 5)),
    ("tensor-too-large", lambda: torch.empty(2**40, 2**40)),
    ("singular-matrix", lambda: torch.linalg.cholesky(torch.zeros(2, 2))),
    ("singular-matrix", lambda: torch.linalg.inv(torch.zeros(2, 2))),
    ("sequence-lengths", lambda: nn.utils.rnn.pack_padded_sequence(torch.ones(3, 2, 1), [1, 3])),
    ("sequence-lengths", lambda: functional.ctc_loss(torch.ones(3, 1, 2), LABELS[None] + 1, [9], [2])),
    ("optimizer-state", lambda: torch.optim.lr_scheduler.StepLR(torch.optim.SGD([leaf()]), 1, last_epoch=3)),
    ("optimizer-state", adam_with_sgds_state),
    ("scaler-order", unscale_twice),
    ("non-finite-loss", lambda: torch.distributions.Normal(0, 1, True).log_prob(torch.tensor(torch.nan))),
    ("wrong-dimensions", lambda: functional.interpolate(torch.ones(1, 1, 2), 4, mode="bilinear")),
    ("shape-mismatch", lambda: torch.ones(1, 2).scatter(1, LABELS[:, None], 1)),
    ("empty-tensor", lambda: torch.ones(0)[0]),
    ("not-a-scalar", lambda: f"{torch.ones(2):.2f}"),
    ("loss-without-graph", lambda: torch.ones(()).backward()),
    ("in-place-change", lambda: leaf().sigmoid().add_(1).sum().backward()),
    ("second-backward", twice),
    ("step-return-value", lambda: leaf().exp().backward()),
    ("input-not-in-graph", lambda: torch.autograd.grad(leaf().sum(), leaf())),
    ("input-without-grad", lambda: torch.autograd.grad(leaf().sum(), torch.ones(3))),
    ("batch-of-one", lambda: nn.BatchNorm1d(3)(torch.ones(1, 3))),
    ("layer-shape", lambda: nn.Conv2d(3, 8, 3)(torch.ones(2, 8, 8, 3))),
    ("layer-shape", lambda: nn.LayerNorm(3)(torch.ones(2, 4))),
    ("linear-shape", lambda: nn.Linear(3, 2)(torch.ones(2, 4))),
    ("loss-target", lambda: functional.cross_entropy(torch.ones(2, 3), LABELS[:, None])),
    ("loss-target", lambda: functional.binary_cross_entropy_with_logits(torch.ones(2, 1), torch.ones(2))),
    ("class-weights", lambda: functional.cross_entropy(torch.ones(2, 3), LABELS, weight=torch.ones(2))),
    ("sample-shapes", lambda: default_collate([torch.ones(4), torch.ones(5)])),
    ("sample-type", lambda: default_collate([None])),
    ("empty-loader", lambda: DataLoader([], shuffle=True)),
    ("loader-options", lambda: DataLoader([1], shuffle=True, sampler=[0])),
    ("shape-mismatch", lambda: torch.ones(2) + torch.ones(3)),
    ("bad-reshape", lambda: torch.ones(6).view(4, -1)),
    ("wrong-dimensions", lambda: torch.ones(3).softmax(1)),
    ("not-contiguous", lambda: torch.ones(2, 3).t().view(-1)),
    ("dtype-mismatch", lambda: nn.Embedding(2, 2)(torch.ones(1))),
    ("half-overflow", lambda: torch.ones(1).half().masked_fill(torch.tensor([True]), -1e9)),
    ("not-a-scalar", lambda: torch.ones(2).item()),
    ("empty-tensor", lambda: torch.stack([])),
    ("tensor-to-numpy", lambda: leaf().numpy()),
    ("not-a-tensor", lambda: nn.Linear(2, 2)(nn.LSTM(2, 2)(torch.ones(1, 2)))),
    ("none-value", lambda: nn.Linear(2, 2)(None)),
    ("meta-tensor", lambda: torch.ones(1, device="meta").cpu()),
    ("optimizer-setup", lambda: torch.optim.lr_scheduler.StepLR(nn.ReLU(), 1)),
    ("cannot-pickle", lambda: copy.deepcopy(leaf().exp())),
    ("missing-hook", lambda: nn.Module()(1)),
    ("wrapped-model", lambda: nn.ReLU().module),
    ("no-process-group", lambda: torch.distributed.get_world_size()),
    ("no-process-group", lambda: os.environ["WORLD_SIZE"]),
]
GENERAL = [
    ("not-divisible", lambda: nn.MultiheadAttention(5, 2)),
    ("not-an-integer", lambda: torch.ones(4).view(4 / 2, -1)),
    ("sample-too-small", lambda: torch.randint(0, 3 - 8, ())),
    ("sample-too-small", lambda: random.sample([1], 2)),
    ("annotation-format", lambda: int("label")),
    ("value-type", lambda: torch.optim.SGD([leaf()], lr="1e-3")),
    ("not-serializable", lambda: json.dumps(leaf())),
    ("parameter-assignment", lambda: setattr(nn.Linear(2, 2), "bias", torch.ones(2))),
    ("file-in-use", lambda: os.mkdir(".")),
    ("configuration-key", without_a_rate),
    ("missing-file", lambda: torch.load("absent.pt")),
    ("missing-package", lambda: __import__("absent")),
    ("library-version", lambda: torch.absent),
    ("call-mismatch", lambda: nn.ReLU()(1, 2)),
    ("none-value", lambda: {}.get("image").shape),
    ("missing-field", without_masks),
    ("short-list", lambda: "a\tb".split(",")[1]),  # noqa: SIM905
    ("loader-exhausted", past_the_epoch),
    ("unhandled-option", unset),
    ("missing-attribute", lambda: nn.ReLU().module_list),
]


@pytest.mark.parametrize(("cause", "mistake"), [*TELLING, *GENERAL], ids=[name for name, _ in TELLING + GENERAL])
def test_a_real_error_gets_its_cause(cause, mistake):
    assert explained(error_of(mistake)) == cause


@pytest.mark.parametrize(("cause", "mistake"), TELLING[:-1], ids=[name for name, _ in TELLING[:-1]])
def test_a_live_error_gets_the_same_cause(cause, mistake):
    assert min(recognise(text_of(error_of(mistake))), key=lambda signature: signature.role).causes[0][0] == cause


@pytest.mark.parametrize(
    "mistake",
    [
        *(mistake for _, mistake in GENERAL),
        lambda: {}["ranking_loss"],
        lambda: {}["world_size"],
        lambda: torch.optim.SGD([leaf()], lr=-1),
        lambda: nn.GroupNorm(2, 5),
    ],
)
def test_nothing_is_added_to_a_live_error_that_is_clear(mistake):
    assert recognise(text_of(error_of(mistake))) == []


def test_what_cannot_be_pickled_is_not_put_down_to_workers_alone():
    [signature] = recognise(text_of(error_of(lambda: torch.save(threading.Lock(), io.BytesIO()))))
    assert "cannot-pickle" in dict(signature.causes)


EXAMPLES = tomllib.loads(Path(__file__).with_name("error_examples.toml").read_text(encoding="utf-8"))


def root_of(log):
    root = read_log(io.BytesIO(log.encode())).root
    return root and root.name


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_has_its_signature_as_the_root(name):
    assert {root_of(example) for example in EXAMPLES[name]} == {name}


def test_every_expression_has_an_example():
    assert {signature.name for signature in signatures() if signature.wordings or signature.line} <= EXAMPLES.keys()


def test_names_are_not_repeated_across_the_tables():
    assert len({signature.name for signature in signatures()}) == len(signatures())


@pytest.mark.parametrize(
    "log",
    [
        "KeyError: 'ranking_loss'",
        "    found = table[key]\nKeyError: 7",
        "    found = self._weights[key]\nKeyError: 7",
        "    assert first == second\nAssertionError",
        "ValueError: an annotator's banana",
        "    check(os.path.exists(root), batch['mask'])\nValueError: no luck",
        "The cache data/cache.pt does not exist, and will be made. The loss is not nan.",
        "Killed 3 idle workers",
    ],
)
def test_common_words_alone_are_no_sign(log):
    assert root_of(log) is None


@pytest.mark.parametrize(
    "frame",
    [
        "    rate = config['lr']\n           ~~~~~~^^^^^^\n",
        "---> 41 rate = config['lr']\n     42 masks = batch['masks']\n\n",
        '    step(batch["x"])\n  File "a.py", line 2, in step\n    rate = config["lr"]\n',
    ],
    ids=["underlined", "IPython", "an outer frame"],
)
def test_a_wording_reads_the_line_that_failed(frame):
    assert root_of(f"{frame}KeyError: 'lr'") == "an option that the configuration lacks"


@pytest.mark.parametrize("offset", range(8))
def test_the_first_choice_for_a_long_log_misses_no_text(offset):
    with_texts = [signature for signature in signatures() if signature.texts]
    for nth in (0, -1):
        log = "x" * offset + "".join(b" ".join(signature.texts[nth]).decode() for signature in with_texts)
        assert candidates(log) == with_texts
    assert candidates("Epoch 1: loss=0.5\n" * 1000) == []
