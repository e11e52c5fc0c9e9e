"""The collectives of one ResNet-18 step and their bytes, as the back end's flight recorder counts them."""

import json
import math
from collections import Counter
from functools import partial
from typing import Any

import torch
import torchvision
from _turns import Turn, report_of
from torch.utils.data import DataLoader

from safedist import SafeTrainer, TrainerConfig

_BYTES = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "Byte": 1}


def recorded() -> list[dict[str, Any]]:
    return json.loads(torch._C._distributed_c10d._dump_fr_trace_json())["entries"]


def measure(turn: Turn, batch_norm: Any) -> None:
    class Trainer(SafeTrainer):
        def compute_loss(self, batch: Any) -> torch.Tensor:
            starts[self.step] = recorded()[-1]["record_id"]
            return self.model(batch).square().mean()

    starts: dict[int, int] = {}
    model = torchvision.models.resnet18(num_classes=10)
    config = TrainerConfig(max_steps=3, batch_norm=batch_norm, device="cpu")
    Trainer(model, torch.optim.SGD(model.parameters()), DataLoader(torch.randn(64, 3, 32, 32), 16), config).fit()
    calls: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for entry in recorded():
        if starts[1] < entry["record_id"] <= starts[2]:
            size = math.prod(entry["input_sizes"][0]) * _BYTES[entry["input_dtypes"][0]]
            kind = f"{'large' if size > 10**5 else 'small'} {entry['profiling_name'].partition(':')[2]}"
            calls[kind] += 1
            sizes[kind] += size
    turn.report("; ".join(f"{calls[kind]} {kind}, {sizes[kind]:,} bytes" for kind in sorted(calls)))


if __name__ == "__main__":
    for batch_norm in ("local", "sync"):
        for ranks in (2, 4, 8):
            counts = report_of(partial(measure, batch_norm=batch_norm), ranks)
            print(f"batch_norm={batch_norm}, {ranks} ranks, each puts in: {counts}")
