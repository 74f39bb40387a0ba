"""Leave-one-out for splines, partitions and kernel smoothers, against a refit for each row."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.interpolate import CubicSpline

import knn_xp as kx
from knn_xp.models import Training
from tests.models.smoother_helpers import predict_by_refits, predict_held_out
from tests.studies.cross_validation.helpers import run_cross_validation

DISTRIBUTIONS = {
    "uniform": lambda rng, shape: rng.random(shape),
    "skewed": lambda rng, shape: rng.lognormal(0, 2, shape),
    "heavy": lambda rng, shape: rng.standard_cauchy(shape),
    "repeated": lambda rng, shape: rng.exponential(shape[0] / 6, shape).round(),
    "clustered": lambda rng, shape: rng.random(shape) + 1e3 * rng.integers(0, 3, shape),
    "rounded": lambda rng, shape: rng.integers(0, 9, shape) / 10 + rng.integers(0, 2, shape) * 0.1,
}
SPLINES = [
    kx.Spline([2, 3, 7, 20, 300]),
    kx.Spline(penalty=[1e-7, 1e-2, 1e4]),
    kx.Spline(6, penalty=[1e-7, 1.0]),
]
OTHERS = [
    kx.Partition([1, 2, 5, 30]),
    kx.Partition([1, 4], limits=(0, 1)),
    kx.NadarayaWatson([0.02, 0.5]),
    kx.NadarayaWatson([0.02, 3], kernel="epanechnikov"),
    kx.LocalLinear([0.3, 30]),
    kx.LocalLinear([0.05, 3], kernel="tricube"),
    kx.LocalPolynomial([0.5, 30]),
    kx.ThinPlate([1e-3, 10]),
]


def draw_sample(distribution, n, p=1, seed=0):
    rng = np.random.default_rng(seed)
    X = DISTRIBUTIONS[distribution](rng, (n, p))
    return X, np.sin(6 * X[:, 0].argsort().argsort() / n) + rng.normal(0, 0.3, n)


def assert_errors_match(result, predictions, y):
    assert_allclose(result.table().error, np.mean((predictions.T - y) ** 2, axis=1), rtol=1e-4)


@pytest.mark.default_cases(3)
@pytest.mark.parametrize("model", SPLINES + OTHERS, ids=repr)
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_the_error_is_that_of_refits(model, distribution):
    for seed, n in enumerate([2, 3, 4, 10, 11, 21, 22, 40, 61]):
        X, y = draw_sample(distribution, n, 1 if model in SPLINES else 1 + seed % 3, seed)
        assert_errors_match(kx.cross_validate(X, y, model), predict_by_refits(model, X, y), y)


@pytest.mark.default_cases(24)
@pytest.mark.parametrize("model", SPLINES + OTHERS, ids=repr)
def test_every_row_of_a_batch_on_every_back_end(be, model):
    sets = [
        draw_sample(distribution, 15, 1 if model in SPLINES else 2)
        for distribution in ("uniform", "repeated")
    ]
    actual = predict_held_out(be, model, *map(np.stack, zip(*sets, strict=True)))
    assert_allclose(
        actual, [predict_by_refits(model, *dataset) for dataset in sets], rtol=1e-6, atol=1e-7
    )


@pytest.mark.default_cases(2)
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_many_rows(be, distribution):
    X, y = draw_sample(distribution, 2000)
    order = X[:, 0].argsort()
    rows = np.r_[order[:3], order[-3:], order[497:504], 0:5]  # the ends, and a knot of df=5
    for model in (kx.Spline([5, 40]), kx.Spline(30, penalty=[1e-6, 1]), kx.Partition([3, 50])):
        actual = predict_held_out(be, model, X[None], y[None])[0, rows]
        assert_allclose(actual, predict_by_refits(model, X, y, rows), rtol=1e-5, atol=1e-7)


def test_a_smoothing_spline_with_fewer_knots_than_values():
    X, y = draw_sample("skewed", 260)
    model, rows = kx.Spline(penalty=[1e-9, 1e-3]), np.r_[X.argmax(), 0:8]
    ctx = kx.backend.Context.of()
    fit = model.train(Training(X[None], y[None, :, None]), ctx)
    actual = fit.leave_one_out(slice(0, 260), ctx)[0].values[0, rows, :, 0]
    assert_allclose(actual, predict_by_refits(model, X, y, rows), rtol=1e-5)


def test_twenty_knots_on_forty_rows_match_scipy(be):
    X, y = kx.problems.cosine_cubic().sample(40)

    def predict_without_row(row):
        x, remaining = np.delete(X[:, 0], row), np.delete(y, row)
        basis = CubicSpline(np.quantile(x, np.linspace(0, 1, 20)), np.eye(20), bc_type="natural")
        end = np.clip(X[row, 0], x.min(), x.max())
        return (basis(end) + basis(end, 1) * (X[row, 0] - end)) @ np.linalg.lstsq(
            basis(x), remaining
        )[0]

    result = run_cross_validation(be, X, y, kx.Spline(20), memory_mb=0.05)
    assert_errors_match(result, np.array([[predict_without_row(row)] for row in range(40)]), y)


@pytest.mark.parametrize("model", SPLINES, ids=repr)
@pytest.mark.parametrize("distribution", ["uniform", "repeated"])
def test_splines_with_weights(be, model, distribution):
    X, y = draw_sample(distribution, 30)
    weights = np.random.default_rng(1).integers(0, 4, 30) / 2
    actual = predict_held_out(be, model, X[None], y[None], weights[None])[0]
    assert_allclose(actual, predict_by_refits(model, X, y, weights=weights), rtol=1e-5, atol=1e-7)


@pytest.mark.default_cases(23)
@pytest.mark.parametrize("model", SPLINES + OTHERS, ids=repr)
def test_classes(be, model):
    X, y = draw_sample("skewed", 45)
    labels = np.digitize(y, [-0.4, 0.4])
    remaining = np.array([np.delete(np.arange(45), row) for row in range(45)])
    expected = model.predict(X[remaining], labels[remaining], X[:, None], loss="zero_one")[..., 0]
    result = run_cross_validation(be, X, labels, model, loss="zero_one")
    assert_allclose(result.table().error, np.mean(labels != expected.T, axis=1))


@pytest.mark.parametrize("model", [*SPLINES, OTHERS[0]], ids=repr)
@pytest.mark.parametrize("x", [[5] * 6, [5] * 5 + [7], [5, 7] * 3, [0, 1, 2, 3, 4, 1e9]], ids=str)
def test_few_values_or_one_far_away(be, model, x):
    X, y = np.array(x, float)[:, None], np.array([1.0, 3, 2, 7, 4, 5])
    assert_errors_match(run_cross_validation(be, X, y, model), predict_by_refits(model, X, y), y)


@pytest.mark.parametrize(("scale", "shift"), [(1e-150, 0), (1e150, 0), (1, 2e9)])
def test_units_do_not_matter(scale, shift):
    X, y = draw_sample("repeated", 60)
    models = [SPLINES[0], OTHERS[0]]
    actual = kx.cross_validate(scale * X + shift, y, models).table().error
    assert_allclose(actual, kx.cross_validate(X, y, models).table().error, rtol=1e-6)


@pytest.mark.default_cases(2)
def test_a_partition_of_more_features_than_rows(be):
    X, y = draw_sample("heavy", 25, 40)
    model = kx.Partition([1, 2, 3])
    assert_errors_match(
        run_cross_validation(be, X**2, y, model), predict_by_refits(model, X**2, y), y
    )


def test_ordinary_rows_need_no_refit(monkeypatch):
    monkeypatch.delattr(Training, "rows")
    kx.cross_validate(*draw_sample("uniform", 5000), [*SPLINES[::2], *OTHERS[:2]])


def test_values_that_differ_by_rounding_share_a_knot():
    x, y = [0.1, 0.2, 0.3, 0.1 + 0.2, 0.5], [0.0, 1, 2, 4, 0]
    assert_allclose(kx.Spline(5).predict(x, y, x), [[0, 1, 3, 3, 0]], atol=1e-9)
