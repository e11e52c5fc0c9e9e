"""Small drawn data sets with boxes, in each layout."""

import json

import numpy as np
from PIL import Image, ImageDraw

NAMES = ["blue thing", "red"]
CATEGORY_IDS = [3, 7]
# Each image's width and height, and its objects as (class, x1, y1, x2, y2).
SCENES = {
    "train": {
        "a1": ((128, 64), [(0, 8, 8, 40, 48), (1, 64, 16, 120, 56)]),
        "a2": ((64, 128), []),
        "a3": ((64, 64), []),
        "a4": ((128, 128), [(1, 16, 32, 96, 112)]),
        "a5": ((64, 64), [(0, 0, 0, 64, 32)]),
    },
    "val": {
        "b1": ((128, 64), [(1, 32, 8, 80, 56)]),
        "b2": ((64, 128), [(0, 8, 64, 56, 120), (1, 4, 4, 36, 40)]),
        "b3": ((64, 64), []),
    },
}


def draw(path, size, objects):
    noise = np.random.default_rng(list(path.stem.encode())).integers(0, 40, (size[1], size[0], 3), dtype=np.uint8)
    image = Image.fromarray(noise)
    for label, left, top, right, bottom in objects:
        ImageDraw.Draw(image).rectangle((left, top, right - 1, bottom - 1), fill=("blue", "red")[label])
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())


def voc_text(stem, size, objects):
    text = f"<annotation>\n<filename>{stem}.png</filename>\n"
    text += f"<size><width>{size[0]}</width><height>{size[1]}</height></size>\n"
    for label, left, top, right, bottom in objects:
        box = f"<xmin>{left}</xmin><ymin>{top}</ymin><xmax>{right}</xmax><ymax>{bottom}</ymax>"
        text += f"<object><name>{NAMES[label]}</name><difficult>0</difficult><bndbox>{box}</bndbox></object>\n"
    return text + "</annotation>\n"


def yolo_text(size, objects):
    width, height = size
    return "".join(
        f"{label} {(left + right) / 2 / width} {(top + bottom) / 2 / height} {(right - left) / width} "
        f"{(bottom - top) / height}\n"
        for label, left, top, right, bottom in objects
    )


def coco_content(scenes):
    images, annotations = [], []
    for image_id, (stem, (size, objects)) in enumerate(scenes.items(), start=10):
        images.append({"id": image_id, "file_name": f"{stem}.png", "width": size[0], "height": size[1]})
        for label, left, top, right, bottom in objects:
            entry = {"id": len(annotations) + 1, "image_id": image_id, "category_id": CATEGORY_IDS[label]}
            annotations.append(entry | {"bbox": [left, top, right - left, bottom - top], "iscrowd": 0, "area": 1})
    categories = [{"id": number, "name": name} for number, name in zip(CATEGORY_IDS, NAMES, strict=True)]
    return {"images": images, "annotations": annotations, "categories": categories}


def write_voc(root):
    for split, scenes in SCENES.items():
        write(root / f"ImageSets/Main/{split}.txt", "".join(f"{stem}\n" for stem in scenes))
        for stem, (size, objects) in scenes.items():
            draw(root / f"JPEGImages/{stem}.png", size, objects)
            write(root / f"Annotations/{stem}.xml", voc_text(stem, size, objects))
    return root


def write_yolo(root, images="images/{}", labels="labels/{}"):
    write(root / "classes.txt", "".join(f"{name}\n" for name in NAMES))
    for split, scenes in SCENES.items():
        for stem, (size, objects) in scenes.items():
            draw(root / images.format(split) / f"{stem}.png", size, objects)
            if objects:
                write(root / labels.format(split) / f"{stem}.txt", yolo_text(size, objects))
    return root


def write_coco(root, images="{}2017", annotations="annotations/instances_{}2017.json"):
    for split, scenes in SCENES.items():
        write(root / annotations.format(split), json.dumps(coco_content(scenes), indent=1))
        for stem, (size, objects) in scenes.items():
            draw(root / images.format(split) / f"{stem}.png", size, objects)
    return root
