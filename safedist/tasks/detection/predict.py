"""Writing detections as COCO results and as pictures."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from safedist.tasks._answers.writer import Item, Result, Writer
from safedist.tasks._palette import class_colour
from safedist.tasks.detection.records import Record

Caption = tuple[list[float], int, str]


class DetectionWriter(Writer):
    drawing = "boxes"

    def __init__(self, out: Path, class_names: Sequence[str], category_ids: Sequence[int], threshold: float) -> None:
        super().__init__(out)
        self._class_names, self._category_ids, self._threshold = class_names, category_ids, threshold

    def write(self, item: Item, picture: Any, result: Result) -> tuple[Image.Image, list[dict[str, Any]]]:
        # COCO's own images are named after their ids.
        image = {"image_id": int(item.name) if item.name.isdecimal() else item.name, "file_name": str(item.path)}
        image |= {} if item.frame is None else {"frame": item.frame}
        entries = [
            image
            | {
                "category_id": self._category_ids[label],
                "category_name": self._class_names[label],
                "bbox": [left, top, right - left, bottom - top],
                "score": score,
            }
            for (left, top, right, bottom), label, score in _rows(result)
        ]
        return draw_boxes(picture, result, self._class_names, self._threshold), entries

    @contextmanager
    def shared_files(self) -> Iterator[Callable[[Item, Any], None]]:
        with open(self.out / "detections.json", "w", encoding="utf-8") as file:
            separator = ""

            def add(item: Item, entries: list[dict[str, Any]]) -> None:
                nonlocal separator
                for entry in entries:
                    file.write(separator + json.dumps(entry))
                    separator = ", "

            file.write("[")
            yield add
            # After an error the list stays open, so that it cannot be taken for a whole one.
            file.write("]")


def draw_boxes(image: Image.Image, found: Result, class_names: Sequence[str], threshold: float) -> Image.Image:
    # The surest are drawn last, on top.
    confident = sorted((row for row in _rows(found) if row[2] >= threshold), key=lambda row: row[2])
    return draw_captioned(image, [(box, label, f"{class_names[label]} {score:.2f}") for box, label, score in confident])


def _rows(found: Result) -> list[tuple[list[float], int, float]]:
    return list(zip(found["boxes"].tolist(), found["labels"].tolist(), found["scores"].tolist(), strict=True))


def draw_labels(image: Image.Image, record: Record, class_names: Sequence[str]) -> Image.Image:
    kinds = [
        " (difficult)" if hard else " (crowd)" * int(crowd)
        for crowd, hard in zip(record.crowds, record.difficult, strict=True)
    ]
    rows = zip(record.boxes.tolist(), record.labels.tolist(), kinds, strict=True)
    return draw_captioned(image, [(box, label, class_names[label] + kind) for box, label, kind in rows])


def draw_captioned(image: Image.Image, rows: list[Caption]) -> Image.Image:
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
