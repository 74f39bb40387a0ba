"""`path.compute_sums` under every rule, against kNN one query and one k at a time."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import knn_xp as kx
from knn_xp import kernels
from knn_xp.backend import Context
from knn_xp.kernels import registry
from knn_xp.kernels.contracts.knn import AggregationRule, KNNRequest
from knn_xp.kernels.contracts.weights import WEIGHT_FUNCTIONS
from knn_xp.models import Training
from tests.backends import BACKENDS, load
from tests.models.naive_knn import naive_median
from tests.oracles import awkward_rows, naive_sums

COMPACT_WINDOWS = {"epanechnikov": lambda u: 1 - u**2, "tricube": lambda u: (1 - u**3) ** 3}
COSTS = ((0.0, 1.0, 4.0), (2.0, 0.0, 1.0), (1.0, 3.0, 0.0))


@pytest.fixture(params=[name for name in BACKENDS if name.endswith("tuned")])
def be(request):
    """Each back end that has kernels."""
    return load(request.param)


def compute_naive_weights(distances, k, rule, share_ties):
    """Return the weights of rows at sorted `distances`."""
    max_ratio = 1 + rule.tie_tolerance
    tied = (distances <= distances[k - 1] * max_ratio) & (distances[k - 1] <= distances * max_ratio)
    inside = (distances < distances[k - 1]) & ~tied
    w = (
        inside + tied * (k - inside.sum()) / tied.sum()
        if share_ties
        else np.arange(len(distances)) < k
    )
    distances = np.where(distances <= distances[0] * max_ratio, distances[0], distances)
    bandwidth = rule.bandwidth or distances[min(k, len(distances) - 1)] or 1
    if rule.weights == "distance":
        w = w * (distances == 0 if distances[0] == 0 else distances[0] / distances)
    elif rule.weights == "gaussian":
        w = w * np.exp(
            -((distances - distances[0]) / bandwidth) * ((distances + distances[0]) / bandwidth) / 2
        )
    elif rule.weights != "uniform":
        shape = COMPACT_WINDOWS.get(rule.weights, lambda u: 1 - u)
        w = w * (
            shape(np.minimum(distances / bandwidth, 1))
            if distances[0] < bandwidth
            else distances == distances[0]
        )
    return w / w.sum()


def compute_naive_prediction(y, w, distances, rule, class_factors, share_ties):
    if not rule.class_count:
        return naive_median(y, w) if rule.statistic == "median" else w @ y
    votes = np.bincount(y.astype(int), w, rule.class_count) * class_factors
    risks = votes / votes.sum() @ np.array(rule.costs or 1 - np.eye(rule.class_count))
    cheapest = np.flatnonzero(risks <= risks.min() + rule.cost_tolerance)
    rank = (
        np.searchsorted(distances * (1 + rule.tie_tolerance), distances)
        if share_ties
        else np.arange(len(distances))
    )
    nearest = [rank[y == c].min() if votes[c] else np.inf for c in cheapest]
    return cheapest[np.argmin(nearest) if rule.prefer_nearest_class else 0]


def compute_naive_result(request):
    (groups, replicates, n), rule, (m, p) = request.y.shape, request.rule, request.points.shape[-2:]
    points = request.points if request.points.ndim == 4 else request.points[:, None]
    points = np.broadcast_to(points, (groups, replicates, m, p))
    X = np.broadcast_to(request.X, (groups, replicates, n, p))
    noise = np.broadcast_to(0 if request.variances is None else request.variances, request.y.shape)
    expected = np.zeros(
        (2, groups, replicates, m, len(request.ks) if request.k_indices is None else 1)
    )
    for g, r, i in np.ndindex(groups, replicates, m):
        sums = naive_sums(X[g, r], points[g, r, i], rule.power)
        rows = np.argsort(sums, kind="stable")
        rows = (
            rows
            if request.first_left_out_row is None
            else rows[rows != request.first_left_out_row + i]
        )
        distances, y = (np.sqrt(sums) if rule.power == 2 else sums)[rows], request.y[g, r, rows]
        class_factors = 1 if request.class_factors is None else request.class_factors[g, r]
        for j, k in enumerate(
            request.ks if request.k_indices is None else [request.ks[request.k_indices[g, r]]]
        ):
            w = compute_naive_weights(distances, k, rule, request.share_ties)
            prediction = compute_naive_prediction(
                y, w, distances, rule, class_factors, request.share_ties
            )
            expected[:, g, r, i, j] = prediction, w**2 @ noise[g, r, rows]
    if request.centre is None:
        return expected[0]
    if rule.class_count:
        return np.stack([(expected[0] == c).sum(axis=1) for c in range(rule.class_count)], axis=1)
    errors = expected[0] - request.centre[:, None]
    return np.stack(
        [errors, errors * errors, expected[1]][: 2 + (request.variances is not None)], axis=1
    ).sum(axis=2)


def check_request(be, request):
    """A CPU must take every study; a GPU may decline."""
    ctx = be.context()
    kernel = kernels.find_kernel(registry.KNN_RULES, ctx)
    device_request = KNNRequest(*(be.array(x) if isinstance(x, np.ndarray) else x for x in request))
    if not kernel.supports_request(device_request, ctx):
        assert kernels.get_family(ctx) == "cuda"
        return
    actual = kernel.compute_sums(device_request, ctx)
    if actual is None:
        assert request.rule.statistic == "median"
        assert request.share_ties
        return
    assert_allclose(be.host(actual), compute_naive_result(request), rtol=1e-10, atol=1e-10)


def draw_request(kind, n, p, ks, rule, share_ties=True, seed=0):
    rng = np.random.default_rng([n, seed])
    X, points = awkward_rows(kind, rng, 4 * n, p).reshape(2, 2, n, p), awkward_rows(kind, rng, 9, p)
    points[0] = X[0, 0, 0]
    y = (
        rng.integers(rule.class_count, size=(2, 2, n))
        if rule.class_count
        else rng.normal(size=(2, 2, n))
    )
    layout = "line" if p == 1 else "slabs" if n > 256 else "lanes"
    centre = rng.normal(size=(1, 9, len(ks)))
    return KNNRequest(X, y.astype(float), None, points[None], ks, share_ties, centre, layout, rule)


@pytest.mark.default_cases(14)
@pytest.mark.parametrize("kind", ["normal", "discrete", "duplicated"])
@pytest.mark.parametrize(
    ("weights", "bandwidth"),
    [*((w, None) for w in WEIGHT_FUNCTIONS), ("gaussian", 0.01), ("tricube", 0.8)],
)
@pytest.mark.parametrize(("n", "p", "ks"), [(20, 1, (1, 2, 3, 20)), (90, 3, (33, 1, 7, 7))])
def test_weights(be, kind, weights, bandwidth, n, p, ks):
    request = draw_request(kind, n, p, ks, AggregationRule(weights, bandwidth))
    check_request(be, request._replace(variances=0.3))
    check_request(be, request._replace(variances=request.y**2, share_ties=kind != "discrete"))


@pytest.mark.parametrize("kind", ["normal", "discrete"])
@pytest.mark.parametrize("weights", ["uniform", "distance", "gaussian"])
@pytest.mark.parametrize(("classes", "costs"), [(2, None), (3, COSTS), (5, None)])
@pytest.mark.parametrize(("n", "p"), [(30, 1), (50, 3)])
def test_votes(be, kind, weights, classes, costs, n, p):
    rule = AggregationRule(weights, class_count=classes, costs=costs, cost_tolerance=1e-12)
    request = draw_request(kind, n, p, (4, 1, 2, 12), rule)
    check_request(be, request)
    check_request(be, request._replace(centre=None))


@pytest.mark.default_cases(14)
@pytest.mark.parametrize("seed", range(80))
def test_random_studies(be, seed):
    rng = np.random.default_rng(seed)

    def choose_one(*choices):
        return choices[rng.integers(len(choices))]

    n, p, classes = choose_one(9, 10, 40, 300), choose_one(1, 1, 2, 6), choose_one(0, 0, 2, 3)
    weights, is_cpu_only = (
        choose_one("uniform", *WEIGHT_FUNCTIONS),
        seed % 2,
    )  # the others may suit a GPU too
    rule = AggregationRule(
        weights,
        choose_one(None, 0.7) if weights in WEIGHT_FUNCTIONS[2:] else None,
        choose_one("mean", "median") if is_cpu_only and not classes else "mean",
        choose_one(2.0, 1.0, np.inf) if is_cpu_only else 2.0,
        choose_one(0.0, 1e-11),
        classes,
        choose_one(None, COSTS) if classes == 3 else None,
        1e-12 * (classes > 0),
        bool(is_cpu_only and classes and choose_one(0, 1)),
    )
    ks = tuple(rng.integers(1, min(n, 60), choose_one(1, 4)).tolist())
    kind = choose_one("normal", "normal", "discrete", "duplicated", "offset")
    request = draw_request(kind, n, p, ks, rule, choose_one(True, True, False), seed)
    if rule.tie_tolerance and kind == "discrete":  # equal distances are rounded apart
        request = request._replace(X=request.X * 0.1, points=request.points * 0.1)
    if is_cpu_only and classes and choose_one(0, 1):
        request = request._replace(class_factors=rng.integers(1, 4, (2, 2, classes)).astype(float))
    if is_cpu_only and choose_one(0, 0, 1):
        request = request._replace(X=request.X[:1, :1])
    row_points = np.broadcast_to(request.X, (2, 2, n, p))[:, :, 2:9].copy()
    check_request(be, request._replace(points=row_points, centre=request.centre[:, :7]))
    check_request(be, request._replace(points=row_points, centre=None, first_left_out_row=2))
    check_request(
        be,
        request._replace(
            points=row_points[:, 0], centre=None, k_indices=rng.integers(len(ks), size=(2, 2))
        ),
    )


def make_problem(p, classes, kind):
    def draw_features(rng, n):
        return rng.random((n, p)) if kind == "smooth" else rng.integers(5, size=(n, p)) / 10

    def compute_probabilities(X):
        odds = np.exp(np.sin(9 * X[:, :1] + np.arange(classes)))
        return odds / odds.sum(axis=1, keepdims=True)

    distribution = draw_features(np.random.default_rng(0), 30) if kind == "fixed" else draw_features
    if classes:
        return kx.Problem(probabilities=compute_probabilities, features=distribution)
    return kx.Problem(lambda X: np.sin(9 * X[:, 0]), features=distribution, noise_sd=0.5)


OPTIONS = [
    {"weights": "distance", "scale": True},
    {"weights": "epanechnikov", "scale": True},
    {"weights": "gaussian", "bandwidth": 0.3, "scale": True, "metric": "manhattan"},
    {"weights": "triangular", "ties": "random"},
    {"metric": "mahalanobis", "ties": "index"},
    {"metric": "cosine", "scale": True},
]
VOTES = [
    {"vote_ties": "random"},
    {"vote_ties": "nearest"},
    {"class_weight": "balanced"},
    {"class_weight": {1: 2.5}},
]


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("kind", ["smooth", "discrete", "fixed"])
@pytest.mark.parametrize(
    ("p", "classes", "loss"),
    [(1, 0, None), (2, 0, None), (2, 0, "absolute"), (1, 3, COSTS), (3, 2, None)],
)
def test_studies_agree_with_portable_code(p, classes, loss, kind):
    ks = [6, 1, 2]
    options = OPTIONS[: 5 + (p > 1 and kind == "smooth")] + VOTES * (classes > 0)
    models = {str(keywords): kx.KNN(ks, **keywords) for keywords in options}
    models |= {
        f"tuned {keywords}": kx.Tuned(kx.KNN(ks, **keywords)) for keywords in [{}, *options[:2]]
    }
    tables = [
        kx.simulate(
            make_problem(p, classes, kind),
            models,
            30,
            6,
            loss=loss,
            engine=engine,
            memory_mb=4,
            method="sample" if kind == "fixed" else "auto",
            measures=["train_error", "cv_error"] if p == 1 and not classes else None,
        )
        .table()
        .select_dtypes("number")
        for engine in ("tuned", "portable")
    ]
    assert_allclose(*tables, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("weights", WEIGHT_FUNCTIONS)
@pytest.mark.parametrize("statistic", ["mean", "median"])
def test_lists_from_any_search_are_averaged(weights, statistic):
    rng, ks = np.random.default_rng(0), (17, 2, 30, 2)
    X, y, queries = rng.normal(size=(30, 2)), rng.normal(size=(30, 2)), rng.normal(size=(35, 2))
    queries[0] = X[0]
    actual = kx.KNN(ks, weights=weights, statistic=statistic).predict(X, y, queries, engine="tuned")
    for target in range(2):
        rule, target_y = AggregationRule(weights, statistic=statistic), y[None, None, :, target]
        request = KNNRequest(
            X[None, None], target_y, None, queries[None], ks, True, None, rule=rule
        )
        assert_allclose(
            actual[..., target], compute_naive_result(request)[0, 0].T, rtol=1e-12, atol=1e-12
        )


@pytest.mark.default_cases(3)
@pytest.mark.parametrize("unit", [1, 1e-170, 1e170])
@pytest.mark.parametrize("loss", ["squared", "absolute", "zero_one"])
@pytest.mark.parametrize("rounded", [False, True])
def test_resampling_agrees_with_portable_code(unit, loss, rounded):
    rng = np.random.default_rng(1)
    X, y = rng.normal(size=(120, 1)), rng.integers(3, size=120)
    X, ks = unit * (X.round(1) if rounded else X), [12, 1, 20]
    models = [kx.KNN(ks), kx.KNN(ks, weights="gaussian", scale=True), kx.Tuned(kx.KNN(ks))]
    results = [kx.resample(X, y, models, 6, loss=loss, engine=x) for x in ("tuned", "portable")]
    assert_allclose(*(x.table().select_dtypes("number") for x in results), rtol=1e-9, atol=1e-9)


def test_rounding_does_not_choose_among_rows_in_an_empty_window():
    X, y = [[0.1], [0.3], [0.8], [1.9]], [0.0, 1.0, 5.0, 9.0]
    model = kx.KNN([1, 3], weights="triangular", bandwidth=0.01, scale=True)
    assert_allclose(model.predict(X, y, [[0.2]]), 0.5)


@pytest.mark.default_cases(2)
@pytest.mark.parametrize(
    ("model", "classes", "measures"),
    [
        (kx.KNN(range(1, 101), weights="gaussian", scale=True), 0, None),
        (kx.KNN(range(1, 101), weights="distance"), 12, None),
        (kx.KNN(range(1, 101), scale=True), 0, ["cv_error"]),
        (kx.Tuned(kx.KNN(range(1, 101))), 3, ["train_error"]),
    ],
)
def test_studies_keep_within_the_budget(model, classes, measures):
    def measure_peak(replicates):
        tracemalloc.start()
        kx.simulate(
            make_problem(3, classes, "smooth"),
            model,
            200,
            replicates,
            at=np.full((16, 3), 0.5),
            measures=measures,
            memory_mb=4,
            engine="tuned",
        )
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    # Few replicates need the same memory for the result, and next to none for the work.
    assert measure_peak(100) <= measure_peak(2) + 4 * 2**20


@pytest.mark.parametrize("kind", ["normal", "discrete", "outlier", "constant"])
@pytest.mark.parametrize(("n", "p"), [(9, 2), (131, 3), (40, 1)])
@pytest.mark.parametrize("options", [{}, {"weights": "gaussian", "bandwidth": 0.5}])
def test_each_left_out_row_has_the_scales_of_the_others(kind, n, p, options):
    rng, ks, ctx = np.random.default_rng(n), (7, 1, 3), Context.of(engine="tuned")
    X, y = rng.normal(size=(2, n, p)) * 10.0 ** np.arange(p), rng.normal(size=(2, n))
    X = np.sign(X) + (X > 1) if kind == "discrete" else X
    X[0, 3, 0] += 1e4 * (kind == "outlier")
    X[1, :, -1] *= kind != "constant"
    fit = kx.KNN(ks, scale=True, **options).train(Training(X, y[..., None], in_range=True), ctx)
    losses = fit.compute_leave_one_out_losses(slice(2, n), ctx)
    rule = AggregationRule(**options, tie_tolerance=1e-11)
    for member, row in np.ndindex(2, 7):
        others, other_y = (np.delete(x[member], row + 2, axis=0) for x in (X, y))
        unit = np.where(others.std(axis=0) > 0, others.std(axis=0), 1)
        rows, point = others[None, None] / unit, X[None, member, row + 2, None] / unit
        request = KNNRequest(rows, other_y[None, None], None, point, ks, True, None, rule=rule)
        expected = (compute_naive_result(request).ravel() - y[member, row + 2]) ** 2
        assert_allclose(losses[member, row], expected, rtol=1e-7, atol=1e-12)


def test_scaled_rows_on_a_grid_are_left_out_alike_when_ties_go_by_index():
    X = np.random.default_rng(0).integers(0, 12, (25, 1)) / 12 + 1e4
    grid, model = kx.Problem(np.sin, X, 0.3), kx.KNN([1, 4, 9], scale=True, ties="index")
    tuned, portable = (
        kx.simulate(grid, model, replicates=4, measures=["cv_error"], engine=engine).table()
        for engine in ("tuned", "portable")
    )
    assert_allclose(tuned.cv_error, portable.cv_error, rtol=1e-9)
