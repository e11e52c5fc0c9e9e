"""Re-ranking, against the paper's equations on whole matrices."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from safedist.tasks.reid import ReidScores
from safedist.tasks.reid.reranking import reranked_rows


def papers_distances(features, queries):
    squared = torch.cdist(features, features).square().numpy()
    distances = squared / squared.max(axis=1, keepdims=True)
    places = distances.argsort(axis=1).argsort(axis=1)
    wide, narrow = ((places <= k) & (k >= places.T) for k in (20, 10))
    joins = wide & (wide.astype(int) @ narrow.T > 2 / 3 * narrow.sum(axis=1))
    encoded = np.exp(-distances) * (wide | (joins.astype(int) @ narrow > 0))
    encoded = (places < 6) @ (encoded / encoded.sum(axis=1, keepdims=True)) / min(6, len(features))
    pairs = encoded[:queries, None], encoded[queries:]
    jaccard = 1 - np.minimum(*pairs).sum(axis=2) / np.maximum(*pairs).sum(axis=2)
    return 0.7 * jaccard + 0.3 * distances[:queries, queries:]


def clusters(count):
    generator, identities = torch.Generator().manual_seed(0), torch.arange(count) % 12
    centres, noise = (torch.randn(rows, 8, generator=generator, dtype=torch.float64) for rows in (12, count))
    return F.normalize(centres[identities] + 0.6 * noise), identities


@pytest.mark.parametrize(("count", "queries"), [(150, 30), (15, 4), (3, 1)])
def test_distances_are_the_papers(count, queries):
    features, _ = clusters(count)
    rows = reranked_rows(features[:queries], features[queries:].tensor_split(3))
    np.testing.assert_allclose(-np.stack(list(rows)), papers_distances(features, queries), atol=1e-12)


def test_reranked_scores_come_beside_the_plain_ones():
    (features, identities), places = clusters(150), torch.arange(150)
    plain, both = (ReidScores(rerank=rerank)(features, identities, places, places < 30) for rerank in (False, True))
    is_match = (identities[:30].numpy() == identities[30:].numpy()[papers_distances(features, 30).argsort(axis=1)].T).T
    precisions = is_match * is_match.cumsum(axis=1) / np.arange(1, 121)
    assert both["reranked/map"].item() == pytest.approx((precisions.sum(axis=1) / is_match.sum(axis=1)).mean())
    assert both["reranked/map"] != both["map"] == plain["map"]
    assert both.keys() == {*plain, *(f"reranked/{key}" for key in plain)}
