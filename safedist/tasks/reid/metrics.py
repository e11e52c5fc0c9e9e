"""Exact CMC, mAP and mINP."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from safedist import SafedistError
from safedist.tasks._precision import at_least_float32
from safedist.tasks.reid.reranking import reranked_rows
from safedist.tasks.reid.similarity import similarity_rows

RANKS = (1, 5, 10)


def scored_matches(
    similarity: np.ndarray, identities: np.ndarray, cameras: np.ndarray, identity: int, camera: int
) -> np.ndarray:
    """The places of a query's matches in the gallery. Those from its own camera get a similarity of minus infinity."""
    own = np.flatnonzero(identities == identity)
    left_out = cameras[own] == camera
    similarity[own[left_out]] = -np.inf
    return own[~left_out]


def match_ranks(similarity: np.ndarray, matches: np.ndarray) -> np.ndarray:
    """The places of the matches, from 1 and in rising order. Ties go to the earlier gallery image.

    Nothing behind the last match counts, and sorting values is several times faster than sorting their indices.
    """
    values = similarity[matches]
    ordered = np.sort(similarity.compress(similarity >= values.min()))
    below, up_to = ordered.searchsorted(values, "left"), ordered.searchsorted(values, "right")
    ranks = len(ordered) - up_to + 1
    for tied in np.flatnonzero(up_to - below > 1):
        ranks[tied] += np.count_nonzero(similarity[: matches[tied]] == values[tied])
    return np.sort(ranks)


class ReidScores(Metric):
    """`rank1`, `rank5`, `rank10`, `map` and `minp` by cosine distance.

    Gallery images of a query's own identity and camera are left out, and a query without a match is skipped. With
    `rerank`, the same scores after re-ranking come under `reranked/`.
    """

    bare_keys = True
    full_state_update = False
    higher_is_better = True
    queries: list[Tensor]
    gallery: list[Tensor]
    query_labels: list[Tensor]
    gallery_labels: list[Tensor]

    def __init__(self, rerank: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rerank = rerank
        for name in ("queries", "gallery", "query_labels", "gallery_labels"):
            self.add_state(name, [], dist_reduce_fx="cat")

    def update(self, embeddings: Tensor, identities: Tensor, cameras: Tensor, is_query: Tensor) -> None:
        embeddings, labels = at_least_float32(embeddings.detach()), torch.stack([identities, cameras], dim=1)
        # In place: copies that are freed between those that are kept leave holes that the allocator cannot fill.
        for state, rows in ((self.queries, embeddings[is_query]), (self.gallery, embeddings[~is_query])):
            state.append(F.normalize(rows, out=rows))
        self.query_labels.append(labels[is_query])
        self.gallery_labels.append(labels[~is_query])

    def compute(self) -> dict[str, Tensor]:
        scores = self._scores(similarity_rows)
        reranked = self._scores(reranked_rows) if self.rerank else {}
        return scores | {f"reranked/{key}": score for key, score in reranked.items()}

    def _scores(self, rows: Callable[..., Iterator[np.ndarray]]) -> dict[str, Tensor]:
        scored = []
        for ranks in self._ranks(rows):
            precisions = np.arange(1, len(ranks) + 1) / ranks
            scored.append((ranks[0], precisions.mean(), precisions[-1]))
        if not scored:
            raise SafedistError("no query has a gallery image of its identity from another camera. Check the labels.")
        first, average_precision, last_precision = torch.tensor(scored, dtype=torch.float64).T
        cmc = {f"rank{k}": (first <= k).double().mean() for k in RANKS}
        return {**cmc, "map": average_precision.mean(), "minp": last_precision.mean()}

    def _ranks(self, rows: Callable[..., Iterator[np.ndarray]]) -> Iterator[np.ndarray]:
        """The places of the matches, for each query that has one."""
        # torchmetrics' own sync, outside a SafeTrainer, leaves a tensor in the list's place.
        gallery = [self.gallery] if isinstance(self.gallery, Tensor) else self.gallery
        queries = dim_zero_cat(self.queries)
        if not torch.stack([piece.sum() for piece in (queries, *gallery)]).isfinite().all():
            raise SafedistError("the model gives embeddings that are not finite. Lower the learning rate, or use bf16.")
        if not any(map(len, gallery)):
            return
        identities, cameras = dim_zero_cat(self.gallery_labels).T.contiguous().cpu().numpy()
        labels = dim_zero_cat(self.query_labels).tolist()
        for similarity, (identity, camera) in zip(rows(queries, gallery), labels, strict=True):
            if len(matches := scored_matches(similarity, identities, cameras, identity, camera)):
                yield match_ranks(similarity, matches)
