"""Haversine distance refuses coordinates that cannot be radians."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics.pairwise import haversine_distances

import knn_xp as kx
from knn_xp.estimators import KNeighborsRegressor, NearestNeighbors
from tests.inputs.interfaces import NEIGHBOR_CALLS, simulate_fixed_design

RNG = np.random.default_rng(0)
DEGREES = RNG.uniform([35, -10], [60, 30], (40, 2))
Y = RNG.normal(size=40)
CALLS = NEIGHBOR_CALLS | {"simulate": simulate_fixed_design}


@pytest.mark.parametrize("interface", CALLS)
def test_every_interface_refuses_degrees(interface):
    with pytest.raises(ValueError, match=r"no latitude exceeds ±π/2.*np.radians"):
        CALLS[interface](DEGREES, Y, metric="haversine")
    assert np.isfinite(CALLS[interface](np.radians(DEGREES), Y, metric="haversine")).all()


@pytest.mark.parametrize(
    ("row", "message"),
    [([-33.9, 18.4], "latitude -33.9"), ([1.3, 103.8], "longitude 103.8"), ([2.4, 0.6], "2.4")],
    ids=["southern", "equatorial", "longitude first"],
)
def test_one_row_out_of_range_is_refused(be, row, message):
    radians = np.radians(DEGREES)
    with pytest.raises(ValueError, match=message):
        kx.Index(be.array([*radians, row]), metric="haversine", engine=be.engine)
    index = kx.Index(be.array(radians), metric="haversine", engine=be.engine)
    for search in (index.query, index.within):
        with pytest.raises(ValueError, match=message):
            search(be.array([row]))


def test_a_new_fit_refuses_queries_in_degrees_after_pickling():
    radians = np.radians(DEGREES)
    for fit, method in [
        (kx.Index(radians, metric="haversine"), "query"),
        (kx.KNN(metric="haversine").fit(radians, Y), "predict"),
        (KNeighborsRegressor(metric="haversine").fit(radians, Y), "predict"),
        (NearestNeighbors(metric="haversine").fit(radians), "kneighbors"),
    ]:
        with pytest.raises(ValueError, match="no latitude exceeds"):
            getattr(pickle.loads(pickle.dumps(fit)), method)(DEGREES)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_poles_and_longitudes_up_to_a_full_turn_are_accepted(dtype):
    rows = np.radians([[90, 0], [-90, -180], [10, 360], [0, 270]]).astype(dtype)
    expected = np.sort(haversine_distances(rows.astype(float)), axis=1)
    assert_allclose(kx.neighbors(rows, rows, 4, metric="haversine")[0], expected, atol=1e-6)
