"""Many queries on discrete rows: the probes, and the kernel that shares ties for every k."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import knn_xp as kx
from knn_xp.models.knn.ties.entries import DistinctRows
from knn_xp.search.storage import DenseStorage
from tests.models.naive_knn import naive_knn

KS = [9, 1, 2, 30, 3, 17, 18]
QUERY_COUNT = 300
CHECKED = slice(None, None, 23)
# Columns and levels: long ties, rows with many duplicates, and short ties.
GRIDS = [(7, 2), (2, 3), (2, 25)]


def make_grid_data(p, level_count, n=300):
    generator = np.random.default_rng(p * level_count)
    rows = generator.integers(level_count, size=(n + QUERY_COUNT, p)).astype(float)
    return rows[:n], generator.normal(size=n).round(1), rows[n:]


@pytest.mark.parametrize("engine", ["portable", "tuned"])
@pytest.mark.parametrize("statistic", ["mean", "median"])
@pytest.mark.parametrize("weights", ["uniform", "distance", "sample"])
@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_predictions_match_the_definition(grid, weights, statistic, engine):
    X, y, queries = make_grid_data(*grid)
    y = np.stack([y, y[::-1]], axis=1)
    sample_weight = None
    if weights == "sample":
        weights = "uniform"
        sample_weight = np.random.default_rng(0).integers(1, 4, len(X)) / 3
    model = kx.KNN(KS, weights=weights, statistic=statistic)
    actual = model.predict(X, y, queries, sample_weight=sample_weight, engine=engine)
    options = {"weights": weights, "ties": "share", "rows": sample_weight}
    expected = naive_knn(X, y[:, 1], queries[CHECKED], KS, statistic, **options)
    assert_allclose(actual[:, CHECKED, 1], expected, atol=1e-12)


@pytest.mark.parametrize("statistic", ["mean", "median"])
@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_leave_one_out_matches_the_definition(grid, statistic):
    X, y, _ = make_grid_data(*grid, n=260)
    model = kx.KNN([20, 3], statistic=statistic)
    result = kx.cross_validate(X, y, model, cv="loo", engine="tuned")
    predictions = [
        naive_knn(np.delete(X, i, 0), np.delete(y, i), X[[i]], model.k, statistic, ties="share")
        for i in range(len(X))
    ]
    assert list(result.plans.values()) == ["knn.leave_one_out.distinct_rows"]
    assert_allclose(result.table().error, np.mean((np.hstack(predictions) - y) ** 2, axis=1))


def test_the_votes_of_a_batch_match_the_definition():
    X, y, queries = make_grid_data(5, 3)
    labels = np.stack([y > 0, y < -1]).astype(int) + (y > 1)
    fit = kx.KNN(KS).fit(X[None], labels[..., None], loss="zero_one", engine="tuned")
    actual = fit.predict_proba(queries)
    for member, label in [(0, 2), (1, 0)]:
        indicators = 1.0 * (labels[member] == label)
        expected = naive_knn(X, indicators, queries[CHECKED], KS, ties="share")
        assert_allclose(actual[member, :, CHECKED, label], expected, atol=1e-12)


def record_query_counts(monkeypatch, owner):
    query_counts = []
    find_nearest = owner.find_nearest

    def record_search(self, queries, *arguments, **options):
        query_counts.append(queries.shape[1])
        return find_nearest(self, queries, *arguments, **options)

    monkeypatch.setattr(owner, "find_nearest", record_search)
    return query_counts


def test_tied_queries_are_searched_little_more_than_once(monkeypatch):
    query_counts = record_query_counts(monkeypatch, DenseStorage)
    kx.KNN(KS, statistic="median").predict(*make_grid_data(9, 2, n=1000))
    assert sum(query_counts) <= 1.4 * QUERY_COUNT


def test_a_continuous_column_is_not_probed(monkeypatch):
    X, y, queries = make_grid_data(3, 4)
    X[:, 2] += np.random.default_rng(0).random(len(X))
    query_counts = record_query_counts(monkeypatch, DenseStorage)
    tied_query_counts = record_query_counts(monkeypatch, DistinctRows)
    kx.KNN(KS).predict(X, y, queries)
    assert (query_counts, tied_query_counts) == ([QUERY_COUNT], [])
