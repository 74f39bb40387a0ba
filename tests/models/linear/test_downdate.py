"""Folds of least squares and ridge, which come from the fit to all rows, against refits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import KFold, ShuffleSplit, TimeSeriesSplit

import knn_xp as kx
from knn_xp.backend import Context
from knn_xp.models import Training

ALPHAS = [0, 0.01, 3, 1e4]
MODELS = [kx.Linear(columns=range(4)), kx.Ridge(ALPHAS), kx.Ridge(3)]
# Each model's settings, as a number of columns and a penalty.
SETTINGS = [(j, 0) for j in range(4)] + [(3, alpha) for alpha in [*ALPHAS, 3]]


def predict_by_refit(X, y, weights, queries, columns, alpha):
    X, queries = X[:, :columns], queries[:, :columns]
    centre, y_mean = (np.average(x - x[0], 0, weights) for x in (X, y))
    root_weights = np.sqrt(weights)[:, None]
    rows = np.r_[root_weights * (X - X[0] - centre), alpha**0.5 * np.eye(columns)]
    targets = np.r_[root_weights * (y - y[0] - y_mean), np.zeros((columns, y.shape[1]))]
    return y[0] + y_mean + (queries - X[0] - centre) @ np.linalg.lstsq(rows, targets)[0]


def assert_equals_refits(X, y, cv, weights=None, rtol=1e-9, **options):
    actual = kx.cross_validate(
        X, y, MODELS, cv=cv, sample_weight=weights, keep_predictions=True, **options
    )
    splits, weights = list(cv.split(X)), np.ones(len(X)) if weights is None else weights
    order = np.argsort(np.concat([test for _, test in splits]), kind="stable")
    for predictions, setting in zip(actual.predictions, SETTINGS, strict=True):
        parts = [predict_by_refit(X[a], y[a], weights[a], X[b], *setting) for a, b in splits]
        assert_allclose(predictions, np.concat(parts)[order], rtol, 1e-9)
    full_fit = [predict_by_refit(X, y, weights, X, *setting) for setting in SETTINGS]
    assert_allclose(actual.table().train_error, np.mean((full_fit - y) ** 2, axis=(1, 2)), 1e-6)


def draw_data(n):
    rng = np.random.default_rng(n)
    X = rng.normal(size=(n, 3))
    return X, X @ rng.normal(size=(3, 2)) + rng.normal(size=(n, 2)), rng.random(n).round(1)


@pytest.mark.default_cases(4)
@pytest.mark.parametrize("cv", [KFold(4), ShuffleSplit(3, random_state=0), TimeSeriesSplit(3)])
@pytest.mark.parametrize(("n", "memory_mb"), [(62, None), (1600, 0.2)])
def test_folds_equal_refits(be, cv, n, memory_mb):
    X, y, weights = draw_data(n)
    assert_equals_refits(
        X, y, cv, weights if n < 100 else None, memory_mb=memory_mb, backend=be.xp, engine=be.engine
    )


@pytest.mark.parametrize(
    "case",
    ["offsets", "correlated", "collinear", "a rare value", "an outlier in x", "an outlier in y"],
)
def test_hard_data_cost_no_digits(case):
    X, y, _ = draw_data(200)
    if case == "offsets":
        X, y = X * [1e-3, 1, 1e3] + 1e9, y + 1e6
    elif case in ("correlated", "collinear"):
        X[:, 2] = X[:, 1] + 1e-5 * X[:, 2] * (case == "correlated")
    elif case == "a rare value":
        X[:, 2] = np.arange(200) == 7
    elif case == "an outlier in x":
        X[7, 1] = 1e7
    else:
        y[7] = 1e13
    assert_equals_refits(X, y, KFold(5), rtol=1e-7)


@pytest.mark.parametrize("model", [*MODELS, kx.Polynomial(range(4))], ids=repr)
def test_ordinary_folds_need_no_refit(model):
    (X, y, _), ctx = draw_data(400), Context.of()
    rows = np.arange(400).reshape(10, 40)
    fit = model.train(Training(X[None], y[None]), ctx)
    held_out, full_fit = fit.exclude_rows(rows, with_full_fit=True, ctx=ctx)(X[rows], ctx)
    assert_allclose(held_out.values[0], model.predict(X[40:], y[40:], X[:40]).swapaxes(0, 1))
    assert_allclose(full_fit.values[0], model.predict(X, y, X[:40]).swapaxes(0, 1))
