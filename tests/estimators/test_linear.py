"""`LinearRegression` beside scikit-learn's, and where that one errs."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import linear_model

from knn_xp.estimators import LinearRegression
from knn_xp.least_squares import CollinearityWarning
from tests.oracles import DATA


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("weighted", [True, False])
@pytest.mark.parametrize("targets", [(), (1,), (3,)])
@pytest.mark.parametrize("p", [1, 4])
def test_fits_match(fit_intercept, weighted, targets, p):
    rng = np.random.default_rng(p)
    X, y = rng.normal(size=(40, p)), rng.normal(size=(40, *targets))
    weights = rng.random(40) if weighted else None
    actual_model, reference_model = (
        kind(fit_intercept=fit_intercept).fit(X, y, weights)
        for kind in (LinearRegression, linear_model.LinearRegression)
    )
    assert actual_model.get_params().items() >= reference_model.get_params().items()
    assert actual_model.rank_ == reference_model.rank_
    assert_allclose(actual_model.coef_, reference_model.coef_, strict=True)
    assert_allclose(actual_model.intercept_, reference_model.intercept_, strict=True)
    assert_allclose(actual_model.predict(X[:5]), reference_model.predict(X[:5]), strict=True)
    assert actual_model.score(X, y) == pytest.approx(reference_model.score(X, y))


def test_mixed_scales():
    X = np.c_[1e7 * np.arange(1, 5), [0, 1, 1, 0]]
    assert_allclose(LinearRegression().fit(X, X @ [1e-7, 5]).coef_, [1e-7, 5])


def test_collinear_columns_get_the_shortest_coefficients():
    a = np.arange(1.0, 5)
    with pytest.warns(CollinearityWarning, match="x0, x1"):
        model = LinearRegression().fit(np.c_[a, 2 * a], 5 * a)
    assert_allclose(model.coef_, [1, 2])
    assert model.rank_ == 1


def test_a_pickle_does_not_grow_with_the_rows():
    X = np.random.default_rng(0).normal(size=(20_000, 2))
    assert len(pickle.dumps(LinearRegression().fit(X, X[:, 0]))) < 10_000


@pytest.mark.filterwarnings("ignore::knn_xp.CollinearityWarning")
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(("n", "p"), [(30, 4), (5, 9), (20, 200), (1, 2)])
def test_singular_values(be, fit_intercept, n, p):
    rng = np.random.default_rng(n)
    X, y, w = 3 + rng.normal(size=(n, p)) * rng.uniform(1, 50, p), rng.random(n), rng.random(n)
    X[:, 0] = 2 * X[:, 1]
    actual_model = LinearRegression(fit_intercept=fit_intercept).fit(be.array(X), be.array(y), w)
    reference_model = linear_model.LinearRegression(fit_intercept=fit_intercept).fit(X, y, w)
    assert_allclose(
        be.host(actual_model.singular_), reference_model.singular_, atol=1e-9, strict=True
    )


@pytest.mark.parametrize("units", [[1, 1, 1], [1e6, 1, 1e-3]])
@pytest.mark.parametrize("weighted", [False, True])
def test_shares_that_sum_to_one_but_for_rounding(be, units, weighted):
    rng = np.random.default_rng(0)
    shares = rng.dirichlet([2, 3, 4], 200).round(7)
    X, y = shares * units, shares @ [1, 2, 3] + rng.normal(0, 0.1, 200)
    w = rng.uniform(0.5, 2, 200) if weighted else None
    with pytest.warns(CollinearityWarning, match="x0, x1, x2"):
        model = LinearRegression(engine=be.engine).fit(be.array(X), be.array(y), w)
    reference_model = linear_model.LinearRegression().fit(shares, y, w)
    assert model.rank_ == reference_model.rank_ == 2
    assert_allclose(be.host(model.predict(be.array(X))), reference_model.predict(shares), atol=1e-5)
    if units == [1, 1, 1]:
        assert_allclose(be.host(model.coef_), reference_model.coef_, atol=1e-5)
    assert LinearRegression(tol=1e-9).fit(X, y, w).rank_ == 3


@pytest.mark.filterwarnings("ignore::knn_xp.CollinearityWarning")
@pytest.mark.parametrize("seed", range(30))
def test_tol_is_judged_on_standardised_columns(seed):
    rng = np.random.default_rng(seed)
    tol, intercept = 10.0 ** -rng.integers(3, 9), seed % 3 > 0
    X = rng.standard_t(2, (500, 4))
    X[:, 3] = X[:, 0] - X[:, 1] + tol * rng.choice([0.1, 30]) * X[:, 0].std() * rng.normal(size=500)
    X = (X + 1000 * intercept) * 10.0 ** rng.integers(-8, 8, 4)
    centred = X - intercept * X.mean(axis=0)
    rank = np.linalg.matrix_rank(centred / np.linalg.norm(centred, axis=0), rtol=tol)
    assert LinearRegression(tol=tol, fit_intercept=intercept).fit(X, X[:, 2]).rank_ == rank


def test_a_bad_tol_is_refused():
    with pytest.raises(ValueError, match="tol=-1"):
        LinearRegression(tol=-1).fit([[0], [1]], [0, 1])


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("targets", [(), (1,), (3,)])
def test_edited_coefficients_are_used(be, fit_intercept, targets):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(20, 2)), rng.normal(size=(20, *targets))
    actual_model = LinearRegression(fit_intercept=fit_intercept).fit(be.array(X), be.array(y))
    reference_model = linear_model.LinearRegression(fit_intercept=fit_intercept).fit(X, y)

    def edit_coefficients(model, step):
        if step == 0:
            model.coef_[..., 0] = 0
        elif step == 1:
            model.intercept_ = 7
        else:
            model.coef_ = np.arange(8.0).reshape(4, 2)

    for step in range(3):
        edit_coefficients(actual_model, step)
        edit_coefficients(reference_model, step)
        for model in (actual_model, pickle.loads(pickle.dumps(actual_model))):
            assert_allclose(
                be.host(model.predict(be.array(X))), reference_model.predict(X), strict=True
            )
    actual_model.coef_ = [1, 2, 3]
    with pytest.raises(ValueError, match=r"coef_ has shape \(3,\)"):
        actual_model.predict(be.array(X))


def test_a_version_1_pickle_follows_edits():
    model = pickle.loads((DATA / "v1" / "pickles" / "linear-default.pickle").read_bytes())
    model.coef_[:] = 0
    assert_allclose(model.predict([[5, 9]]), [model.intercept_])


def test_unedited_predictions_keep_their_digits_far_from_the_origin():
    steps = np.arange(10.0)[:, None]
    model = pickle.loads(pickle.dumps(LinearRegression().fit(1e14 + steps, steps[:, 0] / 3)))
    assert_allclose(model.predict(1e14 + steps), steps[:, 0] / 3, atol=1e-12)


def test_ransac_knows_how_many_rows_it_needs():
    X = np.arange(30.0)[:, None]
    y = np.where(X[:, 0] == 7, 500, 2 * X[:, 0])
    model = linear_model.RANSACRegressor(LinearRegression(), random_state=0).fit(X, y)
    assert_allclose(model.estimator_.coef_, [2])
