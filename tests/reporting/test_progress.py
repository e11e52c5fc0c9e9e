"""What a run says while it goes on: its losses, its skipped steps, texts, why it is slow, and traces."""

import cProfile
import io
import json
import pstats
import re
import time
from contextlib import redirect_stderr

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from safedist import SafeTrainer, TrainerConfig
from safedist._reporting.speed import Pace, Timing, causes_of_slowness
from tests.ranks import own_rank
from tests.reporting.pages import HOSTILE, Page
from tests.run_folder import log_of


class Numbers(Dataset):
    def __init__(self, values, pause):
        self.values, self.pause = torch.tensor(values, dtype=torch.float64), pause

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        time.sleep(self.pause)
        return self.values[index]

    def sample_name(self, index):
        return f"{index}.jpg"


class Echo(SafeTrainer):
    """Its loss is the mean of its batch, and the norm of its gradient is 1."""

    pause = 0

    def compute_loss(self, batch):
        time.sleep(self.pause)
        if self.rank == self.world_size - 1:
            self.log("caption", f"{HOSTILE}\n{self.step}")
        return (batch + self.model.bias).mean()


def fit(folder, values, loading=0, computing=0, slow_ranks=(0, 1, 2), **settings):
    model, is_slow = nn.Linear(1, 1).double(), own_rank() in slow_ranks
    nn.init.zeros_(model.bias)
    model.weight.requires_grad_(False)
    loader = DataLoader(Numbers(values, loading * is_slow), 2)
    config = TrainerConfig(**{"max_epochs": 1, "output_dir": folder, "device": "cpu", "split_check": "off"} | settings)
    trainer = Echo(model, torch.optim.SGD([model.bias], lr=0), loader, config)
    trainer.pause = computing * is_slow
    with redirect_stderr(io.StringIO()) as said:
        trainer.fit()
    return said.getvalue()


@pytest.mark.parametrize("world_size", [1, 2])
def test_line_shows_a_spike_and_the_text_and_a_skipped_step_names_its_samples(pools, tmp_path, world_size):
    values = [1, 1, 90, 110, 2, 2, 4, 4, 3, float("nan"), 5, 5]
    said = pools[world_size].run(fit, tmp_path, values, log_every=3)[0]
    keys = ("step", "loss", "loss_mean", "loss_max", "grad_norm", "caption")
    assert [[line[key] for key in keys] for line in log_of(tmp_path)] == [
        [3, 2, pytest.approx(103 / 3), 100, 1, f"{HOSTILE}\n2"],
        [6, 5, 4.5, 5, 1, f"{HOSTILE}\n5"],
    ]
    (skip,) = [line for line in said.splitlines() if "skipped the update" in line]
    assert skip.startswith("step 5:") and skip.endswith("batch 4 of epoch 0, and had the samples 8.jpg and 9.jpg")
    page = Page(tmp_path)
    assert {skip, f"{HOSTILE}\n5"} <= set(page.texts) and not page.all("script")
    assert [page.beside(label) for label in ("train", "optimizer", "ranks", "torch")] == [
        *("12", "SGD", str(world_size), torch.__version__)
    ]


@pytest.mark.parametrize(
    ("world_size", "fault", "words"),
    [
        (2, {}, None),
        (1, {"loading": 0.01}, "the loader starves the device"),
        (2, {"loading": 0.03}, "Raise the loader's num_workers from 0"),
        (2, {"computing": 0.04, "slow_ranks": [1]}, "rank 1 is slower than the others.* ms computing the loss"),
        (2, {"loading": 0.04, "slow_ranks": [0]}, "rank 0 is slower than the others.* ms loading from train_loader"),
    ],
    ids=["healthy", "loader", "loaders", "rank", "a rank's loader"],
)
def test_cause_of_slowness_is_named_once(pools, tmp_path, world_size, fault, words):
    said = pools[world_size].run(fit, tmp_path, [1] * 64, log_every=8, **fault)[0]
    lines = [line for line in said.splitlines() if line.startswith("slow:")]
    assert len(lines) == bool(words), said
    assert all(re.search(words, line) and line in Page(tmp_path).texts for line in lines)


@pytest.mark.parametrize(
    ("waited", "lags", "causes"),
    [
        (0, [0.001, 0.002], ["host"]),
        (0, [0.05, 0.01], []),
        (0.05, [0.08, 0.06], []),
        (0.05, [0.001, 0.001], ["loader"]),
    ],
    ids=["idle device", "busy device", "loading hidden behind its work", "starved"],
)
def test_gpu_is_held_back_only_while_it_has_no_work(waited, lags, causes):
    pace = Pace([(waited, 0.1)] * 12, [Timing(0.1, {"in backward": 0.04}, lags)] * 4)
    assert [cause for cause, _ in causes_of_slowness([pace], None, is_compiled=False)] == causes


def fit_on_a_gpu(folder, width):
    class Products(SafeTrainer):
        def compute_loss(self, batch):
            return self.model(batch.float()[:, None, None].expand(-1, width, width)).square().mean()

    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(10)))
    config = TrainerConfig(max_epochs=1, output_dir=folder, device="cuda")
    with redirect_stderr(io.StringIO()) as said:
        Products(model, torch.optim.SGD(model.parameters(), 0, fused=True), DataLoader([1] * 80, 2), config).fit()
    return said.getvalue()


@pytest.mark.cuda
@pytest.mark.parametrize(("width", "is_host_bound"), [(8, True), (4096, False)])
def test_host_that_holds_a_real_gpu_back_is_named_and_its_memory_is_shown(pools, tmp_path, width, is_host_bound):
    (said,) = pools[1].run(fit_on_a_gpu, tmp_path, width)
    assert ("the host holds the GPU back" in said) == is_host_bound, said
    assert log_of(tmp_path)[-1]["memory_gb"] > 10 * width**2 * 4 / 1e9


@pytest.mark.parametrize(("steps", "traced"), [([3, 4], {3, 4}), ([5, 99], {5, 6})])
def test_each_rank_traces_the_steps_of_profile_with_their_phases(pools, tmp_path, steps, traced):
    pools[2].run(fit, tmp_path, [1] * 12, profile=steps)
    for rank in (0, 1):
        names = {
            event.get("name")
            for event in json.loads((tmp_path / f"traces/rank-{rank}.json").read_text())["traceEvents"]
        }
        assert {step for step in range(9) if f"safedist: step {step}" in names} == traced
        phases = ("loading from train_loader", "computing the loss", "in backward", "in the optimizer", "waiting")
        assert {"aten::mean", *(f"safedist: {phase}" for phase in phases)} <= names


def calls_of_the_journal_in_a_step(folder):
    """Python's and the built-in ones, that the journal makes or that are made for its clock, over 200 steps."""
    profile = cProfile.Profile()
    profile.runcall(fit, folder, [1] * 400, log_every=1000)
    stats = pstats.Stats(profile).stats
    own = {"begin_step", "end_step", "note_batches", "note_update", "note_step", "add", "_close_step", "advance"}
    own |= {"enter", "leave", "_charge"}

    def is_own(function):
        return "_reporting" in function[0] and function[2] in own

    made = (count for *_, callers in stats.values() for caller, (count, *_) in callers.items() if is_own(caller))
    entered = (
        count
        for function, (*_, callers) in stats.items()
        if is_own(function)
        for caller, (count, *_) in callers.items()
        if not is_own(caller)
    )
    return (sum(made) + sum(entered)) / 200


def test_journal_adds_few_calls_to_a_step(pools, tmp_path):
    (calls,) = pools[1].run(calls_of_the_journal_in_a_step, tmp_path)
    print(calls)
    assert 10 < calls < 50
