"""A mean has the score of one process whatever its weight, and a correlation needs no second sample on a rank."""

import pytest
import torch
from torch.nn import functional as F
from torchmetrics import MeanMetric, Metric, regression

from tests.evaluation.harness import rows, scorer
from tests.training.cases import collected_warnings

LOGITS = torch.randn(14, 5, 6, generator=torch.Generator().manual_seed(0))
LENGTHS = torch.tensor([6, 1, 3, 3, 2, 5, 1, 4, 4, 6, 2, 1, 3, 5])
LABELS = (torch.arange(84).view(14, 6) % 5).masked_fill(torch.arange(6) >= LENGTHS[:, None], -100)


def token_loss(x, y, **options):
    return F.cross_entropy(x, y, **options)


def each_token(x, y):
    return token_loss(x, y, reduction="none")


def tokens(y):
    return (y != -100).sum()


def hits(x, y):
    return (x.argmax(1) == y).sum()


# What update() gets for the logits and labels of a part.
USES = {
    "token loss by samples": lambda x, y: (token_loss(x, y), len(y)),
    "flattened, as a float": lambda x, y: (token_loss(x.transpose(1, 2).flatten(0, 1), y.flatten()).item(), len(y)),
    "smoothed and scaled": lambda x, y: (100 * token_loss(x, y, label_smoothing=0.1).double(), len(y)),
    "class weights": lambda x, y: (token_loss(x[..., 0], y[:, 0], weight=torch.arange(1.0, 6) ** 2), len(y)),
    "masked sum over its count": lambda x, y: (each_token(x, y).sum() / tokens(y), len(y)),
    "selected elements": lambda x, y: (each_token(x, y)[y != -100].mean(), len(y)),
    "selected squares": lambda x, y: (F.mse_loss(x[:, 0][y > 0], x[:, 1][y > 0]), len(y)),
    "a ratio of floats": lambda x, y: (each_token(x, y).sum().item() / tokens(y).item(), len(y)),
    "accuracy": lambda x, y: (hits(x, y) / tokens(y), len(y)),
    "perplexity": lambda x, y: (token_loss(x, y).exp(), tokens(y)),
    "sample loss by tokens": lambda x, y: (token_loss(x[..., 0], y[:, 0]), tokens(y)),
    "token loss by tokens": lambda x, y: (token_loss(x, y), tokens(y)),
    "floats by tokens": lambda x, y: (token_loss(x, y).item(), tokens(y).item()),
    "changed float by tokens": lambda x, y: (token_loss(x, y).item() * 3, tokens(y)),
    "smoothed by tokens": lambda x, y: (token_loss(x, y, label_smoothing=0.1), tokens(y)),
    "sample loss by samples": lambda x, y: (token_loss(x[..., 0], y[:, 0]), len(y)),
    "no padding": lambda x, y: (token_loss(x, y.clamp(min=0)), len(y)),
    "mean of each sample's mean": lambda x, y: ((each_token(x, y).sum(1) / (y != -100).sum(1)).mean(), len(y)),
    "a loop over samples": lambda x, y: (sum(map(token_loss, x[:, None], y[:, None])) / len(y), len(y)),
    "sum for each sample": lambda x, y: (token_loss(x, y) * tokens(y) / len(y), len(y)),
    "samples first": lambda x, y: (x.mean(0).mean(), len(y)),
    "a constant": lambda x, y: (LOGITS.square().sum().sqrt(), tokens(y)),
    "each token": lambda x, y: (each_token(x, y), y != -100),
}


class Average(Metric):
    def __init__(self):
        super().__init__()
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("count", torch.tensor(0.0), dist_reduce_fx="sum")

    def update(self, mean, count):
        self.total += mean * count
        self.count += count

    def compute(self):
        return self.total / self.count


def evaluate(use, kind, inference, split_check):
    def on_batch(trainer, batch):
        with torch.inference_mode(inference), torch.no_grad():
            trainer.metrics["m"].update(*USES[use](*batch))

    with collected_warnings() as heard:
        scores = scorer({"m": kind()}, rows(LOGITS, LABELS, batch_size=7), on_batch, split_check=split_check).evaluate()
    return scores["m"], heard


def on_one_process(use):
    pairs = [map(torch.as_tensor, USES[use](*batch)) for batch in rows(LOGITS, LABELS, batch_size=7)]
    totals, weights = zip(*(((value * weight).sum(), weight.sum()) for value, weight in pairs), strict=True)
    return float(sum(totals) / sum(weights))


@pytest.mark.parametrize(
    "use, kind, inference",
    [(use, MeanMetric, False) for use in USES]
    + [(use, *how) for use in USES if use.startswith("token loss") for how in ((Average, False), (MeanMetric, True))],
)
def test_a_mean_is_named_exactly_where_the_score_differs_from_one_process(ranks, use, kind, inference):
    expected = pytest.approx(on_one_process(use), rel=1e-5)
    score, heard = ranks.run(evaluate, use, kind, inference, "warn")[0]
    if score == expected:
        assert heard == []
    else:
        (warning,) = heard
        assert "the score depends on how the batches of val_loader are split" in warning
        assert "of metric 'm'" in warning
        assert ranks.run(evaluate, use, kind, inference, "cure")[0] == (expected, [])


def correlations():
    kinds = "PearsonCorrCoef ConcordanceCorrCoef SpearmanCorrCoef KendallRankCorrCoef R2Score ExplainedVariance"
    metrics = {kind: getattr(regression, kind)() for kind in [*kinds.split(), "RelativeSquaredError"]}
    return metrics | {"nrmse": regression.NormalizedRootMeanSquaredError("std")}


def wide_correlations():
    return {kind: getattr(regression, kind)(num_outputs=2) for kind in ("PearsonCorrCoef", "ConcordanceCorrCoef")}


def correlate(make, x, y):
    return scorer(make(), rows(x, y, batch_size=len(x))).evaluate()


@pytest.mark.parametrize("make, shape", [(correlations, ()), (wide_correlations, (2,))])
@pytest.mark.parametrize("repeats", [1, 2], ids=["one sample", "equal samples"])
def test_correlations_where_each_rank_has_one_value(ranks, make, shape, repeats):
    values = torch.randn(2, ranks.world_size, *shape, generator=torch.Generator().manual_seed(1))
    x, y = values.repeat_interleave(repeats, 1)
    expected = torch.cat([metric(x, y).flatten() for metric in make().values()]).tolist()
    for scores in ranks.run(correlate, make, x, y):
        assert list(scores.values()) == pytest.approx(expected, rel=1e-4)
