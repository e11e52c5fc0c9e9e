"""The time of a training step, beside hand-written DDP, accelerate and Lightning."""

import argparse
import itertools
import os
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torchvision
from _turns import Turn, take_turns, with_spread
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from safedist import SafeTrainer, TrainerConfig
from safedist._parallel.forward_pass import current_pass
from safedist._runtime.tuning import keep_freed_memory

ENDLESS = 10**6
BASELINE, DEFAULTS = "hand-written DDP", "the same, all defaults"
SYNCED = "DDP with SyncBatchNorm"


@dataclass
class Work:
    name: str
    batch_size: int
    device: str
    ranks: int
    backend: str = "nccl"

    def join(self) -> torch.device:
        if self.device == "cpu":
            dist.init_process_group("gloo")
            return torch.device("cpu")
        rank, gpus = int(os.environ["RANK"]), torch.cuda.device_count()
        if gpus < self.ranks:
            # NCCL refuses two ranks on one GPU, unless it takes them for two machines.
            os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="=lo", NCCL_IB_DISABLE="1")
        torch.cuda.set_device(rank % gpus)
        dist.init_process_group(self.backend)
        return torch.device("cuda", rank % gpus)

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        if self.name == "resnet18":
            return torchvision.models.resnet18(num_classes=10)
        # Without this initialisation, 48 layers shrink the gradients to denormal numbers, which are slow.
        hidden = [nn.Linear(256, 256) for _ in range(48)]
        for layer in hidden:
            nn.init.orthogonal_(layer.weight)
        return nn.Sequential(*itertools.chain(*((layer, nn.Tanh()) for layer in hidden[:-1])), hidden[-1])

    def dataset(self) -> TensorDataset:
        shape = (3, 96, 96) if self.name == "resnet18" else (256,)
        count = 50 * self.batch_size
        return TensorDataset(torch.randn(count, *shape), torch.randint(10, (count,)))

    def optimizer(self, model: nn.Module, **options: Any) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), lr=1e-5, **options)

    def loader_of_one_rank(self, dataset: TensorDataset, **options: Any) -> DataLoader:
        return DataLoader(dataset, self.batch_size // self.ranks, **options)


def hand_written(work: Work, turn: Turn, synced: bool = False) -> None:
    device, model = work.join(), work.model()
    if synced:
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    model, dataset = nn.parallel.DistributedDataParallel(model.to(device)), work.dataset()
    optimizer, sampler = work.optimizer(model), DistributedSampler(dataset)
    loader = work.loader_of_one_rank(dataset, sampler=sampler)
    for epoch in range(ENDLESS):
        sampler.set_epoch(epoch)
        for inputs, labels in loader:
            turn()
            optimizer.zero_grad()
            F.cross_entropy(model(inputs.to(device)), labels.to(device)).backward()
            optimizer.step()


def with_accelerate(work: Work, turn: Turn) -> None:
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=work.device == "cpu"), work.model()
    model, optimizer, loader = accelerator.prepare(
        model, work.optimizer(model), work.loader_of_one_rank(work.dataset(), shuffle=True)
    )
    assert accelerator.num_processes == work.ranks
    for _ in range(ENDLESS):
        for inputs, labels in loader:
            turn()
            optimizer.zero_grad()
            accelerator.backward(F.cross_entropy(model(inputs), labels))
            optimizer.step()


def with_lightning(work: Work, turn: Turn) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = work.model()

        def training_step(self, batch: Any) -> torch.Tensor:
            turn()
            return F.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return work.optimizer(self.model)

    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator=work.device, devices=work.ranks, strategy="ddp", max_epochs=ENDLESS, logger=False, **quiet
    )
    trainer.fit(Module(), work.loader_of_one_rank(work.dataset(), shuffle=True))


def with_safedist(work: Work, turn: Turn, batch_norm: Any = "local", tuned: bool = False, workers: int = 0) -> None:
    class Trainer(SafeTrainer):
        def compute_loss(self, batch: Any) -> torch.Tensor:
            # A rehearsal is no step, and the split check runs the loss more often on some ranks than on others.
            if current_pass().mode == "real":
                turn()
            return F.cross_entropy(self.model(batch[0]), batch[1])

    model = work.model().to(work.join() if work.device == "cuda" else work.device)
    if tuned:
        model.to(memory_format=torch.channels_last)
    prefetching = {"persistent_workers": True, "multiprocessing_context": "fork", "pin_memory": work.device == "cuda"}
    options = {"num_workers": workers, **prefetching} if workers else {}
    loader = DataLoader(work.dataset(), work.batch_size, shuffle=True, **options)
    config = TrainerConfig(max_epochs=ENDLESS, checkpoint_every=ENDLESS, batch_norm=batch_norm, device=work.device)
    Trainer(model, work.optimizer(model, fused=tuned or None), loader, config).fit()


def keeping_memory(job: Callable[..., None], work: Work, turn: Turn, **options: Any) -> None:
    """As a recipe runs. The peers get this too, so that the allocator cannot hide the cost of the guards."""
    keep_freed_memory()
    job(work, turn, **options)


def contenders_for(work: Work) -> dict[str, Callable[[Turn], None]]:
    ours = partial(keeping_memory, with_safedist, work)
    contenders = {
        BASELINE: partial(keeping_memory, hand_written, work),
        "the same again": partial(keeping_memory, hand_written, work),
        "accelerate": partial(keeping_memory, with_accelerate, work),
        "Lightning": partial(keeping_memory, with_lightning, work),
        "safedist": ours,
        DEFAULTS: partial(hand_written, work),
        "safedist, tuned": partial(ours, tuned=True),
        "safedist, worker, tuned": partial(ours, tuned=True, workers=1),
    }
    if work.name == "resnet18":
        contenders["safedist, sync"] = partial(ours, batch_norm="sync")
        contenders["safedist, sync, tuned"] = partial(ours, batch_norm="sync", tuned=True)
        if work.device == "cuda":
            contenders[SYNCED] = partial(keeping_memory, hand_written, work, synced=True)
    return contenders


def print_ratios(rounds: list[dict[str, list[float]]], names: list[str], baseline: str) -> None:
    print(f"  over {baseline}: median (quartiles), and the medians of the rounds")
    for name in names:
        ratios = [[ours / theirs for ours, theirs in zip(own[name], own[baseline], strict=True)] for own in rounds]
        medians = " ".join(f"{median:.3f}" for median in sorted(map(statistics.median, ratios)))
        print(f"    {name:24}{with_spread(list(itertools.chain(*ratios)), '.3f')}  {medians}", flush=True)


def compare(work: Work, steps: int, round_count: int, only: list[str] | None) -> None:
    chosen = {name: job for name, job in contenders_for(work).items() if not only or name in (*only, BASELINE)}
    # Each round has new processes, since one can be a few percent faster than its twin for all its life.
    rounds = [take_turns(chosen, work.ranks, steps) for _ in range(round_count)]
    print(f"{work.name}, batch {work.batch_size}, {work.ranks} ranks on {work.device}, {round_count} x {steps} steps")
    for name in chosen:
        print(f"  {name:26}{with_spread([1e3 * seconds for own in rounds for seconds in own[name]], '.1f')} ms")
    tuned = [name for name in chosen if name.endswith("tuned")]
    beside = {BASELINE: list(chosen)[1:], DEFAULTS: tuned, "accelerate": ["safedist"], "Lightning": ["safedist"]}
    beside[SYNCED] = ["safedist, sync"]
    for baseline, names in beside.items():
        if names and {baseline, *names} <= chosen.keys():
            print_ratios(rounds, names, baseline)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--backend", choices=["nccl", "gloo"], default="nccl", help="on GPUs")
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--model", choices=["mlp", "resnet18"])
    parser.add_argument("--steps", type=int, help="in each round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", help="contenders to run beside hand-written DDP")
    options = parser.parse_args()
    for name, batch_size, steps in (("mlp", 64, 100), ("resnet18", 32, 40)):
        if options.model in (None, name):
            work = Work(name, batch_size, options.device, options.nproc, options.backend)
            compare(work, options.steps or steps, options.rounds, options.only)
