"""Where a score or a result of `collect` depends on the split, ranks take whole batches in turn."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, DataLoader, RandomSampler
from torchmetrics import CatMetric, MeanMetric
from torchmetrics.image import StructuralSimilarityIndexMeasure

from tests.evaluation.harness import refusal, rows, scorer
from tests.training.cases import collected_warnings
from tests.training.loaders import Stream

X = torch.randn(22, 2, generator=torch.Generator().manual_seed(0))


def build_model():
    torch.manual_seed(0)
    layers = nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2, track_running_stats=False)
    return nn.Sequential(*layers).eval()


def padded(samples):
    return (pad_sequence([own.repeat(1 + (place == 19)) for own, place in samples], batch_first=True),)


def in_pairs(samples):
    return (torch.stack([own for own, _ in samples]).view(-1, 2, 2).flatten(0, 1),)


# The values that a model makes of a batch, and the loader's collate function.
PROGRAMS = {
    "centred": (lambda model, x: model[:2](x - x.mean(0))[:, 0], None),
    "nearest in the batch": (lambda model, x: (x @ model[:2](x).T).argmax(1).eq(0).float(), None),
    "batch statistics": (lambda model, x: model(x)[:, 0], None),
    "even batches only": (lambda model, x: x.view(-1, 2, 2).flip(1).flatten(0, 1)[:, 0], None),
    "padding in a late batch": (lambda model, x: x.mean(1), padded),
    "collated in pairs": (lambda model, x: x[:, 0], in_pairs),
    "sound": (lambda model, x: model[:2](x)[:, 0], None),
}


def loader_for(name):
    return DataLoader(list(zip(X, range(len(X)), strict=True)), 6, collate_fn=PROGRAMS[name][1])


@torch.no_grad()
def on_one_process(name):
    return torch.cat([PROGRAMS[name][0](build_model(), batch[0]) for batch in loader_for(name)])


def score_and_collect(name, **settings):
    model, sizes = build_model(), []

    def values_of(batch):
        sizes.append(len(batch[0]))
        return PROGRAMS[name][0](model, batch[0])

    def on_batch(trainer, batch):
        trainer.metrics["m"].update(values_of(batch))

    with collected_warnings() as heard:
        trainer = scorer({"m": CatMetric()}, loader_for(name), on_batch, model, **settings)
        scores = list(trainer.evaluate().values())
        seen = list(sizes)
        return torch.tensor(scores), trainer.collect(values_of, loader_for(name)), seen, heard


@pytest.mark.parametrize(
    "name, size, settings",
    [(name, *ranks) for name in PROGRAMS for ranks in ((2, {}), (3, {"shard": "model"}))]
    # Micro-batches are cut from a batch that has been collated whole.
    + [(name, 1, {"micro_batch_size": 3}) for name, (_, collate) in PROGRAMS.items() if not collate],
    ids=str,
)
def test_scores_and_results_are_those_of_one_process(pools, name, size, settings):
    results = pools[size].run(score_and_collect, name, **settings)
    for scores, collected, _, heard in results:
        torch.testing.assert_close([scores, collected], [on_one_process(name)] * 2, atol=1e-5, rtol=1e-5)
        assert heard == []
    # What the user's code has kept holds each sample once.
    sizes = [own for _, _, seen, _ in results for own in seen]
    assert sum(sizes) == len(X)
    assert (max(sizes) == 6) == (name != "sound")


def test_error_refuses_and_off_does_not_look(pools):
    for message in pools[2].run(refusal, refuse_centred):
        assert "the state 'value' of metric 'm' differs between 6 samples taken together, and in parts" in message
    scores, _, _, heard = pools[2].run(score_and_collect, "centred", split_check="off")[0]
    assert not torch.allclose(scores, on_one_process("centred"), atol=1e-3)
    assert heard == []


def refuse_centred():
    score_and_collect("centred", split_check="error")


def ssim_on_ranks(images):
    return scorer({"m": StructuralSimilarityIndexMeasure()}, rows(images, images.square())).evaluate()["m"]


def test_a_data_range_that_comes_from_each_batch_is_that_of_one_process(pools):
    images = torch.rand(6, 1, 12, 12, generator=torch.Generator().manual_seed(0)) * torch.arange(1, 7).view(6, 1, 1, 1)
    metric = StructuralSimilarityIndexMeasure()
    for batch in rows(images, images.square()):
        metric.update(*batch)
    assert pools[2].run(ssim_on_ranks, images) == [pytest.approx(metric.compute().item())] * 2


def batch_means(trainer, batch):
    trainer.metrics["m"].update(batch[0].mean())


def evaluate_an_iterator():
    scorer({"m": MeanMetric()}, iter(list(rows(X))), batch_means).evaluate()


def test_an_iterator_that_cannot_be_read_again_is_refused(pools):
    assert all("cannot be read again" in message for message in pools[2].run(refusal, evaluate_an_iterator))


class Own(DataLoader):
    def __init__(self, dataset, flavour):
        super().__init__(dataset, 5, shuffle=True, drop_last=True)


class Iterating(Own):
    def __iter__(self):
        yield from super().__iter__()


class Repeating(Iterating):
    """Like timm's MultiEpochsDataLoader, it has put a wrapper in the place of its batch sampler."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        vars(self)["batch_sampler"] = list(self.batch_sampler)


NUMBERS = rows(torch.arange(11.0)).dataset
LOADERS = {
    "plain": lambda: DataLoader(NUMBERS, 5, shuffle=True, drop_last=True),
    "subclass": lambda: Own(NUMBERS, "any"),
    "own iterator": lambda: Iterating(NUMBERS, "any"),
    "batch sampler": lambda: DataLoader(NUMBERS, batch_sampler=BatchSampler(RandomSampler(NUMBERS), 5, True)),
    "stream": lambda: DataLoader(Stream(11), 5, drop_last=True),
    "wrapped": lambda: Repeating(NUMBERS, "any"),
}


def numbers_from(name):
    loader = LOADERS[name]()
    trainer = scorer({"m": CatMetric()}, loader, lambda trainer, batch: trainer.metrics["m"].update(batch[-1]))
    scored, collected = trainer.evaluate().values(), trainer.collect(lambda batch: batch[-1], loader)
    return sorted(scored), collected.tolist(), loader.batch_sampler.drop_last


@pytest.mark.parametrize("name", [name for name in LOADERS if name != "wrapped"])
def test_no_sample_is_dropped_and_the_users_loader_stays_as_it_was(pools, name):
    assert pools[2].run(numbers_from, name)[0] == ([*range(11)], [*range(11)], True)


def test_a_loader_that_drops_in_a_way_of_its_own_is_refused(pools):
    assert "Build it with drop_last=False" in pools[1].run(refusal, numbers_from, "wrapped")[0]


WITHOUT_ROWS = {"mean": lambda x: x.mean(0), "time first": lambda x: {"x": x.T}, "squeezed": lambda x: x.squeeze()}


def collect_rows(name, batch_size):
    return scorer(None, None).collect(lambda batch: WITHOUT_ROWS[name](batch[0]), rows(X, batch_size=batch_size))


@pytest.mark.parametrize("name", ["mean", "time first"])
@pytest.mark.parametrize("size", [1, 2])
def test_a_result_without_a_row_for_each_sample_is_refused(pools, name, size):
    assert all("Return a row for each sample" in message for message in pools[size].run(refusal, collect_rows, name, 4))


def test_a_squeeze_that_only_a_part_of_one_sample_would_spoil_is_cured(pools):
    torch.testing.assert_close(pools[2].run(collect_rows, "squeezed", 2), [X, X])


def tf32_switches():
    backends = torch.backends
    return backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision, backends.cudnn.allow_tf32


def switches_in_evaluation(precision):
    torch.set_float32_matmul_precision("high")
    try:
        before = tf32_switches()
        (during,) = scorer(None, None, precision=precision).collect(lambda _: [tf32_switches()], rows(X[:1]))
        return before, during, tf32_switches(), torch.get_float32_matmul_precision()
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("precision, expected", [("fp32", ("ieee", "ieee", False)), ("bf16", ("tf32", "tf32", True))])
def test_fp32_evaluates_without_tf32(pools, precision, expected):
    allowed = ("tf32", "tf32", True)
    assert pools[1].run(switches_in_evaluation, precision) == [(allowed, expected, allowed, "high")]


def mean_in_float64():
    metrics, model = {"m": MeanMetric().set_dtype(torch.float64)}, nn.Linear(2, 1).double()
    return scorer(metrics, rows(X.double() / 3), model=model, split_check="error").evaluate()["m"]


def test_rounding_to_float32_inside_a_metric_is_no_dependence(pools):
    assert pools[2].run(mean_in_float64) == [pytest.approx(X.mean().item() / 3, rel=1e-5)] * 2
