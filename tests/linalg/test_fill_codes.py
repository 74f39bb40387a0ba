"""Beside a fill code such as 1e20, a fit is either accurate or refused with the column's name."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import knn_xp as kx
from knn_xp.estimators import LinearRegression
from tests.linalg.exact_arithmetic import fit_in_fractions
from tests.models.smoother_helpers import predict
from tests.models.thin_plate.test_thin_plate_model import fit_exactly

pytestmark = pytest.mark.filterwarnings("ignore::knn_xp.CollinearityWarning")


def make_rows(layout, code, n=40):
    """Two features of few bits, which keeps exact arithmetic quick, and y."""
    rng = np.random.default_rng(0)
    X, y = rng.integers(-999, 999, (n, 2)) / 512, rng.integers(-99, 99, n) / 32
    X[:6, 0] = code
    if layout == "same rows":
        X[:6, 1] = code
    elif layout == "other rows":
        X[6:12, 1] = code
    elif layout == "indicator":
        X[:, 1] = np.arange(n) < 6
    return X, y


@pytest.mark.parametrize("code", [1e7, 2.0**40, -(2.0**66)])
@pytest.mark.parametrize("layout", ["one column", "same rows", "indicator"])
def test_linear_fits_keep_the_other_rows_digits(be, layout, code):
    X, y = make_rows(layout, code)
    expected, rank, coef = fit_in_fractions(X, y, 1, X)
    fit = kx.lstsq(be.array(X), be.array(y), engine=be.engine)
    assert be.host(fit.rank) == rank
    assert_allclose(be.host(fit.coef), coef[1:], rtol=1e-6)
    assert_allclose(be.host(fit.predict(be.array(X))), expected, atol=1e-7)
    assert_allclose(predict(be, kx.Linear(), X, y, X)[0], expected, atol=1e-7)
    expected_ridge = [fit_in_fractions(X, y, 1, X, alpha=alpha)[0] for alpha in (1, 4)]
    assert_allclose(predict(be, kx.Ridge([1, 4]), X, y, X), expected_ridge, atol=1e-6)


@pytest.mark.parametrize("seed", range(12))
def test_linear_fit_with_a_fill_code_in_one_category_is_accurate_or_refused(seed):
    rng = np.random.default_rng(seed)
    categories = np.r_[3, 3, rng.integers(0, 3, 28)]
    X, y = make_rows("one column", 0.5, n=30)
    X[categories == 3, 0] = 2.0**66
    X = rng.permutation(np.c_[X, np.eye(4)[categories][:, seed % 2 :]], axis=1)
    try:
        actual, message = kx.Linear().predict(X, y, X)[0], None
    except ValueError as error:
        actual, message = None, str(error)
    if message:
        assert f"column {X[0].argmax()} holds" in message
    else:
        assert_allclose(actual, fit_in_fractions(X, y, 1, X)[0], atol=1e-7)


def test_linear_regression_follows_changed_coefficients_beside_a_fill_code():
    X, y = make_rows("same rows", 2.0**66)
    estimator = pickle.loads(pickle.dumps(LinearRegression().fit(X, y)))
    assert_allclose(estimator.predict(X), fit_in_fractions(X, y, 1, X)[0], atol=1e-9)
    estimator.coef_, estimator.intercept_ = np.array([2.0, 3.0]), 1.0
    assert_allclose(estimator.predict([[1, 1]]), [6])


@pytest.mark.default_cases(11)
@pytest.mark.parametrize(
    ("layout", "code", "degree"),
    [
        ("one column", 2.0**66, 3),
        ("same rows", 2.0**66, 3),
        ("other rows", 2.0**66, 2),
        ("other rows", 999999, 3),
        ("indicator", 9999, 3),
    ],
)
def test_accurate_polynomials_are_not_refused(be, layout, code, degree):
    X, y = make_rows(layout, code)
    expected = fit_in_fractions(X, y, degree, X)[0]
    assert_allclose(predict(be, kx.Polynomial(degree), X, y, X)[0], expected, atol=1e-7)


@pytest.mark.default_cases(8)
@pytest.mark.parametrize(
    ("layout", "code", "degree"),
    [("other rows", 1e20, 3), ("other rows", 1e12, 4), ("indicator", 1e10, 3)],
)
def test_inaccurate_polynomials_are_refused(be, layout, code, degree):
    X, y = make_rows(layout, code)
    with pytest.raises(ValueError, match=r"column 0 holds 1e\+\d\d.*degree=\d.*drop those rows"):
        kx.lstsq(be.array(X), be.array(y), degree, engine=be.engine)


@pytest.mark.parametrize(
    "fit",
    [
        lambda X, y: kx.lstsq(X, y, 3),
        kx.Polynomial(3).fit,
        kx.Ridge(degree=3).fit,
        kx.Tuned(kx.Polynomial([1, 3])).fit,
        lambda X, y: kx.cross_validate(X, y, kx.ThinPlate()),
    ],
)
def test_refusals_name_the_columns(fit):
    X, y = make_rows("other rows", 1e20)
    with pytest.raises(ValueError, match=r"'age' holds 1e\+20 and column 'dose' holds") as caught:
        fit(pd.DataFrame(X, columns=["age", "dose"]), y)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_fill_codes_in_rows_of_weight_zero_do_not_count(be):
    X, y = make_rows("other rows", 1e20)
    weights = np.where(np.arange(len(y)) < 12, 0.0, 1.0)
    expected = fit_in_fractions(X[12:], y[12:], 3, X[12:])[0]
    actual = predict(be, kx.Polynomial(3), X, y, X[12:], sample_weight=weights)[0]
    assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize("code", [1e7, -1e20])
@pytest.mark.parametrize("count", [1, 15])
@pytest.mark.parametrize("p", [1, 2])
def test_thin_plate_refuses_a_fill_code(be, p, count, code):
    X = np.random.default_rng(0).normal(size=(30, p))
    X[:count, -1] = code
    with pytest.raises(ValueError, match=f"column {p - 1} holds .* ThinPlate"):
        predict(be, kx.ThinPlate(), X, np.arange(30.0), X)


@pytest.mark.default_cases(2)
@pytest.mark.parametrize(("code", "penalty"), [(9999, 1e-6), (999999, 1e3)])
def test_thin_plate_fits_an_outlier_that_it_can_resolve(be, code, penalty):
    X, y = make_rows("one column", code)
    actual = predict(be, kx.ThinPlate(penalty), X, y, X)[0]
    assert_allclose(actual, fit_exactly(X, y, penalty), atol=1e-4)
