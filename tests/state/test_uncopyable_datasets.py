"""A `collate_fn` that mixes samples is cured or refused, also where the dataset writes to itself as it loads."""

import numpy as np
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, default_collate

from tests.training.cases import Case, assert_close, error_of, fit, rows


class Cached(Dataset):
    def __init__(self):
        self.rows, self.cache = rows(), np.zeros((len(rows()), 4))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.cache[index] = self.rows[index][0].numpy()
        return torch.tensor(self.cache[index]), self.rows[index][1]


class Bound(Cached):
    """As a handle of a database is, it is tied to the one object that has opened it."""

    def __init__(self):
        super().__init__()
        self.owner = id(self)

    def __getitem__(self, index):
        if self.owner != id(self):
            raise OSError("the handle is closed")
        return super().__getitem__(index)


def centred(samples):
    x, y = default_collate(samples)
    return x - x.mean(0), y


class Centring(Case):
    batch_size, steps, kind = 11, 4, Cached

    def loader(self):
        return DataLoader(self.kind(), self.batch_size, collate_fn=centred)

    def plain_loss(self, model, batch, step):
        return F.mse_loss(model(batch[0] - batch[0].mean(0)), batch[1])


def weights(case):
    (trainer := case.trainer()).fit()
    return trainer.model.state_dict()


def test_a_dataset_with_a_cache_is_checked_and_cured(pools):
    assert_close(pools[2].run(weights, Centring())[1], Centring().expected())


def test_a_collate_fn_that_cannot_be_checked_is_refused_with_its_cure(pools):
    error = error_of(pools[2], Centring(kind=Bound), fit)
    assert "cannot be checked" in error and "the handle is closed" in error and "whole_batch=True" in error
    assert_close(pools[2].run(weights, Centring(kind=Bound, whole_batch=True))[1], Centring().expected())
