"""`LinearRegression` on sparse rows, and with no negative coefficient."""

import itertools
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

from knn_xp.estimators import LinearRegression


def fit_with_svd(X, y, w=None, intercept=True):
    """Return the minimum-norm coefficients, and the intercept."""
    w = np.ones(len(X)) if w is None else w
    centre, level = (intercept * np.average(a, axis=0, weights=w) for a in (X, y))
    root_weights = np.sqrt(w)
    coef = np.linalg.lstsq(
        (X - centre) * root_weights[:, None], ((y - level).T * root_weights).T, 1e-11
    )[0]
    return coef.T, level - centre @ coef


def make_sparse_rows(rng, n, p, density=0.1):
    return rng.normal(1, 1, (n, p)) * (rng.random((n, p)) < density)


def make_indicators(rng, n, levels):
    """Three factors, each of whose columns add up to a constant."""
    probabilities = 1 / np.arange(1, levels + 1)
    probabilities /= probabilities.sum()
    return np.hstack([np.eye(levels)[rng.choice(levels, n, p=probabilities)] for _ in range(3)])


@pytest.mark.default_cases(10)
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("targets", [(), (1,), (2,)])
@pytest.mark.parametrize(("n", "p"), [(1, 3), (60, 1), (90, 12), (20, 60), (700, 230), (60, 400)])
def test_sparse_fits_have_minimum_norm(intercept, targets, n, p):
    rng = np.random.default_rng([n, len(targets)])
    X, y = make_sparse_rows(rng, n, p), rng.normal(5, 1, (n, *targets))
    w = rng.integers(0, 4, n) + (np.arange(n) == 0) if targets else None
    kind = {(): sparse.csr_matrix, (1,): sparse.csc_array, (2,): sparse.coo_array}[targets]
    model = LinearRegression(fit_intercept=intercept).fit(kind(X), y, w)
    coef, level = fit_with_svd(X, y, w, intercept)
    assert_allclose(model.coef_, coef, atol=1e-7, strict=True)
    assert_allclose(model.intercept_, level, atol=1e-7)
    model, queries = pickle.loads(pickle.dumps(model)), make_sparse_rows(rng, 7, p)
    for query_rows in (queries, kind(queries)):
        assert_allclose(model.predict(query_rows), queries @ coef.T + level, atol=1e-6, strict=True)


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("p", [12, 220])
@pytest.mark.parametrize("max_exponent", [2, 8, 170])
def test_units_and_origins_of_sparse_columns_do_not_matter(p, max_exponent):
    rng = np.random.default_rng(p)
    X, y = make_sparse_rows(rng, 900, p), rng.normal(size=900)
    X[:, 0] = rng.integers(100, size=900)
    coef, _ = fit_with_svd(X, y)
    X[:, 0] += 2**40
    units = 2.0 ** np.round(3.3 * rng.uniform(-max_exponent, max_exponent, p))
    for memory_mb in (None, 1):
        model = LinearRegression(memory_mb=memory_mb).fit(sparse.csr_array(X * units), y)
        assert_allclose(model.coef_ * units, coef, atol=1e-8)


@pytest.mark.parametrize("levels", [5, 90])
def test_indicators_beside_a_large_column(levels):
    rng = np.random.default_rng(levels)
    X, y = np.c_[make_indicators(rng, 1500, levels), rng.normal(size=1500)], rng.normal(size=1500)
    coef, _ = fit_with_svd(X, y)
    units = np.r_[np.ones(3 * levels), 1e8]
    X = np.c_[X * units, np.full(1500, 0.1)]
    model = LinearRegression().fit(sparse.csr_array(X), y)
    assert_allclose(model.coef_ * np.r_[units, 1], np.r_[coef, 0], atol=1e-6)


@pytest.mark.default_cases(2)
@pytest.mark.parametrize("tol", [1e-6, 0])
@pytest.mark.parametrize(("n", "levels", "factors"), [(100_000, 20, 5), (300_000, 3, 2)])
def test_long_sums_of_indicators_do_not_hide_that_they_are_collinear(n, levels, factors, tol):
    rng = np.random.default_rng(0)
    column_indices = rng.geometric(0.3, (n, factors)) % levels + levels * np.arange(factors)
    X = sparse.csr_array(
        (np.ones(column_indices.size), column_indices.ravel(), factors * np.arange(n + 1))
    )
    coef = rng.normal(size=(factors, levels))
    coef = (coef - coef.mean(axis=1, keepdims=True)).ravel()
    assert_allclose(LinearRegression(tol=tol).fit(X, X @ coef).coef_, coef, atol=1e-3)


def test_tol_finds_sparse_fractions_that_sum_to_one():
    rng = np.random.default_rng(0)
    X = rng.dirichlet([2, 3, 4], 200).round(7)
    y = X @ [1, 2, 3] + rng.normal(0, 0.1, 200)
    coef = LinearRegression().fit(sparse.csr_array(X), y).coef_
    assert_allclose(coef, linear_model.LinearRegression().fit(X, y).coef_, atol=1e-5)


def test_nearly_collinear_sparse_columns_are_solved_or_reported():
    rng = np.random.default_rng(0)
    # Third differences take LSQR far more steps than they have columns.
    X = sparse.diags_array([1.0, -3, 3, -1], offsets=range(-3, 1), shape=(253, 250)).tocsr()
    X = X @ sparse.diags_array(rng.uniform(1, 2, 250))
    y = rng.normal(size=253)
    expected = X @ np.linalg.lstsq(X.toarray(), y)[0]
    model = LinearRegression(fit_intercept=False)
    assert_allclose(model.fit(X, y).predict(X), expected, atol=1e-7)
    with pytest.warns(ConvergenceWarning, match="250 sparse columns did not converge"):
        model.set_params(memory_mb=1).fit(X, y)


def test_sparse_rows_stay_sparse_and_unchanged():
    rng = np.random.default_rng(0)
    X = sparse.random_array((20_000, 2_000), density=0.003, rng=rng, format="csr")
    before, coef = X.copy(), rng.normal(size=2_000)
    tracemalloc.start()
    try:
        model = LinearRegression(tol=1e-10).fit(X, 3 + X @ coef)
        model.predict(X)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10 * X.data.nbytes
    assert_allclose(model.coef_, coef, atol=1e-8)
    assert (before != X).nnz == 0


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("max_exponent", [0, 2])
@pytest.mark.parametrize(
    ("n", "p", "density"), [(9000, 60, 0.5), (3000, 300, 0.25), (200, 3000, 0.1), (3e5, 4, 0.3)]
)
def test_many_entries_are_fitted_to_tol_and_as_well_as_by_scikit_learn(n, p, density, max_exponent):
    rng, n = np.random.default_rng(p), int(n)
    X = make_sparse_rows(rng, n, p, density)
    y, w = X @ rng.normal(size=p) + rng.normal(size=n), rng.uniform(0.5, 2, n)
    X[:, 1], X[:, 2] = 2 * X[:, 0], 0
    X *= 10 ** rng.uniform(-max_exponent, max_exponent, p)
    rows, (coef, _) = sparse.csr_array(X), fit_with_svd(X, y, w)
    models = [LinearRegression(n_jobs=1), LinearRegression(n_jobs=3, tol=1e-11)]
    default_error, tight_error, reference_error = (
        np.linalg.norm(model.fit(rows, y, w).coef_ - coef) / np.linalg.norm(coef)
        for model in (*models, linear_model.LinearRegression())
    )
    assert default_error < max(2 * reference_error, 1e-9)
    assert tight_error < 1e-8


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float32])
def test_types_and_repeated_entries(dtype):
    X = sparse.csr_array((np.ones(4, dtype), [0, 0, 1, 1], [0, 2, 3, 4, 4]), (4, 2))
    y = np.array([1, 2, 4, 0], np.float32)
    model = LinearRegression().fit(X, y)
    assert model.predict(X).dtype == model.coef_.dtype == (dtype if dtype is np.float32 else float)
    assert_allclose(model.predict(X), [1, 3, 3, 0], atol=1e-6)


def test_bad_sparse_input():
    X = sparse.csr_array(np.eye(3))
    with pytest.raises(TypeError, match=r"positive=True; pass X\.toarray"):
        LinearRegression(positive=True).fit(X, [1, 2, 3])
    with pytest.raises(ValueError, match="NaN"):
        LinearRegression().fit(X * np.nan, [1, 2, 3])
    with pytest.raises(ValueError, match="y holds NaN"):
        LinearRegression().fit(X, [1, 2, np.nan])
    with pytest.raises(ValueError, match="X has 2 features"):
        LinearRegression().fit(X, [1, 2, 3]).predict(X[:, :2])


def test_a_refit_forgets_the_rank():
    model = LinearRegression().fit([[0], [1], [3]], [1, 2, 3])
    model.set_params(positive=True).fit([[0], [1], [3]], [1, 2, 3])
    assert not hasattr(model, "rank_")
    assert not hasattr(model, "singular_")


def find_best_subset_error(X, y, w, intercept):
    """The least weighted error over every set of columns whose own fit has no negative slope."""
    errors = []
    for is_used in itertools.product([False, True], repeat=X.shape[1]):
        coef, level = fit_with_svd(X * is_used, y, w, intercept)
        if (coef >= -1e-12).all():
            errors.append(w @ (y - X @ coef - level) ** 2)
    return min(errors)


@pytest.mark.default_cases(20)
@pytest.mark.parametrize("seed", range(12))
def test_positive_fits_are_the_best(be, seed):
    rng = np.random.default_rng(seed)
    n, intercept = [1, 3, 40, 400][seed % 4], seed % 3 > 0
    X, y = rng.integers(-9, 9, (n, 5)) * 1.0, rng.normal(size=(n, 2))
    X[:, 3], X[:, 4] = X[:, 0], 7
    w = rng.integers(0, 4, n) + 1.0 * (np.arange(n) == 0)
    X_transformed = be.array((X + 2.0**30 * intercept) * 2.0 ** rng.integers(-200, 200, 5))
    model = LinearRegression(positive=True, fit_intercept=intercept, memory_mb=0.05)
    model = pickle.loads(pickle.dumps(model.fit(X_transformed, be.array(y), w)))
    assert (be.host(model.coef_) >= 0).all()
    best = [find_best_subset_error(X, target, w, intercept) for target in y.T]
    assert_allclose(w @ (y - be.host(model.predict(X_transformed))) ** 2, best, atol=1e-9)


@pytest.mark.parametrize("seed", range(8))
def test_wide_positive_fits_are_as_close_as_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    X, y = rng.random((20, 400)) ** (1 + seed), rng.normal(size=(20, 2)) * [1, seed % 3]
    X += seed // 4 * 5 * rng.random((20, 3)) @ rng.random((3, 400))
    options = {"positive": True, "fit_intercept": seed % 2 == 0}
    model, reference = LinearRegression(**options), linear_model.LinearRegression(**options)
    assert_allclose(model.fit(X, y).predict(X), reference.fit(X, y).predict(X), atol=1e-8)
    assert (model.coef_ >= 0).all()


@pytest.mark.parametrize("targets", [(), (1,), (3,)])
def test_positive_fits_match(targets):
    rng = np.random.default_rng(0)
    X, y = pd.DataFrame(rng.random((50, 6)), columns=list("abcdef")), rng.random((50, *targets))
    model = LinearRegression(positive=True).fit(X, y)
    reference = linear_model.LinearRegression(positive=True).fit(X, y)
    assert_allclose(model.coef_, reference.coef_, atol=1e-12, strict=True)
    assert_allclose(model.intercept_, reference.intercept_, strict=True)
    assert_allclose(model.predict(X), reference.predict(X), strict=True)


@pytest.mark.default_cases(49)
@parametrize_with_checks([LinearRegression(positive=True)])
def test_scikit_learn_check(estimator, check):
    check(estimator)
