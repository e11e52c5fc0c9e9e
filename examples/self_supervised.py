"""Learns image features without labels: a student must find a momentum teacher's view of its image in the batch.

    safedist launch examples/self_supervised.py --nproc 2 -- photos --out runs/photos --micro-batch-size auto

It also runs under plain `python`. The weights are in `runs/photos/model.safetensors`, under `encoder`.
"""

import argparse
import copy
from pathlib import Path

import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from safedist import SafedistError, SafeTrainer, TrainerConfig, all_gather

TEMPERATURE = 0.2


class TwoViews(Dataset):
    def __init__(self, folder, size):
        self.paths = sorted(path for path in folder.rglob("[!.]*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
        if len(self.paths) < 2:
            raise SafedistError(f"{folder} has fewer than two images. Give a folder of JPEG or PNG files.")
        changes = v2.RandomResizedCrop(size, (0.3, 1)), v2.RandomHorizontalFlip(), v2.ColorJitter(0.4, 0.4, 0.4)
        self.view = v2.Compose([*changes, v2.ToImage(), v2.ToDtype(torch.get_default_dtype(), scale=True)])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with Image.open(self.paths[index]) as image:
            return self.view(image.convert("RGB")), self.view(image.convert("RGB"))


def build_model(width):
    """With group norm: batch norm would give each micro-batch statistics of its own."""
    layers = []
    for before, after in ((3, width), (width, 2 * width), (2 * width, 4 * width)):
        layers += [nn.Conv2d(before, after, 3, stride=2, padding=1, bias=False), nn.GroupNorm(1, after), nn.GELU()]
    encoder = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(after, after))
    return nn.ModuleDict({"encoder": encoder, "predictor": nn.Sequential(nn.GELU(), nn.Linear(after, after))})


class MomentumTrainer(SafeTrainer):
    def __init__(self, *args, momentum):
        super().__init__(*args)
        self.momentum, self.teacher = momentum, copy.deepcopy(self.model.encoder).requires_grad_(False)
        self.track(teacher=self.teacher)
        self.after_step(self.move_teacher)

    def compute_loss(self, batch):
        self.log("views", batch[0])
        # Every other image of the batch is a negative, whichever rank or micro-batch holds it.
        # Without all_gather the result is the same, but every rank must then hold the whole batch.
        queries = all_gather(F.normalize(self.model.predictor(self.model.encoder(batch[0]))))
        keys = all_gather(F.normalize(self.teacher(batch[1])))
        return F.cross_entropy(queries @ keys.T / TEMPERATURE, torch.arange(len(keys), device=self.device))

    @torch.no_grad()
    def move_teacher(self):
        for own, students in zip(self.teacher.parameters(), self.model.encoder.parameters(), strict=True):
            own.lerp_(students, 1 - self.momentum)


def size_or_auto(text):
    return text if text == "auto" else int(text)


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path, help="a folder of JPEG or PNG files")
    parser.add_argument("--out", type=Path, default=Path("runs/self-supervised"), help="a run found here is resumed")
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=256, help="images in a batch, over all processes")
    parser.add_argument("--micro-batch-size", type=size_or_auto, help="images in memory at once: a number, or auto")
    parser.add_argument("--size", type=int, default=64, help="the side of a view, in pixels")
    parser.add_argument("--width", type=int, default=64, help="the channels of the first layer")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--momentum", type=float, default=0.99, help="the share of itself that the teacher keeps")
    parser.add_argument("--workers", type=int, default=0, help="processes that load images, for each rank")
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="fp32")
    parser.add_argument("--split-check", choices=["cure", "error", "warn", "off"], default="cure")
    return parser.parse_args(argv)


def main(argv=None):
    arguments = parse_arguments(argv)
    views = TwoViews(arguments.images, arguments.size)
    batch_size = min(arguments.batch_size, len(views))
    loader = DataLoader(views, batch_size, shuffle=True, drop_last=True, num_workers=arguments.workers)
    config = TrainerConfig(
        max_epochs=arguments.epochs,
        micro_batch_size=arguments.micro_batch_size,
        precision=arguments.precision,
        split_check=arguments.split_check,
        output_dir=arguments.out,
    )
    torch.manual_seed(config.seed)
    model = build_model(arguments.width)
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.lr)
    trainer = MomentumTrainer(model, optimizer, loader, config, momentum=arguments.momentum)
    trainer.fit(resume="auto")
    return trainer


if __name__ == "__main__":
    main()
