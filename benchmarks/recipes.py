"""Images a second of the full-size recipes, through their trainers, on drawn pictures of their data sets' sizes.

On an accelerator the recipes run as they ship, from random weights. On the CPU they run tiny, to show that they run.
The first epoch warms up and compiles. The second is timed from the loader's empty queues to its last step.
`--loader` gives the pictures that one loader process makes in a second of processor time, always at full size.
"""

import argparse
import io
import itertools
import json
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from safedist._cli.recipe.building import Builder
from safedist._cli.recipe.loading import load_recipe

DISTINCT_PICTURES = 4
SECONDS_FOR_A_TURN = 15
PROFILED_STEPS = 3
TINY_BATCH_SIZE = 8
random = np.random.default_rng(0)


def smooth(width: int, height: int, cell: int) -> np.ndarray:
    coarse = Image.fromarray(random.random((height // cell + 2, width // cell + 2), np.float32))
    return np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR))


def photograph(width: int, height: int) -> Image.Image:
    """Shapes, texture and a sensor's noise, so that its files are about as large as a photograph's."""
    light = 120 * smooth(width, height, 64) + 40 * smooth(width, height, 6)
    colours = np.stack([light + 60 * smooth(width, height, 100) for _ in range(3)], axis=-1)
    return Image.fromarray((colours + random.integers(0, 3, colours.shape, np.uint8)).astype(np.uint8))


def write_copies(draw: Callable[[], Image.Image], paths: list[Path]) -> None:
    """A few pictures under many names. A loader decodes each anew."""
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if number < DISTINCT_PICTURES:
            buffer = io.BytesIO()
            draw().save(buffer, "JPEG" if path.suffix == ".jpg" else "PNG", quality=92, compress_level=3)
            path.write_bytes(buffer.getvalue())
        else:
            os.link(paths[number % DISTINCT_PICTURES], path)


def write_market(root: Path, count: int) -> None:
    for folder, images in (("bounding_box_train", count), ("query", 4), ("bounding_box_test", 8)):
        identities = min(751, max(images // 4, 1))
        names = [f"{n % identities + 1:04}_c{n // identities % 6 + 1}s1_{n:06}_00.jpg" for n in range(images)]
        write_copies(lambda: photograph(64, 128), [root / folder / name for name in names])


def write_coco(root: Path, count: int) -> None:
    """Seven objects in an average image and 93 in the fullest, as in COCO."""
    (root / "annotations").mkdir(parents=True)
    for split, total in (("train2017", count), ("val2017", 2)):
        images = [{"id": n, "file_name": f"{split}{n}.jpg", "width": 640, "height": 480} for n in range(total)]
        write_copies(lambda: photograph(640, 480), [root / split / f"{split}{n}.jpg" for n in range(total)])
        owners = [n for n in range(total) for _ in range(min(random.geometric(1 / 7), 93) if n else 93)]
        boxes = random.uniform((0, 0, 12, 12), (400, 280, 240, 200), (len(owners), 4)).tolist()
        objects = [
            {"id": n, "image_id": owner, "category_id": n % 80, "bbox": box, "iscrowd": 0}
            for n, (owner, box) in enumerate(zip(owners, boxes, strict=True))
        ]
        categories = [{"id": n, "name": f"class {n}"} for n in range(80)]
        content = {"images": images, "annotations": objects, "categories": categories}
        (root / f"annotations/instances_{split}.json").write_text(json.dumps(content))


def write_nyu(root: Path, count: int) -> None:
    def depth() -> Image.Image:
        return Image.fromarray((800 + 6000 * smooth(640, 480, 120)).astype(np.uint16) // 8 * 8)

    for split, total in (("train", count), ("val", 2)):
        write_copies(lambda: photograph(640, 480), [root / f"{split}/rgb_{n}.jpg" for n in range(total)])
        write_copies(depth, [root / f"{split}/depth_{n}.png" for n in range(total)])
        lines = [f"{split}/rgb_{n}.jpg {split}/depth_{n}.png 518.8579\n" for n in range(total)]
        (root / f"{split}.txt").write_text("".join(lines))


def write_cityscapes(root: Path, count: int) -> None:
    def labels() -> Image.Image:
        return Image.fromarray((34 * smooth(2048, 1024, 500)).astype(np.uint8))

    for split, total in (("train", count), ("val", 1)):
        stems = [f"{split}/town/{split}town_{n:06}_000019" for n in range(total)]
        write_copies(lambda: photograph(2048, 1024), [root / f"leftImg8bit/{stem}_leftImg8bit.png" for stem in stems])
        write_copies(labels, [root / f"gtFine/{stem}_gtFine_labelIds.png" for stem in stems])


class Case(NamedTuple):
    write: Callable[[Path, int], None]
    batch_size: int
    steps: int
    tiny: list[str]
    settings: tuple[str, ...] = ("model.pretrained=false",)


SMALL_BACKBONE = ["model.backbone=test_resnet"]
CASES = {
    "reid/bot_r50": Case(write_market, 64, 200, [*SMALL_BACKBONE, "data.size=[64,32]"]),
    "detection/fcos_r50": Case(
        write_coco,
        16,
        80,
        [*SMALL_BACKBONE, "data.size=[64,64]", "model.channels=64", "model.head_convs=1"],
        # As it trains from pretrained weights. Random ones with frozen batch norm would diverge at the recipe's rate.
        ("model.pretrained=false", "model.freeze_batch_norm=true", "optimizer.lr=1e-5", "run.unused_parameters=ignore"),
    ),
    "depth/nyu_r50": Case(write_nyu, 16, 200, [*SMALL_BACKBONE, "data.train_size=[64,64]", "model.channels=8"]),
    "segmentation/bisenetv2": Case(write_cityscapes, 16, 186, ["data.train_size=[64,64]"], ()),
}


class Finished(Exception):
    """Ends a run before it evaluates and saves."""


def pictures_per_processor_second(builder: Builder, case: Case) -> list[float]:
    torch.set_num_threads(1)
    rates, started = [], time.process_time()
    for _ in itertools.islice(builder.data.train_loader, 6):
        rates.append(case.batch_size / (time.process_time() - started))
        started = time.process_time()
    return rates[1:]


def train(trainer: Any, name: str, profile: bool, wait_for_turn: Callable[[], None]) -> None:
    steps, times, profiler = len(trainer.train_loader), [time.perf_counter()], torch.profiler.profile()

    def read_clock() -> None:
        if trainer.device.type != "cpu":
            torch.accelerator.synchronize()
        times.append(time.perf_counter())

    @trainer.after_step
    def follow() -> None:
        if trainer.step == steps:
            read_clock()
            torch.cuda.empty_cache()
            wait_for_turn()
            read_clock()
        elif trainer.step == 2 * steps:
            read_clock()
            print(f"{name:24}{speed_of(trainer, times[3] - times[2])}, first epoch {times[1] - times[0]:.0f} s")
            if not profile:
                raise Finished
        elif trainer.step == 2 * steps + 1:
            read_clock()
            profiler.start()
        elif trainer.step == 2 * steps + 1 + PROFILED_STEPS:
            read_clock()
            profiler.stop()
            print_kernels(profiler, trainer.device)
            raise Finished

    with suppress(Finished):
        trainer.fit()


def speed_of(trainer: Any, seconds: float) -> str:
    loader = trainer.train_loader
    lines = map(json.loads, (Path(trainer.config.output_dir) / "metrics.jsonl").read_text().splitlines())
    # The first line of the epoch has the wait for its turn in it.
    waits = [line["data_wait"] for line in lines if "data_wait" in line and line["step"] > len(loader)][1:]
    return (
        f"{sum(map(len, loader.batch_sampler)) / seconds:7.0f} images a second, "
        f"{1000 * seconds / len(loader):.1f} ms a step, "
        f"{statistics.mean(waits or [0]):.0%} waiting for {loader.num_workers} workers"
    )


def print_kernels(profiler: Any, device: torch.device) -> None:
    on_host = device.type == "cpu"
    events = [one for one in profiler.key_averages() if on_host or one.device_type != torch.autograd.DeviceType.CPU]
    rows = [(one.self_cpu_time_total if on_host else one.self_device_time_total, one.count, one.key) for one in events]
    rows.append((sum(row[0] for row in rows), sum(row[1] for row in rows), "in all, for one step"))
    for microseconds, count, name in sorted(rows, reverse=True)[:16]:
        short = name.replace("void ", "").replace("at::native::", "").replace("(anonymous namespace)::", "")
        print(f"  {microseconds / 1000 / PROFILED_STEPS:7.2f} ms {count // PROFILED_STEPS:5} x {short[:130]}")


def measure(name: str, options: argparse.Namespace, folder: Path, wait_for_turn: Callable[[], None]) -> None:
    case, is_tiny = CASES[name], not options.loader and not torch.accelerator.is_available()
    steps = 6 if options.loader else options.steps or (2 if is_tiny else case.steps)
    batch_size = TINY_BATCH_SIZE if is_tiny else case.batch_size
    case.write(folder / "set", batch_size * steps)
    settings = [f"data.root={folder / 'set'}", f"run.output_dir={folder / 'run'}", *case.settings]
    settings += [f"data.batch_size={batch_size}", "run.eval_every=1000000", "run.checkpoint_every=1000000"]
    settings += [f"run.compile={options.compile}"] * (options.compile is not None) + case.tiny * is_tiny
    builder = Builder(load_recipe(name, [*settings, *["data.workers=0"] * options.loader, *options.set]))
    if options.loader:
        wait_for_turn()
        rates = pictures_per_processor_second(builder, case)
        spread = f"{min(rates):.1f} to {max(rates):.1f}"
        print(f"{name:24}{statistics.median(rates):7.1f} pictures a processor-second ({spread})")
    else:
        train(builder.trainer(), name + " tiny" * is_tiny, options.profile, wait_for_turn)


def serve(name: str, options: argparse.Namespace, folder: Path, parent: Connection) -> None:
    """Runs in a process group of its own, so that it can be ended together with its workers."""
    os.setpgid(0, 0)

    def wait_for_turn() -> None:
        parent.send("ready")
        parent.recv()

    try:
        measure(name, options, folder, wait_for_turn)
        result = "done"
    except Exception as error:
        traceback.print_exc()
        result = f"failed with {type(error).__name__}"
    parent.send(result)
    parent.recv()


def take_turns(names: list[str], options: argparse.Namespace, deadline: float) -> bool:
    """The recipes get ready side by side, and are timed one at a time. Returns whether all gave a result."""

    def answer(name: str, until: float) -> str:
        try:
            return jobs[name][1].recv() if jobs[name][1].poll(max(until - time.monotonic(), 0)) else "out of time"
        except EOFError:
            return "failed without a word"

    def end(process: Any) -> None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()

    jobs = {}
    with ExitStack() as stack:
        for name in names:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
            ours, theirs = multiprocessing.Pipe()
            process = multiprocessing.get_context("fork").Process(target=serve, args=(name, options, folder, theirs))
            process.start()
            theirs.close()
            stack.callback(end, process)
            jobs[name] = process, ours
        states = {name: answer(name, deadline - SECONDS_FOR_A_TURN * len(names)) for name in names}
        # Those that are not ready end first, or they would slow the others.
        for name in sorted(names, key=lambda name: states[name] == "ready"):
            if states[name] == "ready":
                jobs[name][1].send("go")
                states[name] = answer(name, deadline)
            end(jobs[name][0])
            if states[name] != "done":
                print(f"{name:24}{states[name]}")
    return set(states.values()) == {"done"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--steps", type=int, help="the length of an epoch")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, help="by default, as the recipe ships")
    parser.add_argument("--together", action="store_true", help="get all ready at once, given the memory")
    parser.add_argument("--limit", type=float, default=1800, help="seconds after which it gives up")
    parser.add_argument("--profile", action="store_true", help="print the dearest kernels")
    parser.add_argument("--loader", action="store_true", help="time one loader process, and no model")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for each recipe")
    options = parser.parse_args()
    deadline = time.monotonic() + options.limit
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    groups = [options.recipe] if options.together else [[name] for name in options.recipe]
    results = [take_turns(names, options, deadline) for names in groups]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
