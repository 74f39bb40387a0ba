"""The fast paths for one ridge fit and to a linear fit's predictions."""

import pickle

import numpy as np
import pytest

import knn_xp as kx
from knn_xp.models.linear.ridge import PlaneFit


def predict_with_augmented_rows(X, y, weights, alpha, queries):
    centre, level = (np.average(x, axis=0, weights=weights) for x in (X, y))
    root_weights, p = np.sqrt(weights)[:, None], X.shape[1]
    rows = np.vstack([root_weights * (X - centre), alpha**0.5 * np.eye(p)])
    norms = np.linalg.norm(rows, axis=0)
    targets = np.vstack([root_weights * (y - level), np.zeros((p, 2))])
    return level + (queries - centre) / norms @ np.linalg.lstsq(rows / norms, targets)[0]


TRANSFORMS = {
    "plain": (lambda X: X, True),
    "offset": (lambda X: X + 500, True),
    "far offset": (lambda X: X + 1e7, False),
    "nearly collinear": (lambda X: 1e5 * X[:, :1] + 0.01 * X, False),
}


@pytest.mark.parametrize("layout", TRANSFORMS)
@pytest.mark.parametrize("shape", [(1301, 7), (40, 150)])
@pytest.mark.parametrize("weighted", [False, True])
def test_one_ridge_fit_is_direct_unless_that_loses_digits(be, layout, shape, weighted):
    rng = np.random.default_rng(0)
    transform, is_direct = TRANSFORMS[layout]
    n = shape[0]
    X, y = transform(rng.normal(size=shape)), rng.normal(size=(n, 2))
    weights = rng.random(n) * (np.arange(n) % 4 > 0) if weighted else np.ones(n)
    options = {"sample_weight": be.array(weights)} if weighted else {}
    fit = kx.Ridge(0.3).fit(be.array(X), be.array(y), memory_mb=0.5, engine=be.engine, **options)
    assert isinstance(fit.trained, PlaneFit) == is_direct
    expected = predict_with_augmented_rows(X, y, weights, 0.3, X)
    np.testing.assert_allclose(be.host(fit.predict(be.array(X)))[0], expected, atol=2e-7)


def test_a_direct_fit_has_the_trace_and_survives_a_pickle():
    X = np.random.default_rng(1).normal(size=(30, 4))
    fit = pickle.loads(pickle.dumps(kx.Ridge(2.0).fit(X, X[:, 0] ** 2)))
    squares = np.linalg.svdvals(X - X.mean(axis=0)) ** 2
    np.testing.assert_allclose(fit.effective_parameters(), 1 + np.sum(squares / (squares + 2)))


@pytest.mark.parametrize("offset", [0, 1e9])
def test_a_plane_keeps_its_digits_at_many_queries(be, offset):
    X = np.random.default_rng(2).integers(0, 9, (1500, 3)) * 1.0
    fit = kx.lstsq(be.array(X + offset), be.array(X @ [1, -2, 0.3]), engine=be.engine)
    actual = be.host(fit.predict(be.array(X + offset)))
    np.testing.assert_allclose(actual, X @ [1, -2, 0.3], atol=1e-11)


@pytest.mark.parametrize("bad_value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("slope", [0.0, 2.0])
def test_predictions_name_a_query_that_is_not_finite(bad_value, slope):
    X = np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]])
    fit, queries = kx.lstsq(X, X @ [1, slope]), np.asfortranarray(np.ones((50, 2)))
    queries[31, 1] = bad_value
    with pytest.raises(ValueError, match="row 31, column 1"):
        fit.predict(queries)


@pytest.mark.parametrize(("m", "p"), [(40_001, 1), (9_000, 7), (5, 4_000), (50, 1_500)])
def test_many_queries_far_from_the_origin(m, p):
    rng = np.random.default_rng(m)
    X, queries = (rng.integers(-99, 99, (n, p)) * 1.0 for n in (30, m))
    y, model = rng.normal(size=(30, 2)), kx.Ridge(50.0)
    centred = X - X.mean(axis=0)
    slopes = centred.T @ np.linalg.solve(centred @ centred.T + 50 * np.eye(30), y - y.mean(axis=0))
    expected = y.mean(axis=0) + (queries - X.mean(axis=0)) @ slopes
    np.testing.assert_allclose(model.predict(X + 1e5, y, queries + 1e5)[0], expected, atol=1e-8)
