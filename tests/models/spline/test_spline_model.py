"""`Spline` against SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.interpolate import CubicSpline, make_smoothing_spline

import knn_xp as kx
from tests.models.smoother_helpers import draw_sample, predict


@pytest.mark.parametrize("ties", [False, True])
def test_regression_spline(be, ties):
    X, y, queries = draw_sample(80)
    x, sizes = X[:, 0].round(1) if ties else X[:, 0], [7, 2, 30]
    actual = predict(be, kx.Spline(sizes), 2000 + x, y, 2000 + queries)
    for df, values in zip(sizes, actual, strict=True):
        knots = np.quantile(np.unique(x), np.linspace(0, 1, min(df, len(set(x)))))
        basis = CubicSpline(knots, np.eye(len(knots)), bc_type="natural")
        assert_allclose(values, basis(queries[:, 0]) @ np.linalg.lstsq(basis(x), y)[0], atol=1e-8)


@pytest.mark.default_cases(3)
@pytest.mark.parametrize("penalties", [[1e-3], [10, 1e-6, 1e-2]])
def test_smoothing_spline(be, penalties):
    X, y, queries = draw_sample(60)
    x, weights = np.sort(3 * X[:, 0]), np.linspace(0.5, 2, 60)
    actual = predict(be, kx.Spline(penalty=penalties), x, y, 3 * queries, sample_weight=weights)
    expected = [make_smoothing_spline(x, y, weights, lam)(3 * queries[:, 0]) for lam in penalties]
    assert_allclose(actual, expected, atol=1e-7)
    doubled = [np.tile(v, 2) for v in (x, y)]
    tied = predict(
        be, kx.Spline(penalty=penalties), *doubled, 3 * queries, sample_weight=[*weights / 2] * 2
    )
    assert_allclose(tied, actual, atol=1e-9)


def test_splines_are_linear_beyond_the_data(be):
    X, y, _ = draw_sample(40)
    actual = predict(be, kx.Spline(8), X, y, [[-3.0], [-2], [-1], [2], [3], [4]])
    assert_allclose(np.diff(actual.reshape(2, 3), 2), 0, atol=1e-9)


def test_a_row_of_weight_zero_places_no_knot(be):
    x, y, model = np.array([0.0, 1, 2, 4, 5, 90]), np.array([1.0, 3, 2, 5, 0, 7]), kx.Spline([3, 4])
    weights = be.array([1.0, 1, 1, 1, 1, 0])
    actual = model.predict(
        be.array(x), be.array(y), [3, 6], sample_weight=weights, engine=be.engine
    )
    assert_allclose(be.host(actual), model.predict(x[:5], y[:5], [3, 6]))


@pytest.mark.parametrize("code", [999_999_999, -1e10])
def test_an_outlier_costs_the_other_rows_no_knot(be, code):
    X, y, queries = draw_sample(40)
    x = np.r_[X[1:, 0], code]
    knots = np.quantile(x, np.linspace(0, 1, 12))
    # The outlier's own knot fits it exactly, and leaves the other rows a spline on the rest.
    knots = knots[1:] if code < 0 else knots[:-1]
    basis = CubicSpline(knots, np.eye(len(knots)), bc_type="natural")

    def expand_basis(values):
        clipped = values.clip(knots[0], knots[-1])
        return basis(clipped) + (values - clipped)[:, None] * basis(clipped, nu=1)

    coef = np.linalg.lstsq(expand_basis(x[:-1]), y[:-1])[0]
    queries = np.quantile(x, [0.2, 0.4, 0.6, 0.8])
    actual = predict(be, kx.Spline(12), x, y, queries)[0]
    assert_allclose(actual, expand_basis(queries) @ coef, atol=1e-3)


@pytest.mark.parametrize("model", [kx.Spline(), kx.Spline(penalty=1)], ids=str)
def test_outliers_that_leave_too_few_digits_are_refused(be, model):
    X, y, queries = draw_sample(40)
    for x in (np.r_[X[1:, 0], 1e15], np.exp(70 * X[:, 0])):
        with pytest.raises(ValueError, match=r"column 0 holds .* Spline would lose its accuracy"):
            predict(be, model, x, y, queries)


@pytest.mark.parametrize("model", [kx.Spline(3), kx.Spline(penalty=1e-3)], ids=str)
def test_a_cluster_over_which_the_spline_is_constant_is_accepted(be, model):
    rng = np.random.default_rng(0)
    p_values = np.r_[10 ** -rng.uniform(12, 40, 24), rng.uniform(0.01, 1, 16)]
    y = rng.normal(size=40)
    queries = np.array([0.0, 0.3, 0.8])
    x = np.where(p_values < 1e-11, 0.0, p_values)
    if model.penalty is None:  # The middle knot is in the cluster, and so at 0 to within rounding.
        terms = [np.c_[v**0, v, v**3 - 3 * x.max() * v**2] for v in (x, queries)]
        expected = terms[1] @ np.linalg.lstsq(terms[0], y)[0]
    else:
        distinct_x, inverse, counts = np.unique(x, return_inverse=True, return_counts=True)
        means = np.bincount(inverse, y) / counts
        expected = make_smoothing_spline(distinct_x, means, counts, lam=1e-3)(queries)
    assert_allclose(predict(be, model, p_values, y, queries)[0], expected, atol=1e-7)
