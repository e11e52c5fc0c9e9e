"""Re-ranking by k-reciprocal neighbours (Zhong et al. 2017), without a matrix of all pairs in memory."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from safedist.tasks.reid.similarity import similarity_rows

_K1, _K2, _LAMBDA = 20, 6, 0.3


class _Encoding(NamedTuple):
    """An image as weights on its neighbours, which sum to one."""

    images: np.ndarray
    weights: np.ndarray


def reranked_rows(queries: Tensor, gallery: Sequence[Tensor]) -> Iterator[np.ndarray]:
    """For each query, minus its re-ranked distance to each gallery image. Embeddings have a length of one."""
    everything = torch.cat([queries, *gallery])
    nearest, farthest = _neighbours(everything)
    own = _encodings(everything.cpu().numpy(), nearest, farthest)
    expanded = [_mean([own[other] for other in row[:_K2]]) for row in nearest]
    holders = _holders(expanded[len(queries) :], len(everything))
    for query, similarity in enumerate(similarity_rows(queries, gallery)):
        shared = np.zeros(len(similarity))
        for image, weight in zip(*expanded[query], strict=True):
            shared[holders[image].images] += np.minimum(holders[image].weights, weight)
        jaccard = 1 - shared / (2 - shared)
        yield -((1 - _LAMBDA) * jaccard + _LAMBDA * (1 - similarity) / farthest[query])


def _neighbours(embeddings: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Each image and its k1 nearest, in order, and its greatest cosine distance, which scales all its others."""
    count = min(_K1 + 1, len(embeddings))
    nearest, farthest = np.empty((len(embeddings), count), np.intp), np.empty(len(embeddings))
    for image, similarity in enumerate(similarity_rows(embeddings, [embeddings])):
        farthest[image] = max(1 - similarity.min(), 1e-12)
        # An image comes first in its own list, also beside a copy of it.
        similarity[image] = np.inf
        near = np.flatnonzero(similarity >= np.partition(similarity, -count)[-count])
        nearest[image] = near[np.argsort(-similarity[near], kind="stable")[:count]]
    return nearest, farthest


def _reciprocal(nearest: np.ndarray, k: int) -> list[set[int]]:
    """For each image, those of its k nearest that have it among their own."""
    lists = nearest[:, : k + 1]
    return [set(row[(lists[row] == image).any(axis=1)].tolist()) for image, row in enumerate(lists)]


def _encodings(embeddings: np.ndarray, nearest: np.ndarray, farthest: np.ndarray) -> list[_Encoding]:
    encodings, closer = [], _reciprocal(nearest, _K1 // 2)
    for image, members in enumerate(_reciprocal(nearest, _K1)):
        # A member brings its own close neighbours along, if more than two thirds of them are members too.
        brought = (closer[member] for member in members if 3 * len(closer[member] & members) > 2 * len(closer[member]))
        images = np.array(sorted(members.union(*brought)))
        weights = np.exp((embeddings[images] @ embeddings[image] - 1) / farthest[image])
        encodings.append(_Encoding(images, weights / weights.sum()))
    return encodings


def _mean(encodings: list[_Encoding]) -> _Encoding:
    images, weights = map(np.concatenate, zip(*encodings, strict=True))
    distinct, places = np.unique(images, return_inverse=True)
    return _Encoding(distinct, np.bincount(places, weights) / len(encodings))


def _holders(gallery: list[_Encoding], count: int) -> list[_Encoding]:
    """The inverted index: for each of `count` images, the gallery images that have it, and its weight in each."""
    images, weights = map(np.concatenate, zip(*gallery, strict=True))
    owners = np.repeat(np.arange(len(gallery)), [len(encoding.images) for encoding in gallery])
    order, ends = np.argsort(images, kind="stable"), np.bincount(images, minlength=count).cumsum()[:-1]
    return list(map(_Encoding, np.split(owners[order], ends), np.split(weights[order], ends)))
