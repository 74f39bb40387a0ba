"""The estimate of the intrinsic dimension, on rows whose dimension is known."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import knn_xp as kx
from knn_xp.search.algorithms.dimension import estimate_dimension
from tests.oracles import naive_neighbors


@pytest.mark.parametrize("offset", [0, 1e9])
@pytest.mark.parametrize("dimension", [1, 3, 8])
def test_a_subspace_has_its_own_dimension(dimension, offset):
    rng = np.random.default_rng(dimension)
    X = offset + rng.normal(size=(3000, dimension)) @ rng.normal(size=(dimension, 20))
    assert dimension - 1 <= estimate_dimension(X) <= dimension + 2


@pytest.mark.parametrize("value", [0.0, 1e-200, 1e120])
def test_equal_rows_have_the_full_dimension(value):
    assert estimate_dimension(np.full((3000, 7), value)) == 7


def test_one_dominant_column_selects_the_tree():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_000, 16))
    X[:, 0] *= 1e5
    index = kx.Index(X, engine="tuned")
    _, indices = index.query(X[:3000], 5)
    assert list(index._storage.dispatcher.searchers) == ["cpu tree"]
    assert_array_equal(indices[:3], naive_neighbors(X, X[:3], 5)[1])
