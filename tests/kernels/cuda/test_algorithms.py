"""Each CUDA algorithm, forced at a small size. These need a GPU, or `tests/cuda_host`."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import knn_xp as kx
from knn_xp import kernels
from knn_xp.kernels import registry
from knn_xp.kernels.contracts.knn import AggregationRule, KNNRequest
from knn_xp.kernels.cuda import launch, occupancy
from knn_xp.kernels.cuda.knn import means, rules, sizing
from knn_xp.kernels.cuda.search import algorithms, neighbor_lists, scan, screen, tree
from tests.backends import has_gpu, load
from tests.kernels.test_conformance import check_knn_sums
from tests.kernels.test_knn_rules import check_request
from tests.oracles import KINDS, awkward_rows, naive_neighbors

HALF, DOUBLE = screen.PRECISIONS


@pytest.fixture(params=["cupy-tuned"] if has_gpu() else [])
def cuda(request):
    return load(request.param)


def check_neighbors(cuda, actual, X, queries, k, power=2):
    sums, indices = naive_neighbors(X, queries, k, power)
    assert_array_equal(cuda.host(actual[1]), indices)
    assert_allclose(cuda.host(actual[0]), sums, rtol=0 if power in (1, 2, np.inf) else 1e-14)


def draw_rows_and_queries(kind, n, p, m=3, dtype=float):
    rng = np.random.default_rng(n + p)
    return awkward_rows(kind, rng, n, p).astype(dtype), awkward_rows(kind, rng, m, p)


def test_the_registry_finds_the_cuda_search(cuda):
    assert kernels.find_kernel(registry.CUDA_SEARCH, cuda.context()) is algorithms


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("n", "p", "k"), [(1500, 2, 10), (1025, 6, 140)])
def test_tree(cuda, kind, n, p, k):
    ctx, (X, queries) = cuda.context(), draw_rows_and_queries(kind, n, p)
    check_neighbors(
        cuda, tree.Tree(cuda.array(X), ctx).query(cuda.array(queries), k, 2, ctx), X, queries, k
    )


@pytest.mark.parametrize(
    ("n", "k", "power", "dtype"),
    [
        (1, 1, 2, "f4"),
        (33, 33, 2, "u1"),
        (700, 5, 1, "f4"),
        (700, 5, np.inf, "i8"),
        (700, 5, 3.5, "f8"),
        (32 * 1024 + 1, 5, 2, "f4"),
    ],
)
def test_tree_at_any_size_power_and_type(cuda, n, k, power, dtype):
    ctx, (X, queries) = cuda.context(), draw_rows_and_queries("normal", n, 1 if n > 1000 else 3)
    X, queries = np.abs(20 * X).astype(dtype), np.abs(20 * queries)
    actual = tree.Tree(cuda.array(X), ctx).query(cuda.array(queries), k, power, ctx)
    check_neighbors(cuda, actual, X, queries, k, power)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("precision", screen.PRECISIONS, ids=str)
def test_screen_rules_out_no_neighbour(cuda, kind, precision, monkeypatch):
    monkeypatch.setattr(screen, "compute_candidate_limit", lambda rows, k: rows)
    ctx, (X, queries) = cuda.context(), draw_rows_and_queries(kind, 600, 19)
    actual = screen.CublasScreen(cuda.array(X), ctx).query(cuda.array(queries), 7, precision, ctx)
    assert not cuda.host(actual[2]).any()
    check_neighbors(cuda, actual, X, queries, 7)


@pytest.mark.parametrize("precision", screen.PRECISIONS, ids=str)
@pytest.mark.parametrize("size", [1e-170, 1e-25, 1e25, 1e100])
def test_screen_with_rows_of_very_unlike_sizes(cuda, precision, size):
    ctx, (X, queries) = cuda.context(), draw_rows_and_queries("normal", 300, 9, 4)
    X[1::2] *= size
    X[::2] = np.where(np.arange(150)[:, None] % 3, X[::2], 0)
    queries[::2] *= size
    actual = screen.CublasScreen(cuda.array(X), ctx).query(cuda.array(queries), 5, precision, ctx)
    check_neighbors(cuda, actual, X, queries, 5)


@pytest.mark.parametrize("p", [1, 8, 130])
def test_float16_products_stay_within_their_error_bound(cuda, p):
    ctx, (X, _) = cuda.context(), draw_rows_and_queries("heavy", 64, p)
    X[:32] = 1 + np.abs(X[:32]) / 1e3  # rounding errors that all point one way
    rows = screen.CublasScreen(cuda.array(np.zeros((1, p))), ctx)
    _, directions = rows._convert_to_polar(cuda.array(X), 64, HALF, ctx)
    units = X / np.linalg.norm(X, axis=1, keepdims=True)
    error = cuda.host(directions.dot(directions.T)).astype(float) / 128**2 - units @ units.T
    assert np.abs(error).max() < 0.76 * screen.compute_error_bound(HALF, p)


@pytest.mark.parametrize(
    ("kind", "steps"),
    [("normal", [HALF]), ("clustered", [HALF, DOUBLE]), ("duplicated", [HALF, DOUBLE, "tree"])],
)
def test_queries_that_a_screen_abandons_go_to_the_next(cuda, kind, steps, monkeypatch):
    monkeypatch.setattr(screen, "compute_candidate_limit", lambda rows, k: 150)
    stages, query = [], screen.CublasScreen.query
    monkeypatch.setattr(screen.CublasScreen, "query", lambda *a: stages.append(a[3]) or query(*a))
    X, queries = draw_rows_and_queries(kind, 1500, 12)
    run_tree = algorithms._run_tree
    monkeypatch.setattr(algorithms, "_run_tree", lambda *a: stages.append("tree") or run_tree(*a))
    actual = algorithms._run_screen(cuda.array(X), cuda.array(queries), 3, 2, cuda.context())
    check_neighbors(cuda, actual, X, queries, 3)
    assert stages == steps


@pytest.mark.parametrize("memory", [2**30, 2**17], ids=["in parts", "in tiles"])
@pytest.mark.parametrize(("kind", "k", "dtype"), [("discrete", 4, "f4"), ("normal", 40, "f8")])
def test_rows_are_shared_among_warps_and_cut_into_tiles(cuda, memory, kind, k, dtype):
    ctx = replace(cuda.context(), memory=memory)
    X, queries = draw_rows_and_queries(kind, 8300, 10, 2, dtype)
    assert memory < X.nbytes or neighbor_lists.count_parts(8300, 2, k, ctx) == 2
    rows, device_queries = cuda.array(X), cuda.array(queries)
    check_neighbors(
        cuda,
        [a[0] for a in scan.find_nearest(rows[None], device_queries[None], k, 2, ctx)],
        X,
        queries,
        k,
    )
    check_neighbors(
        cuda, screen.CublasScreen(rows, ctx).query(device_queries, k, HALF, ctx), X, queries, k
    )


@pytest.mark.parametrize("query_sets", [1, 7])
@pytest.mark.parametrize(
    ("search", "memory"),
    [("search_by_scan", 2**30), ("search_by_scan", 2**14), ("search_by_screen", 2**30)],
)
def test_batches_of_views_with_their_own_or_shared_queries(
    cuda, query_sets, search, memory, monkeypatch
):
    monkeypatch.setattr(
        occupancy, "BUSY_WARPS", 3
    )  # long runs, in which the estimated k-th distance is too small
    ctx, rng = replace(cuda.context(), memory=memory), np.random.default_rng(query_sets)
    X = (rng.normal(size=(7, 140, 2)) * rng.uniform(5, 50, (7, 1, 1))).astype(np.int16)
    queries = rng.normal(size=(query_sets, 3, 2))
    actual = getattr(algorithms, search)(cuda.array(X)[:, ::-1], cuda.array(queries), 9, 2, ctx)
    for i in range(7):
        check_neighbors(cuda, [a[i] for a in actual], X[i, ::-1], queries[i % query_sets], 9)


@pytest.mark.parametrize(
    ("n", "p", "m", "ks", "scale"),
    [
        (300, 1, 3, (100, 2), 1),
        (260, 2, 3, (256, 129), 1),
        (256, 1, 130, (70, 32, 33), 1),
        (50, 1, 4, (1, 9, 50), 1e-16),
    ],
    ids=["scan", "largest k", "window", "window with ties from rounding"],
)
@pytest.mark.parametrize("share_ties", [False, True])
def test_knn_over_runs_and_tiles_of_replicates(cuda, n, p, m, ks, scale, share_ties, monkeypatch):
    monkeypatch.setattr(occupancy, "BUSY_WARPS", 6)
    rng = np.random.default_rng(n)
    X, y = scale * rng.normal(size=(2, 5, n, p)), rng.normal(size=(2, 5, n))
    X[:, 1] = X[:, 1].round()
    points, centre = rng.normal(size=(1, m, p)), rng.normal(size=(1, m, len(ks)))
    ctx = replace(cuda.context(), memory=12 * scan.estimate_row_bytes(n, p + 2))
    check_knn_sums(cuda, X, y, 0.5, points, ks, share_ties, centre, ctx)


@pytest.mark.parametrize(
    ("size", "offset", "gap"),
    [(1, 0, 1), (1, 0, 1e-8), (1, 300, 1e-5), (1e-25, 0, 1), (1e25, 0, 1)],
    ids=["plain", "near ties", "far from the centre", "tiny", "huge"],
)
@pytest.mark.parametrize(("n", "k"), [(40, 1), (150, 30), (33, 33)])
def test_knn_trusts_a_float32_order_only_where_it_is_proved(
    cuda, size, offset, gap, n, k, monkeypatch
):
    monkeypatch.setattr(
        occupancy, "BUSY_WARPS", 1
    )  # one warp estimates the k-th distance over all replicates
    rng = np.random.default_rng(n)
    X, y = rng.normal(size=(1, 12, n, 3)), rng.normal(size=(1, 12, n))
    X[:, 1::2, 1:6] = X[:, 1::2, :1] * 0.1 * (1 + gap * rng.normal(size=(1, 6, 5, 3)))
    X, points = size * X + offset, size * 0.1 * rng.normal(size=(1, 3, 3)) + offset
    X[0, 0, n // 2] = 0  # the filter's centre
    ks = tuple(range(1, k + 1))
    check_knn_sums(cuda, X, y, y * y, points, ks, True, np.zeros((1, 3, 1)), cuda.context())


def test_shapes_that_a_sort_does_faster_are_declined(cuda):
    ctx, X = cuda.context(), cuda.array(np.zeros((3000, 1)))
    assert not algorithms.TreeSearch(X, 2, 64, ctx).query(X[:1], 3000, ctx)
    assert not algorithms.search_by_scan(X[None], X[None, :1], 3000, 2, ctx)
    ks, y = (sizing.MAX_K + 1,), X[None, None, :, 0]
    request = KNNRequest(X[None, None], y, None, X[None, :1], ks, True, X[None, :1, :1])
    assert not means.supports_request(request, ctx)


@pytest.mark.parametrize("power", [1, 2, np.inf, 0.5, 3.5])
@pytest.mark.parametrize(
    ("size", "offset"), [(1, 0), (1, 3e7), (1e-21, 0), (1e-42, 0), (1e18, 0), (1e37, 0), (1e50, 0)]
)
def test_the_float32_filter_keeps_rows_that_it_cannot_tell_apart(cuda, power, size, offset):
    rng = np.random.default_rng(0)
    # Shuffles of one row are equally far from the query, but for a change that float32 loses.
    X = rng.permuted(np.tile(rng.normal(size=9), (700, 1)), axis=1) * (
        1 + 1e-9 * rng.random((700, 1))
    )
    X, queries = size * X + offset, np.full((1, 9), 0.1 * size + offset)
    queries = np.vstack([queries, size * rng.normal(size=(5, 9)) + offset])
    X[350] = 0  # the filter's centre
    actual = algorithms._run_scan(cuda.array(X), cuda.array(queries), 3, power, cuda.context())
    if power in (1, 2, np.inf):
        check_neighbors(cuda, actual, X, queries, 3, power)
        return
    # A card rounds other powers in its own way, which may reorder rows whose sums agree to 1e-14.
    expected_sums, _ = naive_neighbors(X, queries, 3, power)
    differences = X[cuda.host(actual[1])] - queries[:, None]
    assert_allclose(cuda.host(actual[0]), expected_sums, rtol=1e-14)
    assert_allclose(np.sum(abs(differences) ** power, axis=2), expected_sums, rtol=1e-14)


def test_work_is_cut_into_bounded_launches(cuda, monkeypatch):
    launched, limit = [], 2**16
    monkeypatch.setattr(means, "get_speed_factor", lambda ctx: 1)
    for module in (scan, screen, tree, means):
        monkeypatch.setattr(module, "MAX_OPERATIONS", limit)
        monkeypatch.setattr(
            module,
            "launch_kernel",
            lambda *a, **k: launched.append((a[0], k)) or launch.launch_kernel(*a, **k),
        )
    ctx, (X, queries) = cuda.context(), draw_rows_and_queries("normal", 9000, 6, 32)
    for search in (algorithms._run_scan, algorithms._run_tree, algorithms._run_screen):
        check_neighbors(cuda, search(cuda.array(X), cuda.array(queries), 3, 2, ctx), X, queries, 3)
    rows, y = X[:4800].reshape(8, 2, 300, 6), X[:4800, 0].reshape(8, 2, 300)
    check_knn_sums(cuda, rows, y, y * y, queries[None, :4], (1, 3), True, y[:, :1, :2], ctx)
    assert max(options.get("operation_count", 0) for _, options in launched) <= 1.1 * limit
    names = [name for name, _ in launched]
    assert min(map(names.count, ["scan", "tree", "screen", "path"])) > 1


@pytest.mark.parametrize("p", [1, 3])
def test_a_study_gives_the_portable_numbers(cuda, p):
    problem = kx.problems.cubic(p, noise_sd=lambda X: 1 + X[:, 0] ** 2)
    simulate = partial(kx.simulate, problem, kx.KNN(k=[1, 4]), 20, 40, at=3, threads=1)
    tuned, portable = simulate(**cuda.study).table(), simulate(engine="portable").table()
    assert_allclose(tuned[["bias2", "variance"]], portable[["bias2", "variance"]], rtol=1e-9)


@pytest.mark.parametrize("limit", ["none", "replicates", "groups"])
@pytest.mark.parametrize("kind", ["normal", "discrete"])
@pytest.mark.parametrize(("n", "p"), [(256, 1), (257, 2)])
def test_weighted_studies_at_the_largest_k_and_in_parts(cuda, monkeypatch, n, p, kind, limit):
    rng, ks = np.random.default_rng(n), (*range(40, 0, -1), n - 1, 40)
    X, y = awkward_rows(kind, rng, 6 * n, p).reshape(2, 3, n, p), rng.normal(size=(2, 3, n))
    centre, rule = rng.normal(size=(2, 2, 1)), AggregationRule("gaussian")
    request = KNNRequest(X, y, y * y, X[:, 0, :2] + 1, ks, True, centre, rule=rule)
    assert rules.supports_request(request, cuda.context())
    if limit != "none":
        max_operations = rules._estimate_operations(request) * (4 if limit == "replicates" else 1)
        monkeypatch.setattr(rules, "MAX_OPERATIONS", max_operations)
        monkeypatch.setattr(rules, "get_speed_factor", lambda _: 1)
    check_request(cuda, request)
    check_request(
        cuda,
        request._replace(
            variances=None, points=X[:, :, -2:], centre=None, first_left_out_row=n - 2
        ),
    )
