"""Writing embeddings, and each input's nearest matches as a table and a picture."""

import csv
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from safedist import SafedistError
from safedist.tasks._answers.writer import Item, Result, Writer
from safedist.tasks.reid.pictures import draw_row

MATCHES = 10


class Gallery(NamedTuple):
    """`identities` has those that are known, by the resolved path."""

    paths: list[Path]
    identities: dict[Path, int]


def gallery_of(loader: Any) -> Gallery:
    cure = "Give data.root a set with a gallery, or add trainer.match_inputs=true to match the inputs with each other."
    try:
        val_set: Any = getattr(loader, "dataset", None)
    except SafedistError as error:
        raise SafedistError(f"the run's gallery cannot be read: {error}\n{cure}") from None
    if not hasattr(val_set, "shots"):
        raise SafedistError(f"the run's data has no gallery to search. {cure}")
    identities = {shot.path.resolve(): shot.identity for shot in val_set.shots}
    return Gallery([shot.path for shot in val_set.shots[val_set.num_queries :]], identities)


class MatchWriter(Writer):
    drawing = "matches"

    def __init__(self, out: Path, gallery: Gallery, embeddings: Sequence[np.ndarray], size: Sequence[int]) -> None:
        super().__init__(out)
        self._gallery, self._size = gallery, size
        self._embeddings = torch.from_numpy(np.stack(embeddings)) if embeddings else None
        self._places = {path.resolve(): place for place, path in enumerate(gallery.paths)}

    def prepare(self, items: list[Item], results: list[Result]) -> list[Result]:
        queries = torch.stack([result["embedding"] for result in results])
        with torch.autocast("cpu", enabled=False):
            rows = queries[:, :0] if self._embeddings is None else queries @ self._embeddings.T
        return [result | self._nearest(item, row) for item, result, row in zip(items, results, rows, strict=True)]

    def _nearest(self, item: Item, similarities: Tensor) -> Result:
        order = similarities.argsort(descending=True, stable=True)
        nearest = order[order != self._places.get(item.path.resolve(), -1)][:MATCHES]
        return {"nearest": nearest, "similarities": similarities[nearest]}

    def write(self, item: Item, picture: Image.Image, result: Result) -> tuple[Image.Image, Any]:
        paths, identities = self._gallery
        places, similarities = result["nearest"].tolist(), result["similarities"].tolist()
        matches = [(paths[place], similarity) for place, similarity in zip(places, similarities, strict=True)]
        identity = identities.get(item.path.resolve())
        tiles = [(path, f"{value:.2f}", _colour(identity, identities.get(path.resolve()))) for path, value in matches]
        return draw_row([(picture, "query", "black"), *tiles], self._size), (result["embedding"].numpy(), matches)

    @contextmanager
    def shared_files(self) -> Iterator[Callable[[Item, Any], None]]:
        embeddings: dict[str, np.ndarray] = {}
        with open(self.out / "matches.csv", "w", encoding="utf-8", errors="surrogateescape", newline="") as file:
            table = csv.writer(file)
            table.writerow(["query", "rank", "match", "similarity"])

            def add(item: Item, entry: Any) -> None:
                embedding, matches = entry
                if item.frame is None:
                    embeddings[str(item.path)] = embedding
                else:
                    _append_row(self.out / f"{item.stem}-embeddings.npy", item.frame, embedding)
                query = _as_text(item.path) + ("" if item.frame is None else f"#{item.frame}")
                for rank, (match, similarity) in enumerate(matches, start=1):
                    table.writerow([query, rank, _as_text(match), f"{similarity:.6f}"])

            yield add
        if embeddings:
            np.savez(self.out / "embeddings.npz", paths=list(embeddings), embeddings=np.stack([*embeddings.values()]))


def _append_row(path: Path, number: int, row: np.ndarray) -> None:
    """NumPy leaves room in a file's header for the number of rows to grow."""
    header = np.lib.format.header_data_from_array_1_0(row) | {"shape": (number + 1, len(row))}
    with path.open("r+b" if number else "wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        file.seek(0, 2)
        file.write(row.tobytes())


def _as_text(path: Path) -> str:
    """A spreadsheet would run a name such as `=1+1.jpg`. With `./` before it, it is text and names the same file."""
    return f"./{path}" if str(path).lstrip().startswith(("=", "+", "-", "@")) else str(path)


def _colour(query_identity: int | None, match_identity: int | None) -> str:
    if query_identity is None:
        return "gray"
    return "green" if match_identity == query_identity else "red"
