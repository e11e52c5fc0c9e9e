"""The time of a step on one GPU, eager and compiled: on one process, and as a rank's work with global batch norm.

Every contender has bf16, channels-last, fused AdamW, and batches that lie ready in pinned memory. For a rank's work the
collectives go to an NCCL group of one rank, so the time on the wire is left out. Without a GPU it runs a small model.
"""

import argparse
import itertools
import random
import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import timm
import torch
import torch.distributed as dist
from _turns import Job, Turn, with_spread
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from safedist import SafeTrainer, TrainerConfig
from safedist._runtime import world

ENDLESS, CLASSES = 10**6, 751
PLAIN, SYNCED = "plain loop", "SyncBatchNorm"


@dataclass(frozen=True)
class Work:
    model: str
    images: int
    size: tuple[int, int]
    device: str
    steps: int
    """In a turn, of which only the end waits for the device."""

    def __str__(self) -> str:
        return f"{self.model}, {self.images} images of {self.size[0]}x{self.size[1]}"

    def build(self) -> tuple[nn.Module, torch.optim.Optimizer]:
        torch.manual_seed(0)
        model = timm.create_model(self.model, num_classes=CLASSES).to(self.device, memory_format=torch.channels_last)
        return model, torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def loader(self, turn: Turn) -> DataLoader:
        return DataLoader(ReadyBatches(self, turn), self.images, collate_fn=tuple)


class ReadyBatches(Dataset):
    """It also ends each turn, so that no contender needs a hook for that."""

    def __init__(self, work: Work, turn: Turn) -> None:
        images = torch.randn(work.images, 3, *work.size).contiguous(memory_format=torch.channels_last)
        batch = images, torch.randint(CLASSES, (work.images,))
        self._batch = [tensor.pin_memory() for tensor in batch] if work.device == "cuda" else list(batch)
        self._work, self._turn = work, turn

    def __len__(self) -> int:
        return ENDLESS

    def __getitems__(self, indices: list[int]) -> Any:
        if indices[0] and indices[0] % (self._work.images * self._work.steps) == 0:
            self._turn()
        return self._batch


class OneAmongOthers(int):
    """A world size of one, under which code still takes its path for several ranks."""

    def __gt__(self, other: int) -> bool:
        return other <= 1

    def __eq__(self, other: object) -> bool:
        return False

    __hash__ = int.__hash__


def join_alone(work: Work) -> None:
    backend = "cpu:gloo,cuda:nccl" if work.device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


def plain_loop(work: Work, turn: Turn, compiled: bool, synced: bool = False) -> None:
    model, optimizer = work.build()
    if synced:
        join_alone(work)
        model = nn.parallel.DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(model))
        dist.get_world_size = lambda group=None: OneAmongOthers(1)

    def loss(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.autocast(work.device, torch.bfloat16):
            return F.cross_entropy(model(images), labels)

    # SyncBatchNorm reads its counts on the host, so CUDA graphs cannot hold it.
    loss = torch.compile(loss, mode=None if synced else "reduce-overhead") if compiled else loss
    for batch in work.loader(turn):
        optimizer.zero_grad()
        loss(*(tensor.to(work.device, non_blocking=True) for tensor in batch)).backward()
        optimizer.step()


def with_accelerate(work: Work, turn: Turn, compiled: bool) -> None:
    from accelerate import Accelerator
    from accelerate.utils import DataLoaderConfiguration, TorchDynamoPlugin

    accelerator = Accelerator(
        cpu=work.device == "cpu",
        mixed_precision="bf16",
        dataloader_config=DataLoaderConfiguration(non_blocking=True),
        dynamo_plugin=TorchDynamoPlugin(backend="inductor" if compiled else "no", mode="reduce-overhead"),
    )
    model, optimizer, loader = accelerator.prepare(*work.build(), work.loader(turn))
    for images, labels in loader:
        optimizer.zero_grad()
        accelerator.backward(F.cross_entropy(model(images), labels))
        optimizer.step()


def with_lightning(work: Work, turn: Turn, compiled: bool) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            model, self.optimizer = work.build()
            self.model = torch.compile(model, mode="reduce-overhead") if compiled else model

        def training_step(self, batch: Any) -> torch.Tensor:
            return F.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return self.optimizer

    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator=work.device, devices=1, precision="bf16-mixed", max_epochs=1, logger=False, **quiet
    )
    trainer.fit(Module(), work.loader(turn))


class Classifier(SafeTrainer):
    def compute_loss(self, batch: Any) -> torch.Tensor:
        return F.cross_entropy(self.model(batch[0]), batch[1])


def with_safedist(work: Work, turn: Turn, compiled: bool, synced: bool = False) -> None:
    if synced:
        join_alone(work)
        world.size = lambda: 1 if world.is_pretending() else OneAmongOthers(1)
    config = TrainerConfig(max_epochs=1, device=work.device, precision="bf16", compile=compiled)
    Classifier(*work.build(), work.loader(turn), config).fit()


ONE_PROCESS = {PLAIN: plain_loop, "accelerate": with_accelerate, "Lightning": with_lightning, "safedist": with_safedist}
A_RANK = {SYNCED: partial(plain_loop, synced=True), "safedist, global": partial(with_safedist, synced=True)}


def tables(device: str, steps: int) -> Iterator[tuple[Work, dict[str, Callable[..., None]], bool]]:
    """Each work, its contenders, and whether they are also compiled."""
    if device == "cpu":
        # SyncBatchNorm has no kernels for the CPU.
        yield (
            Work("test_resnet", 4, (32, 32), device, 2),
            ONE_PROCESS | {"safedist, global": A_RANK["safedist, global"]},
            False,
        )
        return
    for images in (16, 64):
        yield Work("resnet50", images, (256, 128), device, steps), ONE_PROCESS | A_RANK, True
    yield Work("vit_small_patch16_224", 64, (224, 224), device, steps), ONE_PROCESS, False
    yield Work("resnet50", 256, (224, 224), device, steps // 4), ONE_PROCESS, False


def measure(work: Work, contenders: dict[str, Callable[[Turn], None]], turns: int) -> None:
    with ExitStack() as stack:
        # They start and compile side by side, and are then timed one at a time, in a new order each round.
        jobs = {name: stack.enter_context(closing(Job(job, ranks=1))) for name, job in contenders.items()}
        ready = {name: job.receive()[0] for name, job in jobs.items()}
        seconds: dict[str, list[float]] = {name: [] for name in jobs}
        shuffler = random.Random(0)
        for name in itertools.chain(*(shuffler.sample(list(jobs), len(jobs)) for _ in range(turns + 1))):
            seconds[name].append(jobs[name].step() / work.steps)
        warnings = {name: job.warnings() for name, job in jobs.items()}
    print(f"{work}: ms in a step (quartiles of {turns} turns of {work.steps} steps), ratio, and seconds until ready")
    for name, own in seconds.items():
        baseline = SYNCED if name.removesuffix(", compiled") in A_RANK and SYNCED in seconds else PLAIN
        ratio = statistics.median(ours / theirs for ours, theirs in zip(own[1:], seconds[baseline][1:], strict=True))
        times = with_spread([1e3 * value for value in own[1:]], ".1f")
        print(f"  {name:28}{times:24}{ratio:5.2f} of {baseline:15}{ready[name]:4.0f} s {warnings[name]}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.device_count() else "cpu")
    parser.add_argument("--steps", type=int, default=20, help="in a turn")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--rows", type=int, nargs="+", help="of the four works, from 0")
    parser.add_argument("--only", nargs="+", help="contenders to run beside the baselines")
    options = parser.parse_args()
    for row, (work, peers, compiles) in enumerate(tables(options.device, options.steps)):
        named = {
            name + ", compiled" * compiled: partial(job, work, compiled=compiled)
            for compiled in (False, True)[: 1 + compiles]
            for name, job in peers.items()
        }
        if row in (options.rows or [row]):
            wanted = (PLAIN, SYNCED, *(options.only or named))
            measure(work, {name: job for name, job in named.items() if name in wanted}, options.turns)
