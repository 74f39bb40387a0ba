"""The lasso agrees with scikit-learn, and meets its optimality conditions on awkward data."""

import numpy as np
import pytest
from sklearn.linear_model import Lasso as ReferenceLasso

import knn_xp as kx
from knn_xp.backend import Context
from knn_xp.models.sparse_regression import lasso
from tests.models.sparse_regression.reference import (
    KINDS,
    SOLVER_BACKENDS,
    fit_coefficients,
    make_data,
    measure_kkt_violation,
    solve_least_squares,
)

ALPHAS = [0.3, 50, 1, 1e-9, 0.01, 0, 0.1, 0.3]


def fit_reference(X, y, alpha, weights=None):
    return ReferenceLasso(alpha, tol=1e-13, max_iter=10**6).fit(X, y, sample_weight=weights)


@pytest.mark.default_cases(3)
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(("n", "p"), [(40, 9), (12, 19)])
def test_it_agrees_with_scikit_learn(be, n, p, is_weighted):
    X, y = make_data("plain", n=n, p=p)
    X = X * np.linspace(0.5, 3, p) + 5
    weights = np.arange(n) % 4 * 1.5 if is_weighted else None
    alphas = [0.05, 2, 0.5]
    options = {"sample_weight": be.array(weights)} if is_weighted else {}
    fit = kx.Lasso(alphas).fit(be.array(X), be.array(y), engine=be.engine, **options)
    references = [fit_reference(X, y, alpha, weights) for alpha in alphas]
    coef = be.host(fit.coef)
    np.testing.assert_allclose(coef, [one.coef_ for one in references], atol=1e-8)
    np.testing.assert_array_equal(coef == 0, [one.coef_ == 0 for one in references])
    intercepts = [one.intercept_ for one in references]
    np.testing.assert_allclose(be.host(fit.intercept), intercepts, atol=1e-7)
    predictions = be.host(fit.predict(be.array(X + 1)))
    np.testing.assert_allclose(predictions, [one.predict(X + 1) for one in references], atol=1e-7)


@pytest.mark.default_cases(11)
@pytest.mark.parametrize("be", SOLVER_BACKENDS, indirect=True)
@pytest.mark.parametrize("kind", KINDS)
def test_it_meets_the_optimality_conditions(be, kind):
    X, y = make_data(kind)
    coef = fit_coefficients(kx.Lasso(ALPHAS), X, y, be.context())
    assert measure_kkt_violation(X, y, coef, ALPHAS) < 1e-11


@pytest.mark.parametrize(
    "seeds", [range(2), pytest.param(range(2, 12), marks=pytest.mark.exhaustive)]
)
@pytest.mark.parametrize("kind", KINDS)
def test_the_optimum_depends_on_neither_row_order_nor_engine(kind, seeds):
    for seed in seeds:
        rng = np.random.default_rng(seed)
        X, y = make_data(kind, seed, n=rng.integers(8, 40), p=rng.integers(7, 20))
        scale = bool(seed % 2)
        model = kx.Lasso(ALPHAS, relaxation=[0, 1], scale=scale)
        coef = fit_coefficients(model, X, y, Context.of(engine="tuned"))
        assert measure_kkt_violation(X, y, coef[::2], ALPHAS, scale=scale) < 1e-10
        order = rng.permutation(len(y))
        reordered = fit_coefficients(model, X[order], y[order], Context.of(engine="portable"))
        np.testing.assert_array_equal(coef == 0, reordered == 0)
        np.testing.assert_allclose((coef - reordered) * X.std(axis=0), 0, atol=1e-9)


@pytest.mark.default_cases(4)
@pytest.mark.parametrize("gap", [1e-3, 1e-7, 1e-10, 1e-13])
def test_nearly_duplicate_columns_leave_the_path_accurate(be, gap):
    X, y = make_data("plain", n=200, p=8)
    X[:, 4:] = X[:, :4] + gap * X[:, 4:]
    alphas = np.geomspace(2, 1e-3, 30)
    coef = fit_coefficients(kx.Lasso(alphas), X, y, be.context(memory_mb=0.02))
    assert measure_kkt_violation(X, y, coef, alphas) < 1e-10


def test_relaxation_weighs_in_least_squares_on_the_active_columns(be):
    X, y = make_data("plain")
    model = kx.Lasso([1, 0.1], relaxation=[0, 0.25, 1])
    expected = []
    for alpha, relaxation in model.values:
        coef = fit_reference(X, y, alpha).coef_
        least_squares, _ = solve_least_squares(X, y, np.flatnonzero(coef))
        expected.append((1 - relaxation) * coef + relaxation * least_squares)
    np.testing.assert_allclose(fit_coefficients(model, X, y, be.context()), expected, atol=1e-8)


@pytest.mark.parametrize("engine", ["portable", "tuned"])
def test_no_column_is_active_at_the_first_knot(engine):
    for seed in range(5):
        X, y = make_data("plain", seed)
        max_alpha = np.max(abs((y - y.mean()) @ X)) / len(y)
        model = kx.Lasso([max_alpha, 0.999 * max_alpha], relaxation=1)
        assert model.fit(X, y, engine=engine).effective_parameters().tolist() == [1, 2]


@pytest.mark.parametrize("engine", ["portable", "tuned"])
def test_scale_makes_units_irrelevant(engine):
    X, y = make_data("plain")
    units = 10.0 ** np.array([-200, -8, 0, 3, 8, 150, 200])
    coef = kx.Lasso(0.2, scale=True).fit(X * units, y, engine=engine).coef[0]
    expected = fit_reference(X / X.std(axis=0), y, 0.2).coef_
    np.testing.assert_allclose(coef * units * X.std(axis=0), expected, atol=1e-8)


def test_an_alpha_of_zero_gives_least_squares_or_the_sparse_interpolant():
    X, y = make_data("plain")
    np.testing.assert_allclose(kx.Lasso(0).predict(X, y, X), kx.Linear().predict(X, y, X))
    X, y = make_data("noiseless", n=30, p=60)
    coef = kx.Lasso(0).fit(X, y).coef[0]
    np.testing.assert_allclose(coef, np.pad([2, -1, 0.5], (0, 57)), rtol=1e-9)


def test_the_first_of_duplicate_columns_is_selected():
    X, y = make_data("duplicates")
    coef = kx.Lasso([0.1, 0]).fit(X, y).coef
    assert coef[:, :2].all()
    assert not coef[:, [3, 5]].any()


@pytest.mark.parametrize(
    ("model", "label", "parameter", "values"),
    [
        (kx.Lasso([1, 2]), "Lasso", "alpha", (1, 2)),
        (
            kx.Lasso(1, relaxation=[1], scale=True),
            "Lasso(relaxation=1.0, scale=True)",
            "alpha",
            (1,),
        ),
        (kx.Lasso(0.5, relaxation=[0, 1]), "Lasso(alpha=0.5)", "relaxation", (0, 1)),
        (
            kx.Lasso([2, 3], relaxation=[0, 1]),
            "Lasso(relaxation=(0.0, 1.0))",
            "alpha, relaxation",
            ((2, 0), (2, 1), (3, 0), (3, 1)),
        ),
    ],
)
def test_the_grid_is_named_after_what_varies(model, label, parameter, values):
    assert (model.label, model.parameter, model.values) == (label, parameter, values)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": -1}, "alpha=-1 must be a finite number"),
        ({"alpha": []}, "alpha must hold between 1 and"),
        ({"relaxation": [0, 1.5]}, "relaxation=1.5 must be between 0"),
        ({"scale": "yes"}, "scale='yes' must be True or False"),
        ({"alpha": range(2000), "relaxation": np.zeros(2000)}, "too many settings"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        kx.Lasso(**options)


@pytest.mark.parametrize("engine", ["portable", "tuned"])
def test_an_unfinished_path_raises(engine, monkeypatch):
    monkeypatch.setattr(lasso, "_MAX_STEPS_PER_COLUMN", 1)
    X, y = make_data("plain", p=8)
    with pytest.raises(ValueError, match="did not reach alpha=0 in 8 steps"):
        kx.Lasso([1, 0], relaxation=1).fit(X, y, engine=engine)
