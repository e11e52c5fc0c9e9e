import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from safedist import SafedistError
from safedist.tasks.reid import ReidScores, similarity


def scores_of(embeddings, identities, cameras, is_query, batch_size=4):
    metric = ReidScores()
    columns = [torch.as_tensor(column).split(batch_size) for column in (embeddings, identities, cameras, is_query)]
    for batch in zip(*columns, strict=True):
        metric.update(*batch)
    return {key: float(value) for key, value in metric.compute().items()}


def scores_by_definition(embeddings, identities, cameras, is_query):
    unit = [[value / math.hypot(*row) for value in row] for row in embeddings]
    rows = []
    for q in (i for i, query in enumerate(is_query) if query):
        gallery = [g for g, query in enumerate(is_query) if not query]
        gallery = [g for g in gallery if (identities[g], cameras[g]) != (identities[q], cameras[q])]
        gallery.sort(key=lambda g: 1 - sum(a * b for a, b in zip(unit[q], unit[g], strict=True)))
        places = [place for place, g in enumerate(gallery, start=1) if identities[g] == identities[q]]
        if places:
            average_precision = sum(found / place for found, place in enumerate(places, start=1)) / len(places)
            rows.append([places[0] <= 1, places[0] <= 5, places[0] <= 10, average_precision, len(places) / places[-1]])
    keys = ("rank1", "rank5", "rank10", "map", "minp")
    return {key: sum(row[column] for row in rows) / len(rows) for column, key in enumerate(keys)} if rows else None


def test_scores_worked_out_on_paper():
    # (angle, length, identity, camera, is a query). The first query's matches come 2nd and 4th; the second has none.
    shots = [
        (0, 1, 7, 1, True),
        (0, 1, 8, 1, True),
        (0.1, 1, 7, 1, False),
        (0.2, 0.1, 8, 1, False),
        (0.3, 5, 7, 2, False),
        (0.4, 9, 0, 2, False),
        (0.5, 1, 7, 3, False),
        (0.6, 20, 9, 2, False),
    ]
    embeddings = [[length * math.cos(angle), length * math.sin(angle)] for angle, length, *_ in shots]
    expected = {"rank1": 0, "rank5": 1, "rank10": 1, "map": (1 / 2 + 2 / 4) / 2, "minp": 2 / 4}
    assert scores_of(embeddings, *list(zip(*shots, strict=True))[2:]) == pytest.approx(expected)


@pytest.mark.parametrize("at_once, rows, batch_size", [(1, 1, 4), (1000, 7, 3), (1000, 16, 200), (2**24, 2048, 4)])
def test_random_set_gets_the_scores_of_the_definition_at_any_block_size(monkeypatch, at_once, rows, batch_size):
    monkeypatch.setattr(similarity, "_SIMILARITIES_AT_ONCE", at_once)
    monkeypatch.setattr(similarity, "_GALLERY_ROWS_AT_ONCE", rows)
    torch.manual_seed(0)
    identities = torch.randint(40, (200,))
    embeddings = torch.randn(40, 8).double()[identities] + torch.randn(200, 8)
    data = embeddings, identities, torch.randint(3, (200,)), torch.rand(200) < 0.3
    expected = scores_by_definition(*(column.tolist() for column in data))
    assert scores_of(*data, batch_size) == pytest.approx(expected, abs=1e-12)


def test_similarities_are_equal_to_the_bit_however_the_gallery_was_cut():
    queries, gallery = torch.randn(3003, 96, generator=torch.Generator().manual_seed(0)).split([3, 3000])
    whole, cut = ([row.copy() for row in similarity.similarity_rows(queries, gallery.split(n))] for n in (3000, 11))
    assert np.array_equal(whole, cut)
    np.testing.assert_allclose(cut, queries.double() @ gallery.double().T, atol=1e-4)


# Vectors along the axes give exact cosines, and so many ties.
AXES = st.sampled_from([(1.0, 0.0), (0.0, 2.0), (-4.0, 0.0), (0.0, -1.0)])


@given(st.lists(st.tuples(AXES, st.integers(0, 2), st.integers(0, 2), st.booleans()), min_size=1, max_size=30))
def test_ties_go_to_the_earlier_gallery_image(shots):
    data = list(zip(*shots, strict=True))
    expected = scores_by_definition(*data)
    if expected is None:
        with pytest.raises(SafedistError, match="no query has a gallery image"):
            scores_of(*data)
    else:
        assert scores_of(*data) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_embeddings_are_compared_in_single_precision(dtype):
    embeddings = torch.tensor([[1, 0], [1, 0.002], [1, 0.001]], dtype=dtype)
    assert scores_of(embeddings, [1, 2, 1], [1, 2, 2], [True, False, False])["map"] == 1


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_embeddings_that_are_not_finite_get_no_score(value):
    with pytest.raises(SafedistError, match="not finite"):
        scores_of([[1.0, 0.0], [value, 0.0]], [1, 1], [1, 2], [True, False])
