"""A list that happens to be as long as its batch is cut by what it is, and not by its length."""

from collections import UserDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from safedist import SafedistError, SafeTrainer, TrainerConfig
from safedist._data.cutting import join, take_samples
from safedist._data.walking import map_tensors, tensors_in
from tests.training.cases import rows


def stacked(samples):
    return torch.stack([x for x, *_ in samples])


def in_pairs(samples):
    assert len(samples) % 2 == 0
    return {"views": [stacked(samples), stacked(samples).flip(1)]}


# Each has a collate function, and one that gives a row for each sample.
LAYOUTS = {
    "views": (lambda s: {"views": [stacked(s), -stacked(s).flip(1)]}, lambda b: b["views"][0] + 2 * b["views"][1]),
    "views in dicts": (lambda s: [[{"x": stacked(s)}, {"x": stacked(s) ** 2}]], lambda b: b[0][0]["x"] + b[0][1]["x"]),
    "a size": (lambda s: {"x": stacked(s), "size": (2, 3)}, lambda b: b["x"] * b["size"][0] + b["size"][1]),
    "images": (lambda s: {"x": [x.view(2, 2) for x, *_ in s]}, lambda b: torch.stack(b["x"]).flatten(1)),
    "bare images": (lambda s: [x.view(2, 2) for x, *_ in s], lambda b: torch.stack(b).flatten(1)),
    "only pairs": (in_pairs, lambda b: b["views"][0] + 2 * b["views"][1]),
}


def collected(collate, function, batch_size, samples):
    trainer = SafeTrainer(nn.Linear(4, 4), config=TrainerConfig(device="cpu", micro_batch_size=1))
    return trainer.collect(function, DataLoader(rows(samples), batch_size, collate_fn=collate))


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_list_of_two_in_a_batch_of_two(name):
    collate, function = LAYOUTS[name]
    assert torch.equal(collected(collate, function, 4, 6), function(collate(list(rows(6)))))


def test_a_list_that_may_be_either_is_refused():
    with pytest.raises(SafedistError, match=r"batch\['views'\] is a list of 2 items with 2 rows each"):
        collected(*LAYOUTS["only pairs"], 2, 2)


@dataclass(frozen=True, slots=True)
class Record:
    x: torch.Tensor
    more: object


Pair = namedtuple("Pair", "left right")


def batch_of(numbers):
    x = torch.tensor(numbers)
    return Record(x, UserDict(pair=Pair(x + 1, None), names=list(map(str, numbers)), kind="points"))


def outline(batch):
    assert (type(batch), type(batch.more), type(batch.more["pair"])) == (Record, UserDict, Pair)
    return sorted(tensor.tolist() for tensor in tensors_in(batch)), batch.more["names"], batch.more["kind"]


def test_cutting_joining_and_mapping_open_the_same_containers():
    whole = batch_of([3, 4, 5])
    assert outline(take_samples(whole, range(1, 3), 3)) == ([[4, 5], [5, 6]], ["4", "5"], "points")
    assert outline(join([batch_of([3]), batch_of([4, 5])], [1, 2])) == outline(whole)
    assert outline(map_tensors(torch.neg, whole))[0] == [[-4, -5, -6], [-3, -4, -5]]
