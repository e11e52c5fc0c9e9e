"""The memory and the time of a step in micro-batches, and of one that recomputes, on one process."""

import argparse
import ctypes
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torchvision
from _turns import Turn, megabytes, report_of, take_turns, with_spread
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from safedist import SafeTrainer, TrainerConfig, all_gather
from safedist._runtime.tuning import keep_freed_memory

BATCH, MICRO_BATCHES = 256, 16
_M_MMAP_THRESHOLD = -3


class Encoder(nn.Module):
    """Small weights, and large activations."""

    def __init__(self) -> None:
        super().__init__()
        blocks = [nn.Sequential(nn.LayerNorm(96), nn.Linear(96, 384), nn.GELU(), nn.Linear(384, 96)) for _ in range(6)]
        self.stem, self.blocks, self.head = nn.Linear(8, 96), nn.ModuleList(blocks), nn.Linear(96, 32)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.stem(tokens)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(hidden.mean(1))


def parts_of(name: str) -> tuple[nn.Module, torch.optim.Optimizer, DataLoader]:
    torch.manual_seed(0)
    model = torchvision.models.resnet50(num_classes=32) if name == "resnet50" else Encoder()
    shape = (16, 3, 224, 224) if name == "resnet50" else (BATCH, 128, 8)
    dataset = TensorDataset(torch.randn(shape), torch.randint(32, shape[:1]))
    return model, torch.optim.SGD(model.parameters(), lr=1e-4), DataLoader(dataset, shape[0])


def trainer_for(name: str, **settings: Any) -> SafeTrainer:
    class Trainer(SafeTrainer):
        def compute_loss(self, batch: Any) -> torch.Tensor:
            output, labels = self.model(batch[0]), batch[1]
            if name != "contrastive":
                return F.cross_entropy(output, labels)
            is_alike = labels[:, None] == all_gather(labels)
            return -((output @ all_gather(output).T).log_softmax(1) * is_alike).mean()

    return Trainer(*parts_of(name), TrainerConfig(max_steps=10**6, checkpoint_every=10**6, device="cpu", **settings))


def timed(name: str, turn: Turn, **settings: Any) -> None:
    keep_freed_memory()
    trainer = trainer_for(name, **settings)
    trainer.after_step(turn)
    trainer.fit()


def accumulating_by_hand(turn: Turn) -> None:
    keep_freed_memory()
    model, optimizer, loader = parts_of("plain")
    while True:
        for inputs, labels in loader:
            optimizer.zero_grad()
            for own_inputs, own_labels in zip(inputs.chunk(MICRO_BATCHES), labels.chunk(MICRO_BATCHES), strict=True):
                (F.cross_entropy(model(own_inputs), own_labels) / MICRO_BATCHES).backward()
            optimizer.step()
            turn()


def peaks(name: str, turn: Turn, **settings: Any) -> None:
    """Above what stays between steps: in the first step, which has the checks, and in an ordinary one."""
    # Each tensor then goes back to the system when it is freed.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**14)
    trainer, found = trainer_for(name, **settings), []

    @trainer.after_step
    def measure() -> None:
        trainer.model.zero_grad()
        found.append(megabytes("VmHWM") - megabytes("VmRSS"))
        Path("/proc/self/clear_refs").write_text("5")
        if len(found) == 2:
            turn.report(found)

    Path("/proc/self/clear_refs").write_text("5")
    trainer.fit()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=15)
    steps = parser.parse_args().steps
    micro_batched, recomputed = {"micro_batch_size": BATCH // MICRO_BATCHES}, {"recompute": "Bottleneck"}
    for name, settings in (("plain", micro_batched), ("contrastive", micro_batched), ("resnet50", recomputed)):
        whole, less = (report_of(partial(peaks, name, **own), 1) for own in ({}, settings))
        print(f"{name}, {settings}: {less[1]:.0f} MB of {whole[1]:.0f} MB = {less[1] / whole[1]:.3f}", end="; ")
        print(f"with the checks of the first step, {less[0]:.0f} MB of {whole[0]:.0f} MB", flush=True)
    jobs = {
        "by hand": accumulating_by_hand,
        "plain": partial(timed, "plain", **micro_batched),
        "contrastive": partial(timed, "contrastive", **micro_batched),
        "resnet50": partial(timed, "resnet50"),
        "recomputed": partial(timed, "resnet50", **recomputed),
    }
    seconds = take_turns(jobs, 1, steps, warm_up=3)
    for name, baseline in (("plain", "by hand"), ("contrastive", "plain"), ("recomputed", "resnet50")):
        ratios = [ours / theirs for ours, theirs in zip(seconds[name], seconds[baseline], strict=True)]
        print(f"{name} over {baseline} ({statistics.median(seconds[baseline]):.2f} s): {with_spread(ratios, '.3f')}")
