"""The peak memory of a rank and the time of a step under `shard`, for a model whose memory is mostly parameters."""

import argparse
import statistics
import tempfile
from contextlib import closing
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from _turns import Job, Turn, megabytes, take_turns, with_spread
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from safedist import SafeTrainer, TrainerConfig

RANKS, BATCH, WIDTH, DEPTH = 4, 32, 768, 16
SETTINGS = ("none", "optimizer", "model")


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + self.down(F.gelu(self.up(self.norm(hidden))))


def model_and_data() -> tuple[nn.Sequential, TensorDataset]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, WIDTH), nn.Sequential(*(Block() for _ in range(DEPTH))), nn.Linear(WIDTH, 10))
    return model, TensorDataset(torch.randn(50 * BATCH, 32), torch.randint(10, (50 * BATCH,)))


class Trainer(SafeTrainer):
    def compute_loss(self, batch: Any) -> torch.Tensor:
        return F.cross_entropy(self.model(batch[0]), batch[1])


def trainer_with(**settings: Any) -> Trainer:
    model, dataset = model_and_data()
    optimizer, loader = torch.optim.AdamW(model.parameters(), lr=1e-5), DataLoader(dataset, BATCH, shuffle=True)
    return Trainer(model, optimizer, loader, TrainerConfig(device="cpu", **settings))


def peak(shard: str, steps: int, folder: str, turn: Turn) -> None:
    idle = megabytes("VmRSS")
    trainer_with(shard=shard, max_steps=steps, checkpoint_every=2, output_dir=folder).fit("auto")
    turn.report(megabytes("VmHWM") - idle)


def peaks(shard: str, resumes: bool) -> list[list[float]]:
    """Of each rank: in a run with its checks and checkpoints, and in one that resumes it."""
    found = []
    with tempfile.TemporaryDirectory() as folder:
        for steps in (4, 5) if resumes else (3,):
            with closing(Job(partial(peak, shard, steps, folder), RANKS)) as job:
                found.append(job.receive())
    return found


def with_safedist(shard: str, turn: Turn) -> None:
    trainer = trainer_with(shard=shard, max_steps=10**6, checkpoint_every=10**6)
    trainer.after_step(turn)
    trainer.fit()


def by_hand(shard: str, turn: Turn) -> None:
    dist.init_process_group("gloo")
    model, dataset = model_and_data()
    if shard == "model":
        mesh = init_device_mesh("cpu", (RANKS,))
        for module in (*model[1], model):
            fully_shard(module, mesh=mesh)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    else:
        model = nn.parallel.DistributedDataParallel(model)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-5)
    loader = DataLoader(dataset, BATCH // RANKS, sampler=DistributedSampler(dataset))
    while True:
        for inputs, labels in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            turn()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--only", choices=["memory", "time"])
    parser.add_argument("--short", action="store_true", help='only shard="model", with no resumption and 6 turns')
    options = parser.parse_args()
    settings = ("none", "model") if options.short else SETTINGS
    baseline: list[float] = []
    for shard in settings if options.only != "time" else ():
        runs = peaks(shard, resumes=not options.short)
        each = list(map(max, zip(*runs, strict=True)))
        baseline = baseline or each
        print(f"shard={shard}: MB of each rank, fresh and resumed: {[list(map(round, own)) for own in runs]}")
        # Without sharding, rank 0 also holds a copy of the checkpoint.
        fullest, emptiest = max(each) / max(baseline), max(each) / min(baseline)
        print(f"  {fullest:.3f} of the fullest rank without, and {emptiest:.3f} of the emptiest", flush=True)
    peers = {"optimizer": "ZeroRedundancyOptimizer", "model": "hand-written FSDP2"}
    for shard in settings[1:] if options.only != "memory" else ():
        peer, steps = peers[shard], 6 if options.short else options.steps
        jobs = {"ours": partial(with_safedist, shard), peer: partial(by_hand, shard)}
        ours, theirs = take_turns(jobs, RANKS, steps, warm_up=2 if options.short else 4).values()
        ratios = [own / other for own, other in zip(ours, theirs, strict=True)]
        print(f"shard={shard} over {peer} ({statistics.median(theirs):.2f} s): {with_spread(ratios, '.3f')}")
