"""The pass over the validation data: each sample once, and the model left as it was."""

import random
import signal
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import CatMetric, MeanMetric, SumMetric

from safedist import all_sum
from tests.evaluation.harness import refusal, rows, scorer
from tests.ranks import own_rank
from tests.training.cases import collected_warnings


def numbered(count):
    return torch.arange(1.0, count + 1)


def samples_seen(count, batch_size):
    sizes = []

    def on_batch(trainer, batch):
        sizes.append(len(batch[0]))
        trainer.metrics["seen"].update(*batch)

    scores = scorer({"seen": CatMetric()}, rows(numbered(count), batch_size=batch_size), on_batch).evaluate()
    return list(scores.values()), sizes


def test_seven_samples_on_two_ranks_are_neither_padded_nor_dropped(pools):
    everything = [1, 2, 3, 4, 5, 6, 7]
    assert pools[2].run(samples_seen, 7, 4) == [(everything, [2, 2]), (everything, [2, 1])]


def test_eval_step_is_not_called_for_an_empty_part(pools):
    assert pools[3].run(samples_seen, 1, 4) == [([1], [1]), ([1], []), ([1], [])]


def test_order_holds_over_hundreds_of_batches(ranks):
    assert [seen for seen, _ in ranks.run(samples_seen, 601, 2)] == [list(range(1, 602))] * ranks.world_size


def update_by_value():
    def on_batch(trainer, batch):
        for value in batch[0]:
            trainer.metrics["low" if value < 3 else "high"].update(value)

    with collected_warnings() as heard:
        metrics = {"low": MeanMetric(), "high": MeanMetric(), "idle": MeanMetric()}
        trainer = scorer(metrics, rows(numbered(6), batch_size=6), on_batch)
        trainer.evaluate()
        return trainer.evaluate(), heard


def test_ranks_may_update_different_metrics_and_an_idle_one_is_named(ranks):
    scores, heard = zip(*ranks.run(update_by_value), strict=True)
    assert scores == ({"low": 1.5, "high": 4.5},) * ranks.world_size
    assert heard == (["eval_step never updated metric 'idle', so it has no score."], *[[]] * (ranks.world_size - 1))


def modes_around_evaluation(fails):
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.BatchNorm1d(2), nn.Dropout()), nn.Linear(2, 1))
    model[1].eval()
    model[1][1].train()
    during = []

    def on_batch(trainer, batch):
        during.append(any(module.training for module in model.modules()) or torch.is_grad_enabled())
        if fails:
            raise KeyError("planted")

    trainer = scorer(None, rows(numbered(6), batch_size=6), on_batch, model)
    try:
        trainer.evaluate()
    except KeyError:
        assert fails
    return during, [module.training for module in model.modules()]


@pytest.mark.parametrize("fails", [False, True])
def test_frozen_batch_norm_stays_frozen(pools, fails):
    assert pools[2].run(modes_around_evaluation, fails) == [([False], [True, True, False, False, True, True])] * 2


def evaluate_with_own_statistics():
    model = nn.BatchNorm1d(1, eps=1e-12)

    def on_batch(trainer, batch):
        trainer.metrics["outputs"].update(model(batch[0][:, None])[:, 0])

    trainer = scorer({"outputs": CatMetric()}, rows(numbered(3)), on_batch, model, batch_norm="local")
    model.running_mean.fill_(10 * (trainer.rank + 1))
    return list(trainer.evaluate().values()), model.running_mean.item()


def test_all_ranks_evaluate_with_the_first_ranks_buffers_and_keep_their_own(pools):
    assert pools[3].run(evaluate_with_own_statistics) == [([-9, -8, -7], mean) for mean in (10, 20, 30)]


def draws_after(evaluating):
    def draw(*_):
        return torch.rand(1).item(), np.random.rand(), random.random()

    trainer = scorer(None, rows(numbered(5)), draw)
    if evaluating:
        trainer.evaluate()
    return draw()


def test_evaluation_leaves_the_random_streams_alone(pools):
    assert pools[2].run(draws_after, True) == pools[2].run(draws_after, False)


def states_outlive_evaluation():
    references = []

    def on_batch(trainer, batch):
        trainer.metrics["kept"].update(*batch)
        references.append(weakref.ref(trainer.metrics["kept"].value[-1]))

    trainer = scorer({"kept": CatMetric()}, rows(numbered(4)), on_batch)
    trainer.metrics["kept"].update(99.0)
    return list(trainer.evaluate().values()), [reference() is not None for reference in references]


def test_states_are_reset_before_and_freed_after(pools):
    assert pools[2].run(states_outlive_evaluation) == [([1, 2, 3, 4], [False])] * 2


class Stream(IterableDataset):
    def __init__(self, values, shards_itself):
        self.values, self.shards_itself = values, shards_itself

    def __iter__(self):
        return ((value,) for value in self.values)


def evaluate_stream(is_sharded, says_so):
    values = numbered(200)
    values = values.tensor_split([190, 200])[own_rank()] if is_sharded else values
    return scorer({"total": SumMetric()}, DataLoader(Stream(values, says_so), batch_size=6)).evaluate()


@pytest.mark.parametrize("is_sharded", [False, True])
def test_streams_count_each_sample_once_however_uneven_their_shards(ranks, is_sharded):
    assert ranks.run(evaluate_stream, is_sharded, is_sharded) == [{"total": 20100}] * ranks.world_size


def test_stream_that_shards_itself_in_secret_is_refused(pools):
    for message in pools[2].run(refusal, evaluate_stream, True, False):
        assert "different batches from val_loader (190 samples on rank 0; 10 samples on rank 1)" in message
        assert "shards_itself = True" in message


def evaluate_in_own_order():
    order = [0, 1, 2, 3] if own_rank() else [2, 3, 0, 1]
    scorer({"total": SumMetric()}, DataLoader(rows(numbered(4)).dataset, batch_size=4, sampler=order)).evaluate()


def test_ranks_that_order_the_samples_differently_are_refused(pools):
    assert all("different batches from val_loader" in text for text in pools[2].run(refusal, evaluate_in_own_order))


def evaluate_own_metrics():
    scorer({f"on {own_rank()}": SumMetric()}, rows(numbered(4))).evaluate()


def test_ranks_with_different_metrics_are_refused(pools):
    for message in pools[2].run(refusal, evaluate_own_metrics):
        assert "rank 0: on 0 (SumMetric)\n  rank 1: on 1 (SumMetric)" in message


def communicate_in_eval_step():
    scorer(None, rows(numbered(1)), lambda trainer, batch: all_sum(batch[0])).evaluate()


def test_collective_in_eval_step_is_refused_also_on_ranks_with_no_sample(ranks):
    assert all("eval_step called all_sum" in message for message in ranks.run(refusal, communicate_in_eval_step))
    assert ranks.run(samples_seen, 1, 4)[-1] == ([1], [])


def signal_during_evaluation():
    calls = []

    def on_batch(trainer, batch):
        calls.append(batch)
        if trainer.rank == 1 and len(calls) == 3:
            signal.raise_signal(signal.SIGTERM)

    trainer = scorer(None, rows(numbered(10_000), batch_size=2), on_batch)
    with pytest.raises(SystemExit) as ending:
        trainer.fit()
    return ending.value.code, len(calls)


def test_signal_to_one_rank_cuts_a_long_evaluation_short_on_all(pools):
    (first_status, first_calls), second = pools[2].run(signal_during_evaluation)
    assert second == (143, 3)
    assert first_status == 143
    assert first_calls < 100
