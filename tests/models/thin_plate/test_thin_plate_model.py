"""`ThinPlate` against SciPy's `RBFInterpolator`, and on data that it rejects."""

import decimal
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.interpolate import RBFInterpolator

import knn_xp as kx
from knn_xp.models import Training
from tests.models.smoother_helpers import draw_sample, predict, predict_by_refits, predict_held_out

# A few penalties are solved one by one, unless one is 0, and more share a spectrum.
GRIDS = [[1e-3], [5, 1e-4], [1e-2, 0], [1e-6, 1e-4, 1e-2, 1, 100]]


def predict_with_scipy(X, y, queries, penalties, weights=1.0):
    return [RBFInterpolator(X, y, smoothing=value / weights)(queries) for value in penalties]


@pytest.mark.default_cases(15)
@pytest.mark.parametrize("penalties", GRIDS, ids=str)
@pytest.mark.parametrize(("n", "p"), [(3, 2), (12, 1), (60, 2), (50, 3), (40, 25)])
def test_it_equals_scipy(be, n, p, penalties):
    X, y, queries = draw_sample(n, p)
    X, y, queries = 7 * X + 100, np.c_[y, y**2], 9 * queries + 99
    for w in (None, np.linspace(0.2, 3, n)):
        actual = predict(be, kx.ThinPlate(penalties), X, y, queries, sample_weight=w)
        assert_allclose(
            actual, predict_with_scipy(X, y, queries, penalties, 1.0 if w is None else w), atol=1e-8
        )


@pytest.mark.parametrize("penalties", GRIDS, ids=str)
def test_any_of_rows_targets_and_weights_may_be_a_batch(be, penalties):
    rng, model = np.random.default_rng(0), kx.ThinPlate(penalties)
    arrays, queries = [rng.random((2, 15, 2)), *rng.uniform(0.5, 2, (2, 2, 15))], rng.random((4, 2))
    for batched in range(3):
        X, y, w = (x if i == batched else x[[0, 0]] for i, x in enumerate(arrays))
        inputs = [x if i == batched else x[:1] for i, x in enumerate(arrays)]
        actual = predict(be, model, *inputs[:2], queries, sample_weight=inputs[2])
        expected = [predict_with_scipy(X[b], y[b], queries, penalties, w[b]) for b in (0, 1)]
        assert_allclose(actual, expected, atol=1e-8)


@pytest.mark.parametrize("penalties", GRIDS, ids=str)
def test_duplicates_act_as_one_row_with_their_mean(be, penalties):
    X, y, queries = draw_sample(20, 2)
    X[:3] = [[0.3, 0.5], [0.1 + 0.2, 0.5], [0.3, 0.5]]
    merged = X[2:], np.r_[y[:3].mean(), y[3:]], queries, penalties, np.r_[3, np.ones(17)]
    assert_allclose(
        predict(be, kx.ThinPlate(penalties), X, y, queries), predict_with_scipy(*merged), atol=1e-8
    )


@pytest.mark.parametrize("distance", [1e-11, 1e-8, 1e-5])
def test_near_duplicate_rows(be, distance):
    X, y, queries = draw_sample(30, 2)
    X[1] = X[0] + distance
    actual = predict(be, kx.ThinPlate(GRIDS[3]), X, y, queries)
    assert_allclose(actual, predict_with_scipy(X, y, queries, GRIDS[3]), atol=1e-8)


def fit_exactly(X, y, penalty):
    """The spline at its rows, by elimination with 80 digits."""
    with decimal.localcontext(prec=80):
        (n, p), exact = X.shape, np.vectorize(decimal.Decimal, otypes=[object])
        plane, X = np.c_[np.ones(n), X], exact(X)
        system = exact(
            np.block([[penalty * np.eye(n), plane], [plane.T, np.zeros((p + 1, p + 1))]])
        )
        radial_basis = np.vectorize(
            lambda square: square and square * square.ln() / 2, otypes=[object]
        )
        system[:n, :n] += radial_basis(((X[:, None] - X) ** 2).sum(axis=2))
        system = np.c_[system, exact(np.r_[y, np.zeros(p + 1)])]
        for i in range(len(system)):
            j = i + abs(system[i:, i]).argmax()
            system[[i, j]] = system[[j, i]]
            pivot = system[i] / system[i, i]
            system -= np.outer(system[:, i], pivot)
            system[i] = pivot
    return y - penalty * system[:n, -1].astype(float)


def create_near_duplicates(n, p, distance):
    rng = np.random.default_rng(n)
    X = rng.normal(size=(n, p))
    return np.r_[X, X + distance * rng.normal(size=(n, p))], rng.normal(size=2 * n)


@pytest.mark.default_cases(5)
@pytest.mark.parametrize("distance", [1e-9, 1e-10])
@pytest.mark.parametrize(("n", "p"), [(3, 3), (5, 6), (4, 3), (9, 2)])
def test_few_rows_that_all_have_a_near_duplicate(be, n, p, distance):
    X, y = create_near_duplicates(n, p, distance)
    assert_allclose(predict(be, kx.ThinPlate(), X, y, X)[0], fit_exactly(X, y, 0.01), atol=1e-4)
    # In these units the penalty is lost in rounding. Any other fits the pairs' means alike.
    actual = predict(be, kx.ThinPlate(), 1e8 * X, y, 1e8 * X)[0]
    assert_allclose(actual, fit_exactly(X, y, 1e-10), atol=1e-4)


def test_leave_one_out_of_rows_that_act_as_duplicates(be):
    (X, y), model = create_near_duplicates(9, 2, 1e-10), kx.ThinPlate([0, 1e-3])
    X, y = X[:13], y[:13]
    assert_allclose(
        predict_held_out(be, model, X[None], y[None])[0], predict_by_refits(model, X, y), atol=1e-6
    )
    assert_allclose(model.effective_parameters(X)[0], 9, atol=1e-6)


def test_rows_that_differ_only_in_a_narrow_feature_are_no_duplicates(be):
    X, y = create_near_duplicates(6, 2, 0)
    X[:, 1] = 1e-15 * np.random.default_rng(0).normal(size=12)
    assert_allclose(predict(be, kx.ThinPlate(), X, y, X)[0], fit_exactly(X, y, 0.01), atol=1e-9)


@pytest.mark.parametrize("penalties", GRIDS, ids=str)
def test_rows_on_a_line_fit_as_one_feature(be, penalties):
    x, y, queries = draw_sample(12)
    direction, model = np.array([0.6, 0, 0.8]), kx.ThinPlate(penalties)
    actual = predict(be, model, x * direction + 1, y, queries * direction + 1)
    assert_allclose(actual, predict_with_scipy(x, y, queries, penalties), atol=1e-8)


@pytest.mark.default_cases(5)
@pytest.mark.parametrize("p", [9, 200])
def test_with_more_features_than_rows_it_is_the_minimum_norm_plane(be, p):
    X, y, queries = draw_sample(6, p)
    plane = y.mean() + (queries - X.mean(axis=0)) @ np.linalg.pinv(X - X.mean(axis=0), 1e-10) @ y
    for penalties in GRIDS:
        actual = predict(be, kx.ThinPlate(penalties), X, y, queries)
        assert_allclose(actual, [plane] * len(penalties), atol=1e-9)


@pytest.mark.parametrize("unit", [1e-100, 1e100])
def test_the_penalty_has_the_units_of_a_square(unit):
    X, y, queries = draw_sample(30, 2)
    actual = kx.ThinPlate([0, 0.01 * unit**2]).predict(X * unit, y, queries * unit)
    assert_allclose(actual, predict_with_scipy(X, y, queries, [0, 0.01]), atol=1e-9)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("penalties", GRIDS, ids=str)
def test_leave_one_out_needs_no_refits(be, penalties, weighted, monkeypatch):
    sets, model = [draw_sample(16, 2, seed)[:2] for seed in (0, 1)], kx.ThinPlate(penalties)
    sets[1][0][[4, 9]] = sets[1][0][2]
    w = np.linspace(0.5, 2, 16) * (np.arange(16) % 7 != 2) if weighted else None
    expected = [predict_by_refits(model, X, y, weights=w) for X, y in sets]
    monkeypatch.delattr(Training, "rows")
    actual = predict_held_out(
        be, model, *map(np.stack, zip(*sets, strict=True)), w[None] if weighted else w
    )
    assert_allclose(actual, expected, atol=1e-8)


@pytest.mark.parametrize(("n", "p"), [(2, 1), (3, 2), (5, 8), (12, 2)])
def test_leave_one_out_of_rows_that_determine_the_plane(be, n, p):
    (X, y, _), model = draw_sample(n, p), kx.ThinPlate([0, 0.1])
    X[1:, -1] *= n < 12
    assert_allclose(
        predict_held_out(be, model, X[None], y[None])[0], predict_by_refits(model, X, y), atol=1e-8
    )


def test_the_budget_holds_or_is_refused():
    X, y, _ = draw_sample(1000, 2)
    with pytest.raises(ValueError, match=r"needs 41 MB .* raise memory_mb"):
        kx.ThinPlate().fit(X, y, memory_mb=10)
    tracemalloc.start()
    kx.ThinPlate(GRIDS[3]).predict(X, y, X, memory_mb=41)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 41 * 2**20


def test_invalid_input():
    with pytest.raises(ValueError, match="penalty=-1"):
        kx.ThinPlate([1, -1])
    with pytest.raises(ValueError, match="at most 5,000 rows"):
        kx.cross_validate(*draw_sample(100_000, 2)[:2], kx.ThinPlate())


@pytest.mark.default_cases(7)
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("penalties", [[1e-3], [1e-3, 1, 1e3], [1e-3, 0]], ids=str)
def test_nothing_bends_if_an_ill_conditioned_plane_fits_every_row(be, penalties, seed):
    rng = np.random.default_rng(seed)
    X, queries = 1e4 + rng.normal(size=(2, 12, 20)) * 10.0 ** rng.choice([0, 0, -5, 3], 20)
    y, options = rng.normal(size=12), {"sample_weight": 10.0 ** rng.uniform(-3, 3, 12)}
    actual = predict(be, kx.ThinPlate(1e6 * np.array(penalties)), X, y, queries, **options)
    plane = predict(be, kx.Linear(), X, y, queries, **options)
    assert_allclose(actual, np.broadcast_to(plane, actual.shape), rtol=1e-6, atol=1e-6)
