"""The whole batch beside the trainer's other features, and the cases in which it stops or is not needed."""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, default_collate

from safedist import SafedistError, SafeTrainer, TrainerConfig, all_gather
from tests.diagnosis.planted import RECIPE
from tests.diagnosis.programs import FAULTY, SOUND, Late, Program, dice, mixup, with_layer, with_term
from tests.ranks import own_rank
from tests.training.cases import assert_close, layers, rows
from tests.training.compiling import without_code_generation
from tests.verifying import verify
from tests.whole.programs import Centre, assert_exact, mixing, mixing_collate, plain_loop, train

SETTINGS = {
    "micro-batches": {"micro_batch_size": 2},
    "recompute": {"recompute": ["Linear"]},
    "ZeRO-1": {"shard": "optimizer"},
    "FSDP": {"shard": "model", "shard_blocks": ["0", "2"]},
    "FSDP in micro-batches": {"shard": "model", "shard_blocks": ["0", "2"], "micro_batch_size": 1, "batch_size": 7},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_it_works_with_the_settings_that_save_memory(pools, name):
    warnings, account = assert_exact(pools[2], mixing, "inside forward", **SETTINGS[name])
    assert (warnings, list(account["loss"]["joined_bytes"])) == ([], ["0", "2"])


class Recording(nn.Linear):
    rows = None

    def forward(self, x):
        if Recording.rows is not None:
            Recording.rows.append(len(x))
        return super().forward(x)


class Counting(Dataset):
    loaded = None

    def __len__(self):
        return 36

    def __getitem__(self, index):
        if Counting.loaded is not None:
            Counting.loaded.append(index)
        return rows(36)[index]


def work_of_the_third_step(collate, **settings):
    """The rows that the layer gets, and the samples that are loaded."""
    case = with_layer(lambda: Recording(4, 4), extra=staticmethod(dice))(steps=3, **settings)
    case.loader = lambda: DataLoader(Counting(), 12, collate_fn=collate)
    trainer = case.trainer()

    @trainer.after_step
    def begin():
        if trainer.step == 2:
            Recording.rows, Counting.loaded = [], []

    trainer.fit()
    work, Recording.rows, Counting.loaded = (Recording.rows, Counting.loaded), None, None
    return work


@pytest.mark.parametrize("collate", [default_collate, mixing_collate])
def test_each_sample_is_loaded_once_and_each_row_computed_once(pools, collate):
    rows_seen, loaded = zip(*pools[3].run(work_of_the_third_step, collate), strict=True)
    # Two terms call the model.
    assert rows_seen == ([4, 4],) * 3
    assert loaded == tuple([*range(start, start + 4)] for start in (24, 28, 32))


def test_one_process_shares_a_module_out_between_micro_batches(pools):
    assert_exact(pools[1], mixing, "inside forward", micro_batch_size=5)
    assert set(pools[1].run(work_of_the_third_step, None, micro_batch_size=3)[0][0]) == {3}


def sometimes_mixed(model, x, y):
    return mixup(model, x, y) if np.random.rand() < 0.5 else 0 * model(x).sum()


def others():
    return {
        "mixup": with_term(mixup),
        "mixup by chance": with_term(sometimes_mixed),
        "late": Late,
        "dropout": with_layer(nn.Dropout, extra=staticmethod(dice)),
    }


@pytest.mark.parametrize("name", ["mixup", "mixup by chance"])
def test_draws_outside_the_shared_modules_are_those_of_one_process(pools, name):
    ((expected, *_),) = pools[1].run(train, others, name)
    for state, *_ in pools[3].run(train, others, name):
        assert_close(state, expected)


def masks_of_a_step():
    masks = []

    def extra(model, x, y):
        masks.append([model(torch.ones_like(x)).detach() for _ in range(2)])
        return dice(model, x, y)

    model = nn.Sequential(nn.Linear(4, 64), nn.Dropout(), nn.Linear(64, 4))
    type("Dropping", (with_term(extra),), {"model": lambda _: model})(steps=1).trainer().fit()
    return torch.cat(masks[-1])


def test_inside_a_shared_module_every_row_of_every_call_has_its_own_draws(pools):
    first, second = pools[2].run(masks_of_a_step)
    assert torch.equal(first, second)
    assert len(first.unique(dim=0)) == 24


@pytest.mark.parametrize("name, stop", [("dropout", 2), ("late", 7)])
def test_a_resumed_run_goes_on_to_the_same_bytes(pools, tmp_path, name, stop):
    unbroken = pools[2].run(train, others, name, steps=9)[0][0]
    for steps in (stop, 9):
        resumed = pools[2].run(resume, name, steps=steps, output_dir=tmp_path)[0]
    assert_close(resumed, unbroken, 0)


def resume(name, **settings):
    trainer = others()[name](**settings).trainer()
    trainer.fit("auto")
    return trainer.model.state_dict()


def compiled(name):
    with without_code_generation():
        return train(others, name, compile=True)


def test_a_compiled_run_is_cured_of_a_late_term(pools):
    assert_close(pools[2].run(compiled, "late")[1][0], plain_loop(Late()))


class TwoPlayers(SafeTrainer):
    def train_step(self, batches):
        for name, loss in LOSSES.items():
            self.optimize(lambda batch, loss=loss: loss(self.model, *batch[:2]), batches, optimizer=name)


LOSSES = {
    "critic": lambda model, x, y: F.mse_loss(model.critic(x), y),
    "maker": lambda model, x, y: model.critic(model.maker(x)).std(0).sum(),
}


def two_players(is_plain, accumulation):
    torch.manual_seed(0)
    model, loader = layers(critic=None, maker=None).double(), DataLoader(rows(20), 5)
    optimizers = {name: torch.optim.SGD(model[name].parameters(), 0.1) for name in LOSSES}
    if not is_plain:
        config = TrainerConfig(max_epochs=1, device="cpu", accumulation_steps=accumulation)
        TwoPlayers(model, optimizers, loader, config).fit()
        return model.state_dict()
    batches = list(loader)
    for start in range(0, len(batches), accumulation):
        for name, loss in LOSSES.items():
            model.zero_grad()
            for batch in batches[start : start + accumulation]:
                (loss(model, *batch[:2]) / accumulation).backward()
            optimizers[name].step()
    return model.state_dict()


@pytest.mark.parametrize("accumulation", [1, 2])
def test_the_second_optimizer_of_a_step_is_cured_after_the_first_has_moved(pools, accumulation):
    for state in pools[2].run(two_players, False, accumulation):
        assert_close(state, two_players(True, accumulation))


class Unshareable(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0))


class Large(Centre):
    """On the whole batch, it has room only while no gradient is taken."""

    def forward(self, x):
        if len(x) > 6 and x.requires_grad:
            raise torch.OutOfMemoryError("out of memory")
        return super().forward(x)


def summed_by_hand(model, x, y):
    total = y.square().sum()
    dist.all_reduce(total)
    return model(x).mean(0).square().sum() / total


def incurable():
    return {name: program for name, (program, _) in FAULTY.items()} | {
        "unshareable": type("Whole", (Program,), {"model": lambda _: Unshareable(4, 4)}),
        "large": with_layer(Large),
        "summed by hand": with_term(summed_by_hand),
    }


def error_and_movement(name, **settings):
    case = incurable()[name](**settings)
    trainer = case.trainer()
    with pytest.raises(SafedistError) as caught:
        trainer.fit()
    assert_close(trainer.model.state_dict(), case.build_model().state_dict(), 0)
    return str(caught.value)


@pytest.mark.parametrize(
    "name, settings, words",
    [
        ("by_rank", {}, ["the term extra", "not that of one process", "all_gather"]),
        ("summed by hand", {}, ["the term extra", "not that of one process", "all_sum"]),
        ("backward in the loss", {}, ["calls backward() itself"]),
        ("unshareable", {}, ["the term main", "0% of the work", "whole_batch=True"]),
        ("large", {}, ["the term main", "does not fit in memory", "Mean(total, count)"]),
        ("other classes", {}, ["train_loader: 12 of 12 samples"]),
        ("other classes", {"whole_batch": True}, ["train_loader: 12 of 12 samples"]),
    ],
)
def test_what_cannot_be_cured_stops_before_the_update(pools, name, settings, words):
    for message in pools[2].run(error_and_movement, name, **settings):
        assert [own for own in words if own not in message] == [], message


def test_whole_batch_goes_on_where_nothing_can_be_shared(pools):
    assert_exact(pools[2], incurable, "unshareable", whole_batch=True)


def gathered_by_hand(model, x, y):
    keys = [torch.empty_like(y) for _ in range(dist.get_world_size())]
    dist.all_gather(keys, y)
    return F.cross_entropy(model(x) @ torch.cat(keys).T, torch.arange(len(x)) + dist.get_rank() * len(x))


def seeded_by_rank(model, x, y):
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(own_rank()), dtype=x.dtype)
    return F.mse_loss(model(x + noise), y)


def ragged(model, x, y):
    return model(x[:, None].expand(-1, 1 + own_rank(), -1))[:, 0].square().mean() + 0 * all_gather(y).sum()


def sound():
    own = {function.__name__: with_term(function) for function in (gathered_by_hand, seeded_by_rank, ragged)}
    return {name: program for name, program in SOUND.items() if name != "numpy_noise"} | own


@pytest.mark.parametrize("name", sound())
def test_a_program_that_is_exact_when_split_stays_so(pools, name):
    assert pools[2].run(train, sound, name, steps=1)[0][1:] == ([], None)


def report_of_check(name):
    trainer = mixing()[name]().trainer()
    report = trainer.check()
    trainer.fit()
    return report.findings, report.notes, trainer.model.state_dict()


@pytest.mark.parametrize(
    "name", ["inside forward", "an even batch in collate_fn", "an even batch in train_step", "a lazy module"]
)
def test_check_tells_of_the_cure_and_leaves_no_trace(pools, name):
    findings, (note,), state = pools[2].run(report_of_check, name)[0]
    assert findings == []
    assert "every rank runs the loss on the whole batch" in note
    assert_close(state, plain_loop(mixing()[name]()))


@pytest.mark.parametrize("fault", ["model.second=Centre", "data.fault=centred"])
def test_verify_verifies_the_cure(pools, tmp_path, fault):
    same, text = verify(pools, 2, tmp_path, RECIPE, fault, "run.split_check=cure")
    assert same, text


def said(folder):
    with mock.patch("safedist._reporting.journal.Journal.say") as say:
        mixing()["inside forward"](output_dir=folder).trainer().fit()
    return [call.args[0] for call in say.call_args_list if "whole batch" in call.args[0]]


def test_one_line_says_what_is_shared_and_joined_and_the_cheaper_cure(pools, tmp_path):
    (line,) = pools[2].run(said, tmp_path)[0]
    assert "\n" not in line
    for words in ("the term main depends", "Shared out: 0 and 2 (100% of the work)", "0.000768 MB", "all_gather"):
        assert words in line
    record = json.loads(Path(tmp_path, "split_check.json").read_text())
    assert [finding["name"] for finding in record["findings"]] == ["main"]
    # 12 rows of 4 numbers of 8 bytes.
    assert record["whole_batch"]["loss"]["joined_bytes"] == {"0": 384, "2": 384}


class NoFloat64(Program):
    """A small part of its gradient depends on the split, and it fails in float64."""

    def build_model(self):
        return super().build_model().float()

    def loss(self, model, batch, step):
        assert model[0].weight.dtype == torch.float32, "it has no kernel for float64"
        output = model(batch[0].float())
        return F.mse_loss(output, batch[1].float()) + 1e-3 * output.mean(0).square().sum()


def without_float64():
    return {"": NoFloat64}


def test_a_difference_that_cannot_be_tried_in_float64_does_not_pass(pools, tmp_path):
    state, _, account = pools[2].run(train, without_float64, "", output_dir=tmp_path)[0]
    assert account
    assert "more than rounding" in json.loads((tmp_path / "split_check.json").read_text())["cannot_tell"][0]
    assert_close(state, plain_loop(NoFloat64()), 1e-6)
