"""A user's project, small enough to train in a moment, with faults that can be switched on."""

import os
import signal
import time
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from safedist import SafedistError, SafeTrainer
from safedist.errors import SafedistWarning


class Stalling(TensorDataset):
    def __getitem__(self, index):
        if index == 14:
            time.sleep(601)
        return super().__getitem__(index)


class Points:
    """With `stalls`, a sample of the second batch never loads. Of two ranks, it is rank 1's."""

    def __init__(
        self,
        root: str,
        count: int = 22,
        batch_size: int = 8,
        shape: tuple[int, int] = (2, 2),
        note: str = "",
        workers: int = 0,
        stalls: bool = False,
    ):
        if not Path(root).is_dir():
            raise SafedistError(f"there is no folder {root}")
        if note == "doubtful":
            warnings.warn("some points are doubtful", SafedistWarning, stacklevel=1)
        self.root, self.shape, self.note, self.features = root, shape, note, shape[0] * shape[1]
        inputs = torch.randn(count, self.features, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
        self.weights = inputs.std(0)
        dataset = (Stalling if stalls else TensorDataset)(inputs, inputs.sum(1, keepdim=True))
        self.train_loader = DataLoader(dataset, batch_size, num_workers=workers)
        self.val_loader = self.train_loader


class Centre(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Network(nn.Module):
    def __init__(self, features: int, centred=False, spare=False, pretrained=False, anything=None):
        super().__init__()
        self.body = nn.Linear(features, 3, dtype=torch.float64)
        self.centre = Centre() if centred else nn.Tanh()
        self.head = nn.Linear(3, 1, dtype=torch.float64)
        self.spare = nn.Linear(3, 1, dtype=torch.float64) if spare else None
        self.pretrained, self.anything = pretrained, anything

    def forward(self, x):
        return self.head(self.centre(self.body(x)))


class Regression(SafeTrainer):
    """In its fourth step, rank 1 has the `fault`. With `pause`, every rank writes its pid there and then slows down."""

    def __init__(self, *args, fault: str = "", pause: float = 0.0, shape=None, **kwargs):
        super().__init__(*args, **kwargs)
        self.fault, self.pause, self.shape = fault, pause, shape

    def train_step(self, batches):
        if self.step == 3 and self.rank == 1:
            if self.fault == "raise":
                raise KeyError("the planted fault")
            if self.fault == "kill" or (self.fault == "kill once" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"):
                os.kill(os.getpid(), signal.SIGKILL)
            if self.fault == "hang":
                time.sleep(600)
            if self.fault == "edit":
                self.model.head.bias.data += 1
            if self.fault == "nan":
                self.model.register_forward_hook(lambda module, inputs, output: output * torch.nan)
            if self.fault == "barrier":
                torch.distributed.barrier()
        if self.pause and self.step >= 3:
            Path(f"training-{self.rank}").write_text(str(os.getpid()))
            time.sleep(self.pause)
        with open(f"steps-{self.rank}", "a") as steps:
            print(self.step, file=steps)
        super().train_step(batches)

    def compute_loss(self, batch):
        return (self.model(batch[0]) - batch[1]).square().mean()

    def eval_step(self, batch):
        self.metrics["error"].update(self.model(batch[0]), batch[1])

    def predict(self, inputs, out):
        for path in inputs:
            point = torch.tensor([[float(word) for word in path.read_text().split()]], dtype=torch.float64)
            (out / path.name).write_text(str(self.model(point).item()))
