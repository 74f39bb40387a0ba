"""The polynomial kernels against portable code, on sizes around their vectors and chunks."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import knn_xp as kx
from knn_xp import kernels
from knn_xp.backend import Context, to_host
from knn_xp.kernels import registry
from knn_xp.linalg.compiled import create_polynomial_design, find_polynomial_kernel
from knn_xp.models import Training, Workload
from tests.backends import BACKENDS, load

FIELDS = ("coef", "stderr", "intercept", "sigma", "r2", "leverage", "fitted", "residuals")


@pytest.fixture(params=[name for name in BACKENDS if name.endswith("tuned")])
def tuned(request):
    return load(request.param)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("n", [15, 16, 17, 120, 121, 250])
@pytest.mark.parametrize(
    ("p", "degree", "intercept"),
    [
        (1, 0, True),
        (3, 0, True),
        (1, 5, True),
        (2, 3, True),
        (9, 1, True),
        (1, 1, False),
        (5, 1, False),
    ],
)
def test_fits(tuned, p, degree, intercept, n, weighted):
    rng = np.random.default_rng(n)
    X, y = rng.lognormal(0, 0.5, (5, n, p)), rng.normal(size=(5, n, 2))
    w = rng.uniform(0.5, 2, (5, n)) * (np.arange(n) > 0) if weighted else None
    expected = kx.lstsq(X, y, degree, intercept, weights=w, engine="portable")
    X, y, w = tuned.array(X), tuned.array(y), tuned.array(w) if weighted else None
    assert find_polynomial_kernel(X, y, degree, intercept, tuned.context(), needs_residuals=True)
    actual = kx.lstsq(X, y, degree, intercept, weights=w, engine="tuned")
    for name in FIELDS:
        assert_allclose(
            to_host(getattr(actual, name)), getattr(expected, name), rtol=1e-8, atol=1e-10
        )


@pytest.mark.parametrize(("gap", "accepted"), [(1, True), (1e-4, True), (1e-7, False), (0, False)])
def test_only_nearly_collinear_columns_are_declined(tuned, gap, accepted):
    a, b, y = np.random.default_rng(0).normal(size=(3, 1, 50, 1))
    X, ctx = tuned.array(np.concat([a, a + gap * b], axis=2)), tuned.context()
    polynomial = kernels.find_kernel(registry.POLYNOMIAL, ctx, seconds_saved=0)
    data = (X, tuned.array(y), None)
    design = create_polynomial_design(X, None, 1, 1, True, polynomial, ctx)
    basis = design.basis
    actual = polynomial.factorise_design(
        (*data, ctx.zeros((1, 1, 1))), basis.kernel_arrays, design.tolerance, ctx
    )
    assert (actual is not None) == accepted
    if accepted:
        Q = to_host(actual[0][0] @ basis(X)[0])
        assert_allclose(Q @ Q.T, np.eye(3), atol=1e-11)
        assert_allclose(to_host(actual[1][0]), Q @ y[0], atol=1e-11)


def test_one_long_fit_on_two_threads_from_any_layout():
    rng = np.random.default_rng(0)
    X = np.asfortranarray(rng.integers(0, 99, (200_001, 3), dtype=np.int16))
    y = X @ [1.0, 2, 3] + rng.normal(size=len(X))
    actual, expected = (
        kx.lstsq(X, y, engine=errors, threads=2) for errors in ("tuned", "portable")
    )
    for name in FIELDS:
        assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("method", ["sample", "auto"])
@pytest.mark.parametrize("noise_sd", [0.5, lambda X: 0.1 + X[:, 0] ** 2], ids=["even", "varying"])
@pytest.mark.parametrize(("n", "p", "degrees"), [(40, 1, [6, 0, 1, 1]), (8, 2, [3, 1, 2])])
def test_study_sums(tuned, n, p, degrees, noise_sd, method):
    problem = kx.Problem(lambda X: np.sin(3 * X[:, 0]), kx.Uniform(0, 1, p=p), noise_sd)
    options = {"n": n, "replicates": 70, "at": 125, "method": method}
    actual, expected = (
        kx.simulate(problem, kx.Polynomial(degrees), **engine_options, **options).table(
            per_point=True
        )
        for engine_options in (tuned.study, {"engine": "portable"})
    )
    columns = ["bias", "variance", "variance_se"]
    assert_allclose(actual[columns], expected[columns], rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("noise", ["none", "even", "by row"])
@pytest.mark.parametrize("centre_shape", [(125, 3), (4, 125, 1), (4, 125, 3)])
@pytest.mark.parametrize("points_shape", [(125, 1), (4, 125, 1)])
def test_sums_at_the_points_of_each_group(tuned, points_shape, centre_shape, noise):
    rng, degrees, ctx = np.random.default_rng(0), [6, 0, 2], tuned.context()
    X, y = rng.normal(size=(2, 12, 40, 1))
    points, centre = rng.uniform(-9, 9, points_shape), rng.normal(size=centre_shape)
    variances = {"none": None, "even": 0.3, "by row": rng.random((12, 40))}[noise]
    device_variances = tuned.array(variances) if noise == "by row" else variances
    data = Training(tuned.array(X), tuned.array(y), variances=device_variances)
    plan = kx.Polynomial(degrees).select_plan(Workload.from_data("study_sums", data), ctx)
    actual = to_host(plan.compute_sums(data, 4, tuned.array(points), tuned.array(centre), ctx))
    expected = np.zeros((4, 3, 125, 3))
    for member, s in np.ndindex(12, 3):
        group, size = member // 3, degrees[s] + 1
        group_points = np.broadcast_to(points, (4, 125, 1))[group, :, 0]
        smoother = np.vander(group_points, size) @ np.linalg.pinv(np.vander(X[member, :, 0], size))
        errors = smoother @ y[member, :, 0] - np.broadcast_to(centre, (4, 125, 3))[group, :, s]
        variance = (
            smoother**2 @ np.broadcast_to(0 if noise == "none" else variances, (12, 40))[member]
        )
        expected[group, :, :, s] += errors, errors**2, variance
    assert_allclose(actual, expected[:, : 2 if noise == "none" else 3], rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("alpha", [[3.0], [1e-9, 0.5, 1e7], [1e250]], ids=str)
@pytest.mark.parametrize("columns", ["plain", "units", "collinear", "constant", "few rows"])
def test_batches_of_ridge_fits(tuned, columns, alpha):
    rng, n = np.random.default_rng(0), 3 if columns == "few rows" else 70
    X, y, w = rng.normal(size=(3, n, 4)), rng.normal(size=(3, n)), rng.uniform(0.5, 2, (3, n))
    X[:, :, 0] = {"collinear": X[:, :, 1], "constant": 7.0}.get(columns, X[:, :, 0])
    X *= [1e-4, 1, 1e4, 1] if columns == "units" else 1
    actual = kx.Ridge(alpha).predict(
        *map(tuned.array, (X, y, X[:, :3])), sample_weight=tuned.array(w), engine="tuned"
    )
    for member, s in np.ndindex(3, len(alpha)):
        fractions, roots = w[member] / w[member].sum(), np.sqrt(w[member])
        rows, mean = X[member] - fractions @ X[member], fractions @ y[member]
        stacked = np.vstack([rows * roots[:, None], np.sqrt(alpha[s]) * np.eye(4)])
        coef = np.linalg.lstsq(stacked, np.r_[(y[member] - mean) * roots, np.zeros(4)])[0]
        assert_allclose(to_host(actual)[member, s], mean + rows[:3] @ coef, rtol=0, atol=1e-7)


@pytest.mark.parametrize("kind", ["far", "rounded away", "constant", "three values", "skewed"])
def test_a_study_of_awkward_columns_agrees_with_portable_code(tuned, kind):
    def draw_features(rng, n):
        X = rng.random((n, 2))
        X[:, 0] = {
            "far": 1e9 + X[:, 0],
            "rounded away": 1e15 + X[:, 0],
            "constant": 5,
            "three values": rng.integers(3, size=n),
            "skewed": X[:, 0] ** -4,
        }[kind]
        return X

    problem = kx.Problem(lambda X: np.sin(3 * X[:, 1]), draw_features, 0.5)
    models = [kx.Polynomial([3, 0]), kx.Linear(columns=[0, 1, 2])]
    actual, expected = (
        kx.simulate(
            problem, models, 40, 6, at=draw_features(np.random.default_rng(0), 5), **engine_options
        )
        for engine_options in (tuned.study, {"engine": "portable"})
    )
    assert_allclose(actual.table().mse, expected.table().mse, rtol=1e-6)


@pytest.mark.default_cases(8)
@pytest.mark.parametrize("method", ["sample", "auto"])
@pytest.mark.parametrize("noise_sd", [0.5, lambda X: 0.1 + X[:, 0] ** 2], ids=["even", "varying"])
@pytest.mark.parametrize("alpha", [[2.0], [3, 0, 1e-3], [0.01, 1e12, 1, 2, 5, 9, 1e20]], ids=str)
@pytest.mark.parametrize(("n", "p", "degree"), [(40, 1, 3), (30, 7, 1), (4, 5, 1)])
def test_ridge_sums(n, p, degree, alpha, noise_sd, method):
    problem = kx.Problem(lambda X: np.sin(3 * X[:, 0]), kx.Uniform(0, 1, p=p), noise_sd)
    model, options = kx.Ridge(alpha, degree=degree), {"at": 125, "method": method}
    actual, expected = (
        kx.simulate(problem, model, n, 40, engine=engine, **options).table(per_point=True)
        for engine in ("tuned", "portable")
    )
    columns = ["bias", "variance", "variance_se"]
    assert_allclose(actual[columns], expected[columns], rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("m", [0, 1, 8, 121, 250])
@pytest.mark.parametrize(("p", "degree", "rows"), [(1, 0, 1), (1, 4, 5), (3, 2, 6), (10, 2, 13)])
def test_combinations_of_the_terms(p, degree, rows, m):
    rng, ctx = np.random.default_rng(m), Context.of(engine="tuned")
    kernel = kernels.find_kernel(registry.POLYNOMIAL, ctx, seconds_saved=0)
    design = create_polynomial_design(
        rng.normal(size=(3, 90, p)), None, 1, degree, True, kernel, ctx
    )
    queries = rng.normal(size=(1 + 2 * (m % 2), m, p)).astype(np.float32)
    coef, factors = rng.normal(size=(3, rows, design.basis.size)), rng.random((1, 7, rows))
    expected = coef @ design.basis(queries)
    assert_allclose(coef @ design.evaluate_basis(queries), expected, atol=1e-11, strict=True)
    squares = design.sum_scaled_squares(factors, coef, design.evaluate_basis(queries))
    assert_allclose(squares, factors @ expected**2, strict=True)


@pytest.mark.parametrize("n", [1, 7, 8, 129, 250])
@pytest.mark.parametrize("p", [1, 3, 8, 13])
def test_extents(n, p):
    X, ctx = np.random.default_rng(n).normal(size=(2, n, p)), Context.of(engine="tuned")
    actual = kernels.find_kernel(registry.POLYNOMIAL, ctx).compute_extent(
        X, None, np.array([1 / n]), ctx
    )
    assert_allclose(actual, [X.min(axis=1), X.max(axis=1), X.mean(axis=1)], atol=1e-15)
