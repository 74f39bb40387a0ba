"""A radius query whose answer cannot fit is refused from a sample, before any full search."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist

import knn_xp as kx
from knn_xp.backend import context
from knn_xp.estimators import NearestNeighbors
from knn_xp.search import radius

ROW_COUNT = 50_000


def create_rows(storage):
    rng = np.random.default_rng(0)
    if storage == "sparse":
        return sparse.random_array((ROW_COUNT, 2000), density=2e-3, format="csr", rng=rng)
    return rng.integers(0, 2 if storage == "binary" else 9, (ROW_COUNT, 16))


@pytest.fixture
def forbid_full_search(monkeypatch):
    monkeypatch.setattr(context, "free_memory", lambda: 2**30)
    monkeypatch.delattr(radius.RadiusSearch, "_search_tile")


@pytest.mark.default_cases(6)
@pytest.mark.usefixtures("forbid_full_search")
@pytest.mark.parametrize("engine", ["portable", "tuned"])
@pytest.mark.parametrize(
    ("storage", "metric"),
    [
        ("sparse", "euclidean"),
        ("sparse", "cosine"),
        ("binary", "hamming"),
        ("binary", "jaccard"),
        ("integers", "hamming"),
        ("integers", "canberra"),
        ("integers", "seuclidean"),
    ],
)
def test_an_oversized_answer_is_refused(storage, metric, engine):
    with pytest.raises(MemoryError, match="use a smaller radius"):
        kx.within(create_rows(storage), radius=100, metric=metric, engine=engine)


@pytest.mark.usefixtures("forbid_full_search")
def test_a_few_oversized_radii_are_refused_from_a_larger_sample():
    radii = np.where(np.arange(ROW_COUNT) % 15 == 0, 1.0, 0.0)
    estimator = NearestNeighbors(metric="hamming").fit(create_rows("binary"))
    with pytest.raises(MemoryError, match="use a smaller radius"):
        estimator.radius_neighbors(radius=radii)


@pytest.mark.parametrize("memory_mb", [None, 1])
def test_an_answer_that_fits_is_returned_after_the_sample(memory_mb, monkeypatch):
    monkeypatch.setattr(context, "free_memory", lambda: 2**28)
    rows = create_rows("binary")
    _, indices, offsets = kx.within(rows, rows[:700], 0.13, metric="hamming", memory_mb=memory_mb)
    for query in (0, 699):
        expected = np.flatnonzero(cdist(rows[query, None], rows, "hamming") <= 0.13)
        assert_array_equal(np.sort(indices[offsets[query] : offsets[query + 1]]), expected)
