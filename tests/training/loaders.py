"""Data sets, samplers and streams, and cases that load from them."""

import random

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler

from tests.training.cases import Case, rows


class Augmented(Dataset):
    def __init__(self, count):
        self.rows, self.reads = rows(count), []

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.reads.append(index)
        x, y, number = self.rows[index]
        return x + torch.tensor([torch.rand(()), np.random.rand(), random.random(), 0]), y, number


class RandomSizes:
    """Keeps a generator of its own from epoch to epoch, and has no length."""

    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        for _ in range(3):
            yield self.generator.choice(22, random.randint(1, 6), replace=False)


class Sampled(Case):
    kind = None

    def loader(self):
        if self.kind == "batch sampler":
            return DataLoader(self.dataset(), batch_sampler=RandomSizes())
        if self.kind == "own generator":
            return DataLoader(self.dataset(), 5, shuffle=True, generator=torch.Generator())
        return DataLoader(self.dataset(), 5, sampler=WeightedRandomSampler(torch.arange(22.0), 13))


class Stream(IterableDataset):
    def __init__(self, count):
        self.rows = rows(count)

    def __iter__(self):
        return (self.rows[index] for index in range(len(self.rows)))


class Streamed(Case):
    def dataset(self):
        return Stream(self.samples)
