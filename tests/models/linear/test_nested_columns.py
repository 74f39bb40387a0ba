"""`Linear(columns=)` against a separate fit to each number of leading columns."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import knn_xp as kx
from knn_xp.models import Training
from tests.models.linear.test_least_squares import KINDS, create_deficient_rows, predict_held_out


def compute_smoother_matrix(X, queries, j, weights=None, intercept=True):
    """The weights `(m, n)` of the minimum-norm fit to the first j columns."""
    w = np.ones(len(X)) if weights is None else weights
    mean = w / w.sum() * intercept
    centre, root_weights = mean @ X[:, :j], np.sqrt(w)[:, None]
    inverse = np.linalg.pinv(root_weights * (X[:, :j] - centre), rtol=1e-11)
    return mean + (queries[:, :j] - centre) @ inverse @ (root_weights * (np.eye(len(X)) - mean))


SHAPES = [
    (30, 6, [4, 0, 6, 1, 4, 2]),
    (30, 9, [2, 3]),
    (7, 12, range(13)),
    (1, 3, range(4)),
    (9, 200, [200, 3, 150, 20]),  # the widest fits work in the space of the rows
    (20, 170, range(171)),  # unless there are many of them
]


@pytest.mark.default_cases(5)
@pytest.mark.parametrize(("weighted", "intercept"), [(False, True), (True, True), (False, False)])
@pytest.mark.parametrize(("n", "p", "columns"), SHAPES, ids=str)
def test_values_and_variances_of_every_member(be, n, p, columns, weighted, intercept):
    rng, ctx = np.random.default_rng(n), be.context()
    X, queries = (rng.normal(1, 1, (2, m, p)) * rng.uniform(0.3, 3, p) for m in (n, 4))
    X[1, :, 2] = X[1, :, 0] - 2 * X[1, :, 1]
    y, noise = rng.normal(size=(2, n, 2)), rng.uniform(1, 2, (2, n)) if weighted else 0.3
    w, columns = (
        rng.uniform(0.5, 2, n) if weighted else None,
        [j for j in columns if j or intercept],
    )
    options = {"weights": be.array(w[None]), "variances": be.array(noise)} if weighted else {}
    data = Training(be.array(X), be.array(y), **{"variances": noise} | options)
    fit = kx.Linear(columns, intercept=intercept).train(data, ctx)
    actual = fit.estimate(be.array(queries), ctx)
    S = np.array(
        [
            [compute_smoother_matrix(X[b], queries[b], j, w, intercept) for j in columns]
            for b in (0, 1)
        ]
    )
    assert_allclose(be.host(actual.values), np.einsum("bsmn,bnt->bmst", S, y), rtol=1e-7, atol=1e-8)
    variance = np.einsum("bsmn,bn->bms", S**2, np.broadcast_to(noise, (2, n)))
    assert_allclose(be.host(actual.variance), variance, rtol=1e-7)
    assert fit.effective_parameters(ctx).tolist() == [min(n, j + intercept) for j in columns]


@pytest.mark.default_cases(14)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("kind", [*KINDS, "general"])
def test_leave_one_out_needs_no_refits(be, kind, weighted, monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(14, 17)) if kind == "general" else create_deficient_rows(kind, rng)
    X, y = X * 10 ** rng.uniform(-1, 1, X.shape[1]), rng.normal(size=14)
    w, p = rng.uniform(0.5, 2, 14) if weighted else np.ones(14), X.shape[1]
    columns = [p, *range(0, min(p, 18), 2), 2]
    masks = [np.arange(14) != i for i in range(14)]
    expected = [
        [(compute_smoother_matrix(X[mask], X[~mask], j, w[mask]) @ y[mask])[0] for j in columns]
        for mask in masks
    ]
    monkeypatch.delattr(Training, "rows")
    actual = predict_held_out(be, kx.Linear(columns), X, y, w if weighted else None)
    assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.default_cases(5)
@pytest.mark.parametrize("model", [kx.Linear([3, 1, 2]), kx.Polynomial([2, 1])], ids=repr)
def test_leave_one_out_beside_a_far_row(be, model):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(20, 3)), rng.normal(size=20)
    X[0, 0] = 1e5
    refits = [model.predict(np.delete(X, i, 0), np.delete(y, i), X[[i]])[:, 0] for i in range(20)]
    assert_allclose(predict_held_out(be, model, X, y), refits, rtol=1e-5)


@pytest.mark.parametrize("noise_sd", [0.5, lambda X: 0.2 + X[:, 0]], ids=["even", "uneven"])
@pytest.mark.parametrize("n", [30, 4])
def test_a_study_integrates_the_noise_out(be, n, noise_sd):
    problem, columns = kx.problems.friedman1(7, noise_sd=noise_sd), [5, 0, 2]
    at = kx.Uniform(0, 1, 7).sample(9, seed=1)
    study = kx.simulate(problem, kx.Linear(columns), n=n, replicates=20, at=at, **be.study)
    errors = []
    for replicate in range(20):
        X, _ = problem.sample(n, replicate=replicate)
        S = np.array([compute_smoother_matrix(X, at, j) for j in columns])
        noise = (noise_sd(X) if callable(noise_sd) else np.full(n, noise_sd)) ** 2
        errors.append((S @ problem.truth(X) - problem.truth(at)) ** 2 + S**2 @ noise)
    table = study.table()
    assert_allclose(table.mse, np.mean(errors, axis=(0, 2)), rtol=1e-8)
    assert (table.parameter.tolist(), table.value.tolist()) == (["columns"] * 3, columns)


def test_classes_of_a_data_frame():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(60, 3)), columns=["a", "b", "c"])
    y = np.where(X.a + X.b + rng.normal(size=60) > 0, "yes", "no")
    actual = kx.Linear([1, 2]).predict(X, y, X[["c", "b", "a"]])
    assert (actual == [kx.Linear().predict(X[c], y, X[c])[0] for c in (["a"], ["a", "b"])]).all()


@pytest.mark.exhaustive
@pytest.mark.parametrize("columns", [range(1, 201), range(10, 201, 10)], ids=str)
def test_the_budget_holds_for_wide_fits(columns):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(24, 20, 200)), rng.normal(size=(24, 20))
    tracemalloc.start()
    kx.Linear(columns).predict(X, y, X[0], memory_mb=16, engine="portable")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 * 2**20


def test_a_model_stored_without_columns_is_the_same_model():
    stored = pickle.loads(pickle.dumps(kx.Linear()))
    del vars(stored)["columns"]
    assert stored == kx.Linear()
    assert stored.signature == "Linear degree=[1]"
    assert kx.Linear([1, 2], intercept=False).signature == "Linear(intercept=False) columns=[1, 2]"


@pytest.mark.parametrize(
    ("create_model", "message"),
    [
        (lambda: kx.Linear(columns=[1, -1]), "columns=-1"),
        (lambda: kx.Linear(columns=["age"]), "select them from X"),
        (lambda: kx.Linear(columns=[]), "between 1 and"),
        (lambda: kx.Linear(columns=0, intercept=False), "nothing to fit"),
        (lambda: kx.Linear(columns=4).fit(np.eye(3), np.ones(3)), "use columns <= 3"),
    ],
)
def test_invalid_settings(create_model, message):
    with pytest.raises(ValueError, match=message):
        create_model()
