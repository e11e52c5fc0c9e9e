"""The time of `safedist eval --out` beside that of `safedist eval`, for each task's small recipe on drawn pictures."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from _commands import SAFEDIST, compare, run
from PIL import Image, ImageDraw

TASKS = ("detection", "segmentation", "depth", "reid", "fusion")
WIDTH, HEIGHT, CLASSES, OBJECTS, TRAINING = 320, 240, 5, 7, 32
COLOURS = np.array([(40, 40, 40), (220, 40, 40), (40, 220, 40), (40, 40, 220), (220, 220, 40), (40, 220, 220)])


def save(pixels: np.ndarray, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def draw_sample(task: str, folder: Path, number: int, draw: np.random.Generator) -> None:
    if task == "reid":
        look = np.random.default_rng([number // 8, folder.name == "val"]).integers(0, 200, (4, 2, 3))
        pixels = look.repeat(32, axis=0).repeat(32, axis=1) + draw.integers(0, 55, (128, 64, 3))
        save(pixels.astype(np.uint8), folder / f"{folder.name[0]}{number // 8}/{number}.jpg")
        return
    mask, rows = Image.new("L", (WIDTH, HEIGHT)), []
    for label in draw.integers(CLASSES, size=OBJECTS).tolist():
        centre, sides = draw.uniform(0.2, 0.8, 2), draw.uniform(0.05, 0.4, 2)
        corners = np.concatenate([centre - sides / 2, centre + sides / 2]) * (mask.size * 2)
        ImageDraw.Draw(mask).rectangle(corners.tolist(), label + 1)
        rows.append(" ".join(map(str, [label, *centre, *sides])))
    labels = np.asarray(mask)
    save((COLOURS[labels] + draw.integers(0, 30, (HEIGHT, WIDTH, 3))).astype(np.uint8), folder / f"rgb/{number}.jpg")
    if task == "segmentation":
        save(labels, folder / f"masks/{number}.png")
    elif task == "depth":
        save(8000 - 1200 * labels.astype(np.uint16), folder / f"depth/{number}.png")
    else:
        (folder / "labels").mkdir(exist_ok=True)
        (folder / f"labels/{number}.txt").write_text("\n".join(rows))
    if task == "fusion":
        save(40 * labels, folder / f"ir/{number}.jpg")


def measure(task: str, folder: Path, options: argparse.Namespace) -> None:
    draw = np.random.default_rng(0)
    for split in ("train", "val"):
        for number in range(TRAINING):
            draw_sample(task, folder / "set" / split, number, draw)
    # Long enough for a detector to give its hundred boxes an image, which are what its analysis costs.
    settings = ["model.pretrained=false", f"run.max_steps={options.steps}", f"run.device={options.device}"]
    run(*SAFEDIST, "launch", f"{task}/small", f"data.root={folder}/set", f"run.output_dir={folder}/run", *settings)
    for number in range(TRAINING, options.pictures):
        draw_sample(task, folder / "set/val", number, draw)
    plain = [*SAFEDIST, "eval", folder / "run"]
    print(f"{task}, {max(options.pictures, TRAINING):,} pictures: ", end="")
    commands = {"eval": plain, "eval --out": [*plain, "--out", folder / "out"]}
    scores, with_out = map(json.loads, compare(commands, options.rounds, target=1.5))
    np.testing.assert_allclose([with_out[key] for key in scores], list(scores.values()), atol=1e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--pictures", type=int, default=5000)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    for task in options.tasks:
        with tempfile.TemporaryDirectory() as folder:
            measure(task, Path(folder), options)


if __name__ == "__main__":
    main()
