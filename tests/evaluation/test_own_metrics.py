"""Users' own Metric subclasses: merged exactly, or refused by name."""

import os
from collections import Counter
from io import StringIO
from types import SimpleNamespace

import pytest
import torch
from torchmetrics import CatMetric, MeanMetric, Metric, MetricCollection, SumMetric
from torchmetrics.aggregation import RunningMean
from torchmetrics.classification import BinaryAccuracy, BinaryPrecision, BinaryRecall
from torchmetrics.wrappers import BootStrapper, MetricTracker

from tests.evaluation.harness import refusal, rows, scorer, update_all
from tests.training.cases import collected_warnings

VALUES = [3.0, 1.0, 4.0, 1.0, 5.0, 9.0, 2.0]


class OneState(Metric):
    def __init__(self, default, reduction, fold, result=lambda state: state):
        super().__init__()
        self.fold, self.result = fold, result
        self.add_state("kept", default, dist_reduce_fx=reduction)

    def update(self, values):
        self.kept = self.fold(self.kept, values)

    def compute(self):
        return self.result(self.kept)


class Spread(Metric):
    """Holds metrics as a submodule and in a plain list, and forgets to reset them."""

    def __init__(self):
        super().__init__()
        self.mean, self.powers = MeanMetric(), [SumMetric()]

    def update(self, values):
        self.mean.update(values)
        self.powers[0].update(values.square())

    def compute(self):
        return {"mean": self.mean.compute(), "squares": self.powers[0].compute()}


class Unregistered(Metric):
    def __init__(self, start, fold):
        super().__init__()
        self.seen, self.fold = start, fold

    def update(self, values):
        self.seen = self.fold(self.seen, values)

    def compute(self):
        return 0.0


class LearnsItsScale(SumMetric):
    scale = None

    def update(self, values):
        self.scale = 10.0
        super().update(values)

    def compute(self):
        return super().compute() * self.scale


class DeclaresLate(Metric):
    def update(self, values):
        if "total" not in self.metric_state:
            self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")
        self.total += values.sum()

    def compute(self):
        return self.total


class Bare(SumMetric):
    bare_keys = True

    def compute(self):
        return {"total": super().compute(), "parts": {"ones": torch.ones(2)}}


class KeepsItsReference(SumMetric):
    """Like the Fréchet distance with reset_real_features=False, filled before training on every rank."""

    def __init__(self, reference=100):
        super().__init__()
        self.add_state("reference", torch.tensor(0.0), dist_reduce_fx="sum")
        self.reference += reference

    def reset(self):
        reference = self.reference
        super().reset()
        self.reference = reference

    def compute(self):
        return self.reference + self.sum_value


class Delegates(SumMetric):
    def __init__(self):
        super().__init__()
        self.helper = SimpleNamespace(seen=[])

    def update(self, values):
        self.helper.seen += values.tolist()


class MakesChildren(SumMetric):
    def update(self, values):
        self.child = SumMetric()


def summed(result):
    return OneState(torch.tensor(0.0), "sum", lambda total, values: total + values.sum(), result)


def evaluate(name, values=VALUES, batch_size=4, on_batch=update_all):
    trainer = scorer({"own": METRICS[name]()}, rows(torch.tensor(values), batch_size=batch_size), on_batch)
    first = trainer.evaluate()
    assert trainer.evaluate() == first
    return first


IN_ORDER = {f"own/{place}": value for place, value in enumerate(VALUES)}
MERGED = {
    "sum that starts at 100": (
        lambda: OneState(torch.tensor(100.0), "sum", lambda total, values: total + values.sum()),
        {"own": 125},
    ),
    "flag": (lambda: OneState(torch.tensor(False), "max", lambda was, values: was | (values == 9).any()), {"own": 1}),
    "own reduction": (
        lambda: OneState(torch.tensor(1.0), lambda stack: stack.prod(0), lambda was, values: was * values.prod()),
        {"own": 1080},
    ),
    "tensor that grows": (lambda: OneState(torch.empty(0), "cat", lambda was, new: torch.cat([was, new])), IN_ORDER),
    "list of floats": (lambda: OneState([], None, lambda was, values: was + values.tolist()), IN_ORDER),
    "list of texts": (
        lambda: OneState([], None, lambda was, new: was + [f"{x:.0f}" for x in new], lambda all: int("".join(all))),
        {"own": 3141592},
    ),
    "first of tied values": (
        lambda: OneState([], "cat", lambda was, new: [*was, new], lambda all: torch.cat(all).argmin()),
        {"own": 1},
    ),
    "constant": (lambda: OneState(torch.tensor(-1.0), "mean", lambda was, values: torch.tensor(8.0)), {"own": 8}),
    "children": (Spread, {"own/mean": 25 / 7, "own/squares": 137}),
    "attribute": (LearnsItsScale, {"own": 250}),
    "state declared in update": (DeclaresLate, {"own": 25}),
    "bare keys": (Bare, {"total": 25, "parts/ones/0": 1, "parts/ones/1": 1}),
    "state that outlives reset": (KeepsItsReference, {"own": 125}),
    "random draw": (
        lambda: summed(lambda total: torch.rand(())),
        {"own": torch.rand((), generator=torch.Generator().manual_seed(0)).item()},
    ),
}
REFUSED = {
    "mean": (
        lambda: OneState(torch.tensor(0.0), "mean", lambda was, values: values.mean()),
        "the state 'kept' of OneState has dist_reduce_fx=mean",
    ),
    "count with no reduction": (
        lambda: OneState(torch.tensor(0), None, lambda count, values: count + len(values)),
        "the state 'kept' of OneState has dist_reduce_fx=None",
    ),
    "cat on a fixed tensor": (
        lambda: OneState(torch.zeros(1), "cat", lambda total, values: total + values.sum()),
        "does not start empty",
    ),
    "ragged sum": (
        lambda: OneState(torch.tensor(0), "sum", lambda was, values: values.long().bincount()),
        "the state 'kept' of OneState has shapes",
    ),
    "plain list": (lambda: Unregistered([], lambda was, values: [*was, values]), "plain attribute 'seen'"),
    "plain count": (lambda: Unregistered(0, lambda was, values: was + len(values)), "plain attribute 'seen'"),
    "plain set": (lambda: Unregistered(set(), lambda was, values: was | {*values}), "plain attribute 'seen'"),
    "helper object": (Delegates, "plain attribute 'helper.seen'"),
    "own mean": (
        lambda: OneState(torch.tensor(0.0), lambda stack: stack.mean(0), lambda was, values: values.mean()),
        "dist_reduce_fx whose result depends on the number of ranks",
    ),
    "sum over every dimension": (
        lambda: OneState(torch.zeros(2), torch.sum, lambda was, values: was + values.sum()),
        "must reduce dimension 0 alone",
    ),
    "children made in update": (MakesChildren, "MakesChildren makes metrics in update()"),
    "reference from each rank's own data": (
        lambda: KeepsItsReference(os.getpid()),
        "keeps states through reset() that differ between ranks",
    ),
    "plain Counter": (
        lambda: Unregistered(Counter(), lambda was, values: was + Counter(values.tolist())),
        "plain attribute 'seen'",
    ),
    "opaque object": (
        lambda: Unregistered(StringIO(), lambda file, values: print(values, file=file) or file),
        "Unregistered declares no state",
    ),
    "text": (lambda: summed(str), "compute() gave a str for 'own'"),
    "too many numbers": (lambda: summed(lambda total: torch.zeros(1000, 1000)), "more than 100,000 numbers"),
    "failing compute": (lambda: summed(lambda total: 1 // 0), "ZeroDivisionError"),
}
REWRITTEN = {
    "joined": lambda: OneState([], "cat", lambda was, new: [torch.cat([*was, new])], lambda all: all[0].sum()),
    "sorted": lambda: OneState(torch.empty(0), "cat", lambda was, new: torch.cat([was, -new]).sort()[0], min),
}
METRICS = {name: make for name, (make, _) in (MERGED | REFUSED).items()} | REWRITTEN | {"cat": CatMetric}


@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("name", MERGED)
def test_states_merge_to_those_of_one_process(pools, world_size, name):
    assert pools[world_size].run(evaluate, name) == [pytest.approx(MERGED[name][1])] * world_size


@pytest.mark.parametrize("batch_size", [3, 6], ids=["two-batches", "one-batch"])
@pytest.mark.parametrize("name", REFUSED)
def test_every_rank_refuses_by_name_and_can_go_on(ranks, name, batch_size):
    for message in ranks.run(refusal, evaluate, name, VALUES[:6], batch_size):
        assert message.startswith("metric 'own'")
        assert REFUSED[name][1] in message
    assert ranks.run(evaluate, "cat") == [IN_ORDER] * ranks.world_size


@pytest.mark.parametrize("name", REWRITTEN)
def test_state_whose_entries_are_rewritten_is_refused(pools, name):
    assert all(
        "changes the earlier entries of its state 'kept'" in text for text in pools[2].run(refusal, evaluate, name)
    )


def gather_reference_once():
    def on_batch(trainer, batch):
        metric = trainer.metrics["own"]
        if not scores:
            metric.reference += batch[0].sum()
        elif 9 in batch[0]:
            metric.update(9.0)

    scores = []
    trainer = scorer({"own": KeepsItsReference(0)}, rows(torch.tensor(VALUES)), on_batch)
    for _ in range(2):
        scores.append(trainer.evaluate()["own"])
    return scores


def test_state_that_outlives_an_evaluation_is_whole_on_every_rank(pools):
    assert pools[3].run(gather_reference_once) == [[25, 34]] * 3


def update_children_apart():
    def on_batch(trainer, batch):
        (total, scaled)[trainer.rank].update(*batch)

    total, scaled = SumMetric(), LearnsItsScale()
    scorer({"own": total + scaled}, rows(torch.tensor(VALUES)), on_batch).evaluate()


def test_attribute_that_the_computing_rank_lacks_is_refused(pools):
    assert all("plain attribute 'scale'" in text for text in pools[2].run(refusal, update_children_apart))


def test_one_process_needs_no_rule_for_merging(pools):
    assert pools[1].run(evaluate, "count with no reduction") == [{"own": 7}]


def update_with_nines(trainer, batch):
    if 9 in batch[0]:
        trainer.metrics["own"].update(batch[0][batch[0] == 9])


def test_attribute_comes_from_a_rank_that_updated(pools):
    assert pools[3].run(evaluate, "attribute", on_batch=update_with_nines) == [{"own": 90}] * 3


def call_and_compute(trainer, batch):
    trainer.metrics["own"](*batch)
    trainer.metrics["own"].compute()


def test_calling_or_computing_a_metric_in_eval_step_does_not_communicate(pools):
    assert pools[3].run(evaluate, "cat", batch_size=2, on_batch=call_and_compute) == [IN_ORDER] * 3


NOT_BUILT = {
    "window": (lambda: {"m": 1 + RunningMean()}, "metric 'm'", "RunningMean keeps only its latest updates"),
    "bootstrap": (lambda: {"m": BootStrapper(MeanMetric())}, "metric 'm'", "BootStrapper"),
    "class": (lambda: {"m": MeanMetric}, "metric 'm' is the class MeanMetric", "instance"),
    "function": (lambda: {"m": lambda x: x}, "metric 'm' is a function", "torchmetrics.Metric"),
    "tracker": (lambda: {"m": MetricTracker(MeanMetric(), maximize=True)}, "metric 'm' is a MetricTracker"),
    "no name": (MeanMetric, "metrics is a MeanMetric", "mapping from name to metric"),
    "number as name": (lambda: {1: MeanMetric()}, "the key 1"),
}


def construct(name):
    scorer(NOT_BUILT[name][0](), rows(torch.tensor(VALUES)))


@pytest.mark.parametrize("name", NOT_BUILT)
def test_refusal_comes_before_any_training(pools, name):
    for message in pools[2].run(refusal, construct, name):
        assert all(words in message for words in NOT_BUILT[name][1:]), message


def test_one_process_may_use_a_window(pools):
    assert pools[1].run(refusal, construct, "window") == ["nothing was refused"]


GUESSES, TRUTHS = torch.tensor([1, 1, 1, 0, 1, 0, 0]), torch.tensor([1, 0, 1, 1, 1, 0, 1])


def evaluate_collection(compute_groups):
    members = {"precision": BinaryPrecision(), "recall": BinaryRecall()}
    collection = MetricCollection(members, prefix="a_", postfix="_z", compute_groups=compute_groups)
    trainer = scorer(collection, rows(GUESSES, TRUTHS), lambda trainer, batch: trainer.metrics.update(*batch))
    return trainer.metrics is collection, trainer.evaluate()


@pytest.mark.parametrize("compute_groups", [True, [["precision", "recall"]]])
def test_collection_keeps_its_names(ranks, compute_groups):
    expected = pytest.approx({"a_precision_z": 3 / 4, "a_recall_z": 3 / 5})
    assert ranks.run(evaluate_collection, compute_groups) == [(True, expected)] * ranks.world_size


def evaluate_shared():
    precision, recall = BinaryPrecision(), BinaryRecall()
    metrics = {"precision": precision, "recall": recall, "sum": precision + recall}
    return scorer(metrics, rows(GUESSES, TRUTHS), lambda _, batch: (precision(*batch), recall(*batch))).evaluate()


def test_metric_that_is_also_part_of_another_is_merged_once(ranks):
    expected = pytest.approx({"precision": 3 / 4, "recall": 3 / 5, "sum": 3 / 4 + 3 / 5})
    assert ranks.run(evaluate_shared) == [expected] * ranks.world_size


def evaluate_clashing():
    scorer({"first": Bare(), "second": Bare()}, rows(torch.tensor(VALUES))).evaluate()


def test_two_scores_of_one_name_are_refused(pools):
    assert "'first' and 'second' both give a score 'total'" in pools[2].run(refusal, evaluate_clashing)[1]


class MeanOfBatches(Metric):
    def __init__(self):
        super().__init__()
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("calls", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, values):
        self.total += values.mean()
        self.calls += 1

    def compute(self):
        return self.total / self.calls


LOGITS = torch.tensor([-3.0, 2.0, 0.2, 0.3] * 5)
# A metric, how it is updated, and whether its score then depends on the split.
USES = {
    "batch means": (MeanMetric, lambda metric, values: metric.update(values.mean()), True),
    "own batch means": (MeanOfBatches, lambda metric, values: metric.update(values), True),
    "list of batch means": (CatMetric, lambda metric, values: metric.update(values.mean()), True),
    "logits": (BinaryAccuracy, lambda metric, values: metric.update(values, values > 0), True),
    "weighted means": (MeanMetric, lambda metric, values: metric.update(values.mean(), len(values)), False),
    "one call for each sample": (MeanOfBatches, lambda metric, values: [metric.update(x) for x in values], False),
    "probabilities": (BinaryAccuracy, lambda metric, values: metric.update(values.sigmoid(), values > 0), False),
}


def evaluate_use(use, split_check):
    make, update, _ = USES[use]

    def on_batch(trainer, batch):
        update(trainer.metrics["m"], *batch)

    with collected_warnings() as heard:
        trainer = scorer({"m": make()}, rows(LOGITS), on_batch, split_check=split_check)
        trainer.evaluate()
        return trainer.evaluate(), heard


@pytest.mark.parametrize("use", USES)
def test_updates_that_depend_on_the_split_get_one_warning_or_are_cured(pools, use):
    (_, first), (_, second) = pools[2].run(evaluate_use, use, "warn")
    assert ["metric 'm'" in text for text in first] == [True] * USES[use][2]
    ((alone, heard),) = pools[1].run(evaluate_use, use, "warn")
    assert second == heard == []
    assert pools[2].run(evaluate_use, use, "cure") == [(pytest.approx(alone), [])] * 2
