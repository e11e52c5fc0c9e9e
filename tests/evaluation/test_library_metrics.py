"""torchmetrics' own metrics on uneven and empty ranks, against the same metric in a plain loop."""

import warnings
from functools import partial

import pytest
import torch
import torchmetrics as tm
from torch.utils.data import DataLoader, default_collate
from torchmetrics import classification as cl
from torchmetrics import clustering, detection, nominal, retrieval, segmentation, wrappers
from torchmetrics import regression as rg

from tests.evaluation.harness import refusal, rows, scorer
from tests.training.cases import collected_warnings

SAMPLES = 23
WORDS = ["the", "a", "cat", "dog", "sat", "ran", "on", "under", "mat", "tree"]


def columns(*tensors):
    return list(zip(*tensors, strict=True)), default_collate


def transposed(samples):
    return [list(column) for column in zip(*samples, strict=True)]


def labels(classes, *shape):
    return torch.randint(classes, (SAMPLES, *shape))


def uniform(*shape):
    return torch.rand(SAMPLES, *shape)


def binary():
    # Rounding leaves ties.
    return columns(uniform().round(decimals=1), labels(2)), [
        *(cl.BinaryAccuracy, cl.BinaryAUROC, cl.BinaryAveragePrecision, cl.BinaryCalibrationError, cl.BinaryROC),
        *(cl.BinaryCohenKappa, cl.BinaryConfusionMatrix, cl.BinaryF1Score, cl.BinaryHingeLoss, cl.BinaryEER),
        *(cl.BinaryMatthewsCorrCoef, cl.BinaryPrecisionRecallCurve, cl.BinaryStatScores, cl.BinaryLogAUC),
        partial(cl.BinaryAUROC, thresholds=7),
        partial(cl.BinaryAUROC, compute_on_cpu=True),
        partial(cl.BinaryAccuracy, dist_sync_on_step=True),
        partial(cl.BinaryRecallAtFixedPrecision, 0.5),
        partial(cl.BinarySpecificityAtSensitivity, 0.5),
    ]


def multiclass():
    kinds = [
        *(cl.MulticlassAccuracy, cl.MulticlassAUROC, cl.MulticlassAveragePrecision, cl.MulticlassCalibrationError),
        *(cl.MulticlassCohenKappa, cl.MulticlassConfusionMatrix, cl.MulticlassHingeLoss, cl.MulticlassJaccardIndex),
        *(cl.MulticlassMatthewsCorrCoef, cl.MulticlassSpecificity, cl.MulticlassROC),
        partial(cl.MulticlassAccuracy, top_k=2),
        partial(cl.MulticlassF1Score, average=None),
        partial(cl.MulticlassRecall, ignore_index=1),
    ]
    return columns(uniform(3).softmax(1), labels(3)), [partial(kind, 3) for kind in kinds]


def multilabel():
    kinds = [
        *(cl.MultilabelAccuracy, cl.MultilabelAUROC, cl.MultilabelAveragePrecision, cl.MultilabelCoverageError),
        *(cl.MultilabelExactMatch, cl.MultilabelHammingDistance, cl.MultilabelRankingAveragePrecision),
    ]
    return columns(uniform(3), labels(2, 3)), [partial(kind, 3) for kind in kinds]


def masks():
    return columns(labels(3, 6, 6), labels(3, 6, 6)), [
        partial(cl.MulticlassAccuracy, 3, multidim_average="samplewise"),
        partial(cl.MulticlassExactMatch, 3, multidim_average="samplewise"),
        partial(segmentation.DiceScore, 3, average="macro", input_format="index"),
        partial(segmentation.GeneralizedDiceScore, 3, per_class=True, input_format="index"),
        partial(segmentation.MeanIoU, 3, input_format="index"),
        partial(segmentation.MeanIoU, 3, per_class=True, input_format="index"),
        partial(segmentation.HausdorffDistance, 3, input_format="index"),
    ]


def one_hot_masks():
    return columns(labels(2, 3, 6, 6), labels(2, 3, 6, 6)), [
        partial(segmentation.MeanIoU, per_class=True),
        partial(cl.MultilabelExactMatch, 3, multidim_average="samplewise"),
    ]


def regression():
    return columns(uniform() + 0.1, uniform() + 0.1), [
        *(rg.ConcordanceCorrCoef, rg.ExplainedVariance, rg.KendallRankCorrCoef, rg.LogCoshError, rg.R2Score),
        *(rg.MeanAbsoluteError, rg.MeanAbsolutePercentageError, rg.MeanSquaredError, rg.MeanSquaredLogError),
        *(rg.PearsonCorrCoef, rg.RelativeSquaredError, rg.SpearmanCorrCoef, rg.TweedieDevianceScore),
        *(rg.SymmetricMeanAbsolutePercentageError, rg.WeightedMeanAbsolutePercentageError),
        partial(rg.MinkowskiDistance, 3),
        partial(rg.CriticalSuccessIndex, 0.5),
        *(partial(rg.NormalizedRootMeanSquaredError, kind) for kind in ("mean", "range", "std", "l2")),
    ]


def vectors():
    return columns(uniform(3), uniform(3)), [
        *(rg.CosineSimilarity, rg.KLDivergence, rg.JensenShannonDivergence),
        *(tm.audio.SignalNoiseRatio, tm.audio.ScaleInvariantSignalDistortionRatio),
        partial(rg.CosineSimilarity, "none"),
        partial(rg.KLDivergence, reduction="none"),
        partial(rg.ExplainedVariance, "raw_values"),
        partial(rg.PearsonCorrCoef, num_outputs=3),
        partial(rg.ConcordanceCorrCoef, num_outputs=3),
        partial(rg.NormalizedRootMeanSquaredError, "std", num_outputs=3),
        lambda: wrappers.MultioutputWrapper(rg.R2Score(), 3),
        lambda: wrappers.MultioutputWrapper(rg.PearsonCorrCoef(), 3),
    ]


def ranking():
    return columns(uniform().round(decimals=1), labels(2), labels(3)), [
        *(retrieval.RetrievalMAP, retrieval.RetrievalMRR, retrieval.RetrievalNormalizedDCG, retrieval.RetrievalAUROC),
        *(retrieval.RetrievalRPrecision, retrieval.RetrievalPrecisionRecallCurve, retrieval.RetrievalFallOut),
        partial(retrieval.RetrievalPrecision, top_k=2),
        partial(retrieval.RetrievalHitRate, top_k=1),
    ]


def partitions():
    return columns(labels(3), labels(3)), [
        *(clustering.AdjustedRandScore, clustering.MutualInfoScore, clustering.FowlkesMallowsIndex),
        *(clustering.NormalizedMutualInfoScore, clustering.VMeasureScore),
        *(partial(kind, 3) for kind in (nominal.CramersV, nominal.TheilsU, nominal.TschuprowsT)),
    ]


def clusters():
    kinds = [clustering.CalinskiHarabaszScore, clustering.DaviesBouldinScore, clustering.DunnIndex]
    return columns(uniform(4), labels(3)), kinds


def sentences():
    truths = labels(len(WORDS), 7)
    guesses = torch.where(uniform(7) < 0.8, truths, 0)
    return [[" ".join(WORDS[word] for word in row) for row in words] for words in (guesses, truths)]


def transcripts():
    text = tm.text
    return (list(zip(*sentences(), strict=True)), transposed), [
        *(text.WordErrorRate, text.CharErrorRate, text.MatchErrorRate, text.WordInfoLost, text.EditDistance),
        partial(text.EditDistance, reduction="none"),
    ]


def translations():
    text = tm.text
    return ([(guess, [truth]) for guess, truth in zip(*sentences(), strict=True)], transposed), [
        *(text.BLEUScore, text.SacreBLEUScore, text.TranslationEditRate, text.ExtendedEditDistance),
        partial(text.CHRFScore, n_char_order=2, n_word_order=1, return_sentence_level_score=True),
    ]


def tokens():
    return columns(uniform(5, 6), labels(6, 5)), [partial(tm.text.Perplexity, ignore_index=0)]


def images():
    image, truths = tm.image, uniform(3, 16, 16)
    return columns((truths + uniform(3, 16, 16)) / 2, truths), [
        *(image.UniversalImageQualityIndex, image.SpectralAngleMapper, image.SpatialCorrelationCoefficient),
        *(image.ErrorRelativeGlobalDimensionlessSynthesis, image.RelativeAverageSpectralError),
        *(image.RootMeanSquaredErrorUsingSlidingWindow, image.SpectralDistortionIndex),
        partial(image.PeakSignalNoiseRatio, data_range=1.0),
        partial(image.PeakSignalNoiseRatio, data_range=1.0, dim=(1, 2, 3), reduction="none"),
        partial(image.StructuralSimilarityIndexMeasure, data_range=1.0),
        partial(image.StructuralSimilarityIndexMeasure, data_range=1.0, reduction="none"),
    ]


def boxes():
    samples = []
    for count in labels(4).tolist():
        corners = torch.rand(count, 2) * 50
        truth = {"boxes": torch.cat([corners, corners + 30], 1), "labels": torch.randint(2, (count,))}
        found = truth | {"boxes": truth["boxes"] + torch.rand(count, 4) * 9}
        samples.append((found | {"scores": torch.rand(count).round(decimals=1)}, truth))
    return (samples, transposed), [
        *(detection.IntersectionOverUnion, detection.GeneralizedIntersectionOverUnion),
        partial(detection.MeanAveragePrecision, class_metrics=True),
    ]


def values():
    return columns(uniform()), [tm.MeanMetric, tm.SumMetric, tm.MaxMetric, tm.MinMetric, tm.CatMetric]


def composed():
    def harmonic_mean():
        precision, recall = cl.MulticlassPrecision(3), cl.MulticlassRecall(3)
        return 2 * precision * recall / (precision + recall)

    return columns(uniform(3).softmax(1), labels(3)), [
        harmonic_mean,
        lambda: 1 - cl.MulticlassAUROC(3),
        lambda: cl.MulticlassAccuracy(3, average=None)[1] * torch.tensor(100.0),
        lambda: wrappers.ClasswiseWrapper(cl.MulticlassAccuracy(3, average=None), ["ant", "bee", "cow"]),
        lambda: wrappers.ClasswiseWrapper(cl.MulticlassAUROC(3, average=None)),
        lambda: wrappers.MinMaxMetric(cl.MulticlassAccuracy(3)),
        lambda: wrappers.LambdaInputTransformer(cl.MulticlassAccuracy(3), transform_pred=torch.neg),
        lambda: tm.MetricCollection([cl.MulticlassPrecision(3), cl.MulticlassRecall(3), cl.MulticlassAUROC(3)]),
        lambda: wrappers.LambdaInputTransformer(
            tm.MetricCollection([cl.MulticlassPrecision(3), cl.MulticlassRecall(3)]), transform_pred=torch.neg
        ),
    ]


def tasks():
    guesses, truths = ([{"kind": kind, "size": size} for kind, size in columns(labels(2), uniform())[0]] for _ in "ab")
    return (list(zip(guesses, truths, strict=True)), default_collate), [
        lambda: wrappers.MultitaskWrapper(
            {"kind": tm.MetricCollection([cl.BinaryPrecision(), cl.BinaryRecall()]), "size": rg.SpearmanCorrCoef()}
        )
    ]


FAMILIES = [
    *(binary, multiclass, multilabel, masks, regression, vectors, ranking, partitions, clusters, transcripts),
    *(translations, tokens, images, boxes, values, composed, tasks, one_hot_masks),
]


def build(family, batch_size):
    torch.manual_seed(0)
    (samples, collate), makers = family()
    metrics = [make() for make in makers]
    named = {f"{number} {type(metric).__name__}": metric for number, metric in enumerate(metrics)}
    return named, DataLoader(samples, batch_size=batch_size, collate_fn=collate)


def flat(name, value):
    value = value.tolist() if isinstance(value, torch.Tensor) else value
    if isinstance(value, float | int):
        return {name: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {path: number for key, item in items for path, number in flat(f"{name}/{key}", item).items()}


def plain_loop(family, batch_size):
    scores = {}
    with warnings.catch_warnings(action="ignore"):
        metrics, loader = build(family, batch_size)
        for name, metric in metrics.items():
            for batch in loader:
                metric.update(*batch)
            scores |= flat(name, metric.compute())
    return scores


def evaluate_twice(family, batch_size):
    with collected_warnings() as heard:
        trainer = scorer(*build(family, batch_size), split_check="warn")
        return trainer.evaluate(), trainer.evaluate(), heard


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("world_size", "batch_size"), [(1, 7), (2, 11), (3, 7), (3, 2)], ids=["one", "uneven", "three", "one-always-empty"]
)
def test_scores_are_those_of_a_plain_loop(pools, family, world_size, batch_size):
    expected = pytest.approx(plain_loop(family, batch_size), rel=1e-5, abs=1e-6, nan_ok=True)
    results = pools[world_size].run(evaluate_twice, family, batch_size)
    for first, second, heard in results:
        assert first == expected
        assert repr(first) == repr(second) == repr(results[0][0])
        assert heard == []


GUESSES = torch.tensor([[0.9, 0.2], [0.6, 0.7], [0.1, 0.8], [0.3, 0.4]])
MASKS = torch.tensor([[[0, 1, 1]], [[0, 0, 1]], [[1, 1, 0]], [[1, 0, 0]]])
# A metric, its first arguments, a last one that two ranks can share, and one that they cannot.
SENSITIVE = {
    "groups": (partial(cl.BinaryGroupStatRates, 2), (GUESSES[:, 0], MASKS[:, 0, 1]), [0, 1, 1, 0], [0, 0, 1, 1]),
    "fairness": (partial(cl.BinaryFairness, 2), (GUESSES[:, 1], MASKS[:, 0, 1]), [0, 1, 1, 0], [0, 0, 1, 1]),
    "ranking": (partial(cl.MultilabelRankingLoss, 2), (GUESSES,), [[0, 1], [0, 0]] * 2, [[0, 1]] * 2 + [[0, 0]] * 2),
    "dice": (
        partial(segmentation.GeneralizedDiceScore, 2, input_format="index"),
        (MASKS,),
        MASKS.flip(0).tolist(),
        [[[0, 1, 1]]] * 2 + [[[0, 0, 0]]] * 2,
    ),
}


def evaluate_sensitive(name, last, batch_size, split_check="cure"):
    make, first, _, _ = SENSITIVE[name]
    return scorer(
        {"m": make()}, rows(*first, torch.tensor(last), batch_size=batch_size), split_check=split_check
    ).evaluate()


@pytest.mark.parametrize("name", SENSITIVE)
def test_a_metric_that_depends_on_some_splits_gets_whole_batches(pools, name):
    make, first, harmless, harmful = SENSITIVE[name]

    def plain(last, batch_size):
        metric = make()
        for batch in rows(*first, torch.tensor(last), batch_size=batch_size):
            metric.update(*batch)
        return pytest.approx(flat("m", metric.compute()), nan_ok=True)

    assert plain(harmful, 2).expected != plain(harmful, 4)
    for message in pools[2].run(refusal, evaluate_sensitive, name, harmful, 4, "error"):
        assert "in metric 'm'" in message
    assert pools[2].run(evaluate_sensitive, name, harmful, 4) == [plain(harmful, 4)] * 2
    assert pools[2].run(evaluate_sensitive, name, harmless, 4) == [plain(harmless, 4)] * 2
    assert pools[2].run(evaluate_sensitive, name, harmful, 1) == [plain(harmful, 1)] * 2
