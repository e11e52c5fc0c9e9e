"""Each query's scores, the CMC curve, and the queries that failed."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from safedist.tasks._answers.analysis import Sample, samples_of, worst
from safedist.tasks._precision import at_least_float32
from safedist.tasks.reid.metrics import RANKS, match_ranks, scored_matches
from safedist.tasks.reid.pictures import draw_row
from safedist.tasks.reid.similarity import similarity_rows

_KEYS = (*(f"rank{k}" for k in RANKS), "map", "minp", "first_match")
_NEAREST, _LONGEST_CURVE = 7, 50


def score_samples(embeddings: Tensor, batch: dict[str, Tensor]) -> list[Sample]:
    """A query's scores need the whole gallery, so this only keeps what they are made from."""
    rows = F.normalize(at_least_float32(embeddings)).cpu().numpy()
    labels = zip(*(batch[key].tolist() for key in ("identity", "camera", "is_query")), strict=True)
    return [{"_embedding": row, "_labels": own} for row, own in zip(rows, labels, strict=True)]


def analyse(samples: list[Sample], dataset: Any, size: Sequence[int]) -> dict[str, Any]:
    identities, cameras, is_query = np.array([sample["_labels"] for sample in samples]).T
    queries, gallery = np.flatnonzero(is_query), np.flatnonzero(is_query == 0)
    ours, theirs = (
        torch.from_numpy(np.stack([samples[one]["_embedding"] for one in own])) for own in (queries, gallery)
    )
    labels, rows = (identities[gallery], cameras[gallery]), []
    for query, similarity in zip(queries, similarity_rows(ours, [theirs]), strict=True):
        row: Sample = {"sample": samples[query]["sample"]} | dict.fromkeys(_KEYS, math.nan) | {"nearest": None}
        if len(matches := scored_matches(similarity, *labels, identities[query], cameras[query])):
            ranks, nearest = match_ranks(similarity, matches), _nearest(similarity)
            precisions = np.arange(1, len(ranks) + 1) / ranks
            scores = *(float(ranks[0] <= k) for k in RANKS), precisions.mean(), precisions[-1], int(ranks[0])
            row |= dict(zip(_KEYS, scores, strict=True)) | {"nearest": samples[gallery[nearest[0]]]["sample"]}
            row["_shown"] = query, gallery[nearest], gallery[matches[similarity[matches].argmax()]]
        rows.append(row)

    firsts = np.array([row["first_match"] for row in rows if "_shown" in row])
    ks = np.arange(1, min(len(gallery), _LONGEST_CURVE) + 1)
    failed = [row for row in rows if row["first_match"] > 1]
    shown = [failed[place] for place in worst(failed, "first_match", higher_is_better=False)]
    shots = samples_of(dataset)
    title = f"Failed queries ({len(failed):,} of {len(firsts):,}): each with its nearest images, and its first match"
    return {
        "samples": [{key: value for key, value in row.items() if key != "_shown"} for row in rows],
        "pictures": {title: [_draw(row, shots, identities, size) for row in shown if shots]},
        "curves": {
            "CMC": {
                "x": "rank",
                "y": "share of queries with a match",
                "lines": {"CMC": (ks, (firsts[:, None] <= ks).mean(axis=0))},
            }
        },
    }


def _nearest(similarity: np.ndarray) -> np.ndarray:
    """Ties go to the earlier gallery image, as in the scores."""
    count = min(_NEAREST, len(similarity))
    near = np.flatnonzero((similarity >= np.partition(similarity, -count)[-count]) & (similarity > -np.inf))
    return near[np.argsort(-similarity[near], kind="stable")][:count]


def _draw(row: Sample, shots: Sequence[Any], identities: np.ndarray, size: Sequence[int]) -> tuple[str, Image.Image]:
    query, nearest, match = row["_shown"]
    ranked = list(enumerate(nearest, start=1)) + [(row["first_match"], match)] * (match not in nearest)
    tiles = [
        (shots[place].path, f"rank {rank}", "green" if identities[place] == identities[query] else "red")
        for rank, place in ranked
    ]
    caption = f"{row['sample']}: first match at rank {row['first_match']}"
    return caption, draw_row([(shots[query].path, "query", "black"), *tiles], size)
