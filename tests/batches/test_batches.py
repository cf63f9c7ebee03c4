import collections
import dataclasses
import enum
import types
import typing
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytorch_lightning.utilities import move_data_to_device
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import TensorDataset

from lightning_safe import LightningSafeError, move_to_device
from lightning_safe.batches import cast_tensors, fields, map_tensors
from lightning_safe.batches.checksum import checksum_of
from lightning_safe.batches.loans import Loans
from lightning_safe.batches.search import ArraySearch
from lightning_safe.batches.transfer import Transfer
from lightning_safe.repairs.first_attempt import Writes
from lightning_safe.replay.step import RecordedStep

META = torch.device("meta")
Pair = collections.namedtuple("Pair", "x y")
Split = enum.Enum("Split", "TRAIN")


class Plain:
    def __init__(self, x, **more):
        self.x = x
        vars(self).update(more)


class Slotted:
    __slots__ = ("__hidden", "never_set", "x")

    def __init__(self, x):
        self.x = self.__hidden = x


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: typing.Any


@dataclasses.dataclass
class Derived:
    source: torch.Tensor
    x: torch.Tensor = dataclasses.field(init=False)

    def __post_init__(self):
        self.x = self.source + 1


class ReadOnlyDict(collections.OrderedDict):
    def __init__(self, x, name):
        super().__setitem__("x", x)
        self.name = name

    def __setitem__(self, key, value):
        raise TypeError("read-only")


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Tagged(list):
    def __init__(self, x, tag):
        super().__init__([x])
        self.tag = tag


class OnDemand(collections.abc.Mapping):
    def __init__(self, items):
        self.get_items = lambda: items

    def __getitem__(self, key):
        return self.get_items()[key]

    def __iter__(self):
        return iter(self.get_items())

    def __len__(self):
        return len(self.get_items())


class MovesInPlace:
    def __init__(self, x):
        self.parts = {"x": x}

    def to(self, device):
        self.parts["x"] = self.parts["x"].to(device)


class Forwarding:
    def __init__(self, x):
        self.inner = Plain(x)

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Rows:
    def __init__(self, x):
        self.x = x

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index]


def attribute(batch):
    return batch.x


def item(batch):
    return batch["x"]


def first(batch):
    return next(iter(batch))


SHAPES = {
    "namedtuple": (lambda t: Pair(t, Split.TRAIN), attribute),
    "plain object": (Plain, attribute),
    "slots": (Slotted, lambda batch: batch._Slotted__hidden),
    "namespace": (lambda t: types.SimpleNamespace(x=t), attribute),
    "frozen dataclass": (Frozen, attribute),
    "derived field": (Derived, attribute),
    "defaultdict": (lambda t: collections.defaultdict(list, x=t), item),
    "UserDict": (lambda t: collections.UserDict(x=t), item),
    "UserList": (lambda t: collections.UserList([t]), first),
    "ChainMap": (lambda t: collections.ChainMap({}, {"x": t}), item),
    "mapping proxy": (lambda t: types.MappingProxyType({"x": t}), item),
    "read-only dict": (lambda t: ReadOnlyDict(t, "name"), item),
    "attribute dict": (lambda t: AttributeDict(x=t), attribute),
    "mapping made on demand": (lambda t: OnDemand({"x": t}), item),
    "list subclass": (lambda t: Tagged(t, "tag"), first),
    "deque": (lambda t: collections.deque([t], maxlen=3), first),
    "set": (lambda t: {t}, first),
    "frozenset": (lambda t: frozenset([t]), first),
    "torch.return_types": (lambda t: t.sort(), first),
    "packed sequence": (lambda t: pack_sequence([t]), lambda batch: batch.data),
    "to that moves in place": (MovesInPlace, lambda batch: batch.parts["x"]),
    "object with __getattr__": (Forwarding, attribute),
    "indexable batch": (Rows, attribute),
    "tensor after strings": (lambda t: ["a", "b", t], lambda batch: batch[2]),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_arrives_with_its_type_and_dtype_and_leaves_the_original(shape):
    build, read = SHAPES[shape]
    batch = build(torch.ones(2, dtype=torch.float64))
    moved = move_to_device(batch, "meta")
    assert type(moved) is type(batch)
    assert (read(moved).device, read(moved).dtype) == (META, torch.float64)
    assert read(batch).device.type == "cpu"


def test_what_a_container_has_beside_its_items_is_kept():
    tensor = torch.ones(1)
    batch = [collections.defaultdict(list, x=tensor), collections.deque([tensor], 3), Tagged(tensor, "tag")]
    with_default, bounded, tagged = move_to_device(batch, META)
    assert (with_default.default_factory, bounded.maxlen, tagged.tag) == (list, 3, "tag")


def test_what_is_shared_stays_shared():
    tensor, inner = torch.ones(2), [torch.ones(2)]
    moved = move_to_device({"a": tensor, "b": Plain(tensor), "c": inner, "d": Frozen(inner)}, META)
    assert moved["a"] is moved["b"].x and moved["c"] is moved["d"].x


def test_cycles_end_and_close_in_the_copy():
    child = Plain(torch.ones(1))
    batch = ([child],)
    child.parent = batch
    batch[0].append(batch)
    moved = move_to_device(batch, META)
    assert moved[0][0].x.device == META and moved[0][0].parent is moved and moved[0][1] is moved


@pytest.mark.parametrize(
    "other",
    [TensorDataset(torch.ones(9)), Rows(torch.ones(9)), np.ones(2), Plain("text"), torch.nn.Linear(1, 1), Plain, len],
    ids=lambda other: type(other).__name__,
)
def test_what_a_batch_only_refers_to_is_not_copied(other):
    moved = move_to_device(Plain(torch.ones(2), other=other), META)
    assert moved.x.device == META and moved.other is other
    assert all(tensor.is_cpu for tensor in getattr(other, "parameters", list)())


def test_a_step_may_change_its_batch_even_if_nothing_had_to_move():
    batch = {"x": torch.ones(1), "names": ["a"]}
    moved = move_to_device(batch, "cpu")
    moved.pop("x"), moved["names"].clear()
    assert list(batch) == ["x", "names"] and batch["names"] == ["a"]


@pytest.mark.parametrize(("device", "non_blocking"), [("cpu", False), ("mps", False), ("cuda:1", True), ("meta", True)])
def test_only_copies_to_an_accelerator_are_non_blocking(device, non_blocking):
    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func.__name__ != "to":
                return func(*args, **kwargs or {})
            return args[1], (kwargs or {}).get("non_blocking", args[-1])

    batch = [torch.ones(1), torch.nn.Parameter(torch.ones(1))]
    with Spy():
        assert move_to_device(batch, device) == [(torch.device(device), non_blocking)] * 2


def nested(wrap, levels, core):
    for _ in range(levels):
        core = wrap(core)
    return core


@pytest.mark.parametrize("wrap", [lambda x: [x], Frozen, Plain, lambda x: collections.OrderedDict(x=x)])
def test_the_depth_limit(wrap):
    [(_, tensor)] = fields(move_to_device(nested(wrap, 100, torch.ones(1)), META))
    assert tensor.device == META
    with pytest.raises(LightningSafeError, match=r"batch-too-deep.*100 levels"):
        move_to_device(nested(wrap, 101, torch.ones(1)), META)


def test_a_deep_object_without_tensors_is_no_error():
    tree = nested(Plain, 5000, "leaf")
    assert move_to_device([tree], META)[0] is tree


def test_the_cast_reaches_frozen_dataclasses_but_no_more_than_lightnings_otherwise():
    tensor = torch.ones(1)
    frozen, derived, plain = cast_tensors([Frozen(tensor), Derived(tensor), Plain(tensor)], torch.Tensor.half)
    assert frozen.x.dtype == derived.source.dtype == torch.float16
    assert derived.x.dtype == plain.x.dtype == torch.float32


def test_fields_are_named_as_the_user_would_reach_them():
    tensor = torch.ones(1)
    batch = (tensor, {"image": Pair(tensor, "text"), 3: Slotted(np.ones(1))})
    assert [path for path, _ in fields(batch)][:2] == ["batch[0]", "batch[1]['image'].x"]
    assert "batch[1][3].x" in dict(fields(batch))


def test_a_mock_in_a_batch_is_walked_without_growing():
    double = mock.MagicMock()
    batch = {"double": double, "x": torch.ones(1)}
    assert [path for path, _ in fields(batch)] == ["batch['x']"]
    assert move_to_device(batch, META)["double"] is double


def spied(base, calls, *names):
    """A subclass that notes each call of these methods."""

    def spy(name):
        def method(self, *args, **kwargs):
            calls.append(name)
            return getattr(base, name, lambda _: None)(self, *args, **kwargs)

        return method

    return type("Spied", (base,), {name: spy(name) for name in names})


READERS = ("keys", "values", "items", "__len__", "__iter__", "__getitem__")
CONTAINERS = {
    **dict.fromkeys([dict, collections.OrderedDict, collections.UserDict], lambda cls, x: cls(x=x)),
    **dict.fromkeys([list, tuple, set, collections.deque, collections.UserList], lambda cls, x: cls([x])),
}
WALKERS = {
    "search": lambda batch: list(ArraySearch().arrays(batch)),
    "fields": lambda batch: list(fields(batch)),
    "checksum": checksum_of,
    "writes": Writes,
    "loans": lambda batch: Loans(META).lend(batch),
}


@pytest.mark.parametrize("walker", WALKERS)
@pytest.mark.parametrize("base", [*CONTAINERS, types.MappingProxyType])
def test_no_walker_runs_the_methods_of_a_subclass(base, walker):
    calls = []
    if base is types.MappingProxyType:
        container = base(spied(dict, calls, *READERS)(x=torch.ones(1)))
    else:
        container = CONTAINERS[base](spied(base, calls, *READERS), torch.ones(1))
    calls.clear()
    assert WALKERS[walker](Plain(container)) and not calls


@dataclasses.dataclass
class Record:
    x: typing.Any


HOLDERS = CONTAINERS | dict.fromkeys([Record, types.SimpleNamespace], lambda cls, x: cls(x=x))
COPIERS = {
    "map": lambda batch: map_tensors(batch, torch.clone),
    "record": lambda batch: RecordedStep.of([batch]).kept_alive(),
    "move in a plain object": lambda batch: move_to_device(Plain([batch]), META),
    "loan": lambda batch: Loans(META).lend(Plain(batch)),
}


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize("methods", [["__del__"], ["__init__", "__setattr__", "__reduce_ex__"]])
@pytest.mark.parametrize("base", HOLDERS)
def test_a_copy_that_only_we_make_runs_no_code_of_its_class(base, methods, copier):
    calls = []
    batch = HOLDERS[base](spied(base, calls, *(m for m in methods if (base, m) != (tuple, "__init__"))), torch.ones(1))
    calls.clear()
    COPIERS[copier](batch)
    assert not calls


@pytest.mark.parametrize("move", [Transfer(META), lambda batch: move_to_device(batch, META)])
@pytest.mark.parametrize("base", [dict, list, collections.UserDict, Record])
def test_a_container_with_a_finaliser_is_moved_as_in_lightning(base, move):
    batch = HOLDERS[base](spied(base, [], "__del__"), torch.ones(1))
    moved = move(batch)
    assert type(moved) is type(batch) and repr(moved) == repr(move_data_to_device(batch, META))


LEAVES = st.one_of(st.integers(), st.text(max_size=2), st.none(), st.integers(0, 3).map(torch.ones))
BATCHES = st.recursive(
    LEAVES,
    lambda parts: st.one_of(
        st.lists(parts, max_size=3),
        st.lists(parts, max_size=3).map(tuple),
        st.dictionaries(st.text(max_size=1), parts, max_size=3),
        st.dictionaries(st.text(max_size=1), parts, max_size=3).map(collections.OrderedDict),
        st.builds(Pair, parts, parts),
    ),
)


@given(BATCHES)
def test_agrees_with_lightning_wherever_lightning_works(batch):
    assert repr(move_to_device(batch, META)) == repr(move_data_to_device(batch, META))
