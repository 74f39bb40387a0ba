"""Local polynomials on every engine, with least squares at each point as the oracle."""

import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.preprocessing import PolynomialFeatures

import knn_xp as kx
from knn_xp.backend import Context
from knn_xp.kernels.contracts.local_polynomial import LocalPolynomialRequest
from knn_xp.kernels.contracts.weights import WINDOW_FUNCTIONS
from knn_xp.models import Training
from knn_xp.models.local_polynomial.sums import compute_window_sums, find_local_kernel
from knn_xp.models.weighting import KERNELS

WEIGHTS = {
    "gaussian": lambda u: np.exp(-u * u / 2),
    "epanechnikov": lambda u: np.maximum(1 - u * u, 0),
    "tricube": lambda u: np.maximum(1 - u**3, 0) ** 3,
    "triangular": lambda u: np.maximum(1 - u, 0),
}


def compute_naive_sums(request):
    def get_member(x, member):
        return x[member % len(x)]

    (_, m, _), settings = request.points.shape, len(request.bandwidths)
    expected = np.zeros((request.group_count, m, settings, request.channel_count))
    for member, i, s in np.ndindex(request.group_count * request.replicate_count, m, settings):
        group = member // request.replicate_count
        differences = (
            get_member(request.X, member) - get_member(request.points, group)[i]
        ) / request.bandwidths[s]
        w = WEIGHTS[request.weight_function](np.linalg.norm(differences, axis=1))
        w *= 1 if request.weights is None else get_member(request.weights, member)
        if request.point_rows is not None and not request.with_leverage:
            w[request.point_rows[0, i]] = 0
        terms = PolynomialFeatures(request.degree).fit_transform(differences)
        row = np.linalg.pinv(np.sqrt(w)[:, None] * terms)[0] * np.sqrt(w)
        channels = list(row @ get_member(request.y, member))
        if request.centre is not None:
            error = channels[0] - get_member(request.centre, group)[i, s]
            channels = [error, error**2]
        if request.with_leverage:
            channels.append(row[request.point_rows[0, i]])
        if request.variances is not None:
            channels.append(row**2 @ get_member(request.variances, member))
        expected[group, i, s] += channels
    return expected


def compute_sums_on(be, request, **limits):
    """The sums, and the fraction of the cells that a kernel left to portable code."""
    ctx = be.context(**limits)
    request = LocalPolynomialRequest(
        *(be.array(x) if isinstance(x, np.ndarray) else x for x in request)
    )
    if kernel := find_local_kernel(request, ctx):
        declined = be.host(kernel.compute_sums(request, ctx)[1]).mean()
        return be.host(compute_window_sums(request, kernel, ctx)), declined
    assert be.engine == "portable"
    groups, replicate_count = request.group_count, request.replicate_count
    if replicate_count > 1:  # portable code takes one replicate in each group
        points = be.host(request.points)
        points = be.array(points.repeat(replicate_count if len(points) > 1 else 1, axis=0))
        request = request._replace(
            points=points, group_count=groups * replicate_count, replicate_count=1
        )
    actual = be.host(compute_window_sums(request, None, ctx))
    return actual.reshape(groups, replicate_count, *actual.shape[1:]).sum(axis=1), None


def test_the_kernels_know_every_weight_function():
    assert set(WINDOW_FUNCTIONS) == set(KERNELS) == set(WEIGHTS)


@pytest.mark.default_cases(11)
@pytest.mark.parametrize("use", ["predict", "leave out", "trace", "study"])
@pytest.mark.parametrize(
    ("n", "p", "degree", "weight_function"),
    [
        (40, 5, 0, "triangular"),
        (150, 1, 1, "gaussian"),
        (70, 3, 1, "epanechnikov"),
        (131, 2, 2, "tricube"),
    ],
)
def test_sums_match_least_squares_at_each_point(be, n, p, degree, weight_function, use):
    rng, bandwidths = np.random.default_rng(n), (0.5 * p, 0.3 * p)
    X, y = 100 + rng.random((6, n, p)), rng.normal(size=(6, n, 1))
    weights, variances = rng.random((1, n)) * (np.arange(n) % 5 > 0), rng.random((6, n))
    rows, points = np.arange(n - 9, n)[None], 100 + rng.random((2, 9, p))
    parts = {
        "predict": (X[:1], np.dstack([y, y**2])[:2], None, None, points, None, None),
        "leave out": (X[:2], y[:1], weights, variances[:2], X[:2, -9:], rows, None),
        "trace": (X[:2], y[:2], weights, variances[:1], X[:2, -9:], rows, None),
        "study": (X, y, None, variances, points, None, rng.normal(size=(1, 9, 2))),
    }[use]
    request = LocalPolynomialRequest(
        *parts, bandwidths, weight_function, degree, 2, 3 if use == "study" else 1, use == "trace"
    )
    actual, declined = compute_sums_on(be, request)
    assert_allclose(actual, compute_naive_sums(request), rtol=1e-9, atol=1e-10)
    assert not declined


@pytest.mark.parametrize("memory_mb", [None, 0.5])
def test_ill_conditioned_windows_join_the_sums_of_a_study(be, memory_mb):
    rng = np.random.default_rng(0)
    X, y, points = rng.random((6, 40, 3)), rng.normal(size=(6, 40, 1)), rng.random((1, 30, 3))
    noise, centre = rng.random((6, 40)), rng.normal(size=(1, 30, 2))
    request = LocalPolynomialRequest(
        X, y, None, noise, points, None, centre, (0.3, 0.9), "epanechnikov", 1, 2, 3
    )
    actual, declined = compute_sums_on(be, request, memory_mb=memory_mb, threads=1)
    unsummed = compute_window_sums(
        request._replace(group_count=6, replicate_count=1), None, Context.of()
    )
    assert_allclose(actual, unsummed.reshape(2, 3, 30, 2, 3).sum(axis=1), rtol=1e-9, atol=1e-9)
    assert declined is None or 0.1 < declined < 0.5


@pytest.mark.parametrize("weight_function", WINDOW_FUNCTIONS[1:3])
def test_rows_on_the_edge_of_a_window_count_as_in_array_code(be, weight_function):
    """On a grid, the last bit of a distance decides which rows a window holds."""
    x, y = np.arange(21)[None, :, None] / 10, np.random.default_rng(0).normal(size=(1, 21, 1))
    points, bandwidths = np.arange(-4, 45)[None, :, None] / 20, (0.01, 0.05, 0.1, 0.15, 0.3)
    request = LocalPolynomialRequest(
        x, y, None, y[..., 0] ** 2, points, None, None, bandwidths, weight_function, 1, 1
    )
    assert_allclose(
        compute_sums_on(be, request)[0], compute_window_sums(request, None, Context.of()), atol=1e-9
    )


def test_a_line_through_very_unequal_weights_matches_exact_arithmetic(be):
    x, y, points = [0, 1, 2.5, 2.75], [1, -2, 0.5, 3], np.linspace(0.1, 0.9, 17)
    expected = []
    for point in points:
        w = [Fraction(np.exp(-(((item - point) / 0.13) ** 2) / 2)) for item in x]
        rows = list(zip(w, map(Fraction, x), map(Fraction, y), strict=True))
        mx, my = (sum(row[0] * row[i] for row in rows) / sum(w) for i in (1, 2))
        slope = sum(a * (b - mx) * c for a, b, c in rows) / sum(
            a * (b - mx) ** 2 for a, b, _ in rows
        )
        expected.append(float(my + slope * (Fraction(point) - mx)))
    arrays = (np.array(item, float)[None, :, None] for item in (x, y))
    request = LocalPolynomialRequest(
        *arrays, None, None, points[None, :, None], None, None, (0.13,), "gaussian", 1, 1
    )
    actual, declined = compute_sums_on(be, request)
    assert_allclose(actual.ravel(), expected, rtol=0, atol=1e-10)
    assert not declined


@pytest.mark.parametrize("bandwidths", [[1e-170, 1], [1, 1e60], [1e-20]], ids=str)
@pytest.mark.parametrize("size", [1, 1e300])
def test_extreme_bandwidths_and_targets(be, bandwidths, size):
    x, model = np.array([0.0, 1, 3]), kx.LocalLinear(bandwidths)
    actual = model.predict(be.array(x), be.array(size * x), [0.75, 2.25], engine=be.engine)
    expected = [[1, 3] if h < 1 else [0.75, 2.25] for h in bandwidths]
    assert_allclose(be.host(actual) / size, expected, rtol=1e-9)


def test_members_that_differ_only_in_y(be):
    rng, model = np.random.default_rng(0), kx.LocalLinear([0.2, 0.5])
    x, y, queries = rng.random((1, 20, 1)), rng.normal(size=(3, 20, 2)), rng.random((4, 1))
    actual = model.predict(be.array(x), be.array(y), be.array(queries), engine=be.engine)
    assert_allclose(be.host(actual), [model.predict(x[0], item, queries) for item in y])


@pytest.mark.parametrize("after_trace", [False, True])
def test_leave_one_out_from_leverages_matches_refits(be, after_trace):
    """The narrow windows hold single rows and duplicates, whose leverages say nothing or a half."""
    rng, ctx = np.random.default_rng(0), be.context()
    x, y = rng.random((30, 1)).round(2), rng.normal(size=(30, 2))
    model = kx.LocalLinear([0.5, 0.004, 0.2, 0.04], kernel="tricube")
    fit = model.train(Training(be.array(x[None]), be.array(y[None])), ctx)
    if after_trace:
        fit.effective_parameters(ctx)
    held_out, fitted = (be.host(item.values)[0] for item in fit.leave_one_out(slice(7, 30), ctx))
    for i in range(7, 30):
        others = np.delete(x, i, axis=0), np.delete(y, i, axis=0)
        assert_allclose(held_out[i - 7], model.predict(*others, x[[i]])[:, 0], atol=1e-10)
    assert_allclose(fitted.swapaxes(0, 1), model.predict(x, y, x[7:]), atol=1e-12)


@pytest.mark.parametrize("settings", [3, 7, 43])
def test_any_number_of_bandwidths(be, settings):
    rng, bandwidths = np.random.default_rng(0), tuple(np.geomspace(1, 0.1, settings).tolist())
    (X, y), points = rng.random((2, 1, 140, 1)), rng.random((1, 2, 1))
    centre = rng.random((1, 2, settings))
    request = LocalPolynomialRequest(
        X, y, None, X[..., 0], points, None, centre, bandwidths, "gaussian", 1, 1
    )
    assert_allclose(compute_sums_on(be, request)[0], compute_naive_sums(request), rtol=1e-9)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "model",
    [kx.LocalLinear(np.geomspace(0.02, 1, 50), kernel="tricube"), kx.Partition(range(1, 20))],
)
def test_kernels_keep_the_memory_budget(model):
    X = np.random.default_rng(0).random((3000, 2))
    tracemalloc.start()
    out = model.predict(X[:500], X[:500, 0], X, memory_mb=4, threads=2, engine="tuned")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < out.nbytes + 4 * 2**20
