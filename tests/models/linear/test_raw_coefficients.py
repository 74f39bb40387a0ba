"""The coefficients of a fit with a fixed basis, on the monomials in the features' own units."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import knn_xp as kx
from knn_xp.linalg.monomials import list_monomials
from knn_xp.models import Training
from knn_xp.models.fixed_basis import list_basis_terms, merge_terms

MODELS = [
    kx.Linear(),
    kx.Linear(intercept=False),
    kx.Linear(columns=[2, 0, 1]),
    kx.Polynomial(degree=[3, 0, 1]),
    kx.Polynomial(degree=2, intercept=False),
    kx.Ridge(alpha=[2, 0, 0.5]),
    kx.Ridge(alpha=1, degree=2),
    kx.Tuned(kx.Polynomial(degree=[0, 1, 2])),
]


def evaluate_monomials(X, terms):
    columns = []
    for monomial in list_monomials(terms.feature_count, terms.degree):
        column = np.ones(len(X))
        for feature, power in monomial:
            column *= X[:, feature] ** power
        columns.append(column)
    return np.column_stack(columns)


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.label)
def test_the_coefficients_reproduce_the_predictions(be, model):
    rng = np.random.default_rng(0)
    X = rng.normal(2, 1, size=(3, 30, 3))
    y = rng.normal(size=(3, 30, 2)) + X[..., :1] ** 2
    queries = rng.normal(size=(25, 3))
    ctx = be.context()
    fit = model.train(Training(be.array(X), be.array(y)), ctx)
    coefficients = be.host(fit.compute_coefficients(ctx))
    monomials = evaluate_monomials(queries, merge_terms(list_basis_terms(model, 3)))
    expected = be.host(fit.estimate(be.array(queries[None]), ctx).values)
    assert_allclose(np.einsum("mt,bsto->bmso", monomials, coefficients), expected, atol=1e-9)


def test_unused_terms_are_exact_zeros():
    rng = np.random.default_rng(0)
    data = Training(rng.normal(size=(1, 9, 3)), rng.normal(size=(1, 9, 1)))
    ctx = kx.backend.Context.of()
    fit = kx.Linear(columns=[1, 3], intercept=False).train(data, ctx)
    is_used = fit.compute_coefficients(ctx)[0, :, :, 0] != 0
    assert is_used.tolist() == [[False, True, False, False], [False, True, True, True]]


def test_other_models_have_no_fixed_basis():
    assert list_basis_terms(kx.KNN(k=1), 2) is None
    assert list_basis_terms(kx.Tuned(kx.KNN(k=[1, 2])), 2) is None
