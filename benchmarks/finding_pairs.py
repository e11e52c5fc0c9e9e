"""The time to find and split pairs of an image and its depth map, with ten times the files."""

import argparse
import gc
import os
import statistics
import tempfile
import time
from pathlib import Path

from safedist.tasks._dense.sources import TRAIN_LIST, VAL_LIST, find_pairs, split_rule
from safedist.tasks._folders.inventory import Inventory
from safedist.tasks.depth.data import SIDES

FRAMES = 1000
LAYOUTS = {
    "parallel folders": ("rgb/{n:07}.jpg", "depth/{n:07}.png"),
    "suffixes, a folder for each scene": ("{split}/{scene}/{frame}_color.jpg", "{split}/{scene}/{frame}_depth.png"),
    "timestamps": ("{scene}/rgb/{time:.6f}.png", "{scene}/depth/{later:.6f}.png"),
    "lists": ("{scene}/a/{frame}.jpg", "{scene}/b/{frame}.png"),
}


def write(root: Path, layout: str, pairs: int) -> None:
    """Finding pairs opens no image, so the files are empty, and links to one file save the inodes."""
    lines: dict[str, list[str]] = {"train": [], "val": []}
    for n in range(pairs):
        scene, frame = divmod(n, FRAMES)
        split, seconds = "val" if scene % 5 == 0 else "train", 1.6e9 + n / 30
        fields = {"n": n, "scene": f"scene{scene}", "frame": frame, "split": split, "time": seconds}
        names = [pattern.format(later=seconds + 0.01, **fields) for pattern in LAYOUTS[layout]]
        if frame == 0:
            (empty := root / f".empty{scene}").touch()
            for name in names:
                (root / name).parent.mkdir(parents=True, exist_ok=True)
        for name in names:
            os.link(empty, f"{root}/{name}")
        lines[split].append(" ".join(names))
    for split in lines if layout == "lists" else ():
        (root / f"{split}.txt").write_text("\n".join(lines[split]))


def seconds_to_find(root: Path, pairs: int) -> tuple[float, float]:
    """By the clock, and of the processor."""
    gc.collect()
    started = time.perf_counter(), time.process_time()
    found = find_pairs(Inventory(root), SIDES, split_rule(TRAIN_LIST, VAL_LIST, 0.2, 0))
    taken = time.perf_counter() - started[0], time.process_time() - started[1]
    assert found is not None and len(found.train) + len(found.val) == pairs
    return taken


def compare(layout: str, pairs: int, rounds: int) -> str:
    """The two sizes take turns, so that a slow spell of the machine falls on both."""
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        sizes = {Path(small): pairs, Path(large): 10 * pairs}
        for root, size in sizes.items():
            write(root, layout, size)
        times = [[seconds_to_find(root, size) for root, size in sizes.items()] for _ in range(rounds)]
    lines = []
    for index, clock in enumerate(("clock", "processor")):
        few, many = (statistics.median(one[size][index] for one in times) for size in (0, 1))
        lines.append(f"{clock} {few:.1f} to {many:.1f} s, {many / few:.1f} times")
    return f"{layout}, {pairs:,} to {10 * pairs:,} pairs: {'; '.join(lines)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for name in LAYOUTS:
        print(compare(name, arguments.pairs, arguments.rounds), flush=True)
