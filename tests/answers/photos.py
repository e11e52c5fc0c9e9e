"""Photos of several sizes to predict for, and the keys of each task's prediction."""

import numpy as np
from PIL import Image

KEYS = {
    "reid": {"embedding"},
    "detection": {"boxes", "scores", "labels"},
    "fusion": {"boxes", "scores", "labels", "fused"},
    "depth": {"depth"},
    "segmentation": {"classes"},
}
SIZES = [(70, 50), (70, 50), (41, 90), (128, 64), (64, 64)]


def write_photos(folder, task):
    """Gives what the predictor takes for each."""
    items = []
    for number, (width, height) in enumerate(SIZES):
        pixels = np.random.default_rng(number).integers(0, 255, (height, width, 4), np.uint8)
        paths = [folder / camera / f"p{number}.png" for camera in ("vi", "ir")[: 1 + (task == "fusion")]]
        for path, own in zip(paths, (pixels[..., :3], pixels[..., 3]), strict=False):
            path.parent.mkdir(exist_ok=True, parents=True)
            Image.fromarray(own).save(path)
        items.append(tuple(paths) if task == "fusion" else paths[0])
    return items
