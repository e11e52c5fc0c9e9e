"""The loaders of a data set of infrared and visible pairs with boxes."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor

from safedist.tasks._files import list_files
from safedist.tasks.detection.canvas import Placement
from safedist.tasks.detection.data import DetectionData, LabelledImages
from safedist.tasks.detection.inventory import Inventory
from safedist.tasks.detection.layouts import Layout, read_splits
from safedist.tasks.detection.records import Record, Splits
from safedist.tasks.detection.splitting import SplitRule
from safedist.tasks.fusion.pairs import find_pairs, with_infrared


class _LabelledPairs(LabelledImages):
    def __init__(self, infrared: dict[Path, Path], *args: Any) -> None:
        super().__init__(*args)
        self.infrared = infrared

    def pixels(self, record: Record, image: Image.Image, placement: Placement) -> dict[str, Tensor]:
        pair = with_infrared(image, self.infrared[record.image])
        return {"images": placement.image(pair)} | ({} if self.training else {"originals": pil_to_tensor(pair)})


class FusionData(DetectionData):
    """Folders of visible and infrared images, with labels in any detection layout. Infrared is a fourth channel."""

    def _read(self, root: Path, layout: Layout, rule: SplitRule) -> tuple[Splits, Callable[..., LabelledImages]]:
        root = root.absolute()
        pairs = find_pairs(list_files(root, recursive=True), f"data.root {root}")
        return read_splits(Inventory(root, pairs.__contains__), layout, rule), partial(_LabelledPairs, pairs)
