"""`Linear`, `Polynomial` and `Ridge` against R and scikit-learn."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression, Ridge, RidgeClassifier
from sklearn.preprocessing import PolynomialFeatures

import knn_xp as kx
from knn_xp.models import Training
from tests.oracles import read, reference

DEGREES = [6, 0, 2, 1]


def predict_with_sklearn(X, y, queries, degree, alpha=0, weights=None):
    expand = PolynomialFeatures(degree).fit(X).transform
    model = Ridge(alpha, solver="svd") if alpha else LinearRegression(tol=1e-11)
    if degree == 0:
        return np.repeat(np.average(y, axis=0, weights=weights)[None], len(queries), axis=0)
    return model.fit(expand(X), y, sample_weight=weights).predict(expand(queries))


def predict_held_out(be, model, X, y, weights=None):
    """Leave-one-out predictions `(n, settings)`, computed in two tiles."""
    ctx, weights = be.context(), None if weights is None else be.array(weights[None])
    fit = model.train(Training(be.array(X[None]), be.array(y[None, :, None]), weights=weights), ctx)
    tiles = (slice(0, 3), slice(3, len(y)))
    return np.concat([be.host(fit.leave_one_out(t, ctx)[0].values)[0, :, :, 0] for t in tiles])


def test_workshop(be):
    train, grid = read("workshop/train.csv"), read("workshop/poly_grid.csv")
    r = json.loads(reference("workshop/expected.json").read_text())["poly"]
    model, x, y = kx.Polynomial(DEGREES), train.x.to_numpy(), train.y.to_numpy()
    predicted = be.host(model.predict(be.array(x), be.array(y), be.array(grid.x)))
    assert_allclose(predicted.T, grid[[f"fit_d{d}" for d in DEGREES]], atol=1e-12)
    press = ((predict_held_out(be, model, x[:, None], y) - y[:, None]) ** 2).sum(axis=0)
    assert_allclose(press, [r[f"d{d}"]["press"] for d in DEGREES], rtol=1e-12)
    assert model.effective_parameters(be.array(x)).tolist() == [7, 1, 3, 2]


@pytest.mark.default_cases(13)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("n", "p"), [(50, 1), (3, 1), (60, 3), (8, 3), (12, 9), (10, 20)])
def test_every_degree_of_every_member(be, n, p, weighted):
    rng = np.random.default_rng(n)
    X, y, queries = rng.normal(size=(3, n, p)), rng.normal(size=(3, n, 2)), rng.normal(size=(4, p))
    X[1, :, -1] = X[1, :, 0] if p > 1 else np.arange(n) % 2  # one member is rank-deficient
    weights = rng.uniform(0.5, 2, n) if weighted else None
    degrees = [3, 0, 1, 2] if p < 20 else [2, 0, 1]
    actual = kx.Polynomial(degrees).predict(
        *map(be.array, (X, y, queries)), sample_weight=weights, engine=be.engine
    )
    expected = [
        [predict_with_sklearn(X[b], y[b], queries, d, weights=weights) for d in degrees]
        for b in range(3)
    ]
    assert_allclose(be.host(actual), expected, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("alphas", [[1.0], [10, 0, 1e-3, 1], [1e-6, 1e12, 5]])
@pytest.mark.parametrize(("n", "p", "degree"), [(40, 5, 1), (6, 9, 1), (15, 200, 1), (30, 2, 3)])
def test_ridge(be, n, p, degree, alphas, weighted):
    rng = np.random.default_rng(n)
    X, queries = (rng.normal(1, 1, (m, p)) * np.geomspace(0.3, 3, p) for m in (n, 4))
    y, weights = rng.normal(size=n), rng.uniform(0.5, 2, n) if weighted else None
    actual = kx.Ridge(alphas, degree=degree).predict(
        *map(be.array, (X, y, queries)), sample_weight=weights
    )
    expected = [predict_with_sklearn(X, y, queries, degree, alpha, weights) for alpha in alphas]
    assert_allclose(be.host(actual), expected, rtol=1e-8, atol=1e-9)


def test_ridge_with_mixed_scales(be):
    rng = np.random.default_rng(0)
    X, y, units = rng.normal(size=(50, 3)), rng.normal(size=50), np.array([1e9, 1, 1e-200])
    actual = kx.Ridge([0.1, 30]).predict(be.array(X * units), be.array(y), be.array(X * units))
    A = np.c_[np.ones(50), X[:, :2]]  # the huge column is free, and the tiny one is no use
    expected = [A @ np.linalg.solve(A.T @ A + np.diag([0, 0, a]), A.T @ y) for a in (0.1, 30)]
    assert_allclose(be.host(actual), expected, atol=1e-12)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("n", [4, 14])
@pytest.mark.parametrize("model", [kx.Polynomial([2, 1]), kx.Ridge([0, 0.3, 5]), kx.Ridge(2)])
def test_leave_one_out_equals_refits(be, model, n, weighted):
    rng = np.random.default_rng(n)
    X, y = np.c_[rng.normal(size=(n, 2)), np.arange(n) == 3], rng.normal(size=n)  # leverage 1
    weights = rng.uniform(0.5, 2, n) if weighted else np.ones(n)
    settings = [(v, 0) if model.parameter == "degree" else (1, v) for v in model.values]
    masks = [np.arange(n) != i for i in range(n)]
    expected = [
        [predict_with_sklearn(X[mask], y[mask], X[~mask], *s, weights[mask])[0] for s in settings]
        for mask in masks
    ]
    assert_allclose(
        predict_held_out(be, model, X, y, weights if weighted else None), expected, atol=1e-8
    )


@pytest.mark.default_cases(6)
@pytest.mark.parametrize(
    "model", [kx.Polynomial([1, 0, 1]), kx.Ridge([0, 1e-9, 1e-4, 100]), kx.Ridge(1e-7)], ids=repr
)
def test_leave_one_out_of_wide_data_needs_no_refits(be, model, monkeypatch):
    rng = np.random.default_rng(0)
    X, y = rng.normal(3, 1, (12, 150)) * np.geomspace(0.1, 10, 150), rng.normal(size=12)
    settings = [(v, 0) if model.parameter == "degree" else (1, v) for v in model.values]
    masks = [np.arange(12) != i for i in range(12)]
    expected = [
        [predict_with_sklearn(X[mask], y[mask], X[~mask], *s)[0] for s in settings]
        for mask in masks
    ]
    monkeypatch.delattr(Training, "rows")
    assert_allclose(predict_held_out(be, model, X, y), expected, atol=1e-8)


def create_deficient_rows(kind, rng, n=14):
    """Rows of which some have leverage 1."""
    if kind == "dummies":
        return np.c_[rng.normal(size=n), np.eye(9)[np.r_[np.arange(9), rng.integers(0, 3, n - 9)]]]
    if kind == "dummies without a baseline":
        return np.eye(9)[np.r_[np.arange(9), rng.integers(1, 3, n - 9)]][:, 1:]
    if kind == "mixed into every column":
        return np.c_[rng.normal(size=(n, 2)), np.eye(n, 3)] @ rng.normal(size=(5, 8))
    X = rng.normal(size=(n, 150 if kind == "wide" else 20))
    X[1], X[2] = X[0], (X[3] + X[4]) / 2
    return X


KINDS = ["dummies", "dummies without a baseline", "mixed into every column", "wide", "narrower"]


@pytest.mark.default_cases(4)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("model", [kx.Polynomial([1, 0]), kx.Ridge([0, 1e-8, 1])], ids=repr)
def test_rows_of_leverage_one_need_no_refits(be, model, kind, weighted, monkeypatch):
    rng = np.random.default_rng(0)
    X, y = create_deficient_rows(kind, rng), rng.normal(size=14)
    X = X * 10 ** rng.uniform(-1, 1, X.shape[1]) + rng.normal(size=X.shape[1])
    weights = rng.uniform(0.5, 2, 14) * (np.arange(14) != 7) if weighted else np.ones(14)
    settings = [(v, 0) if model.parameter == "degree" else (1, v) for v in model.values]
    masks = [np.arange(14) != i for i in range(14)]
    expected = [
        [predict_with_sklearn(X[mask], y[mask], X[~mask], *s, weights[mask])[0] for s in settings]
        for mask in masks
    ]
    monkeypatch.delattr(Training, "rows")
    assert_allclose(
        predict_held_out(be, model, X, y, weights if weighted else None), expected, atol=1e-4
    )


@pytest.mark.default_cases(3)
@pytest.mark.parametrize("seed", range(12))
def test_each_member_of_a_batch_is_held_out_as_by_refits(be, seed):
    """An outlier's leverage rounds to 1 too, but the other rows determine its fit."""
    rng, ctx = np.random.default_rng(seed), be.context()
    X = np.stack([rng.permutation(create_deficient_rows("dummies", rng)) for _ in range(3)])
    X[0, 0, 0], X[1, :, 1:] = 10.0 ** rng.integers(3, 30), rng.normal(size=(14, 9))
    y = rng.normal(size=(3, 14, 2))
    models = [kx.Linear(), kx.Linear(intercept=False), kx.Ridge([1e-7, 1]), kx.Polynomial([2, 1])]
    model = models[seed % 4]
    if seed % 4 == 3:  # with squares in such different units, no fit has quite minimum norm
        X[0, 0, 0] = 10.0
    fit = model.train(Training(be.array(X), be.array(y)), ctx)
    actual = be.host(fit.leave_one_out(slice(0, 14), ctx)[0].values)
    for i in range(14):
        refit = model.predict(np.delete(X, i, 1), np.delete(y, i, 1), X[:, i : i + 1])
        assert_allclose(actual[:, i], refit[:, :, 0], rtol=1e-3, atol=1e-5)


def test_classification_is_regression_on_indicators(be):
    rng = np.random.default_rng(0)
    y = rng.integers(0, 3, 90)
    X, queries = rng.normal(size=(90, 2)) + np.eye(3, 2)[y], rng.normal(size=(200, 2))
    arrays = [be.array(x) for x in (X, y, queries)]
    classes = be.host(kx.Linear().predict(*arrays, loss="zero_one"))[0]
    assert (classes == RidgeClassifier(1e-12).fit(X, y).predict(queries)).all()
    expected = predict_with_sklearn(X, np.eye(3)[y], queries, 1)
    assert_allclose(be.host(kx.Linear().predict_proba(*arrays))[0], expected, atol=1e-12)


def test_large_offsets_in_x_and_y(be):
    x = np.arange(2000.0, 2021)
    y = 1e12 + (x - 2010) ** 3
    actual = kx.Polynomial(3).predict(be.array(x), be.array(y), be.array([2030.0]))
    assert_allclose(be.host(actual) - 1e12, [[8000]], atol=1e-3)


def test_through_the_origin():
    assert_allclose(kx.Linear(intercept=False).predict([1, 2], [3.0, 1.0], [10]), [[10]])


@pytest.mark.parametrize(
    ("create_model", "message"),
    [
        (lambda: kx.Polynomial([1, -1]), "degree=-1"),
        (lambda: kx.Polynomial(1.5), "whole number"),
        (lambda: kx.Ridge(-1), "alpha=-1"),
        (lambda: kx.Polynomial(9).predict(np.eye(30), np.ones(30), np.eye(30)), "monomials"),
    ],
)
def test_invalid_settings(create_model, message):
    with pytest.raises(ValueError, match=message):
        create_model()
