"""The portable algorithms and their filters, against the naive definition."""

import math
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from knn_xp.backend import Context
from knn_xp.search.algorithms import direct, filtered
from knn_xp.search.algorithms.matrix_product import ProductFilter
from knn_xp.search.algorithms.shortlists import SciPyTreeFilter, WindowFilter
from knn_xp.search.reductions import select_smallest
from knn_xp.search.sums import compute_sums
from tests.backends import BACKENDS, load
from tests.oracles import KINDS, awkward_rows, naive_neighbors, naive_sums


@pytest.fixture(params=[name for name in BACKENDS if name.endswith("portable")])
def be(request):
    return load(request.param)


def draw_data(kind, n, p, m):
    rng = np.random.default_rng(n + p)
    return awkward_rows(kind, rng, n, p), awkward_rows(kind, rng, m, p)


def assert_matches_definition(be, X, queries, k, power=2, **options):
    """Check every portable algorithm that supports these rows."""
    builders = []
    if power == 2:
        builders += [filtered.build_product_search, filtered.build_in_place_product_search]
    if X.shape[1] == 1:
        builders.append(filtered.build_window_search)
    if be.xp is np:
        builders += [filtered.build_scipy_tree_search, filtered.build_scipy_scan_search]
    ctx = be.context(**options)
    expected_sums, expected_indices = naive_neighbors(X, queries, k, power)
    for build in builders:
        sums, indices = build(be.array(X), power, 64, ctx).query(be.array(queries), k, ctx)
        assert_array_equal(be.host(sums), expected_sums)
        assert_array_equal(be.host(indices), expected_indices)


def measure_resolved_fraction(be, row_filter, X, queries, k, power=2):
    """Return the fraction of the queries that a filter resolves, and check their results."""
    result = row_filter.find_nearest(be.array(queries), k, be.context())
    sums, indices, is_unresolved = map(be.host, result)
    expected_sums, expected_indices = naive_neighbors(X, queries, k, power)
    assert_array_equal(sums[~is_unresolved], expected_sums[~is_unresolved])
    assert_array_equal(indices[~is_unresolved], expected_indices[~is_unresolved])
    return 1 - is_unresolved.mean()


@pytest.mark.default_cases(12)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("n", "p", "m", "k"),
    [(2001, 1, 70, 9), (2003, 2, 70, 1), (1999, 16, 40, 5), (700, 90, 33, 40), (3000, 40, 3, 4)],
)
def test_searcher_matches_the_definition(be, kind, n, p, m, k):
    assert_matches_definition(be, *draw_data(kind, n, p, m), k)


@pytest.mark.parametrize("kind", ["normal", "offset", "discrete", "duplicated"])
@pytest.mark.parametrize("power", [1, math.inf])
@pytest.mark.parametrize("p", [1, 2, 3, 20])
def test_other_norms(be, kind, power, p):
    assert_matches_definition(be, *draw_data(kind, 1500, p, 50), 3, power)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.int64])
@pytest.mark.parametrize(("p", "m"), [(1, 60), (30, 2), (30, 60)])
def test_narrow_and_integer_rows(be, dtype, p, m):
    rng = np.random.default_rng(p)
    assert_matches_definition(
        be, rng.uniform(0, 256, (3000, p)).astype(dtype), rng.uniform(0, 256, (m, p)), 6
    )


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("kind", ["normal", "clustered", "duplicated", "discrete"])
@pytest.mark.parametrize("p", [1, 12])
def test_blocks_of_rows_under_a_small_budget(be, kind, p):
    assert_matches_definition(be, *draw_data(kind, 4000, p, 60), 3, memory_mb=0.3)


@pytest.mark.default_cases(5)
@pytest.mark.parametrize("scale", [1e-40, 1e-23, 1e-19, 1e17, 3e18, 1e30])
@pytest.mark.parametrize("m", [3, 40])
def test_scales_at_which_float32_fails(be, scale, m):
    X, queries = draw_data("normal", 2500, 24, m)
    # CuPy reads subnormal float32 values as zero, which the manual lists as a limit.
    if not (be.context().on_gpu and scale < np.finfo(np.float32).tiny.item()):
        assert_matches_definition(be, (X * scale).astype(np.float32), queries * scale, 4)
    queries[::2] *= scale
    assert_matches_definition(be, X, queries, 4)
    X[::7] *= scale
    assert_matches_definition(be, X, queries, 4)


@pytest.mark.parametrize("radius", [1, 1e3])
def test_rows_that_differ_by_less_than_float32_can_see(be, radius):
    rng = np.random.default_rng(0)
    queries = radius * rng.normal(size=(20, 8))
    shell = rng.normal(size=(20, 12, 8))
    shell *= (1 + 1e-9 * rng.random((20, 12, 1))) / np.linalg.norm(shell, axis=2, keepdims=True)
    X = np.vstack([(queries[:, None] + 0.1 * shell).reshape(-1, 8), rng.normal(size=(2000, 8))])
    X = rng.permutation(X)
    row_filter = ProductFilter(be.array(X), 2, be.context())
    assert measure_resolved_fraction(be, row_filter, X, queries, 3) == 1


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        *((kind, "float32") for kind in ["normal", "sorted", "low-rank", "discrete", "fine"]),
        ("clustered", "float64"),
        ("offset", "float64"),
        ("heavy", "float64"),
    ],
)
def test_the_product_resolves_what_its_precision_distinguishes(be, kind, dtype):
    X, queries = draw_data(kind, 3000, 16, 40)
    row_filter = ProductFilter(be.array(X), 2, be.context(), use_float64=dtype == "float64")
    assert measure_resolved_fraction(be, row_filter, X, queries, 5) > 0.9


def test_an_outlying_row_does_not_loosen_the_bound(be):
    X, queries = draw_data("normal", 3000, 16, 40)
    X[0] = 1e15
    row_filter = ProductFilter(be.array(X), 2, be.context())
    assert measure_resolved_fraction(be, row_filter, X, queries, 5) == 1


def test_a_window_resolves_distinct_values_and_leaves_ties(be):
    for kind, expected_fraction in [("normal", 1), ("duplicated", 0)]:
        X, queries = draw_data(kind, 500, 1, 40)
        row_filter = WindowFilter(be.array(X), 2, be.context())
        assert measure_resolved_fraction(be, row_filter, X, queries, 7) == expected_fraction


@pytest.mark.parametrize("power", [1, 2, 3.5, math.inf])
def test_a_second_pass_extends_its_lists_past_ties(power):
    be = load("numpy-portable")
    rng = np.random.default_rng(0)
    X, queries = rng.integers(0, 20, (2, 9000, 3)).astype(float)
    first_pass = SciPyTreeFilter(X, power, be.context())
    second_pass = SciPyTreeFilter(X, power, be.context(), extends_lists=True)
    assert measure_resolved_fraction(be, first_pass, X, queries[:60], 4, power) < 0.7
    assert measure_resolved_fraction(be, second_pass, X, queries[:60], 4, power) == 1


def test_a_tree_leaves_sums_that_overflow_to_the_direct_search():
    X = 1e100 * np.random.default_rng(0).normal(size=(300, 2))
    ctx = Context.of()
    X[:3] = [[1, 1], [0, 0], [2, 0]]
    _, indices = filtered.build_scipy_tree_search(X, 4, 64, ctx).query(np.zeros((20, 2)), 5, ctx)
    assert indices.tolist() == [[1, 0, 2, 3, 4]] * 20


@pytest.mark.parametrize("p", [1, 10])
def test_copies_of_rows_are_not_all_compared(be, monkeypatch, p):
    sizes = [0]
    nearest = direct.find_nearest

    def record_call(X, *rest):
        sizes.append(X.shape[1])
        return nearest(X, *rest)

    monkeypatch.setattr(direct, "find_nearest", record_call)
    assert_matches_definition(be, *draw_data("duplicated", 3000, p, 50), 4)
    assert max(sizes) <= 5 * 4


def test_the_bound_allows_for_tf32(monkeypatch):
    class Truncating(np.ndarray):
        def __matmul__(self, other):
            a, b = (np.array(x).view(np.uint32) & 0xFFFFE000 for x in (self, other))
            return a.view(np.float32) @ b.view(np.float32)

    class OnGpu(Context):
        on_gpu = True

    def count_wrong_indices():
        ctx = OnGpu(**vars(replace(Context.of(), threads=1)))
        row_filter = ProductFilter(X, 2, ctx)
        row_filter.rows = row_filter.rows.view(Truncating)
        _, indices, is_unresolved = row_filter.find_nearest(queries, 5, ctx)
        assert is_unresolved.mean() < 0.5
        return (indices != naive_neighbors(X, queries, 5)[1])[~is_unresolved].sum()

    X, queries = draw_data("normal", 3000, 3, 200)
    monkeypatch.delenv("CUPY_TF32", raising=False)
    assert count_wrong_indices() > 0
    monkeypatch.setenv("CUPY_TF32", "1")
    assert count_wrong_indices() == 0


@pytest.mark.parametrize("power", [1, 2, math.inf])
@pytest.mark.parametrize("p", [1, 8, 9, 300])
def test_sums_run_from_left_to_right(be, power, p):
    X, queries = draw_data("heavy", 50, p, 1)
    for rows in (X, np.asfortranarray(X), X[:1]):
        sums = compute_sums(be.array(rows), be.array(queries), power)
        assert_array_equal(be.host(sums), naive_sums(rows, queries[0], power))


@pytest.mark.parametrize("k", [1, 2, 13, 30, 59, 60])
@pytest.mark.parametrize("levels", [2, 40, 10**9])
def test_smallest_breaks_ties_by_position(be, k, levels):
    values = np.random.default_rng(k).integers(0, levels, (2, 5, 60)).astype(float)
    best, indices = map(be.host, select_smallest(be.array(values), k, be.context()))
    assert_array_equal(indices, np.argsort(values, stable=True)[..., :k])
    assert_array_equal(best, np.sort(values)[..., :k])


@pytest.mark.default_cases(28)
@pytest.mark.parametrize("seed", range(25))
def test_random_shapes(be, seed):
    rng = np.random.default_rng(seed)
    n, p, m = (int(math.exp(rng.uniform(0, math.log(maximum)))) for maximum in (1500, 50, 80))
    n = n + 300
    k = int(math.exp(rng.uniform(0, 5)))
    options = {"memory_mb": rng.choice([0.5, 100]), "threads": int(rng.integers(1, 4))}
    assert_matches_definition(
        be, *draw_data(rng.choice(KINDS), n, p, m), k, rng.choice([2, 2, 1]), **options
    )


def test_scipys_tree_does_not_scan_every_duplicate_of_a_row(monkeypatch):
    rng = np.random.default_rng(0)
    sizes = []
    nearest = SciPyTreeFilter.query_scipy
    X, queries = (rng.integers(3, size=(n, 2)).astype(float) for n in (2000, 1100))

    def record_call(tree, *arguments):
        sizes.append(len(tree.X))
        return nearest(tree, *arguments)

    monkeypatch.setattr(SciPyTreeFilter, "query_scipy", record_call)
    ctx = Context.of(engine="portable")
    actual = filtered.build_scipy_tree_search(X, 2, 64, ctx).query(queries + 0.5, 4, ctx)
    assert_array_equal(actual, naive_neighbors(X, queries + 0.5, 4, 2))
    assert max(sizes) == 9 * 4
