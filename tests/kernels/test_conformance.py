"""One suite for every kernel and its portable implementation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import knn_xp as kx
from knn_xp import kernels
from knn_xp.backend import Context, philox
from knn_xp.kernels import registry
from knn_xp.kernels.contracts.knn import KNNRequest
from knn_xp.models import Training
from tests.models.naive_knn import naive_weights
from tests.oracles import KINDS, awkward_rows, naive_neighbors

POWERS = {"euclidean": 2, "manhattan": 1, "chebyshev": np.inf}


def check_search(be, X, queries, k, metric="euclidean"):
    distances, indices = kx.neighbors(
        be.array(X), be.array(queries), k, metric=metric, engine=be.engine
    )
    distances, indices = be.host(distances), be.host(indices)
    assert distances.dtype == X.dtype
    for member in np.ndindex(X.shape[:-2]):
        sums, expected = naive_neighbors(X[member], queries, k, POWERS[metric])
        assert_array_equal(indices[member], expected)
        roots = np.sqrt(sums) if metric == "euclidean" else sums
        assert_array_equal(distances[member], roots.astype(X.dtype))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize(("n", "p", "k"), [(81, 1, 30), (333, 3, 7), (257, 20, 10)])
def test_search_matches_the_definition(be, kind, batch, n, p, k):
    rng = np.random.default_rng(n)
    X = awkward_rows(kind, rng, n * int(np.prod(batch)), p).reshape(*batch, n, p)
    check_search(be, X, awkward_rows(kind, rng, 11, p), k)


@pytest.mark.parametrize("metric", POWERS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize(("n", "p", "k"), [(1, 1, 1), (130, 2, 130), (700, 5, 300), (99, 37, 1)])
def test_search_at_ragged_sizes_and_large_k(be, metric, dtype, batch, n, p, k):
    rng = np.random.default_rng(k)
    X, queries = rng.normal(size=(*batch, n, p)), rng.normal(size=(5, p))
    check_search(be, X.round(1).astype(dtype), queries.round(1).astype(dtype), k, metric)


@pytest.mark.parametrize("normal", [False, True])
@pytest.mark.parametrize("size", [1, 7, 300])
def test_random_numbers_follow_one_stream(be, normal, size):
    ctx, replicates, seed = be.context(), np.array([0, 5, 2**33 + 1]), 2**63 + 12345
    generator = kernels.find_kernel(registry.RANDOM, ctx) or philox
    values = be.host(
        generator.fill(philox.Request(seed, 3, be.array(replicates), size, normal, -1.0, 2.5), ctx)
    )
    expected = philox.fill(
        philox.Request(seed, 3, replicates, size, normal, -1.0, 2.5), Context.of()
    )
    assert_allclose(values, expected, rtol=0, atol=1e-13 if normal else 0)


def compute_naive_sums(X, y, variances, points, ks, share_ties, centre):
    groups, m = len(X), points.shape[1]
    centre = np.broadcast_to(centre, (groups, m, len(ks)))
    variances = np.broadcast_to(0 if variances is None else variances, y.shape)
    expected, ties = np.zeros((groups, 3, m, len(ks))), "share" if share_ties else "index"
    for group, replicate, i, j in np.ndindex(*X.shape[:2], m, len(ks)):
        w = naive_weights(X[group, replicate], points[group % len(points), i], ks[j], ties=ties)
        errors = w @ y[group, replicate] - centre[group, i, j]
        expected[group, :, i, j] += [errors, errors**2, w**2 @ variances[group, replicate]]
    return expected


def compute_portable_sums(request, ctx):
    """The same sums from the model's own estimates, one group at a time."""
    xp, (X, y, noise, points, ks, share_ties, centre, *_) = ctx.xp, request
    model, groups = kx.KNN(ks, ties="share" if share_ties else "index"), []
    for i in range(X.shape[0]):
        variances = noise[i, ...] if hasattr(noise, "shape") else noise
        fit = model.train(Training(X[i, ...], y[i, ...][..., None], variances=variances), ctx)
        estimate = fit.estimate(points[i % points.shape[0], ...][None, ...], ctx)
        errors = estimate.values[..., 0] - centre[i % centre.shape[0], ...]
        terms = [errors, errors * errors] + (
            [] if variances is None else [estimate.variance + 0 * errors]
        )
        groups.append(xp.sum(xp.stack(terms), axis=1))
    return xp.stack(groups)


def check_knn_sums(be, X, y, variances, points, ks, share_ties, centre, ctx):
    expected = compute_naive_sums(X, y, variances, points, ks, share_ties, centre)
    noise = be.array(variances) if np.ndim(variances) else variances
    X, y, points, centre = map(be.array, (X, y, points, centre))
    request = KNNRequest(X, y, noise, points, ks, share_ties, centre)
    kernel = kernels.find_kernel(registry.KNN_MEANS, ctx)
    assert kernel is None or kernel.supports_request(request, be.context())
    sums = kernel.compute_sums(request, ctx) if kernel else compute_portable_sums(request, ctx)
    assert_allclose(be.host(sums), expected[:, : 2 + (noise is not None)], rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("kind", ["normal", "offset", "discrete", "duplicated", "fine"])
@pytest.mark.parametrize("noise", [None, "constant", "varying"])
@pytest.mark.parametrize("share_ties", [False, True])
@pytest.mark.parametrize(
    ("n", "p", "ks"), [(40, 1, (1, 2, 3, 40)), (150, 4, (33, 1, 7, 7)), (70, 20, (5,))]
)
def test_knn_sums_match_a_loop(be, kind, noise, share_ties, n, p, ks):
    rng = np.random.default_rng(p)
    X, points = awkward_rows(kind, rng, 6 * n, p).reshape(2, 3, n, p), awkward_rows(kind, rng, 9, p)
    y, centre = rng.normal(size=(2, 3, n)), rng.normal(size=(1, 9, len(ks)))
    variances = {None: None, "constant": 0.3, "varying": rng.random((2, 3, n))}[noise]
    check_knn_sums(be, X, y, variances, points[None], ks, share_ties, centre, be.context())


@pytest.mark.default_cases(7)
@pytest.mark.parametrize(("sets", "centres"), [(3, (3, 1)), (3, (3, 3)), (3, (1, 3)), (1, (3, 1))])
@pytest.mark.parametrize(("n", "p", "m"), [(40, 1, 11), (60, 3, 11), (1000, 2, 25)])
def test_knn_sums_at_each_groups_own_points(be, sets, centres, n, p, m):
    rng, ks = np.random.default_rng(n), (8, 1, 8)
    # Tenths give sums that differ in their last bit and have the same square root.
    X, points = rng.normal(size=(3, 2, n, p)), rng.normal(size=(sets, m, p)).round(1)
    X[:, 0] = X[:, 0].round(1)
    y, centre = rng.normal(size=(3, 2, n)), rng.normal(size=(centres[0], m, centres[1]))
    check_knn_sums(be, X, y, 0.3, points, ks, True, centre, be.context())
