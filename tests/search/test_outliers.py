"""A few huge values change no answer, and send only their own queries down the slow path."""

from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import knn_xp as kx
from knn_xp.search.storage import extremes
from tests.oracles import naive_neighbors

POWERS = {"euclidean": 2, "manhattan": 1, "chebyshev": np.inf}


@pytest.mark.parametrize("metric", POWERS)
@pytest.mark.parametrize(
    ("huge", "dtype"), [(1e12, float), (1e100, float), (3e38, np.float32), (2**62, np.int64)]
)
@pytest.mark.parametrize("batch", [(), (2,)])
def test_search_matches_the_definition(be, metric, huge, dtype, batch):
    rng = np.random.default_rng(0)
    X = (9 * rng.normal(size=(*batch, 200, 3))).astype(dtype)
    X[..., 1:9, 0] = huge
    X[..., 9:12, 1] = -huge
    X[..., 12, 0] = huge // 2
    X[..., 20:40, 2] = (huge ** rng.random((*batch, 20))).astype(
        dtype
    )  # on both sides of the limit
    distances, indices = kx.neighbors(be.array(X), k=5, metric=metric, engine=be.engine)
    for member in np.ndindex(batch):
        sums, expected = naive_neighbors(X[member], None, 5, POWERS[metric])
        assert_array_equal(be.host(indices)[member], expected)
        roots = np.sqrt(sums) if metric == "euclidean" else sums
        with np.errstate(over="ignore"):
            assert_allclose(
                be.host(distances)[member], roots.astype(be.host(distances).dtype), 1e-6
            )


@pytest.mark.parametrize(("huge", "unit", "count"), [(1e200, 1, 1), (1, 1e-250, 1), (1e308, 1, 30)])
def test_only_the_huge_rows_are_searched_again(be, huge, unit, count, monkeypatch):
    recompute_neighbors = extremes.recompute_neighbors
    recomputed_counts = []

    def record_call(X, queries, *rest):
        recomputed_counts.append(queries.shape[1])
        return recompute_neighbors(X, queries, *rest)

    monkeypatch.setattr(extremes, "recompute_neighbors", record_call)
    X = unit * np.random.default_rng(0).normal(size=(300, 2))
    X[:count, 0] = huge
    indices = be.host(kx.neighbors(be.array(X), k=3, engine=be.engine)[1])
    assert sum(recomputed_counts) <= 1
    for row in (2, 29, 30, 299):
        sums = [
            sum((Fraction(a) - Fraction(b)) ** 2 for a, b in zip(x, X[row], strict=True)) for x in X
        ]
        assert indices[row].tolist() == sorted(range(300), key=sums.__getitem__)[1:4]
