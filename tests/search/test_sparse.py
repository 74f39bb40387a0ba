"""Sparse rows give the same bits as the dense search, and the order of a naive loop."""

import pickle
import tracemalloc

import array_api_strict
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import knn_xp as kx
from tests.oracles import naive_neighbors, naive_sums

POWERS = {"euclidean": 2, "manhattan": 1, "chebyshev": np.inf}
METRICS = [*POWERS, "cosine"]
KINDS = ["text", "short", "counts", "signed", "offset", "copies", "near copies", "empty", "ones"]


both_engines = pytest.mark.parametrize("engine", ["portable", "tuned"])


def generate_rows(kind, rng, n, p=60):
    """Dense rows that are mostly zeros. The first columns are the most used."""
    is_stored = rng.random((n, p)) < (0.03 if kind == "short" else 1.5 / np.arange(1, p + 1))
    is_stored[rng.random(n) < (1 if kind == "empty" else 0.05)] = False
    X = is_stored * rng.random((n, p))
    match kind:
        case "short":
            X /= np.maximum(np.linalg.norm(X, axis=1, keepdims=True), 1e-9)
        case "counts":
            X = np.ceil(2 * X)
        case "ones":
            X = 1.0 * is_stored
        case "signed":
            X = is_stored * rng.standard_cauchy((n, p))
        case "offset":
            X[:, 7] = 1.7e9 + rng.integers(0, 3, n)
            X[::3, 40] += 1e7
        case "copies":
            X = generate_rows("text", np.random.default_rng(0), 12, p)[rng.integers(0, 12, n)]
        case "near copies":
            X = generate_rows("copies", rng, n, p) * (1 + 1e-7 * rng.normal(size=(n, p)))
    return X


def assert_same(actual, expected):
    for actual_part, expected_part in zip(actual[::-1], expected[::-1], strict=True):
        assert_array_equal(actual_part, expected_part, strict=True)


@pytest.mark.default_cases(2)
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", KINDS)
@both_engines
def test_sparse_rows_give_the_dense_answer(kind, metric, engine):
    rng = np.random.default_rng(KINDS.index(kind))
    for n, k, memory_mb in [(30, 30, None), (700, 1, 0.5), (1500, 7, None)]:
        X = generate_rows(kind, rng, n)
        queries = generate_rows(kind, rng, 20)
        queries[0] = X[-1]
        options = {"metric": metric, "engine": "portable"}
        index = kx.Index(
            sp.csr_array(X), memory_mb=memory_mb, threads=2, metric=metric, engine=engine
        )
        actual = index.query(sp.csr_array(queries), k)
        assert_same(actual, kx.neighbors(X, queries, k, **options))
        if metric in POWERS:
            assert_array_equal(actual[1], naive_neighbors(X, queries, k, POWERS[metric])[1])
        for radius in (0, actual[0][:, -1]):
            expected = kx.within(X, queries, radius, **options)
            assert_same(index.within(sp.csr_array(queries), radius), expected)


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("values", ["ones", "counts", "signed", "unit"])
@both_engines
def test_rows_that_seldom_share_a_term(values, metric, engine):
    rng = np.random.default_rng(9)
    X = np.zeros((3040, 400))
    X[np.arange(3040)[:, None], rng.integers(0, 400, (3040, 4))] = 1
    if values != "ones":
        X *= rng.integers(1, 4, X.shape) if values == "counts" else rng.normal(size=X.shape)
    if values == "unit":
        X /= np.linalg.norm(X, axis=1, keepdims=True)
    X[0], X[1], X[2], X[-1] = 0, X[50], X[2] * (1e60 if values == "unit" else 1), X[3]
    queries, X = np.split(X, [40])
    options = {"metric": metric, "engine": "portable"}
    index = kx.Index(sp.csr_array(X), metric=metric, engine=engine)
    for k in (1, 20, 110):
        actual = index.query(queries, k)
        assert_same(actual, kx.neighbors(X, queries, k, **options))
        radius = actual[0][:, -1]
        assert_same(index.within(queries, radius), kx.within(X, queries, radius, **options))


@pytest.mark.default_cases(2)
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
@pytest.mark.parametrize("values", ["ones", "signed"])
@both_engines
def test_rows_with_many_common_columns(values, metric, engine):
    rng = np.random.default_rng(10)
    X = 1.0 * (rng.random((2230, 90)) < np.linspace(0.7, 0.02, 90))
    X *= rng.normal(size=X.shape) if values == "signed" else 1
    queries, X = np.split(X, [30])
    options = {"metric": metric, "engine": "portable"}
    index = kx.Index(sp.csr_array(X), metric=metric, engine=engine)
    for k in (3, 300):
        actual = index.query(queries, k)
        assert_same(actual, kx.neighbors(X, queries, k, **options))
    for radius in (actual[0][:, -1], np.inf):
        assert_same(index.within(queries, radius), kx.within(X, queries, radius, **options))


@pytest.mark.parametrize("power", [0.5, 1.5, 3])
@pytest.mark.parametrize("kind", ["text", "signed", "offset"])
def test_other_powers_match_a_naive_loop(kind, power):
    rng = np.random.default_rng(1)
    X = generate_rows(kind, rng, 1500)
    queries = generate_rows(kind, rng, 15)
    actual = kx.neighbors(sp.csr_array(X), sp.csr_array(queries), 5, metric="minkowski", p=power)
    sums = naive_neighbors(X, queries, 5, power)[0]
    assert_allclose(actual[0] ** power, sums, rtol=1e-12)
    recomputed_sums = [
        naive_sums(X[rows], query, power) for rows, query in zip(actual[1], queries, strict=True)
    ]
    assert_allclose(recomputed_sums, sums, rtol=1e-12)


@pytest.mark.parametrize("metric", METRICS)
def test_each_row_gets_the_others(metric):
    X = generate_rows("counts", np.random.default_rng(2), 200)
    rows = sp.csr_array(X)
    assert_same(kx.neighbors(rows, k=4, metric=metric), kx.neighbors(X, k=4, metric=metric))
    assert_same(kx.within(rows, radius=1, metric=metric), kx.within(X, radius=1, metric=metric))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("case", ["huge", "tiny", "huge cell", "tiny cells", "far query"])
@both_engines
def test_extreme_values(case, metric, engine):
    rng = np.random.default_rng(3)
    X = generate_rows("text", rng, 300)
    queries = generate_rows("text", rng, 12)
    match case:
        case "huge" | "tiny":
            X, queries = (x * (1e250 if case == "huge" else 1e-250) for x in (X, queries))
        case "huge cell":
            X[5, 3] = queries[2, 3] = 1e300
        case "tiny cells":
            X[:30] *= 1e-200
            queries[:4] *= 1e-200
        case "far query":
            queries[1, 2] = 1e200
            queries[3, 50] = 1e25
    index = kx.Index(sp.csr_array(X), metric=metric, engine=engine)
    dense = kx.Index(X, metric=metric, engine="portable")
    expected = dense.query(queries, 5)
    assert_same(index.query(sp.csr_array(queries), 5), expected)
    radius = expected[0][:, 2]
    assert_same(index.within(queries, radius), dense.within(queries, radius))


def create_noncanonical_csr(X):
    """CSR with 64-bit indices out of order, and each value in three parts, one of them zero."""
    rows, columns = (np.repeat(x, 3) for x in np.nonzero(X[:, ::-1]))
    values = X[:, ::-1][rows, columns] * np.resize([0.25, 0, 0.75], len(rows))
    indptr = np.searchsorted(rows, np.arange(len(X) + 1))
    return sp.csr_array((values, X.shape[1] - 1 - columns, indptr), shape=X.shape)


FORMS = [
    sp.csr_matrix,
    sp.csc_array,
    sp.coo_matrix,
    sp.lil_array,
    sp.dok_array,
    sp.bsr_array,
    sp.dia_array,
    create_noncanonical_csr,
    lambda X: create_noncanonical_csr(X).tocoo(),
    lambda X: sp.csr_array(X > 0),
    lambda X: sp.csr_array(X.astype(np.uint8)),
    lambda X: sp.csc_array(X.astype(np.float32)),
]


@pytest.mark.default_cases(6)
@pytest.mark.parametrize("form", FORMS)
def test_every_format_and_type_with_dense_rows_or_queries(form):
    rng = np.random.default_rng(4)
    X, queries = (form(generate_rows("counts", rng, n, 20)) for n in (50, 9))
    before = pickle.dumps(X.tocoo(copy=True))
    for metric in ("euclidean", "cosine"):
        expected = kx.neighbors(X.toarray(), queries.toarray(), 3, metric=metric)
        expected_within = kx.within(X.toarray(), queries.toarray(), 1, metric=metric)
        for pair in [(X, queries), (X.toarray(), queries), (X, queries.toarray())]:
            assert_same(kx.neighbors(*pair, 3, metric=metric), expected)
            assert_same(kx.within(*pair, 1, metric=metric), expected_within)
    assert pickle.dumps(X.tocoo(copy=True)) == before


def test_duplicates_add_up_as_in_toarray():
    rng = np.random.default_rng(5)
    X = sp.coo_array((rng.normal(size=3000), rng.integers(0, 10, (2, 3000))))
    assert_same(kx.neighbors(X, k=9), kx.neighbors(X.toarray(), k=9))


def test_one_feature_batches_and_no_queries():
    X = generate_rows("counts", np.random.default_rng(6), 60, 8).reshape(3, 20, 8)
    for rows, queries in [(X[0, :, 0], X[1, :, 0]), (X, X[0]), (X[0], X), (X, X), (X[0], X[0, :0])]:
        expected = kx.neighbors(rows, queries, 2)
        assert_same(kx.neighbors(sp.coo_array(rows), sp.coo_array(queries), 2), expected)
        assert_same(kx.neighbors(sp.coo_array(rows), queries, 2), expected)


def test_an_index_keeps_its_own_rows_and_pickles():
    X = sp.csr_array(generate_rows("text", np.random.default_rng(7), 80))
    expected = kx.neighbors(X.toarray(), k=3, metric="cosine")
    index = kx.Index(X, metric="cosine")
    X.data[:] = 1
    for part in (X.data, X.indices, X.indptr):  # as in joblib's workers
        part.flags.writeable = False
    assert_same(kx.neighbors(X, X, 3), kx.neighbors(X.toarray(), X.toarray(), 3))
    assert_same(index.query(k=3), expected)
    assert_same(pickle.loads(pickle.dumps(index)).query(k=3), expected)


@pytest.mark.default_cases(2)
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("p", [100_000, 2**30, 2**40])
@both_engines
def test_empty_columns_change_nothing_and_take_no_memory(p, metric, engine):
    rng = np.random.default_rng(8)
    compact = sp.csr_array(generate_rows("text", rng, 3000, 300))
    columns = np.sort(rng.choice(p, 300, replace=False))[compact.indices]
    wide = sp.csr_array((compact.data, columns, compact.indptr), shape=(3000, p))
    X = wide[100:]
    queries = wide[:100]
    expected = kx.neighbors(compact[100:], compact[:100], 5, metric=metric, engine=engine)
    tracemalloc.start()
    actual = kx.neighbors(X, queries, 5, metric=metric, memory_mb=2, engine=engine)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_same(actual, expected)
    assert peak < 2 * 2**20 + 64 * X.nnz


def test_what_sparse_rows_cannot_do_is_refused_with_the_cause():
    X = sp.csr_array(np.eye(4))
    with pytest.raises(TypeError, match="'mahalanobis' needs dense rows"):
        kx.neighbors(X, metric="mahalanobis")
    with pytest.raises(ValueError, match="queries has 3 columns"):
        kx.neighbors(X, X[:, :3])
    with pytest.raises(ValueError, match="Complex data"):
        kx.neighbors(X * 1j)
    with pytest.raises(ValueError, match="X has no rows"):
        kx.neighbors(X[:0])
    with pytest.raises(ValueError, match="integer 9007199254740993, which float64 would round"):
        kx.neighbors(X.astype(int) * (2**53 + 1))
    with pytest.raises(TypeError, match="Sparse rows run on NumPy alone"):
        kx.neighbors(X, array_api_strict.eye(4))
    X.data[2] = np.nan
    with pytest.raises(ValueError, match="X holds NaN at row 2, column 2"):
        kx.neighbors(X)
