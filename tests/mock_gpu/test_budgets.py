"""What a job may ask of the device: launches, waits, bytes, and thread blocks."""

from functools import partial

import numpy as np
import pytest

import knn_xp as kx
from knn_xp.backend import Context
from knn_xp.kernels.cuda import first_use, launch
from knn_xp.kernels.cuda.search import neighbor_lists, scan, tree
from knn_xp.search.algorithms import force_algorithm
from knn_xp.studies.monte_carlo.study import Study
from tests import mock_gpu
from tests.cuda_host.emulator import Emulator
from tests.mock_gpu.trace import recording

RNG = np.random.default_rng(0)


@pytest.fixture(params=["cupy"] * mock_gpu.installed)
def cupy(request):
    """These tests read the trace, which a real card does not give."""
    return pytest.importorskip(request.param)


def traced(job):
    job()  # the first use of a kernel is checked, and waits
    with recording() as trace:
        job()
    return trace


def study_in_blocks(blocks, monkeypatch, p=1, at=4, **options):
    """32 replicates in each block."""
    monkeypatch.setattr(Study, "choose_block_size", lambda *_: 32)
    problem, model = kx.problems.cubic(p), kx.KNN([1, 4], **options)
    return traced(lambda: kx.simulate(problem, model, 20, 32 * blocks, at=at, backend="cupy"))


def each_block(monkeypatch, **options):
    few, more = (study_in_blocks(blocks, monkeypatch, **options) for blocks in (2, 4))
    waits, launches = ((len(more.of(x)) - len(few.of(x))) / 2 for x in ("wait", "launch"))
    return waits, launches, (more.total("bytes") - few.total("bytes")) / 64


@pytest.mark.parametrize(
    ("options", "most_waits", "most_launches"),
    [({}, 0, 32), ({"p": 3}, 0, 32), ({"weights": "distance", "ties": "index"}, 0, 32),
     ({"weights": "distance"}, 0, 32), ({"at": None}, 0, 42)],
    ids=str,
)  # fmt: skip
def test_a_block_of_a_knn_study(cupy, monkeypatch, options, most_waits, most_launches):
    waits, launches, _ = each_block(monkeypatch, **options)
    assert waits <= most_waits
    assert launches <= most_launches


@pytest.mark.parametrize("features", [kx.Uniform(), kx.Normal(p=2)], ids=["uniform", "normal"])
def test_a_default_study_calls_the_truth_on_the_device_only_for_its_block(cupy, features):
    device_row_counts = []

    def compute_truth(X):
        if isinstance(X, cupy.ndarray):
            device_row_counts.append(len(X))
        return X[:, 0]

    problem = kx.Problem(compute_truth, features, noise_sd=1)
    trace = traced(lambda: kx.simulate(problem, kx.KNN([1, 4]), 8, 4, backend="cupy"))
    assert len(device_row_counts) == 4  # The points and the training sets, in each of two runs.
    assert len(trace.of("launch")) <= 90
    assert len(trace.of("wait")) <= 12


def test_a_fused_study_moves_little_more_than_its_rows(cupy, monkeypatch):
    assert each_block(monkeypatch)[2] <= 30 * 8 * 20


def one_more_block(monkeypatch, problem, model, at=100):
    """Waits, launches, and bytes for each replicate, with n = 80."""

    def without_sums(emulator, entry, name, grid, block, arguments, run=Emulator._launch):
        """Only the counts matter, and the emulator would take a minute over these sums."""
        if name not in ("weighted_path", "weighted_window", "predictions"):
            return run(emulator, entry, name, grid, block, arguments)
        arrays = [x for x in arguments if isinstance(x, np.ndarray)]
        for results in arrays[-1 if name == "predictions" else -2 :]:
            results[...] = 1
        return None

    study = partial(kx.simulate, problem, model, 80, at=at, backend="cupy")
    study(2)
    monkeypatch.setattr(Study, "choose_block_size", lambda *_: 1024)
    monkeypatch.setattr(Emulator, "_launch", without_sums)
    with recording() as few:
        study(1024)
    with recording() as more:
        study(2048)
    waits, launches = (len(more.of(x)) - len(few.of(x)) for x in ("wait", "launch"))
    return waits, launches, sum(more.total(x) - few.total(x) for x in ("bytes", "operands")) / 1024


def even_classes(cupy, classes, p):
    even = np.ones(classes) / classes
    return kx.Problem(
        probabilities=lambda X: 0 * X[:, :1] + cupy.asarray(even), features=kx.Uniform(0, 1, p)
    )


@pytest.mark.parametrize("p", [1, 3])
@pytest.mark.parametrize(
    "options", [{"classes": 2}, {"classes": 5}, {"weights": "distance"}, {"weights": "gaussian"}],
    ids=str,
)  # fmt: skip
def test_a_block_of_votes_or_weights(cupy, monkeypatch, options, p):
    problem, own = kx.problems.cubic(p), dict(options)
    if classes := own.pop("classes", 0):
        problem = even_classes(cupy, classes, p)
    waits, launches, moved = one_more_block(monkeypatch, problem, kx.KNN(range(1, 31), **own))
    assert waits <= 1
    assert launches <= 40
    assert moved <= 100_000


@pytest.mark.parametrize("weights", ["uniform", "gaussian"])
@pytest.mark.parametrize("classes", [False, True])
def test_a_block_of_votes_or_weights_at_renewed_points(cupy, monkeypatch, classes, weights):
    problem = even_classes(cupy, 2, 1) if classes else kx.problems.cubic(1)
    model = kx.KNN(range(1, 31), weights=weights)
    waits, _, moved = one_more_block(monkeypatch, problem, model, at=None)
    assert waits <= 2
    assert moved <= 100_000


@pytest.mark.parametrize("model", [kx.Polynomial([0, 1, 2, 6]), kx.Linear()], ids=str)
def test_a_block_of_polynomials(cupy, monkeypatch, model):
    waits, launches, moved = one_more_block(monkeypatch, kx.problems.cosine_cubic(), model)
    assert waits <= 1
    assert launches <= 40
    assert moved <= 20_000


@pytest.mark.parametrize("alpha", [1.0, [0.1, 1, 10]], ids=str)
@pytest.mark.parametrize("p", [2, 10])
def test_a_batch_of_ridge_fits(cupy, alpha, p):
    X, y = (cupy.asarray(RNG.normal(size=(200, 50, *more))) for more in ([p], []))
    trace = traced(lambda: kx.Ridge(alpha).predict(X, y, X[0, :4]))
    assert not {"qr", "svd"} & {wait.name for wait in trace.of("wait")}  # CuPy loops over these
    assert len(trace.of("wait")) <= 10
    assert len(trace.of("launch")) <= 100


@pytest.mark.parametrize("batch", [2, 20])
def test_looking_for_ties_in_a_batch_takes_one_wait(cupy, batch):
    X, y = (cupy.asarray(RNG.normal(size=(batch, 100, *more))) for more in ([3], []))
    shared, by_index = (
        traced(partial(kx.KNN([1, 5], ties=ties).predict, X, y, X[0, :9] + 1))
        for ties in ("share", "index")
    )
    assert len(shared.of("wait")) <= len(by_index.of("wait")) + 1
    assert len(shared.of("launch")) <= len(by_index.of("launch")) + 3


@pytest.mark.parametrize("scheme", ["halves", "bootstrap"])
@pytest.mark.parametrize("own_test", [False, True])
def test_a_whole_resampling_of_knn(cupy, scheme, own_test):
    X, y = map(cupy.asarray, kx.problems.friedman1(5).sample(500))
    options = {"scheme": scheme, "test": (1 - X[:166], y[:166]) if own_test else None}
    trace = traced(lambda: kx.resample(X, y, kx.KNN(range(1, 31)), 200, **options))
    assert len(trace.of("launch")) <= 100
    assert len(trace.of("wait")) <= 10


@pytest.mark.parametrize(("levels", "most_waits"), [(None, 12), (4, 35)])
def test_resampling_many_or_tied_rows_does_not_wait_at_each_rank(cupy, levels, most_waits):
    X = RNG.random((1500, 5)) if levels is None else RNG.integers(levels, size=(1500, 5))
    study = {"test": (X[:9] + 1, X[:9, 0]), "backend": "cupy"}
    trace = traced(lambda: kx.resample(X, X[:, 0], kx.KNN(range(1, 31)), 40, **study))
    assert len(trace.of("wait")) <= most_waits


def search_waits(cupy, name, m, monkeypatch, tiles=1):
    monkeypatch.setattr(
        "knn_xp.search.storage.base.Storage.estimate_query_bytes", lambda *_: 2**25 // (m // tiles)
    )
    index, queries = (
        kx.Index(cupy.asarray(RNG.normal(size=(2500, 9))), memory_mb=64),
        RNG.random((m, 9)),
    )
    with force_algorithm(name):
        return len(traced(lambda: index.query(cupy.asarray(queries), 3)).of("wait"))


@pytest.mark.parametrize(("name", "most"), [("cuda scan", 1), ("cuda tree", 2), ("cuda screen", 3)])
def test_a_search_waits_a_fixed_number_of_times_for_each_tile(cupy, monkeypatch, name, most):
    one = search_waits(cupy, name, 4, monkeypatch)
    assert one == search_waits(cupy, name, 40, monkeypatch) <= 2 + most
    assert search_waits(cupy, name, 40, monkeypatch, tiles=4) <= one + 3 * most


def test_an_index_builds_its_tree_once_small_queries_have_paid_for_it(cupy, monkeypatch):
    for module in (scan, tree):  # only the choice matters, at a real size
        monkeypatch.setattr(module, "launch_kernel", lambda name, *_, **__: names.append(name))
    monkeypatch.setattr(cupy, "empty", cupy.zeros)
    monkeypatch.setattr(first_use, "verify_once", lambda *_, ctx: True)
    names, index = [], kx.Index(cupy.asarray(RNG.random((300_000, 3), np.float32)))
    for _ in range(150):
        index.query(cupy.ones((1, 3)), 1)
    assert (names[0], names[-1]) == ("scan", "tree")
    assert names.count("split") < 10


def starved(trace):
    """Reductions of over a million values on fewer than 32 thread blocks."""
    names = {"all", "any", "argmax", "argmin", "count_nonzero", "max", "mean", "min", "std", "sum"}
    launches = [x for x in trace.of("launch") if x.operation in names and x.values > 10**6]
    # The second pass of a CUB reduction only adds up the results of the first.
    return {(x.place, x.name, x.size) for x in launches if x.size < 32 and "pass2" not in x.name}


LARGE = {
    "check": lambda X: kx.Index(X),
    "scale": lambda X: kx.KNN(scale=True).fit(X, X[:, 0]),
    "classes": lambda X: kx.KNN(class_weight="balanced").fit(X, X[:, 0] > 0),
    "cosine": lambda X: kx.Index(X, metric="cosine"),
    "mahalanobis": lambda X: kx.Index(X[:, :4], metric="mahalanobis"),
    "lstsq": lambda X: kx.lstsq(X[:, 1:], X[:, 0], weights=abs(X[:, 0])),
    "ridge": lambda X: kx.Ridge([1, 2]).fit(X, X[:, 0]),
    "cross_validate": lambda X: kx.cross_validate(X[:, 1:3], X[:, 0], kx.Linear()),
}


@pytest.mark.parametrize("job", LARGE)
@pytest.mark.parametrize("shape", [(20_011, 128), (1_100_003, 3)], ids=str)
def test_no_long_reduction_runs_on_a_few_thread_blocks(cupy, job, shape):
    n, p = shape
    strided = cupy.asarray(RNG.normal(size=(n, p + 1)))[:, 1:]
    with recording() as trace:
        LARGE[job](strided)
    assert not starved(trace)


@pytest.mark.parametrize("axis", [None, 0, 1, -1, (0, 2), (1, 2)], ids=str)
@pytest.mark.parametrize("name", ["sum", "min", "max", "any", "all", "mean", "count_nonzero"])
def test_reductions_in_stages_equal_numpys(cupy, name, axis):
    values = RNG.integers(0, 900, (3, 70_001, 4))[:, :, 1:]
    rows, xp = cupy.asarray(values.base)[:, :, 1:], Context.named("cupy").xp
    for keepdims in (False, True):
        expected = getattr(np, name)(values, axis=axis, keepdims=keepdims)
        found = getattr(xp, name)(rows, axis=axis, keepdims=keepdims).get()
        np.testing.assert_allclose(found, expected, rtol=1e-12, strict=True)


def test_a_long_queue_of_launches_waits_so_that_ctrl_c_is_heard(cupy):
    ctx, draw = Context.named("cupy"), (cupy.arange(1), cupy.empty(2), 1, 2, 0, 0, 0, 0, 0.0, 1.0)
    with recording() as trace:
        for _ in range(70):
            launch.launch_kernel("draw", 1, *draw, ctx=ctx, operation_count=launch.MAX_OPERATIONS)
    assert len(trace.of("wait")) == 4


class TestPlantedFaults:
    def test_cupys_own_reduction_of_strided_rows(self, cupy):
        with recording() as trace:
            cupy.min(cupy.zeros((20_000, 129))[:, 1:])
        assert starved(trace)

    def test_an_array_on_the_wrong_device(self, cupy, monkeypatch):
        def elsewhere(shape, ctx, empty=neighbor_lists.allocate_lists):
            with cupy.cuda.Device(1):
                return empty(shape, ctx)

        kx.neighbors(cupy.ones((9, 2)), k=1)
        monkeypatch.setattr(neighbor_lists, "allocate_lists", elsewhere)
        with pytest.raises(TypeError, match="must be an array on"):
            kx.neighbors(cupy.ones((9, 2)), k=1)
        with pytest.raises(ValueError, match="device"):
            elsewhere((3,), Context.named("cupy"))[0] + 1

    def test_a_numpy_array_passed_to_a_kernel(self, cupy, monkeypatch):
        kx.neighbors(cupy.ones((9, 2)), k=1)
        monkeypatch.setattr(
            neighbor_lists, "allocate_lists", lambda shape, _: (np.empty(shape),) * 2
        )
        monkeypatch.setattr(
            launch,
            "_convert_argument",
            lambda x, parameter, _: x if parameter.is_array else parameter.dtype.type(x),
        )
        with pytest.raises(TypeError, match=r"numpy\.ndarray"):  # CuPy's own check
            kx.neighbors(cupy.ones((9, 2)), k=1)

    def test_a_hidden_wait_in_a_loop(self, cupy, monkeypatch):
        mean = kx.Problem.mean
        monkeypatch.setattr(kx.Problem, "mean", lambda *a: mean(*a) * bool(a[1].sum() < np.inf))
        with pytest.raises(AssertionError):
            test_a_block_of_a_knn_study(cupy, monkeypatch, {}, 0, 999)


@pytest.mark.parametrize("model", [kx.Linear(), kx.Ridge([0.1, 1, 10])], ids=str)
def test_the_launches_of_a_linear_study_do_not_grow_with_the_features(cupy, model):
    narrow, wide = (
        traced(partial(kx.simulate, kx.problems.linear(p), model, 120, 32, backend="cupy"))
        for p in (20, 60)
    )
    assert len(wide.of("launch")) <= len(narrow.of("launch")) + 10
    assert len(wide.of("launch")) <= 450
    assert len(wide.of("wait")) == len(narrow.of("wait"))
