"""Peak memory of a fusion step with its tasks balanced, beside a plain step, and its growth over the steps.

Each kind of step runs in a process of its own. On the CPU the figure is the peak resident memory above that of the
imported libraries, so it holds weights, optimizer, gradients and activations. That needs Linux.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from _turns import megabytes
from torch.utils.data import DataLoader

from safedist import TrainerConfig
from safedist.tasks.detection.data import collate
from safedist.tasks.fusion import FusionModel, FusionTrainer

WARM_UP = 3


class Measured(FusionTrainer):
    def __init__(self, *args, libraries, **kwargs):
        super().__init__(*args, **kwargs)
        self.libraries, self.peaks = libraries, []

    def train_step(self, batches):
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            super().train_step(batches)
            self.peaks.append(torch.cuda.max_memory_allocated())
        else:
            Path("/proc/self/clear_refs").write_text("5")  # Resets this process's high-water mark.
            super().train_step(batches)
            self.peaks.append(2**20 * megabytes("VmHWM") - self.libraries)


def peaks(balance_every, steps, size, batch_size):
    """Each step's peak in MB, for the model of fusion/small."""
    libraries = 2**20 * megabytes("VmRSS")
    torch.manual_seed(0)
    model = FusionModel(3, pretrained=False, channels=64, head_convs=2, extra_levels=False)
    target = {"boxes": torch.tensor([[8.0, 8.0, 48.0, 56.0]]), "labels": torch.tensor([1])}
    samples = [{"images": torch.randint(256, (4, *size), dtype=torch.uint8), "targets": target} for _ in range(12)]
    with tempfile.TemporaryDirectory() as folder:
        trainer = Measured(
            model,
            torch.optim.AdamW(model.parameters(), 1e-4, fused=True),
            DataLoader(samples, batch_size, collate_fn=collate),
            TrainerConfig(max_steps=WARM_UP + steps, output_dir=folder, checkpoint_every=10**9, log_every=10**9),
            libraries=libraries,
            size=size,
            class_names=["a", "b", "c"],
            category_ids=[0, 1, 2],
            balance_every=balance_every,
        )
        trainer.fit()
    return [peak / 1e6 for peak in trainer.peaks[WARM_UP:]]


def summary(values):
    return f"{statistics.median(values):7.1f} MB ({min(values):.1f} to {max(values):.1f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200, help="balanced steps; a tenth as many are plain")
    parser.add_argument("--size", type=int, nargs=2, default=(240, 320), metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--batch-size", type=int, default=3)
    arguments = parser.parse_args()
    tenth = max(arguments.steps // 10, 1)

    # glibc then returns freed tensors at once, so that resident memory follows what is in use.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        plain = pool.submit(peaks, 0, tenth, arguments.size, arguments.batch_size).result()
        balanced = pool.submit(peaks, 1, arguments.steps, arguments.size, arguments.batch_size).result()

    print(f"plain step             {summary(plain)}")
    print(f"balanced step          {summary(balanced)}")
    print(f"  its first {tenth:3} steps  {summary(balanced[:tenth])}")
    print(f"  its last {tenth:3} steps   {summary(balanced[-tenth:])}")
    print(f"balanced / plain       {statistics.median(balanced) / statistics.median(plain):7.2f}")


if __name__ == "__main__":
    main()
