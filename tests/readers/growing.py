"""Adding one labelled picture, or one identity, to a task's data folder."""

import numpy as np

from tests.tasks.layouts import depth_units, portrait, save, write


def add(task, root, number):
    photo = np.random.default_rng(number).integers(0, 255, (48, 64, 3), np.uint8)
    if task == "reid":
        for shot in range(4):
            save(root / f"{number:03}/{number:03}-{'abcd'[shot]}.jpg", portrait(number, shot))
        return
    save(root / f"{'vi' if task == 'fusion' else 'images'}/{number:03}.jpg", photo)
    if task == "fusion":
        save(root / f"ir/{number:03}.jpg", photo[..., 0])
    if task == "depth":
        save(root / f"depth/{number:03}.png", depth_units(1, 8, 1000))
    elif task == "segmentation":
        save(root / f"masks/{number:03}.png", photo[..., 0] % 3)
    else:
        write(root / f"labels/{number:03}.txt", ["0 0.5 0.5 0.25 0.5"])
