"""A batch of any shape reaches the device, and keeps its class."""

from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, TensorDataset, default_collate

from safedist._data.moving import to_device
from tests.training.cases import Case, assert_close, fit

META = torch.device("meta")
Named = namedtuple("Named", "x name")


@dataclass
class Plain:
    x: object


@dataclass(frozen=True, slots=True)
class Frozen:
    x: object
    rows: int = field(init=False, default=3)


class Record:
    def __init__(self, x, *, name):
        self.x, self.name, self.itself = x, name, self


class Table(Mapping):
    def __init__(self, **columns):
        self._columns = columns

    def __getitem__(self, key):
        return self._columns[key]

    def __iter__(self):
        return iter(self._columns)

    def __len__(self):
        return len(self._columns)


class ReadOnly(dict):
    __getattr__ = dict.__getitem__

    def __setitem__(self, key, value):
        raise TypeError


class MovesInPlace:
    def __init__(self, x):
        self.x = x

    def to(self, device):
        self.x = self.x.to(device)


by_key, by_name, first = itemgetter("x"), attrgetter("x"), itemgetter(0)
# How each kind is made from a tensor, and how it gives the tensor back.
KINDS = {
    "list": (lambda x: [x, "name", None], first),
    "deque": (lambda x: deque([x], 2), first),
    "namedtuple": (lambda x: Named(x, "name"), by_name),
    "result of an operator": (lambda x: torch.return_types.max((x, x)), first),
    "dataclass": (Plain, by_name),
    "frozen dataclass": (Frozen, by_name),
    "defaultdict": (lambda x: defaultdict(list, x=x), lambda batch: batch["x"] if batch["new"] == [] else None),
    "OrderedDict": (lambda x: OrderedDict(x=x), by_key),
    "UserDict": (lambda x: UserDict(x=x), by_key),
    "own mapping": (lambda x: Table(x=x), by_key),
    "read-only dict": (lambda x: ReadOnly(x=x), by_name),
    "proxy": (lambda x: MappingProxyType({"x": x}), by_key),
    "namespace": (lambda x: SimpleNamespace(x=x), by_name),
    "object": (lambda x: Record(x, name="name"), by_name),
    "with to": (MovesInPlace, by_name),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_moves_and_the_original_stays(kind):
    pack, unpack = KINDS[kind]
    batch = pack(torch.ones(3))
    moved = to_device(batch, META)
    assert type(moved) is type(batch)
    assert unpack(moved).is_meta and unpack(batch).is_cpu


def test_what_must_stay_behind_does():
    dataset, x = TensorDataset(torch.ones(3)), torch.ones(3)
    packed, source, once, twice = to_device([pack_sequence([x]), dataset, x, x], META)
    assert packed.data.is_meta and packed.batch_sizes.is_cpu
    assert source is dataset and once is twice


class Nested(Case):
    """Each kind lies inside the one before."""

    steps = 3

    def loader(self):
        def collate(samples):
            x, y, _ = default_collate(samples)
            for pack, _ in reversed(KINDS.values()):
                x = pack(x)
            return Plain((x, y))

        return DataLoader(self.dataset(), self.batch_size, collate_fn=collate)

    def loss(self, model, batch, step):
        x, y = batch.x
        for _, unpack in KINDS.values():
            x = unpack(x)
        return super().loss(model, (x, y), step)


def fit_nested():
    return {name: value.cpu() for name, value in fit(Nested(device="sim"))[0].items()}


def test_a_nest_of_all_kinds_trains_on_the_device(simulated_pools):
    for state in simulated_pools[2].run(fit_nested):
        assert_close(state, Case(steps=3).expected())
