"""Features made by subtraction must fit as their recorded levels do; real differences must stay."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import knn_xp as kx
from knn_xp.backend.rounding import remove_noise
from knn_xp.estimators import LinearRegression
from tests.models.smoother_helpers import predict

pytestmark = pytest.mark.filterwarnings("ignore::knn_xp.CollinearityWarning")

SMOOTHERS = [
    kx.Linear(),
    kx.Polynomial([1, 2, 5]),
    kx.Ridge([0, 1e-3], degree=4),
    kx.Spline([3, 5]),
    kx.Spline(penalty=[1e-9, 1e-3]),
    kx.ThinPlate([0, 1e-2]),
    kx.LocalLinear([0.03, 0.3], kernel="tricube"),
    kx.LocalPolynomial([0.03, 0.3]),
    kx.Partition([2, 3]),
]


def make_differences(level_count, operand=70.0, *, first_level=1, dtype=float, seed=0, n=120):
    """x = after − before, both near `operand` and recorded to 0.1; x as recorded; and y."""
    rng = np.random.default_rng(seed)
    before = (operand + rng.normal(0, 8, n)).round(1)
    levels = (first_level + rng.integers(0, level_count, n)) / 10
    after = (before + levels).round(1)
    x = after.astype(dtype) - before.astype(dtype)
    assert len(np.unique(x)) > level_count
    return x, levels.astype(dtype), np.sin(4 * levels) + rng.normal(0, 0.1, n)


@pytest.mark.default_cases(14)
@pytest.mark.parametrize("model", SMOOTHERS, ids=repr)
@pytest.mark.parametrize(
    ("level_count", "operand", "unit"),
    [(1, 70, 1), (2, 70, 1), (4, 70, 1), (1, 70, 2.2), (4, 5000, 2.2), (1, 1e6, 1), (3, 1.7e9, 1)],
)
def test_smoothers_fit_the_recorded_levels(be, model, level_count, operand, unit):
    x, levels, y = make_differences(level_count, operand)
    queries = unit * np.array([0.05, 0.1, 0.13, 0.27, 0.6])
    expected = model.predict(unit * levels, y, queries, engine="portable")
    assert_allclose(predict(be, model, unit * x, y, queries), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("model", SMOOTHERS, ids=repr)
@pytest.mark.parametrize("cv", ["loo", 5])
@pytest.mark.parametrize("level_count", [1, 4])
def test_cross_validation_matches_the_recorded_levels(model, cv, level_count):
    x, levels, y = make_differences(level_count, n=40)
    folds = cv if cv == "loo" else [(np.r_[:i, i + 8 : 40], np.r_[i : i + 8]) for i in (0, 8, 16)]
    actual, expected = (kx.cross_validate(X, y, model, cv=folds).best.error for X in (x, levels))
    assert actual == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("level_count", [1, 2, 4])
@pytest.mark.parametrize(("operand", "dtype"), [(70, float), (1e5, float), (70, np.float32)])
def test_rank_counts_levels(be, level_count, operand, dtype):
    x, levels, y = make_differences(level_count, operand, dtype=dtype)
    fit = kx.lstsq(be.array(x), be.array(y), degree=level_count, engine=be.engine)
    assert be.host(fit.rank) == level_count
    assert_allclose(be.host(fit.fitted), [y[levels == level].mean() for level in levels], atol=1e-5)
    assert np.isfinite(be.host(fit.predict(be.array(levels), "confidence").stderr)).all()


@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.parametrize("operand", [70, 1e5])
def test_noisy_column_among_others(be, degree, operand):
    x, levels, y = make_differences(2, operand)
    constant, _, _ = make_differences(1, operand, seed=1)
    others = np.c_[np.random.default_rng(0).normal(size=len(y)), levels == 0.1]
    X, recorded = np.c_[x, constant, others], np.c_[levels, constant.round(1), others]
    actual = kx.lstsq(be.array(X), be.array(y), degree, engine=be.engine)
    expected = kx.lstsq(recorded, y, degree)
    assert be.host(actual.rank) == expected.rank
    assert_allclose(be.host(actual.coef), expected.coef, atol=1e-6)


@pytest.mark.parametrize("storage", ["dense", "sparse", "positive"])
@pytest.mark.parametrize("seed", range(3))
def test_linear_regression_gives_noise_no_slope(storage, seed):
    constant, _, y = make_differences(1, seed=seed)
    X = np.c_[constant, y + np.random.default_rng(seed).normal(0, 0.1, len(y))]
    estimator = LinearRegression(positive=storage == "positive")
    estimator.fit(sparse.csr_array(X) if storage == "sparse" else X, y)
    assert_allclose(estimator.coef_, [0, np.polyfit(X[:, 1], y, 1)[0]], atol=1e-8)


def test_each_member_of_a_batch_has_its_own_levels(be):
    members = [make_differences(count, seed=count) for count in (1, 2, 4)]
    x, levels, y = (np.stack(arrays) for arrays in zip(*members, strict=True))
    x[2] = levels[2] = np.random.default_rng(0).random(x.shape[1])
    for model in (kx.Polynomial(3), kx.Spline(5)):
        expected = model.predict(levels[..., None], y, [[0.05]])
        assert_allclose(predict(be, model, x[..., None], y, [[0.05]]), expected, rtol=1e-7)


@pytest.mark.parametrize(("level_count", "operand"), [(1, 70), (3, 1.7e9)])
def test_partition_of_many_rows(be, level_count, operand):
    x, levels, y = make_differences(level_count, operand, n=5000)
    expected = kx.Partition(2).predict(levels, y, [0.05, 0.3])
    assert_allclose(predict(be, kx.Partition(2), x, y, [0.05, 0.3]), expected)


@pytest.mark.parametrize("unit", [1, 1 / 3])
def test_noise_around_zero(be, unit):
    x, levels, _ = make_differences(3, first_level=-1)
    x = x + make_differences(1, seed=1)[0] - 0.1
    denoised = be.host(remove_noise(be.array(unit * x[None, :, None]), be.context()).X)[0, :, 0]
    assert len(np.unique(denoised)) == 3
    assert_allclose(denoised, unit * levels, atol=1e-13)


def make_real_differences():
    rng, steps = np.random.default_rng(0), np.arange(60) % 3
    return {
        "milliseconds": 1.7e9 + steps / 1000,
        "binary fractions of a second": 1.7e9 + steps / 256,
        "whole microseconds": 1.7e15 + steps,
        "continuous within a millisecond": 1.7e9 + rng.random(60) / 1000,
        "two bursts": 1.7e9 + 3e7 * (steps > 0) + rng.random(60),
        "timestamps and zeros": np.where(steps > 0, 1.7e9 + steps / 10, 0),
        "twelfth decimal": 1 + steps * 1e-12,
        "close levels among distant ones": np.array([1, 1 + 1e-9, 2])[steps] * np.pi,
        "tiny values": steps * 1e-300,
        "beside a fill code": np.array([0, 0.5, 1e20])[steps],
        "whole float32": np.float32(20240100 + 2 * steps),
        "huge range": np.array([-1e308, 0, 1e308])[steps],
    }


@pytest.mark.parametrize("kind", make_real_differences())
def test_real_differences_are_not_noise(be, kind):
    x = make_real_differences()[kind]
    assert remove_noise(be.array(x[None, :, None]), be.context()) is None


def test_levels_do_not_depend_on_row_order(be):
    x, levels, _ = make_differences(4)
    for order in (np.arange(len(x)), np.argsort(x)[::-1]):
        denoised = remove_noise(be.array(x[None, order, None]), be.context())
        assert_array_equal(be.host(denoised.X)[0, :, 0], levels[order])


@pytest.mark.parametrize("engine", ["portable", "tuned"])
@pytest.mark.parametrize("level_count", [1, 2])
def test_simulation_of_a_sampler_that_subtracts(engine, level_count):
    def sample_differences(rng, n):
        before = rng.normal(70, 5, (n, 1)).round(1)
        return (before + rng.integers(1, 1 + level_count, (n, 1)) / 10).round(1) - before

    def simulate(sampler):
        problem = kx.Problem(lambda X: np.sin(4 * X[:, 0]), sampler, 0.1)
        models = [kx.Linear(), kx.Polynomial(2), kx.Spline(), kx.Partition(2)]
        return kx.simulate(problem, models, 40, 20, at=[[0.05], [0.3]], engine=engine).table().mse

    expected = simulate(lambda rng, n: sample_differences(rng, n).round(1))
    assert_allclose(simulate(sample_differences), expected, rtol=1e-7)
