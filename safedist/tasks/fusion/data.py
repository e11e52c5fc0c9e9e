"""The loaders of a data set of infrared and visible pairs with boxes."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from safedist.tasks._files import data_root
from safedist.tasks._folders.class_tables import AUTO
from safedist.tasks._folders.inventory import Inventory
from safedist.tasks._folders.names import shared_start
from safedist.tasks._folders.pairing import Sides, describe_pairing
from safedist.tasks._folders.splits import Overlap, SplitRule
from safedist.tasks._images import read_rgb, side_by_side
from safedist.tasks._loaders import Workers
from safedist.tasks._own_transform import Transform
from safedist.tasks.detection.data import DetectionData, Share, Side
from safedist.tasks.detection.layouts import Layout, read_splits, require_labels
from safedist.tasks.detection.predict import draw_labels
from safedist.tasks.detection.records import Reading, Record, Splits, Unlabelled
from safedist.tasks.detection.samples import Augmentation, Pictures
from safedist.tasks.fusion.pairs import CAMERAS, check_aligned, pair_cameras, read_infrared, with_infrared


class _Pairs(Pictures):
    keeps_originals = True

    def __init__(self, infrared: dict[Path, Path]) -> None:
        super().__init__(reduced_decoding=False)
        self.infrared = infrared

    def read(self, record: Record, least_side: int | None = None) -> tuple[Image.Image, np.ndarray]:
        return with_infrared(read_rgb(record.image), self.infrared[record.image]), record.boxes


class FusionData(DetectionData):
    """Visible and infrared images, with labels in any detection layout. Infrared is a fourth channel.

    The arguments are those of `DetectionData` but `reduced_decoding`, and `infrared_files`: a folder or a pattern.
    """

    def __init__(
        self,
        root: str | Path,
        *,
        layout: Layout = "auto",
        train_split: str | None = None,
        val_split: str | None = None,
        val_share: float = 0.2,
        split_seed: int | None = 0,
        size: tuple[Side, Side] = (256, 320),
        zoom: tuple[PositiveFloat, PositiveFloat] = (1.0, 1.0),
        flip: Share = 0.5,
        colour_jitter: NonNegativeFloat = 0.0,
        mosaic: Share = 0.0,
        augment_epochs: NonNegativeInt | None = None,
        transform: Transform | None = None,
        batch_size: PositiveInt = 4,
        val_batch_size: PositiveInt = 8,
        workers: Workers = 0,
        class_file: str | None = AUTO,
        columns: list[str] | None = None,
        image_files: str | None = None,
        infrared_files: str | None = None,
        unlabelled: Unlabelled | None = None,
        overlap: Overlap = "leave_out",
    ) -> None:
        inventory, sides = (
            Inventory(data_root(root).absolute()),
            replace(CAMERAS, patterns=(image_files, infrared_files)),
        )
        rule = SplitRule(train_split, val_split, val_share, split_seed, overlap=overlap)
        splits = self._read(Reading(inventory, rule, class_file, columns, unlabelled=unlabelled), layout, sides)
        augmentation = Augmentation(size, zoom, flip, colour_jitter, mosaic, augment_epochs, transform)
        self._load(splits, inventory.notes, _Pairs(self._infrared), augmentation, batch_size, val_batch_size, workers)

    def _read(self, reading: Reading, layout: Layout, sides: Sides) -> Splits:
        inventory = reading.inventory
        require_labels(reading, layout)
        pairing = pair_cameras(inventory, sides, f"data.root {inventory.root}")
        self._infrared = pairs = pairing.pairs

        def other_stems(visible: Path) -> list[str]:
            """Labels and lists may be named after either image, or after what the two names share."""
            shared = shared_start([visible.stem, pairs[visible].stem])
            return [
                pairs[visible].stem,
                *([shared[:-1]] if shared.endswith(("_", "-", ".", " ")) and not pairing.by_time else []),
            ]

        inventory.keep(list(pairs), other_stems)
        splits = read_splits(reading, layout)
        check_aligned({record.image: pairs[record.image] for record in splits.train + splits.val})
        inventory.notes.layout = f"{describe_pairing(inventory, pairing, sides)}; {inventory.notes.layout}"
        return splits

    def data_summary(self, full: bool) -> dict[str, Any]:
        summary = super().data_summary(full)
        if full:
            records = self._splits.train + self._splits.val
            summary["infrared_spread"] = min(
                int(np.ptp(np.asarray(read_infrared(self._infrared[one.image])))) for one in records
            )
        return summary

    def _draw(self, sample: Record) -> tuple[Path, Image.Image]:
        infrared = draw_labels(read_infrared(self._infrared[sample.image]).convert("RGB"), sample, self.class_names)
        return sample.image, side_by_side(super()._draw(sample)[1], infrared)
