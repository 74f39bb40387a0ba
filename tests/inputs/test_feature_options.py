"""A metric's per-feature options are matched to the columns of `X` by name."""

import dataclasses
import functools
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

import knn_xp as kx
from knn_xp.estimators import NearestNeighbors, kneighbors_graph
from tests.inputs.interfaces import NEIGHBOR_CALLS, simulate_fixed_design

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(40, 3)), columns=["a", "b", "c"])
Y = RNG.normal(size=40)
SHUFFLED = ["c", "a", "b"]
WEIGHTS = pd.Series([9.0, 1.0, 0.1], index=X.columns)
PRECISION = pd.DataFrame([[9, 1, 0.5], [1, 1, 0], [0.5, 0, 0.1]], X.columns, X.columns)
CALLS = NEIGHBOR_CALLS | {"simulate": simulate_fixed_design}


def assert_matches_scipy(rows, options, **reference):
    expected = np.sort(cdist(X, X, options["metric"], **reference), axis=1)[:, 1:4]
    assert_allclose(kx.neighbors(rows, k=3, **options)[0], expected)


@pytest.mark.parametrize("interface", CALLS)
def test_every_interface_matches_by_name(interface):
    call = functools.partial(CALLS[interface], X, Y)
    assert_allclose(
        call(metric="manhattan", metric_params={"w": WEIGHTS[SHUFFLED]}),
        call(metric="manhattan", metric_params={"w": WEIGHTS.to_numpy()}),
    )
    assert_allclose(
        call(metric="mahalanobis", VI=PRECISION.loc[SHUFFLED[::-1], SHUFFLED]),
        call(metric="mahalanobis", VI=PRECISION.to_numpy()),
    )


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_every_option_and_library(convert):
    rows = convert(X)
    one_row = convert(WEIGHTS[SHUFFLED].to_frame().T)
    for vector in (WEIGHTS[SHUFFLED], one_row):
        for metric, key in [("minkowski", "w"), ("canberra", "w"), ("seuclidean", "V")]:
            options = {"metric": metric, "metric_params": {key: vector}}
            assert_matches_scipy(rows, options, **{key: WEIGHTS.to_numpy()})
    matrix = convert(PRECISION.loc[SHUFFLED, SHUFFLED].reset_index(drop=True))
    for key, expected in [("VI", PRECISION.to_numpy()), ("V", np.linalg.inv(PRECISION))]:
        options = {"metric": "mahalanobis", "metric_params": {key: matrix}}
        assert_matches_scipy(rows, options, VI=expected)


def test_integer_labels_are_names_only_if_the_columns_have_them():
    numbered = X.set_axis([2, 0, 1], axis=1)
    for rows, weights in [
        (numbered, pd.Series({0: 1.0, 1: 0.1, 2: 9.0})),
        (X, WEIGHTS.reset_index(drop=True)),
        (X.to_numpy(), WEIGHTS.set_axis(SHUFFLED)),
    ]:
        options = {"metric": "minkowski", "metric_params": {"w": weights}}
        assert_matches_scipy(rows, options, w=WEIGHTS.to_numpy())


@pytest.mark.parametrize("labels", [["a", "b", "z"], ["a", "a", "b"]], ids=str)
@pytest.mark.parametrize("interface", ["neighbors", "KNN", "resample", "KNeighborsRegressor"])
def test_other_names_are_refused(interface, labels):
    with pytest.raises(ValueError, match=r"metric_params\['w'\] has the labels .* must match"):
        CALLS[interface](X, Y, metric_params={"w": WEIGHTS.set_axis(labels)})


def test_a_model_keeps_the_names_when_it_is_copied():
    model = kx.KNN(5, metric="mahalanobis", VI=PRECISION.loc[SHUFFLED, SHUFFLED])
    copied = pickle.loads(pickle.dumps(dataclasses.replace(model, k=3)))
    expected = kx.KNN(3, metric="mahalanobis", VI=PRECISION.to_numpy()).predict(X, Y, X)
    assert_allclose(copied.predict(X, Y, X), expected)
    assert hash(copied) == hash(dataclasses.replace(model, k=3))


def test_an_estimator_keeps_its_parameters_and_lends_its_rows():
    parameters = {"w": WEIGHTS[SHUFFLED]}
    estimator = NearestNeighbors(metric_params=parameters).fit(X)
    assert list(estimator.metric_params["w"].index) == SHUFFLED
    graph = kneighbors_graph(estimator, 3, mode="distance", metric_params=parameters)
    expected = np.sort(cdist(X, X, "minkowski", w=WEIGHTS.to_numpy()), axis=1)[:, 1:4]
    assert_allclose(graph.data, expected.ravel())
