"""The default points of `simulate`: renewed, quasi-random, and a function of (seed, r) alone."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import interpolate, special

import knn_xp as kx
from knn_xp.problems import lattice
from knn_xp.problems.draws import Draws, Purpose
from tests.models.naive_knn import naive_knn
from tests.studies import exact_terms as exact
from tests.studies.helpers import assert_same

CURVE = kx.problems.cosine_cubic()
BOWL = kx.Problem(lambda X: np.sin(2 * X[:, 0]) + X[:, 0] ** 2 / 2, kx.Normal(), 0.5)
COV = np.array([[2, 0.6], [0.6, 1]])
LAWS = {
    "box": (kx.Uniform([0, -2], [1, 2]), 1 / 5),
    "wide box": (kx.Uniform(0, 1, 40), 1 / 5),
    "normal": (kx.Normal(1, 2), 1 + 6 * 4 + 3 * 16),
    "correlated": (kx.Normal(cov=COV), 3 * 4),
    "wide normal": (kx.Normal(p=25), 3),
    "ball": (kx.Ball(2, 3), 16 * 3 / 35),
    "mixture": (kx.GaussianMixture([[0, 0], [2, 1]], 1, [3, 1]), 0.75 * 3 + 0.25 * 43),
}
"""Each law with the fourth moment of its first feature."""


@pytest.mark.default_cases(16)
@pytest.mark.parametrize(("law", "moment"), LAWS.values(), ids=LAWS)
@pytest.mark.parametrize("m", [64, 128])
def test_weighted_points_are_unbiased_and_beat_independent_ones(be, law, moment, m):
    draws = Draws(3, np.arange(300), be.context(), Purpose.SHORT_BATCHES)
    points, weights = map(be.host, law.cover(draws, m, 1.0))
    assert 0 <= weights.min() <= weights.max() <= 2
    for values, expected in ((points[..., 0] ** 4, moment), (1, 1)):
        means = (weights * values).mean(axis=1)
        assert abs(means.mean() - expected) <= 4 * means.std() / 300**0.5 + 1e-6 * expected
    spread = (weights * points[..., 0] ** 4).mean(axis=1).std()
    assert spread < 0.8 * np.std(law.sample(20_000)[:, 0] ** 4) / m**0.5


def test_normal_quantiles(be):
    u = np.r_[np.logspace(-15, -1, 99), np.linspace(0.1, 0.999, 999), 0.5]
    assert_allclose(be.host(lattice.normal(be.array(u), be.context())), special.ndtri(u), atol=1e-6)


@pytest.mark.default_cases(1)
def test_the_table_is_that_of_a_loop_over_batches(be):
    """44 replicates are 16 batches of 2, one of 8, and half of another."""
    sizes, ks, totals = [2] * 16 + [8, 4], [1, 5], 0
    draws = Draws(0, np.arange(len(sizes)), kx.backend.Context.of(), Purpose.SHORT_BATCHES)
    starts = np.cumsum([0, *sizes])
    for start, size, at, weights in zip(
        starts, sizes, *BOWL.law.cover(draws, 128, 1), strict=False
    ):
        sets = (BOWL.sample(12, replicate=r) for r in range(start, start + size))
        errors = np.array([naive_knn(X, y, at, ks) for X, y in sets]) - BOWL.truth(at)
        terms = [(errors**2).mean(axis=0), errors.var(axis=0, ddof=1), np.ones((2, 128))]
        totals += size * np.array(terms) @ weights
    table = kx.simulate(BOWL, kx.KNN(ks), 12, 44, method="sample", **be.study).table()
    assert_allclose(table[["mse", "variance"]].T, totals[:2] / totals[2], rtol=1e-9)
    assert_array_equal(table[["noise", "noise_se"]], [[0.25, 0]] * 2)


def laplace(rng, X):
    return rng.laplace(size=len(X))


STUDIES = {
    "squared": {"problem": BOWL},
    "sampled": {"problem": CURVE, "method": "sample", "keep_predictions": True},
    "absolute": {"problem": BOWL, "loss": "absolute"},
    "classes": {"problem": kx.problems.mixture()},
    "costs": {"problem": kx.problems.mixture(), "loss": [[0, 1], [3, 0]]},
    "sampler": {"problem": kx.Problem(CURVE.truth, lambda rng, n: rng.beta(2, 3, n), 0.5)},
    "noise": {"problem": kx.Problem(CURVE.truth, noise=laplace)},
    "absolute noise": {"problem": kx.Problem(CURVE.truth, noise=laplace), "loss": "absolute"},
    "fixed design": {"problem": kx.Problem(CURVE.truth, np.arange(15) / 14, 1), "at": kx.Uniform()},
}


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("kind", STUDIES)
def test_one_seed_is_one_study_however_it_is_cut(be, kind, tmp_path):
    models = [kx.KNN([1, 4]), kx.KNN(3, weights="distance"), kx.Polynomial([0, 2])]
    study, last = STUDIES[kind] | {"models": models, "n": 15}, 47 if "noise" in kind else 141
    whole = kx.simulate(**study, replicates=last, engine="portable", threads=1)
    study |= be.study | {"checkpoint": tmp_path / "study.npz"}
    kx.simulate(**study, replicates=3)
    kx.simulate(**study, replicates=37, memory_mb=0.5, threads=3)
    with ThreadPoolExecutor(2) as pool:
        assert_same(kx.simulate(**study, replicates=last, executor=pool), whole)
    assert_same(kx.load(study["checkpoint"]), whole)


@pytest.mark.parametrize("kind", ["squared", "absolute", "classes"])
def test_any_small_count_of_replicates_gives_a_table(kind):
    for replicates in (2, 3, 4, 9):
        result = kx.simulate(**STUDIES[kind], models=kx.KNN(2), n=9, replicates=replicates)
        table = result.table().iloc[:, 3:]
        assert np.isfinite(table.iloc[:, ::2] if replicates < 4 else table).all(axis=None)
        assert "too few replicates" in repr(result)


@pytest.mark.default_cases(4)
@pytest.mark.parametrize("kind", ["sampled", "absolute", "classes"])
def test_shared_points_are_measured_as_if_they_were_given(be, kind):
    study = STUDIES[kind] | {"models": kx.KNN([1, 3]), "n": 15, "replicates": 70}
    study["keep_predictions"] = True
    result = kx.simulate(**study, **be.study)
    given = kx.simulate(**study, at=result.points)
    assert len(result.points) == 64
    assert_allclose(result.predictions, given.predictions, atol=1e-12)
    for name in given.statistics:
        assert_allclose(result.table(True)[name], given.table(True)[name], atol=1e-10)


def test_the_tails_decide_between_knn_and_a_polynomial():
    for seed in range(5):
        result = kx.simulate(BOWL, [kx.KNN(10), kx.Polynomial(5)], 200, seed=seed)
        table = result.table()
        assert result.best.model == "KNN"
        assert np.all(np.abs(table.mse - [0.106, 0.549]) < 4 * table.mse_se + 0.001)
        assert np.all(table.mse_se < 0.05 * table.mse)


@pytest.mark.parametrize(
    "truth",
    [lambda X: np.log(X[:, 0]), lambda X: interpolate.interp1d([-1, 13], [0, 3])(X[:, 0])],
    ids=["NaN", "error"],
)
def test_a_truth_need_not_be_defined_where_no_row_ever_falls(truth):
    table = kx.simulate(kx.Problem(truth, kx.Normal(6, 1)), kx.Polynomial(0), 20).table()
    spread = np.var(truth(kx.Normal(6, 1).sample(400_000)))
    assert_allclose(table.bias2, spread, rtol=0.02)


@pytest.mark.parametrize("at", [kx.Uniform(1, 3), lambda rng, n: rng.uniform(1, 3, n)])
def test_at_takes_a_law(be, at):
    """A constant fit to the truth x on [0, 1] has the bias 1/2 − x."""
    result = kx.simulate(kx.Problem(lambda X: X[:, 0]), kx.Polynomial(0), 10, at=at, **be.study)
    row = result.table().iloc[0]
    assert abs(row.bias2 - (1.5**2 + 1 / 3)) < 4 * row.bias2_se < 0.2
    assert np.all((result.points > 1) & (result.points < 3))
    with pytest.raises(ValueError, match="1 columns, but there are 3 features"):
        kx.simulate(kx.problems.bump(3), kx.KNN(1), 10, at=at)


def test_a_fixed_design_is_measured_on_all_its_rows(be):
    x = np.linspace(0, 1, 500) ** 2
    result = kx.simulate(kx.Problem(CURVE.truth, x, 0.5), kx.Polynomial(0), **be.study)
    row = result.table().iloc[0]
    assert_allclose([row.bias2, row.variance], [np.var(CURVE.truth(x[:, None])), 0.25 / 500])
    assert (row.mse_se < 1e-12, result.cautions, len(result.points)) == (True, [], 500)


@pytest.mark.default_cases(1)
@pytest.mark.parametrize(
    "features",
    [kx.Uniform(), kx.Normal(p=2), kx.Ball(p=2), LAWS["mixture"][0], lambda rng, n: rng.random(n)],
    ids=["uniform", "normal", "ball", "mixture", "sampler"],
)
def test_a_hundred_times_the_replicates_cut_every_error(features):
    problem = kx.Problem(lambda X: np.sin(3 * X[:, 0]), features, 0.5)
    few, many = (
        kx.simulate(problem, kx.KNN(5), 12, replicates).table() for replicates in (1000, 100_000)
    )
    names = ["mse_se", "bias2_se", "variance_se"]
    assert np.all(few[names] > 5 * many[names])


def test_the_bias_of_a_mode_shrinks_with_its_error():
    from scipy import stats

    problem = kx.Problem(probabilities=lambda X: 0.1 + 0.7 * X[:, 0])
    knn = exact.KnnOnALine(stats.uniform(), (0, 1), 10, 1)
    truth = knn.votes(lambda x: 0.1 + 0.7 * x, [[0, 1], [1, 0]])["bias"]
    few, many = (kx.simulate(problem, kx.KNN(1), 10, r).table().iloc[0] for r in (1000, 50_000))
    assert abs(many.bias - truth) < 3 * many.bias_se < few.bias_se
    assert 5 * many.error_se < few.error_se


@pytest.mark.default_cases(1)
@pytest.mark.parametrize(
    ("problem", "models", "n"),
    [
        (CURVE, [kx.KNN(range(1, 31)), kx.Polynomial([0, 1, 2, 6])], 80),
        (kx.problems.friedman1(), kx.KNN([1, 10, 30]), 200),
        (kx.problems.mixture(), kx.KNN([1, 10, 30]), 200),
    ],
    ids=["README", "friedman1", "mixture"],
)
def test_ten_thousand_replicates_give_errors_under_one_percent(problem, models, n):
    result = kx.simulate(problem, models, n, 10_000)
    total = result.statistics[result.about["total"]]
    assert np.all(total.se < 0.01 * total.value)


@pytest.mark.parametrize(
    "problem",
    [
        {"truth": lambda X: X[:, 0] / X[:, 0].max()},
        {"truth": lambda X: X[:, 0] - X[:, 0].mean()},
        {"truth": lambda X: np.cumsum(X[:, 0])},
        {"truth": np.ravel, "noise_sd": lambda X: X[:, 0].std()},
        {"probabilities": lambda X: 1.0 * (X[:, 0] > np.median(X))},
    ],
)
def test_a_function_of_other_rows_is_refused(problem):
    with pytest.raises(ValueError, match="its own row alone"):
        kx.simulate(kx.Problem(**problem), kx.KNN(1), 20)
    with pytest.raises(ValueError, match="its own row alone"):
        kx.Problem(**problem).sample(50)


def test_a_sample_does_not_depend_on_which_kernels_are_loaded(monkeypatch):
    def drawn(loaded):
        monkeypatch.setattr(kx.kernels.loading, "request_cpu_kernels", lambda *_: loaded)
        return np.column_stack([*BOWL.sample(200), kx.Ball(p=2).sample(200)])

    assert_array_equal(drawn(False), drawn(True))


def test_a_sweep_keeps_problems_of_equal_width():
    swept = kx.sweep(lambda p: kx.problems.bump(noise_sd=p), kx.KNN(1), 9, [1, 2, 3], replicates=9)
    assert_array_equal(swept.table()[["p", "noise"]], [[1, 1], [2, 4], [3, 9]])
