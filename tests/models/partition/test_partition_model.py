"""`Partition` against SciPy, and on grids with very many cells."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import binned_statistic_dd

import knn_xp as kx
from tests.models.smoother_helpers import draw_sample, predict


@pytest.mark.parametrize("p", [1, 3])
def test_partition(be, p):
    X, y, queries = draw_sample(60, p)
    model = kx.Partition([1, 3, 20])
    for bins, actual in zip(model.bins, predict(be, model, X, y, queries), strict=True):
        means, edges, _ = binned_statistic_dd(X, y, bins=bins)
        cell = tuple(np.digitize(q, e[1:-1]) for q, e in zip(queries.T, edges, strict=True))
        assert_allclose(actual, np.nan_to_num(means[cell], nan=y.mean()))


def test_partition_with_more_cells_than_integers(be):
    X, y, queries = draw_sample(20, 70)
    actual = predict(be, kx.Partition(1000), X, y, np.r_[X, queries])
    assert_allclose(actual[0], np.r_[y, [y.mean()] * 9])


@pytest.mark.parametrize("bins", [3, 1023, 1024])
def test_partition_distinguishes_cells_that_differ_in_one_of_many_features(be, bins):
    X = np.tile(1 - np.eye(70), (2, 1))
    actual = predict(be, kx.Partition(bins), X, np.arange(140.0), np.r_[X[:70], np.ones((1, 70))])
    assert_allclose(actual[0], np.r_[np.arange(70) + 35, 69.5])


def test_partition_keeps_an_outlier_in_its_cell(be):
    actual = predict(be, kx.Partition(2), [[0, 7], [1, 7], [2, 7]], [1e30, 1, 2], [[1, 0], [9, 9]])
    assert actual.tolist() == [[1.5, 1.5]]


@pytest.mark.parametrize(("scale", "shift"), [(0.01, 0), (1e150, 0), (0.1, 2000)])
def test_units_do_not_move_a_row_on_an_edge_to_another_cell(scale, shift):
    x, model = np.arange(101.0), kx.Partition([10, 50, 100])
    moved = scale * x + shift
    assert_allclose(model.predict(moved, x, moved), model.predict(x, x, x))
