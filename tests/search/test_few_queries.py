"""A call with few queries skips work, and must give the same results and errors."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import knn_xp as kx
from tests.oracles import KINDS, awkward_rows, naive_neighbors


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", KINDS[::2])
def test_threads_share_a_built_tree(kind):
    rng = np.random.default_rng(KINDS.index(kind))
    p = int(rng.choice([2, 3, 6, 20]))
    X = awkward_rows(kind, rng, 20_000, p)
    queries = awkward_rows(kind, rng, 24, p)
    index = kx.Index(X, engine="tuned")
    expected = naive_neighbors(X, queries, 40)
    index.query(X[:3000], 1)

    def run_query(call):
        selection = slice(call % 24, call % 24 + 1 + 6 * (call % 7 == 0))
        k = [1, 5, 40][call // 50 % 3]
        distances, indices = index.query(queries[selection], k)
        assert_array_equal(indices, expected[1][selection, :k])
        assert_array_equal(distances, np.sqrt(expected[0][selection, :k]))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run_query, range(300)))


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "mahalanobis"])
@pytest.mark.parametrize("scale", [1e-300, 1e-30, 1, 1e30, 1e300])
def test_types_and_extreme_values_match_a_batch_of_one(metric, scale):
    rng = np.random.default_rng(0)
    narrow_dtype = np.float32 if 1e-38 < scale < 1e38 else np.float64
    X, queries = (scale * rng.normal(size=(n, 3)) for n in (300, 2))
    for rows in (X, X.astype(narrow_dtype)):
        index = kx.Index(rows, metric=metric)
        for query_rows in (
            queries,
            queries.astype(narrow_dtype),
            queries.tolist(),
            np.ones((1, 3)),
        ):
            for actual_part, expected_part in zip(
                index.query(query_rows, 4), index.query([query_rows], 4), strict=True
            ):
                assert_array_equal(actual_part, expected_part[0], strict=True)


@pytest.mark.parametrize(
    ("query", "k", "message"),
    [
        (np.array([[1.0, np.nan]]), 1, "NaN at row 0, column 1"),
        (np.float32([[-np.inf, 1]]), 1, "infinity"),
        (np.ones((1, 3)), 1, "has 3 columns"),
        ([1.0, 2.0], 1, r"pass \[row\]"),
        (np.ma.masked_equal([[1.0, 2.0]], 2), 1, "masked"),
        (np.ones((1, 2)), 4, "k=4 exceeds"),
        (np.ones((1, 2)), 0, "k=0 must be"),
        (np.ones((1, 2)), True, "k=True must be"),
    ],
)
def test_bad_queries_are_still_explained(query, k, message):
    with pytest.raises(ValueError, match=message):
        kx.Index(np.eye(3, 2)).query(query, k)


def test_a_tiny_query_is_not_taken_for_a_copy_of_a_row():
    index = kx.Index(np.arange(50.0)[:, None] * [1, 0])
    assert index.query(np.array([[0, 1e-200]]))[0].tolist() == [[1e-200]]
    assert index.within(np.array([[0, 1e-200], [0, 0]]), 0)[2].tolist() == [0, 0, 1]
