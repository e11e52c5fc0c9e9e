"""Writing embeddings, and each input's nearest matches as a table and a picture."""

import csv
from pathlib import Path

import numpy as np
from torch import Tensor

from safedist.tasks._files import output_stems
from safedist.tasks.reid.data import Shots
from safedist.tasks.reid.pictures import draw_row
from safedist.tasks.reid.similarity import similarity_rows

MATCHES = 10


def gallery_of(val_set: Shots) -> list[Path]:
    return [shot.path for shot in val_set.shots[val_set.num_queries :]]


def write_matches(
    inputs: list[Path],
    val_set: Shots | None,
    embeddings: Tensor,
    gallery_embeddings: Tensor,
    size: tuple[int, int],
    out: Path,
) -> None:
    """Searches the gallery of `val_set` for each input, or, without one, the other inputs."""
    np.savez(out / "embeddings.npz", paths=[str(path) for path in inputs], embeddings=embeddings.cpu().numpy())

    gallery = gallery_of(val_set) if val_set else inputs
    identities = {shot.path.resolve(): shot.identity for shot in val_set.shots} if val_set else {}
    places = {path.resolve(): place for place, path in enumerate(gallery)}
    rows = similarity_rows(embeddings, [gallery_embeddings])
    with open(out / "matches.csv", "w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        table = csv.writer(file)
        table.writerow(["query", "rank", "match", "similarity"])
        for query, stem, similarity in zip(inputs, output_stems(inputs), rows, strict=True):
            order = np.argsort(-similarity, kind="stable")
            nearest = order[order != places.get(query.resolve(), -1)][:MATCHES]
            identity = identities.get(query.resolve())
            tiles = [(query, "query", "black")]
            for rank, place in enumerate(nearest, start=1):
                match = gallery[place]
                table.writerow([_as_text(query), rank, _as_text(match), f"{similarity[place]:.6f}"])
                tiles.append((match, f"{similarity[place]:.2f}", _colour(identity, identities.get(match.resolve()))))
            draw_row(tiles, size).save(out / f"{stem}-matches.jpg", quality=90)


def _as_text(path: Path) -> str:
    """A spreadsheet would run a name such as `=1+1.jpg`. With `./` before it, it is text and names the same file."""
    return f"./{path}" if str(path).lstrip().startswith(("=", "+", "-", "@")) else str(path)


def _colour(query_identity: int | None, match_identity: int | None) -> str:
    if query_identity is None:
        return "gray"
    return "green" if match_identity == query_identity else "red"
