"""`LocalPolynomial` against weighted least squares at each query."""

from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.preprocessing import PolynomialFeatures

import knn_xp as kx
from tests.models.smoother_helpers import draw_sample, predict, predict_by_refits, predict_held_out

KERNELS = {
    "gaussian": lambda u: np.exp(-u * u / 2),
    "tricube": lambda u: np.maximum(1 - u**3, 0) ** 3,
}


def predict_naively(X, y, query, bandwidth, degree, kernel="gaussian", weights=1):
    differences = (X - query) / bandwidth
    root_weights = np.sqrt(weights * KERNELS[kernel](np.linalg.norm(differences, axis=1)))
    terms = PolynomialFeatures(degree).fit_transform(differences)
    return np.linalg.lstsq(root_weights[:, None] * terms, root_weights * y)[0][0]


@pytest.mark.default_cases(5)
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("p", "degree"), [(1, 0), (1, 1), (1, 2), (1, 6), (2, 3), (3, 2)])
def test_it_is_weighted_least_squares_at_each_query(be, p, degree, kernel):
    X, y, queries = draw_sample(150, p)
    queries[0], queries[1] = 0, 1
    bandwidths, weights = [0.3 + 0.2 * p, 3], np.linspace(0, 2, 150)
    model = kx.LocalPolynomial(bandwidths, degree=degree, kernel=kernel)
    actual = predict(
        be, model, X + 1000, y, queries + 1000, sample_weight=[weights, weights**0], memory_mb=0.2
    )
    expected = [
        [
            [predict_naively(X, y, query, h, degree, kernel, member_weights) for query in queries]
            for h in bandwidths
        ]
        for member_weights in (weights, 1)
    ]
    assert_allclose(actual, expected, atol=1e-8)


@pytest.mark.parametrize(("degree", "model_class"), [(0, kx.NadarayaWatson), (1, kx.LocalLinear)])
def test_the_lowest_degrees_have_names_of_their_own(degree, model_class):
    X, y, queries = draw_sample(30, 2)
    actual = kx.LocalPolynomial([0.05, 0.3], degree, kernel="triangular").predict(X, y, queries)
    assert (actual == model_class([0.05, 0.3], kernel="triangular").predict(X, y, queries)).all()
    assert model_class(1).signature == f"{model_class.__name__} bandwidth=[1.0]"


@pytest.mark.parametrize("unit", [1, 1e100, 1e-100])
def test_a_window_with_few_rows_takes_the_lowest_degree_that_fits(be, unit):
    x, y = np.array([0.0, 1, 3, 20, 21, 40]), np.array([1.0, 0, 4, 5, 7, 9])
    model = kx.LocalPolynomial(4 * unit, degree=4, kernel="epanechnikov")
    actual = predict(be, model, x * unit, y, np.array([2, 22, 41, 100]) * unit)
    assert_allclose(actual, [[1, 9, 9, 9]])


def test_rows_on_a_line_fit_as_one_feature(be):
    x, y, queries = draw_sample(40)
    direction, model = np.array([0.6, 0.8]), kx.LocalPolynomial([0.2, 1])
    actual = predict(be, model, x * direction, y, queries * direction)
    expected = [[predict_naively(x, y, query, h, 2) for query in queries] for h in (0.2, 1)]
    assert_allclose(actual, expected, atol=1e-9)


def test_the_order_of_the_features_does_not_matter_in_sparse_windows():
    (X, y, queries), model = draw_sample(30, 3), kx.LocalPolynomial([0.3, 0.5], kernel="tricube")
    swapped = model.predict(X[:, ::-1], y, queries[:, ::-1])
    assert_allclose(model.predict(X, y, queries), swapped, atol=1e-8)


def test_a_huge_bandwidth_gives_the_global_polynomial():
    X, y, queries = draw_sample(30)
    expected = np.polyval(np.polyfit(X[:, 0], y, 5), queries[:, 0])
    assert_allclose(kx.LocalPolynomial(1e60, degree=5).predict(X, y, queries)[0], expected)


@pytest.mark.parametrize("degree", [0, 2])
def test_leave_one_out_with_weights(be, degree):
    (X, y, _), model = draw_sample(25, 2), kx.LocalPolynomial([0.3, 1], degree=degree)
    weights = np.arange(25.0) % 4
    actual = predict_held_out(be, model, X[None], y[None], weights[None])[0]
    assert_allclose(actual, predict_by_refits(model, X, y, weights=weights), atol=1e-9)


def test_a_tuned_bandwidth_is_the_one_that_refits_favour(be):
    model, sets = (
        kx.LocalPolynomial([0.06, 0.1, 0.15, 0.3]),
        [draw_sample(30, 1, s) for s in range(6)],
    )
    chosen = [
        np.argmin(((predict_by_refits(model, X, y).T - y) ** 2).sum(axis=1)) for X, y, _ in sets
    ]
    assert len(set(chosen)) > 1
    expected = [model.predict(*dataset)[[best]] for dataset, best in zip(sets, chosen, strict=True)]
    assert_allclose(predict(be, kx.Tuned(model), *map(np.stack, zip(*sets, strict=True))), expected)


def test_very_unequal_weights_keep_their_digits(be):
    """Three rows determine the parabola, however little the farthest weighs."""
    queries = np.linspace(0.3, 0.7, 9)
    actual = predict(be, kx.LocalPolynomial(0.3), [0.0, 1, 2.5], [1.0, 0, 2.25], queries)
    assert_allclose(actual[0], (queries - 1) ** 2, rtol=1e-9)


@pytest.mark.parametrize(
    ("create_model", "message"),
    [
        (lambda: kx.LocalPolynomial(degree=[1, 2]), "for each degree"),
        (lambda: kx.LocalPolynomial(degree=-1), "degree=-1"),
        (lambda: kx.LocalPolynomial(degree=7), "use degree <= 6"),
        (lambda: kx.LocalPolynomial().fit(np.eye(50), np.ones(50)), "1,326 monomials"),
    ],
)
def test_invalid_settings(create_model, message):
    with pytest.raises(ValueError, match=message):
        create_model()


def interpolate_exactly(X, y, query):
    """In exact arithmetic: the quadratic through every row with minimum-norm quadratic terms."""
    (n, p), differences = (
        X.shape,
        [[Fraction(a) - Fraction(b) for a, b in zip(x, query, strict=True)] for x in X],
    )
    plane = np.array([[1, *x] for x in differences])
    quadratic_terms = np.array(
        [[x[i] * x[j] for j in range(p) for i in range(j + 1)] for x in differences]
    )
    system = np.block(
        [[quadratic_terms @ quadratic_terms.T, plane], [plane.T, np.zeros((p + 1, p + 1), object)]]
    )
    system = np.c_[system, [*map(Fraction, y), *[0] * (p + 1)]] * Fraction(1)
    for j in range(len(system)):
        system[j] /= system[j, j]
        others = np.arange(len(system)) != j
        system[others] -= np.outer(system[others, j], system[j])
    return float(system[n, -1])


@pytest.mark.default_cases(3)
@pytest.mark.parametrize("units", [[1e-6, 1, 1], [1, 1e6, 1], [1, 1, 1e6], [1e-3, 1, 1e3]], ids=str)
def test_too_few_rows_in_features_of_different_sizes(be, units):
    rng = np.random.default_rng(0)
    X, queries, y = rng.normal(size=(6, 3)) * units, rng.normal(size=(4, 3)) * units, rng.random(6)
    actual = predict(be, kx.LocalPolynomial(3.0 * max(units)), X, y, queries)
    assert_allclose(actual[0], [interpolate_exactly(X, y, query) for query in queries], rtol=1e-8)
