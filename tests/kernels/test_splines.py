"""The kernel for splines, against exact arithmetic on truncated powers."""

import pickle
from decimal import Decimal, localcontext

import numpy as np
import pytest

import knn_xp as kx
from knn_xp.backend import Context
from knn_xp.models import Training

TUNED, PORTABLE = (Context.of(engine=engine) for engine in ("tuned", "portable"))
DISTRIBUTIONS = {
    "uniform": lambda rng, n: rng.random(n),
    "skewed": lambda rng, n: np.exp(2 * rng.normal(size=n)),
    "heavy-tailed": lambda rng, n: rng.standard_cauchy(n),
    "repeated": lambda rng, n: rng.integers(0, 5, n) * 1.0,
    "clustered": lambda rng, n: rng.integers(0, 3, n) + 1e-3 * rng.random(n),
}
MODELS = [kx.Spline([2, 3, 7]), kx.Spline(penalty=[1e-6, 0.1, 1e20]), kx.Spline(6, penalty=1e-3)]


def to_decimals(values):
    return np.array([Decimal(float(value)) for value in values])


def compute_exact_smoother(x, weights, size, penalty, queries):
    """The weights `(m, n)` that the spline gives to y."""
    distinct = np.unique(x[weights > 0])
    knots = to_decimals(np.quantile(distinct, np.linspace(0, 1, min(size, len(distinct)))))
    if size >= len(distinct):
        knots = to_decimals(distinct)

    def evaluate_curved_terms(t, power):
        ramps = np.maximum(t[:, None] - knots, Decimal(0)) ** power
        steps = (ramps[:, :-1] - ramps[:, -1:]) / (knots[-1] - knots[:-1])
        return steps[:, :-1] - steps[:, -1:]

    def evaluate_basis(t):
        return np.c_[t * 0 + 1, t, evaluate_curved_terms(t, 3)]

    with localcontext(prec=120):
        curvature = np.c_[knots * 0, knots * 0, 6 * evaluate_curved_terms(knots, 1)]
        a, b, h = curvature[:-1], curvature[1:], np.diff(knots)
        rough = (a.T * h @ (2 * a + b) + b.T * h @ (a + 2 * b)) / 6
        rows = evaluate_basis(to_decimals(x))
        right = rows.T * to_decimals(weights)
        system = np.c_[right @ rows + Decimal(penalty) * rough, right]
        for j in range(len(system)):
            pivot = system[j] / system[j, j]
            system -= np.outer(system[:, j], pivot)
            system[j] = pivot
        return (evaluate_basis(to_decimals(queries)) @ system[:, len(system) :]).astype(float)


def compute_exact_smoothers(model, x, weights, queries):
    """`(settings, m, n)`."""
    if model.penalty is None:
        return np.stack([compute_exact_smoother(x, weights, df, 0, queries) for df in model.df])
    size = model.df or 200
    return np.stack([compute_exact_smoother(x, weights, size, s, queries) for s in model.penalty])


def assert_close(actual, expected, rtol):
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=rtol * np.median(abs(expected)))


@pytest.mark.default_cases(5)
@pytest.mark.parametrize("model", MODELS, ids=repr)
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("weighted", [False, True])
def test_values_variances_and_traces_are_exact(model, distribution, weighted):
    rng, n = np.random.default_rng(0), 24
    x, y, noise = (
        DISTRIBUTIONS[distribution](rng, 2 * n).reshape(2, n),
        rng.normal(size=(2, n, 2)),
        rng.random((2, n)),
    )
    weights = 1e-8 * rng.random((2, n)) * (np.arange(n) % 7 > 0) if weighted else None
    queries = np.r_[x[0], DISTRIBUTIONS[distribution](rng, 8), x.min() - 1, x.max() + 1][
        None, :, None
    ]
    fit = model.train(Training(x[..., None], y, weights=weights), TUNED)
    noisy = model.train(Training(x[..., None], y, weights=weights, variances=noise), TUNED)
    assert fit.pieces
    values, variance = (
        fit.estimate(queries, TUNED).values,
        noisy.estimate(queries, TUNED).variance,
    )
    for i in (1, 0):
        row_weights = np.ones(n) if weights is None else weights[i]
        smoothers = compute_exact_smoothers(model, x[i], row_weights, queries.ravel())
        assert_close(values[i], (smoothers @ y[i]).swapaxes(0, 1), 1e-8)
        assert_close(variance[i], (smoothers**2 @ noise[i]).T, 1e-6)
    assert_close(fit.effective_parameters(TUNED), np.trace(smoothers, axis1=1, axis2=2), 1e-8)


@pytest.mark.default_cases(2)
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_leaving_out_a_row_of_an_exact_smoothing_spline(distribution):
    rng, model = np.random.default_rng(1), kx.Spline(penalty=[0.01, 10])
    x, y, weights = DISTRIBUTIONS[distribution](rng, 12), rng.normal(size=12), rng.random(12)
    fit = model.train(Training(x[None, :, None], y[None, :, None], weights=weights[None]), TUNED)
    without = (weights * (np.arange(12) != i) for i in range(12))
    expected = [
        compute_exact_smoothers(model, x, w, x[[i]])[:, 0] @ y for i, w in enumerate(without)
    ]
    assert_close(
        fit.leave_one_out(slice(0, 12), TUNED)[0].values[0, ..., 0], np.array(expected), 1e-8
    )


@pytest.mark.parametrize("model", MODELS, ids=repr)
@pytest.mark.parametrize("method", ["auto", "sample"])
def test_a_study_is_the_same_on_both_engines(model, method):
    problem = kx.problems.cosine_cubic(noise_sd=lambda X: 0.2 + X[:, 0])
    tuned, portable = (
        kx.simulate(problem, model, 40, 12, method=method, engine=engine, memory_mb=8).table()
        for engine in ("tuned", "portable")
    )
    np.testing.assert_allclose(*(x.select_dtypes(float) for x in (tuned, portable)), 1e-9, 1e-12)


def test_a_fit_answers_without_the_kernel_that_made_it():
    rng = np.random.default_rng(2)
    data, queries = Training(*rng.random((2, 1, 300, 1))), rng.random((1, 9, 1))
    fit = kx.Spline(penalty=1e-3).train(data, TUNED)
    copied = pickle.loads(pickle.dumps(fit)).estimate(queries, PORTABLE)
    assert_close(copied.values, fit.estimate(queries, TUNED).values, 1e-9)


def test_leaving_out_a_row_of_each_member_of_a_batch():
    rng, model = np.random.default_rng(3), kx.Spline([3, 5])
    x, y = rng.random((2, 3, 10))
    held_out = model.train(Training(x[..., None], y[..., None]), TUNED).leave_one_out(
        slice(2, 5), TUNED
    )
    for i in range(2, 5):
        smoothers = compute_exact_smoothers(model, x[1], 1.0 * (np.arange(10) != i), x[1, [i]])
        assert_close(held_out[0].values[1, i - 2, :, 0], smoothers[:, 0] @ y[1], 1e-8)


@pytest.mark.parametrize("engine", ["tuned", "portable"])
def test_a_smoothing_spline_on_a_tiny_span_is_a_line(engine):
    x, y = np.random.default_rng(4).random((2, 20))
    actual = kx.Spline(penalty=1e-3).predict(1e-300 * x, y, 1e-300 * x, engine=engine)
    assert_close(actual[0], np.polyval(np.polyfit(x, y, 1), x), 1e-10)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_sizes_that_share_a_pass_fit_as_each_would_alone(distribution):
    rng, sizes = np.random.default_rng(5), [9, 2, 5, 100, 3, 30, 17]
    x, y = DISTRIBUTIONS[distribution](rng, 900), rng.normal(size=900)
    alone = [kx.Spline(df).predict(x, y, x, engine="tuned")[0] for df in sizes]
    assert_close(kx.Spline(sizes).predict(x, y, x, engine="tuned"), np.array(alone), 1e-8)
