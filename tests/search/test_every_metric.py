"""The metrics beyond plain Minkowski distances, against a loop over pairs of rows."""

import math
import pickle
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from sklearn.metrics import DistanceMetric
from sklearn.neighbors import VALID_METRICS, NearestNeighbors

import knn_xp as kx
from knn_xp.search.storage.weighted import WeightedStorage

W = np.array([0.1, 0.1, 0.2, 0.0, 1.3])
V = np.array([3.0, 5.0, 3.0, 49.0, 0.7])


def haversine(u, v):
    latitude_term, longitude_term = (math.sin((a - b) / 2) ** 2 for a, b in zip(u, v, strict=True))
    return 2 * math.asin(
        math.sqrt(min(1, max(0, latitude_term + math.cos(u[0]) * math.cos(v[0]) * longitude_term)))
    )


def make_weighted_distance(weights, power, root=True):
    """In exact arithmetic, so that it has every true tie."""

    def distance(u, v):
        terms = zip(weights, np.abs(u - v).tolist(), strict=True)
        total = sum(
            Fraction(w) * Fraction(difference**power) for w, difference in terms if difference
        )
        return float(total) ** (1 / power if root else 1)

    return distance


def make_boolean_distance(formula):
    def distance(u, v):
        u = u != 0
        v = v != 0
        numerator, denominator = formula(*(int(x.sum()) for x in (u & v, u & ~v, ~u & v, ~u & ~v)))
        return numerator / denominator if denominator else 0.0

    return distance


def nan_euclidean(u, v):
    differences = [a - b for a, b in zip(u, v, strict=True) if not math.isnan(a - b)]
    return math.sqrt(
        sum(difference * difference for difference in differences) * len(u) / len(differences)
    )


def asymmetric_distance(u, v, up=1):
    return up * np.maximum(u - v, 0).sum() + np.maximum(v - u, 0).sum()


CASES = {
    "haversine": ("haversine", None, haversine),
    "sqeuclidean": ("sqeuclidean", None, make_weighted_distance([1] * 5, 2, root=False)),
    "seuclidean": ("seuclidean", {"V": V}, make_weighted_distance([1 / Fraction(x) for x in V], 2)),
    "weighted 2": ("minkowski", {"w": W}, make_weighted_distance(W, 2)),
    "weighted 1": ("manhattan", {"w": W}, make_weighted_distance(W, 1)),
    "weighted 3": ("minkowski", {"w": W, "p": 3}, make_weighted_distance(W, 3)),
    "weighted 0.5": ("minkowski", {"w": W, "p": 0.5}, make_weighted_distance(W, 0.5)),
    "weighted inf": ("minkowski", {"w": W, "p": np.inf}, lambda u, v: abs(u - v)[W > 0].max()),
    "nan_euclidean": ("nan_euclidean", None, nan_euclidean),
    "hamming": ("hamming", None, lambda u, v: np.mean(u != v)),
    "weighted hamming": ("hamming", {"w": W}, lambda u, v: W[u != v].sum() / W.sum()),
    "jaccard": ("jaccard", None, make_boolean_distance(lambda a, b, c, d: (b + c, a + b + c))),
    "dice": ("dice", None, make_boolean_distance(lambda a, b, c, d: (b + c, 2 * a + b + c))),
    "rogerstanimoto": (
        "rogerstanimoto",
        None,
        make_boolean_distance(lambda a, b, c, d: (b + c, b + c + (a + d) / 2)),
    ),
    "russellrao": (
        "russellrao",
        None,
        make_boolean_distance(lambda a, b, c, d: (b + c + d, a + b + c + d)),
    ),
    "sokalsneath": (
        "sokalsneath",
        None,
        make_boolean_distance(lambda a, b, c, d: (b + c, b + c + a / 2)),
    ),
    "yule": ("yule", None, make_boolean_distance(lambda a, b, c, d: (2 * b * c, a * d + b * c))),
    "canberra": ("canberra", None, lambda u, v: sum(abs(u - v) / (abs(u) + abs(v) + 1e-300))),
    "braycurtis": ("braycurtis", None, lambda u, v: sum(abs(u - v)) / (sum(abs(u) + abs(v)) or 1)),
    "function": (asymmetric_distance, {"up": 3}, lambda u, v: asymmetric_distance(u, v, 3)),
}
MATRIX_CACHE = {}
ROUNDS_TIES = ("haversine", "weighted 0.5", "weighted hamming", "canberra")


def generate_rows(kind, name, rng, n):
    X = rng.normal(size=(n, 2 if name == "haversine" else 5))
    match kind:
        case "grid":
            X = rng.integers(-1, 3, X.shape).astype(float)
        case "binary":
            X = (X > 0.5).astype(float)
        case "offset":
            X = (0.7 if name == "haversine" else 1.7e9) + X * 2.0**-17
        case "duplicated":
            X = np.random.default_rng(0).normal(size=X.shape)[rng.integers(0, 3, n)]
    if name == "haversine":
        X[:, 0] = X[:, 0].clip(-np.pi / 2, np.pi / 2)
    if name == "nan_euclidean":
        X[:, 1:][rng.random((n, 4)) < 0.2] = np.nan
    return X


def compute_distance_matrix(distance, X, queries):
    """Cached, since every back end needs the same matrices."""
    key = distance, X.tobytes(), queries.tobytes()
    if key not in MATRIX_CACHE:
        MATRIX_CACHE[key] = np.array([[distance(query, row) for row in X] for query in queries])
    return MATRIX_CACHE[key]


def check_lists(name, matrix, distances, indices, k):
    """Where rounding makes ties, any order will do that suits the distances that were reported."""
    assert_allclose(distances, np.sort(matrix)[:k], rtol=1e-12)
    assert_allclose(distances, matrix[indices], rtol=1e-12)
    assert_array_equal(np.lexsort([indices, distances]), np.arange(k))
    if name not in ROUNDS_TIES:
        assert_array_equal(indices, np.argsort(matrix, stable=True)[:k])


@pytest.mark.default_cases(3)
@pytest.mark.parametrize("name", CASES)
def test_both_reductions_match_a_loop(be, name):
    metric, parameters, distance = CASES[name]
    for seed, kind in enumerate(["normal", "grid", "binary", "offset", "duplicated"]):
        rng = np.random.default_rng(seed)
        X = generate_rows(kind, name, rng, 170)
        queries = generate_rows(kind, name, rng, 4)
        queries[0] = X[7]
        matrix = compute_distance_matrix(distance, X, queries)
        index = kx.Index(
            be.array(X),
            metric=metric,
            metric_params=parameters,
            engine=be.engine,
            memory_mb=[0.05, None][seed % 2],
        )
        k = 1 + 2 * seed
        distances, indices = map(be.host, index.query(be.array(queries), k))
        for all_distances, *actual in zip(matrix, distances, indices, strict=True):
            check_lists(name, all_distances, *actual, k)

        radii = distances[:, -1] * [1, 1, 1, 0]
        distances, indices, offsets = map(be.host, index.within(be.array(queries), radii))
        for all_distances, radius, start, stop in zip(
            matrix, radii, offsets, offsets[1:], strict=False
        ):
            assert (
                stop - start == np.sum(all_distances <= radius * (1 + 1e-14)) or name in ROUNDS_TIES
            )
            assert stop - start >= (k if radius else np.sum(all_distances == 0))
            check_lists(
                name, all_distances, distances[start:stop], indices[start:stop], stop - start
            )


@pytest.mark.default_cases(5)
@pytest.mark.parametrize("name", ["haversine", "weighted 2", "nan_euclidean", "jaccard", "dice"])
def test_each_batch_member_without_self(be, name):
    metric, parameters, distance = CASES[name]
    rng = np.random.default_rng(0)
    X = np.stack([generate_rows(kind, name, rng, 30) for kind in ("grid", "normal", "duplicated")])
    actual = kx.neighbors(
        be.array(X), k=3, metric=metric, metric_params=parameters, engine=be.engine, memory_mb=0.1
    )
    for rows, *lists in zip(X, *map(be.host, actual), strict=True):
        matrix = compute_distance_matrix(distance, rows, rows) + np.diag([np.inf] * 30)
        for all_distances, *row_result in zip(matrix, *lists, strict=True):
            check_lists(name, all_distances, *row_result, 3)


@pytest.mark.parametrize(
    "name", sorted({*VALID_METRICS["brute"], *VALID_METRICS["ball_tree"]} - {"precomputed"})
)
def test_every_name_that_scikit_learn_takes(name):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(230, 2 if name == "haversine" else 5))
    if name == "haversine":
        X[:, 0] = np.arctan(X[:, 0])
    if name in ("jaccard", "dice", "yule") or name.startswith(("ro", "ru", "sok")):
        X = rng.random((230, 12)) < 0.7
    options = {
        "seuclidean": {"V": V},
        "mahalanobis": {"V": np.cov(X.T)},
        "pyfunc": {"func": math.dist},
    }
    options = {"metric": name, "metric_params": options.get(name)}
    expected = NearestNeighbors(**options).fit(X[:200]).kneighbors(X[200:])[0]
    assert_allclose(kx.neighbors(X[:200], X[200:], 5, **options)[0], expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("euclidean", {}),
        ("minkowski", {"p": 3}),
        ("minkowski", {"p": 3, "w": W}),
        ("seuclidean", {"V": V}),
        ("mahalanobis", {"V": np.diag(V) + 0.1}),
        ("braycurtis", {}),
        ("sokalmichener", {}),
        ("pyfunc", {"func": asymmetric_distance, "up": 2}),
    ],
)
def test_distance_metric_objects(name, options):
    X = np.random.default_rng(0).integers(0, 9, (60, 5))
    metric = DistanceMetric.get_metric(name, **options)
    index = pickle.loads(pickle.dumps(kx.Index(X, metric=metric)))
    assert_allclose(index.query(X + 0.5, 4)[0], np.sort(metric.pairwise(X + 0.5, X))[:, :4])


def test_a_function_gets_sparse_rows():
    X = np.random.default_rng(0).integers(0, 3, (12, 4))
    actual = kx.neighbors(csr_array(X), k=3, metric=lambda u, v: abs(u - v).toarray()[0].sum())
    assert_array_equal(actual, kx.neighbors(X, k=3, metric="manhattan"))
    with pytest.raises(TypeError, match="with weights needs dense rows"):
        kx.Index(csr_array(X), metric_params={"w": np.ones(4)})


def test_variances_come_from_all_training_rows(be):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2, 200, 3)) * [1, 1e-5, 1e5]
    queries = rng.normal(size=(9, 3)) * [1, 1e-5, 1]
    actual = kx.neighbors(
        be.array(X), be.array(queries), 4, metric="seuclidean", memory_mb=0.02, engine=be.engine
    )
    for rows, distances in zip(X, be.host(actual[0]), strict=True):
        matrix = np.linalg.norm((queries[:, None] - rows) / rows.std(axis=0, ddof=1), axis=2)
        assert_allclose(distances, np.sort(matrix)[:, :4], rtol=1e-11)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
@pytest.mark.parametrize("name", ["weighted 2", "nan_euclidean"])
def test_the_ends_of_the_range(be, name, scale):
    metric, parameters, distance = CASES[name]
    X = generate_rows("normal", name, np.random.default_rng(0), 30)
    matrix = compute_distance_matrix(distance, X, X) * scale
    index = kx.Index(be.array(X * scale), metric=metric, metric_params=parameters, engine=be.engine)
    for all_distances, *actual in zip(
        matrix, *map(be.host, index.query(be.array(X * scale), 3)), strict=True
    ):
        check_lists(name, all_distances, *actual, 3)
    assert index.within(radius=2 * scale)[1].shape[0] == np.sum(matrix <= 2 * scale) - 30


@pytest.mark.parametrize("kind", ["copies", "no weight", "times"])
def test_awkward_rows_are_not_all_measured(kind, monkeypatch):
    rng = np.random.default_rng(0)
    difference_counts = []
    X = rng.normal(size=(3000, 2))
    w = np.array([1, 0.3])
    match kind:
        case "copies":
            X[::3] = 0
        case "no weight":
            X[:, 0] = X[:, 0].round()
            w[1] = 0
        case "times":
            X[:, 0] = 1.7e15 + rng.integers(0, 9, 3000)
    compute_norms = WeightedStorage.compute_norms

    def record_size(storage, differences, *arguments):
        difference_counts.append(differences.size)
        return compute_norms(storage, differences, *arguments)

    monkeypatch.setattr(WeightedStorage, "compute_norms", record_size)
    actual = kx.neighbors(X, X[:600], 3, metric_params={"w": w}, engine="portable")[1]
    assert_array_equal(actual, np.argsort((X[:600, None] - X) ** 2 @ w, stable=True)[:, :3])
    assert sum(difference_counts) < 600 * X.size / 50


def test_wide_grids_keep_their_ties(be):
    rng = np.random.default_rng(0)
    X = np.asfortranarray(rng.integers(0, 2, (400, 12)))
    w = np.repeat([0.1, 0.7], 6)
    matrix = compute_distance_matrix(make_weighted_distance(w, 2), X, X[:3])
    index = kx.Index(be.array(X), metric_params={"w": w}, copy=False, engine=be.engine)
    for all_distances, *actual in zip(
        matrix, *map(be.host, index.query(be.array(X[:3]), 20)), strict=True
    ):
        check_lists("weighted 2", all_distances, *actual, 20)


def test_haversine_across_the_date_line_and_at_a_millimetre():
    X = np.array(
        [[0.3, np.pi - 1e-3], [0.3, 1e-3 - np.pi], [0.3 + 2.0**-33, np.pi - 1e-3], *np.eye(2)] * 5
    )
    distances, indices = kx.neighbors(X[:8] + 0, X[:1], 3, metric="haversine")
    assert indices.tolist() == [[0, 5, 2]]
    assert_allclose(distances, [[0, 0, 2.0**-33]], rtol=1e-14)
    assert kx.within(X, X[:1], 2.1e-3, metric="haversine")[1].size == 15


def test_huge_integers_are_shifted_only_where_that_changes_nothing():
    X = 2**60 + np.array([[0, 5], [1, 5], [3, 6]])
    assert kx.neighbors(X, X[:1], 3, metric="sqeuclidean")[0].tolist() == [[0, 1, 10]]
    assert kx.neighbors(X, X[:1], 3, metric="hamming")[0].tolist() == [[0, 0.5, 1]]
    assert kx.neighbors(X, X[:1], 3, metric="jaccard")[0].tolist() == [[0, 0, 0]]
    assert kx.neighbors(X, X[:1], 3, metric="canberra")[0].max() < 1e-15


def test_hamming_with_queries_of_another_type(be):
    X = np.array([[0, 1, 1], [1, 1, 0], [0, 0, 0]], bool)
    for last in (2, 0.5, 257, -1, 2**31, 2**32):
        query = [0, 1, last]
        actual = kx.neighbors(be.array(X), be.array([query]), 3, metric="hamming", engine=be.engine)
        assert be.host(actual[0]).tolist() == [[1 / 3, 2 / 3, 2 / 3]]


@pytest.mark.parametrize("metric", ["hamming", "jaccard"])
@pytest.mark.parametrize("p", [1, 64, 65, 255, 256])
def test_portable_bit_counts_at_word_and_dtype_limits(metric, p):
    X = np.asfortranarray(np.random.default_rng(p).random((20, p)) < 0.5)
    X[0] = False
    X[1] = True
    mismatch_counts = (X[:, None] != X).sum(axis=2)
    union_sizes = (X[:, None] | X).sum(axis=2)
    expected = mismatch_counts / (p if metric == "hamming" else np.maximum(union_sizes, 1))
    buffer_size = np.getbufsize()

    distances, indices = kx.neighbors(X, X, len(X), metric=metric, engine="portable")
    assert_array_equal(distances, np.sort(expected))
    assert_array_equal(indices, np.argsort(expected, stable=True))
    assert np.getbufsize() == buffer_size


class TestUndefinedDistances:
    X = np.array([[1, np.nan], [np.nan, 2], [3, np.nan], [5, 5]])

    def test_they_come_last(self):
        assert kx.neighbors(self.X, [[0, np.nan]], 3, metric="nan_euclidean")[1].tolist() == [
            [0, 2, 3]
        ]
        with pytest.warns(RuntimeWarning, match="count as infinitely far"):
            distances, indices = kx.neighbors(self.X, [[0, np.nan]], 4, metric="nan_euclidean")
        assert (distances[0, 3], indices[0, 3]) == (np.inf, 1)
        assert kx.within(self.X, [[0, np.nan]], np.inf, metric="nan_euclidean")[1].tolist() == [
            0,
            2,
            3,
        ]

    @pytest.mark.parametrize(
        ("metric", "query", "cause"),
        [
            ("nan_euclidean", [np.nan, np.nan], "a column that neither lacks"),
            ("correlation", [1, 1], "a constant row"),
            (lambda u, v: np.nan, [1, 1], "your function"),
        ],
    )
    def test_a_query_with_no_other_is_refused(self, metric, query, cause):
        with pytest.raises(ValueError, match=cause):
            kx.neighbors([[1, 2], [4, 3]], [query], metric=metric)

    def test_infinity_is_not_a_missing_value(self):
        with pytest.raises(ValueError, match=r"holds inf .* at row 1, column 0"):
            kx.Index([[np.nan], [np.inf]], metric="nan_euclidean")

    def test_another_code_for_missing(self):
        options = {
            "metric": "nan_euclidean",
            "metric_params": {"missing_values": -1, "squared": True},
        }
        assert kx.neighbors([[-1, 2], [3, 3]], [[3, 0]], 2, **options)[0].tolist() == [[8, 9]]


@pytest.mark.default_cases(2)
@pytest.mark.parametrize(
    "name", ["weighted 2", "haversine", "nan_euclidean", "hamming", "canberra"]
)
def test_the_budget_holds(name):
    metric, parameters, _ = CASES[name]
    rng = np.random.default_rng(0)
    X = generate_rows("grid", name, rng, 3000)
    index = kx.Index(X, metric=metric, metric_params=parameters, memory_mb=2, engine="portable")
    index.query(X[:150], 5)
    tracemalloc.start()
    index.query(X[:150], 5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * 2**20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "haversine"}, "only valid in 2 dimensions, but X has 3"),
        ({"metric": "pyfunc"}, "needs a function"),
        ({"metric_params": [1]}, "must be a dictionary"),
        ({"metric_params": {"V": [1, 1, 1]}}, r"holds \['V'\], but metric='euclidean' takes 'w'"),
        ({"metric_params": {"w": [1, 1]}}, "has 2 values but X has 3 columns"),
        ({"metric": "hamming", "metric_params": {"w": [1]}}, "has 1 values but X has 3 columns"),
        ({"metric_params": {"w": [1, -1, 1]}}, "numbers of at least 0"),
        ({"metric": "seuclidean", "metric_params": {"V": [1, 0, 1]}}, "numbers above 0"),
        ({"metric": "minkowski", "p": 1, "metric_params": {"p": 3}}, "p is given both"),
        ({"metric": "mahalanobis", "metric_params": {"V": np.ones((3, 3))}}, "with an inverse"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        kx.neighbors(np.eye(3), **options)


@pytest.mark.default_cases(19)
@pytest.mark.parametrize("metric", ["hamming", "jaccard"])
@pytest.mark.parametrize("seed", range(12))
def test_many_boolean_rows(be, metric, seed):
    rng = np.random.default_rng(seed)
    n = rng.integers(256, 2600)
    p = [1, 3, 16, 17, 64, 65, 130, 600][seed % 8]
    density = rng.choice([0, 0.02, 0.5, 0.9, 1], (n + 9, 1)) if seed % 2 else rng.random()
    X, queries = np.split(rng.random((n + 9, p)) < density, [n])
    X = X[rng.integers(0, 9, n)] if seed % 3 == 0 else X
    queries[0] = False
    queries[1] = True
    queries[2] = X[-1]
    k = [1, 7, 70, n][seed // 3]
    mismatch_counts, union = (
        (op(queries[:, None], X)).sum(axis=2) for op in (np.not_equal, np.logical_or)
    )
    matrix = mismatch_counts / (p if metric == "hamming" else np.maximum(union, 1))
    order = np.argsort(matrix, stable=True)
    radius = np.quantile(matrix, 0.05, method="lower")

    index = kx.Index(be.array(X), metric=metric, engine=be.engine, memory_mb=[1, None][seed % 2])
    distances, indices = map(be.host, index.query(be.array(queries), k))
    assert_array_equal(indices, order[:, :k])
    assert_array_equal(distances, np.sort(matrix)[:, :k])
    _, indices, offsets = map(be.host, index.within(be.array(queries), radius))
    assert_array_equal(indices, order[np.sort(matrix) <= radius])
    assert_array_equal(np.diff(offsets), (matrix <= radius).sum(axis=1))
