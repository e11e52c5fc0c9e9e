"""The files that `predict` writes for a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image
from torch import Tensor

from safedist import SafedistError
from safedist.tasks._folders.outputs import own_outputs, save_picture

Result = dict[str, Tensor]


class Item(NamedTuple):
    """An image file, or a frame of a video. The names of its outputs start with `stem`."""

    path: Path
    stem: str
    frame: int | None = None

    @property
    def name(self) -> str:
        return self.stem if self.frame is None else f"{self.stem}/{self.frame:06}"


class Writer(ABC):
    """The drawing is saved as `STEM-DRAWING.jpg`, or as a frame of `STEM-DRAWING.mp4`."""

    drawing: str

    def __init__(self, out: Path) -> None:
        self.out = out

    def prepare(self, items: list[Item], results: list[Result]) -> list[Result]:
        """Adds what is cheaper to work out for a whole batch."""
        return results

    @abstractmethod
    def write(self, item: Item, picture: Any, result: Result) -> tuple[Image.Image, Any]:
        """Saves the item's own files, in any process. Gives its drawing, and its entry in the shared files."""

    @contextmanager
    def shared_files(self) -> Iterator[Callable[[Item, Any], None]]:
        """Gives the function that adds each item's entry, in order and in one process."""
        yield lambda item, entry: None

    def _save(self, picture: Image.Image, item: Item, kind: str) -> None:
        path = self.out / f"{item.name}-{kind}.png"
        path.parent.mkdir(exist_ok=True)
        # Sets name their own maps in this way too.
        if path.exists() and path.parent.samefile(item.path.parent) and not own_outputs([path]):
            raise SafedistError(f"{path} lies beside its image, and may be its truth. Give another --out.")
        save_picture(picture, path)
