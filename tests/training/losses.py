"""Cases whose loss is more than a mean over the samples."""

import torch
from torch.nn import functional as F

from safedist import Mean, all_gather, all_sum
from tests.training.cases import Case


def masked_errors(model, batch, threshold=0.3):
    x, y, _ = batch
    return (model(x) - y).square()[y > threshold]


class Mixed(Case):
    def loss(self, model, batch, step):
        high, higher = masked_errors(model, batch), masked_errors(model, batch, 1.0)
        means = {"high": Mean(high.sum(), torch.tensor(len(high))), "higher": Mean(2 * higher.sum(), len(higher))}
        return {"all": F.l1_loss(model(batch[0]), batch[1]), "masked": means}

    def plain_loss(self, model, batch, step):
        high, higher = masked_errors(model, batch), masked_errors(model, batch, 1.0)
        means = high.sum() / max(len(high), 1) + 2 * higher.sum() / max(len(higher), 1)
        return F.l1_loss(model(batch[0]), batch[1]) + means


def same(value):
    return value


class Meeting(Case):
    """The plain loop runs the same formula with no collectives."""

    def loss(self, model, batch, step):
        return self.formula(model, *batch, all_gather, all_sum)

    def plain_loss(self, model, batch, step):
        return self.formula(model, *batch, same, same)


class Contrastive(Meeting):
    def formula(self, model, x, y, index, gather, total):
        similarity = gather(model(x)) @ gather(model(y)).T
        return F.cross_entropy(similarity, torch.arange(len(similarity)))
