"""Writing detections as COCO results and as pictures."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from safedist.tasks._palette import class_colour
from safedist.tasks.detection.heads import Boxes
from safedist.tasks.detection.records import Record


def coco_results(
    path: Path, stem: str, found: Boxes, class_names: Sequence[str], category_ids: Sequence[int]
) -> list[dict[str, Any]]:
    return [
        {
            # COCO's own images are named after their ids.
            "image_id": int(stem) if stem.isdecimal() else stem,
            "file_name": str(path),
            "category_id": category_ids[label],
            "category_name": class_names[label],
            "bbox": [left, top, right - left, bottom - top],
            "score": score,
        }
        for (left, top, right, bottom), label, score in _rows(found)
    ]


def write_results(results: list[dict[str, Any]], out: Path) -> None:
    (out / "detections.json").write_text(json.dumps(results), encoding="utf-8")


def draw_boxes(image: Image.Image, found: Boxes, class_names: Sequence[str], threshold: float) -> Image.Image:
    # The surest are drawn last, on top.
    confident = sorted((row for row in _rows(found) if row[2] >= threshold), key=lambda row: row[2])
    return _draw(image, [(box, label, f"{class_names[label]} {score:.2f}") for box, label, score in confident])


def _rows(found: Boxes) -> list[tuple[list[float], int, float]]:
    return list(zip(found["boxes"].tolist(), found["labels"].tolist(), found["scores"].tolist(), strict=True))


def draw_labels(image: Image.Image, record: Record, class_names: Sequence[str]) -> Image.Image:
    rows = zip(record.boxes.tolist(), record.labels.tolist(), record.crowds, strict=True)
    return _draw(image, [(box, label, class_names[label] + " (crowd)" * int(crowd)) for box, label, crowd in rows])


def _draw(image: Image.Image, rows: list[tuple[list[float], int, str]]) -> Image.Image:
    picture = image.copy()
    pen = ImageDraw.Draw(picture)
    text_size = max(max(picture.size) // 50, 10)
    font = ImageFont.load_default(text_size)
    for box, label, _ in rows:
        pen.rectangle(box, outline=class_colour(label), width=max(text_size // 6, 1))
    # Captions go over all the boxes.
    for box, label, caption in rows:
        colour = class_colour(label)
        width, height = pen.textlength(caption, font) + 4, text_size + 3
        left, top = max(min(box[0], picture.width - width), 0), max(box[1] - height, 0)
        pen.rectangle((left, top, left + width, top + height), fill=colour)
        is_light = 0.3 * colour[0] + 0.59 * colour[1] + 0.11 * colour[2] > 140
        pen.text((left + 2, top), caption, fill="black" if is_light else "white", font=font)
    return picture
