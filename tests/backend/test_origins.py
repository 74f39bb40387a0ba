"""Integers beyond 2⁵³ keep their differences."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal

import knn_xp as kx
from knn_xp.estimators import KNeighborsRegressor, LinearRegression, NearestNeighbors

T = 1_700_000_000_000_000_000
RNG = np.random.default_rng(0)
STEPS, OTHER, Y = RNG.permutation(90)[:40], RNG.random(40), RNG.normal(size=40)


@pytest.mark.parametrize(
    ("start", "dtype"), [(T, "i8"), (-T, "i8"), (2**63 - 101, "i8"), (2**64 - 101, "u8")]
)
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_nanoseconds(be, start, dtype, metric):
    rows = be.array([start + 100, start + 50, start + 1, 0], dtype)
    found = kx.neighbors(rows, be.array([start], dtype), 3, metric=metric, engine=be.engine)
    assert [be.host(x).tolist() for x in found] == [[[1, 50, 100]], [[2, 1, 0]]]


def frames(start):
    return pd.DataFrame({"t": start + STEPS, "x": OTHER})


FORMS = {
    "array": lambda start: start + STEPS[:, None],
    "frame": frames,
    "nullable": lambda start: frames(start).astype({"t": "Int64"}),
    "lists": lambda start: [[start + int(t), x] for t, x in zip(STEPS, OTHER, strict=True)],
    "polars": lambda start: pytest.importorskip("polars").from_pandas(frames(start)),
    "pyarrow": lambda start: pytest.importorskip("pyarrow").table(frames(start)),
}


@pytest.mark.default_cases(3)
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_fits_are_those_of_the_same_rows_near_zero(form):
    far, near = form(T), form(0)
    models = [kx.KNN(3, scale=True), kx.Polynomial(3), kx.Ridge(), kx.LocalLinear(9)]
    for model in models:
        assert_allclose(model.predict(far, Y, far), model.predict(near, Y, near), atol=1e-9)
    for study in (kx.cross_validate, kx.resample):
        assert_frame_equal(*(study(X, Y, models, test=(X, -Y)).table() for X in (far, near)))
    assert_allclose(kx.resample(far, Y, models, 2).points[:, 0], T)
    for make in (KNeighborsRegressor, LinearRegression):
        fitted = pickle.loads(pickle.dumps(make().fit(far, Y)))
        assert_allclose(fitted.predict(far), make().fit(near, Y).predict(near))
    for search in (kx.Index(far).query, NearestNeighbors().fit(far).kneighbors):
        assert_array_equal(pickle.loads(pickle.dumps(search))(far, 3), kx.neighbors(near, near, 3))


def test_coefficients_are_those_of_the_rows_as_given():
    line = kx.lstsq(T + STEPS, 2.0 * STEPS + 5)
    assert_allclose([line.coef[0], line.intercept], [2, -2.0 * T])
    assert_allclose(line.predict([T + 7]), 19)
    assert_allclose(line.predict([float(T)]), 5)
    square = kx.lstsq(T + STEPS, 1.0 * STEPS**2, degree=2)
    assert_allclose([square.intercept, *square.coef], [float(T) ** 2, -2.0 * T, 1])


def test_differences_that_cannot_be_kept_are_refused():
    with pytest.raises(ValueError, match="float64 cannot tell apart"):
        kx.neighbors([0, 1, 2, T + 1, T + 2])
    with pytest.raises(ValueError, match="float64 cannot tell apart"):
        kx.cross_validate(T + STEPS, Y, [kx.KNN(), kx.Linear(intercept=False)])
