import functools
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline

import knn_xp as kx
from tests.models.naive_knn import naive_knn, naive_weights
from tests.studies.helpers import assert_same, scripted

CURVE = kx.problems.cosine_cubic()
NOISY = kx.Problem(lambda X: X[:, 0] * X[:, 1], kx.Normal(p=2), noise_sd=lambda X: 1 + X[:, 0] ** 2)
POINTS = np.array([[0.0, 0.1], [1, -1], [0.3, 2]])
KS = [4, 1, 9]


def by_point(result, name):
    return result.table(per_point=True)[name].to_numpy().reshape(len(result.settings), -1)


def loop(problem, n, replicates, predict):
    return np.array([predict(*problem.sample(n, replicate=r)) for r in range(replicates)])


@pytest.mark.default_cases(3)
@pytest.mark.parametrize("keep", [False, True])
def test_sampled_terms_match_a_loop(be, keep):
    result = kx.simulate(
        NOISY, kx.KNN(KS), 30, 45, at=POINTS, method="sample", keep_predictions=keep, **be.study
    )
    fits = loop(NOISY, 30, 45, lambda X, y: naive_knn(X, y, POINTS, KS))
    bias, variance = fits.mean(axis=0) - NOISY.truth(POINTS), fits.var(axis=0, ddof=1)
    mse, noise = ((fits - NOISY.truth(POINTS)) ** 2).mean(axis=0), NOISY.noise_sd(POINTS) ** 2
    expected = {
        "bias2": bias**2 - variance / 45,
        "variance": variance,
        "mse": mse,
        "epe": mse + noise,
    }
    assert_allclose(by_point(result, "bias"), bias, atol=1e-12)
    for name, values in expected.items():
        assert_allclose(by_point(result, name), values, atol=1e-11)
        assert_allclose(result.table()[name], values.mean(axis=1), atol=1e-11)
    if keep:
        assert_allclose(result.predictions, fits, atol=1e-12)


@pytest.mark.parametrize(
    "options", [{}, {"weights": "distance"}, {"weights": "gaussian"}, {"ties": "share"}]
)
@pytest.mark.parametrize("sd", [0.5, NOISY.noise_sd])
def test_integrated_terms_match_a_loop(be, options, sd):
    features = (lambda rng, n: rng.integers(0, 3, (n, 2))) if "ties" in options else kx.Normal(p=2)
    problem = kx.Problem(NOISY.truth, features, sd)
    result = kx.simulate(problem, kx.KNN(KS, **options), 30, 10, at=POINTS, **be.study)

    def moments(X, _):
        w = np.array([[naive_weights(X, q, k, **options) for q in POINTS] for k in KS])
        return w @ problem.truth(X), w**2 @ (sd(X) if callable(sd) else np.full(30, sd)) ** 2

    means, noise = loop(problem, 30, 10, moments).swapaxes(0, 1)
    spread, bias = means.var(axis=0, ddof=1), means.mean(axis=0) - problem.truth(POINTS)
    assert_allclose(by_point(result, "variance"), spread + noise.mean(axis=0), atol=1e-12)
    assert_allclose(by_point(result, "bias2"), bias**2 - spread / 10, atol=1e-12)


def test_a_fixed_design_needs_no_simulation(be):
    problem = kx.Problem(CURVE.truth, np.linspace(0, 1, 50) ** 1.1, 0.5)  # uneven, so nothing ties
    table = kx.simulate(problem, kx.KNN(KS), replicates=10**12, **be.study).table()
    assert_allclose(table.variance, 0.25 / np.array(KS))
    assert_allclose(table.filter(like="_se"), 0, atol=1e-9)
    sampled = kx.simulate(problem, kx.KNN(KS), replicates=400, method="sample", **be.study).table()
    assert np.all(np.abs(sampled.mse - table.mse) < 4 * sampled.mse_se)


@pytest.mark.default_cases(3)
@pytest.mark.parametrize(
    ("problem", "loss"),
    [
        (CURVE, None),
        (CURVE, "absolute"),
        (kx.problems.mixture(), None),
        (kx.problems.mixture(), "squared"),
    ],
)
@pytest.mark.parametrize("limits", [{}, {"memory_mb": 0.05, "threads": 3}])
def test_one_seed_is_one_study(be, problem, loss, limits):
    study = (problem, [kx.KNN(KS), kx.KNN(2, weights="distance"), kx.Polynomial([0, 2])], 25, 37)
    expected = kx.simulate(*study, at=6, loss=loss, engine="portable", threads=1)
    assert_same(kx.simulate(*study, at=6, loss=loss, **be.study, **limits), expected)


def test_finite_replicates():
    problem = kx.Problem(lambda X: 2 + 0 * X[:, 0])
    result = kx.simulate(problem, scripted(problem, 3, [1, 2, 3, 6]), 3, 4, at=[0.5])
    row = result.table(per_point=True).iloc[0]
    assert_allclose([row.bias, row.mse, row.bias2], [1, 4.5, -1 / 6])


def test_zero_one_terms():
    problem = kx.Problem(probabilities=lambda X: 0 * X[:, 0])
    row = kx.simulate(problem, scripted(problem, 3, [1, 1, 1, 0]), 3, 4, at=[0.5]).table().iloc[0]
    assert_allclose([row.error, row.bayes_error, row.bias, row.net_variance], [0.75, 0, 1, -0.25])


def test_class_terms_match_their_definition(be):
    problem = kx.Problem(probabilities=lambda X: np.hstack([X / 3, 1 - X, 2 * X / 3]))
    if be.xp.__name__ == "cupy":
        problem = kx.Problem(probabilities=lambda X: be.xp.hstack([X / 3, 1 - X, 2 * X / 3]))
    costs, at = np.array([[0, 1, 4], [2, 0, 1], [1, 3, 0.5]]), np.linspace(0.1, 0.9, 5)[:, None]
    result = kx.simulate(
        problem, kx.KNN(KS), 30, 41, at=at, loss=costs, keep_predictions=True, **be.study
    )
    risks, fits = np.hstack([at / 3, 1 - at, 2 * at / 3]) @ costs, result.predictions
    main = risks[np.arange(5), stats.mode(fits).mode]
    assert_allclose(by_point(result, "error"), risks[np.arange(5), fits].mean(axis=0))
    assert_allclose(by_point(result, "bias"), main - risks.min(axis=1), atol=1e-15)
    table = result.table()
    assert_allclose(table.error, table.bayes_error + table.bias + table.net_variance)


@pytest.mark.default_cases(4)
@pytest.mark.parametrize(
    ("noise", "risk", "tolerance"),
    [
        ({"noise_sd": 0.5}, lambda d: stats.foldnorm.mean(np.abs(d) / 0.5, scale=0.5), 1e-7),
        ({}, np.abs, 1e-12),
        (
            {"noise": lambda rng, X: rng.exponential(size=len(X))},
            lambda d: np.where(d < 0, 1 - d, d - 1 + 2 * np.exp(-d)),
            0.015,
        ),
    ],
)
def test_absolute_terms_match_their_definition(be, noise, risk, tolerance):
    problem, at = kx.Problem(CURVE.truth, **noise), np.array([[0.1], [0.3]])
    result = kx.simulate(problem, kx.KNN(KS), 30, 20, at=at, loss="absolute", **be.study)
    gaps = loop(problem, 30, 20, lambda X, y: naive_knn(X, y, at, KS, "median")) - CURVE.truth(at)
    bayes = risk(np.array(np.log(2) if "noise" in noise else 0.0))
    assert_allclose(by_point(result, "error"), risk(gaps).mean(axis=0), atol=tolerance)
    assert_allclose(by_point(result, "bayes_error"), bayes, atol=tolerance)
    assert_allclose(by_point(result, "bias"), risk(np.median(gaps, axis=0)) - bayes, atol=tolerance)


def test_any_noise_law_has_its_variance_estimated():
    problem = kx.Problem(CURVE.truth, noise=lambda rng, X: X[:, 0] * rng.laplace(size=len(X)))
    table = kx.simulate(problem, kx.KNN(1), 20, 10, at=[0.5, 1]).table(per_point=True)
    assert np.all(np.abs(table.noise - [0.5, 2]) < 4 * table.noise_se)
    assert np.all(table.noise_se < 0.02 * table.noise)


def test_variance_survives_a_huge_bias(be):
    def variance(slope):
        problem = kx.Problem(lambda X: slope * X[:, 0], np.arange(10), 1)
        return (
            kx.simulate(problem, kx.KNN(10), replicates=50, method="sample", **be.study)
            .table()
            .variance
        )

    assert_allclose(variance(1e8), variance(0), rtol=1e-5)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_extreme_features(be, scale):
    def study(s):
        problem = kx.Problem(lambda X: X[:, 0] / s, kx.Uniform(0, s, 2), 1)
        return kx.simulate(problem, kx.KNN(KS), 20, 8, at=4, **be.study)

    assert_same(study(scale), study(1))


def test_a_truth_that_edits_its_argument_harms_nothing(be):
    def doubled(X):
        X *= 2
        return X[:, 0]

    problems = kx.Problem(doubled), kx.Problem(lambda X: 2 * X[:, 0])
    assert_same(*(kx.simulate(each, kx.KNN(KS), 20, 5, at=3, **be.study) for each in problems))


@pytest.mark.default_cases(2)
def test_estimators_see_the_same_draws(be):
    theirs = [KNeighborsRegressor(3), LinearRegression()]
    models = [kx.KNN(3), kx.Linear(), *theirs]
    result = kx.simulate(CURVE, models, 20, 12, at=5, method="sample", **be.study)
    assert_allclose(*result.table().iloc[:, 3:].to_numpy().reshape(2, -1), atol=1e-10)
    assert result.difference(("KNN", 3), "KNeighborsRegressor(n_neighbors=3)").se < 1e-10
    assert not any(hasattr(estimator, "n_features_in_") for estimator in theirs)
    for loss in ("zero_one", [[0, 1], [2.5, 0]]):
        models = [kx.KNN(3), kx.Linear(), KNeighborsClassifier(3), LinearRegression()]
        table = kx.simulate(
            kx.problems.mixture(), models, 20, 6, at=20, loss=loss, **be.study
        ).table()
        assert_allclose(table.error[:2], table.error[2:])


def test_random_estimators_follow_the_seed():
    runs = [kx.simulate(CURVE, RandomForestRegressor(2), 20, 5, at=3, threads=t) for t in (1, 2)]
    assert_same(*runs)


@pytest.mark.parametrize("fault", [np.nan, ZeroDivisionError("no fit")])
@pytest.mark.parametrize("number", [0, 37])
def test_a_failed_replicate_is_reported_with_its_number(fault, number):
    model = scripted(CURVE, 5, [0] * number + [fault])
    with pytest.raises(kx.ReplicateError, match=f"Replicate {number} failed") as caught:
        kx.simulate(CURVE, model, 5, 100)
    assert caught.value.replicate == number


@pytest.mark.default_cases(1)
def test_a_rare_nan_in_the_truth_is_not_dropped(be):
    edge = max(CURVE.sample(10, replicate=r)[0].max() for r in range(300)) - 1e-12
    first = next(r for r in range(300) if CURVE.sample(10, replicate=r)[0].max() > edge)
    problem = kx.Problem(lambda X: (edge - X[:, 0]) ** 0.5)
    with pytest.raises(kx.ReplicateError, match=f"Replicate {first} failed.*NaN"):
        kx.simulate(problem, kx.KNN(1), 10, 300, at=[0.1], **be.study)


def test_rtol_stops_at_a_count_that_nothing_else_moves(be):
    study = {"n": 20, "replicates": 10**9, "at": [0.3], "method": "sample", "rtol": 0.06}
    result = kx.simulate(CURVE, kx.KNN(KS), **study, **be.study, memory_mb=1)
    assert_same(result, kx.simulate(CURVE, kx.KNN(KS), **study, threads=1))
    table = result.table()
    assert 0.03 < (table.mse_se / table.mse).max() <= 0.06
    assert kx.simulate(CURVE, kx.KNN(KS), 20, 200, rtol=1e-6).replicates == 200


def test_rtol_does_not_chase_the_error_of_drawn_points():
    assert kx.simulate(CURVE, kx.KNN(15), 20, 10**9, at=10, rtol=0.02).replicates < 10_000


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("engine", ["portable", "tuned"])
def test_memory_does_not_grow_with_replicates(engine):
    def peak(replicates):
        tracemalloc.start()
        kx.simulate(CURVE, kx.KNN(KS), 200, replicates, at=20, memory_mb=2, engine=engine)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    peak(10)
    assert peak(10_000) < 2.5 * 2**20


def test_sweep_is_one_table():
    swept = kx.sweep(
        kx.problems.bump, lambda n: kx.KNN(n // 10), n=[10, 30], p=[1, 3], replicates=9
    )
    table = swept.table()
    assert_array_equal(table[["value", "n", "p"]], [[1, 10, 1], [3, 30, 1], [1, 10, 3], [3, 30, 3]])
    assert table.mse[3] == pytest.approx(
        kx.simulate(kx.problems.bump(3), kx.KNN(3), 30, 9).best.error
    )


def test_progress_bar(capsys):
    kx.simulate(CURVE, kx.KNN(1), 10, 50)
    assert capsys.readouterr().err == ""
    kx.simulate(CURVE, kx.KNN(1), 10, 50, progress=True)
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"models": kx.KNN(90)}, "k=90 exceeds the 80 training rows"),
        ({"n": None}, "Give n"),
        ({"replicates": 1}, "replicates=1"),
        ({"seed": -1}, "seed=-1"),
        ({"method": "exact"}, "method='exact'"),
        ({"loss": "zero_one"}, "needs classes"),
        ({"backend": "gpu"}, "backend='gpu'"),
        ({"memory_mb": 0}, "memory_mb=0"),
        ({"at": [[1, 2]]}, "at has 2 columns"),
        ({"at": [np.nan]}, "at holds NaN"),
        ({"at": 0}, r"pass \[0\]"),
        ({"keep_predictions": True}, r"would need [\d,.]+ GB"),
        ({"at": 10**7, "models": kx.KNN(range(1, 81))}, r"would need [\d,.]+ GB"),
        ({"problem": kx.Problem(lambda X: X, kx.Uniform(p=2))}, r"truth\(X\) returned shape"),
        ({"problem": kx.Problem(lambda X: X[0])}, r"truth\(X\) returned shape"),
        ({"problem": kx.Problem(lambda X: X[:, 0] * np.nan)}, r"truth\(X\) must be finite"),
        ({"problem": kx.Problem(np.ravel, noise_sd=lambda X: -X[:, 0])}, "noise_sd.*negative"),
        ({"problem": kx.Problem(np.ravel, noise=lambda rng, X: rng.random())}, "returned shape"),
        ({"problem": kx.Problem(np.ravel, noise=lambda rng, X: rng.random(len(X)))}, "mean zero"),
        ({"problem": kx.Problem(np.ravel, lambda rng, n: rng.random(3))}, "returned shape"),
        ({"problem": kx.Problem(np.ravel, [1, 2, 3])}, "fixed design has 3 rows"),
    ],
)
def test_bad_input_is_refused_before_the_long_work(changes, message):
    study = {"problem": CURVE, "models": kx.KNN(1), "n": 80, "replicates": 10**12}
    with pytest.raises(ValueError, match=message):
        kx.simulate(**study | changes)


def test_noise_with_rare_events_is_not_taken_for_a_shift():
    def rate(X):
        return 3 * X[:, 0] ** 4

    counts = kx.Problem(rate, noise=lambda rng, X: rng.poisson(rate(X)) - rate(X))
    result = kx.simulate(counts, kx.KNN(3), 10, 2)
    assert_allclose(result.table(True).noise.mean(), rate(result.points).mean(), rtol=0.01)


def test_samplers_may_reuse_their_arrays():
    def study(room):
        problem = kx.Problem(
            CURVE.truth,
            lambda rng, n: rng.random(out=room(n)),
            noise=lambda rng, X: rng.standard_normal(out=room(len(X))),
        )
        return kx.simulate(problem, kx.KNN(2), 9, 40, at=[0.5], threads=1)

    assert_same(study(functools.cache(np.empty)), study(np.empty))


def test_an_estimator_gets_the_column_names_of_a_fixed_design():
    design = pd.DataFrame(POINTS, columns=["a", "b"])
    by_name = make_pipeline(make_column_transformer(("passthrough", ["b"])), LinearRegression())
    result = kx.simulate(kx.Problem(lambda X: 2 * X[:, 1], design), by_name, replicates=2)
    assert result.best.error < 1e-20


EVEN_ODDS = kx.Problem(probabilities=lambda X: np.full((len(X), 100), 0.01))


@pytest.mark.default_cases(1)
@pytest.mark.parametrize(
    ("problem", "model", "options", "outputs_mb"),
    [
        (CURVE, kx.KNN(1), {"n": 2, "replicates": 50_000, "at": [0.3], "loss": "absolute"}, 2),
        (CURVE, kx.KNN(1), {"n": 2, "replicates": 2_500, "loss": "absolute"}, 6),
        (CURVE, kx.KNN(range(1, 31)), {"n": 30, "replicates": 256, "loss": "absolute"}, 9),
        (EVEN_ODDS, kx.KNN(1), {"n": 5, "replicates": 32}, 6),
        (CURVE, kx.Spline(penalty=1e-3, df=50), {"n": 5_000, "replicates": 2, "at": 2}, 0),
    ],
)
def test_setting_up_and_summing_up_keep_to_the_budget(problem, model, options, outputs_mb):
    kx.simulate(problem, model, **options | {"replicates": 2}, engine="portable")
    tracemalloc.start()
    kx.simulate(problem, model, **options, memory_mb=1, engine="portable")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (outputs_mb + 4) * 2**20


def test_a_sweep_takes_a_generator_of_models():
    swept = kx.sweep(CURVE, (kx.KNN(k) for k in (1, 2)), [5, 9], replicates=3)
    assert swept.table().n.tolist() == [5, 5, 9, 9]
