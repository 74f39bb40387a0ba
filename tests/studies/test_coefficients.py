"""Coefficient studies, against statsmodels on the same draws and against closed forms."""

import dataclasses
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import stats
from sklearn.linear_model import Lasso, Ridge

import knn_xp as kx
from knn_xp.results.coefficient_sums import Moments

ESTIMATES = ["bias", "empirical_sd", "model_sd", "coverage", "rejection_rate", "selection_rate"]
INTERVAL_COLUMNS = ["model_sd", "coverage", "rejection_rate"]
LINEAR = kx.problems.sparse_linear(3, 2)
UNEQUAL = kx.Problem(LINEAR.truth, LINEAR.features, lambda X: 0.3 + abs(X[:, 0]))
# The best line for x² on [0, 1] is x − 1/6.
SQUARE = kx.Problem(lambda X: X[:, 0] ** 2, noise_sd=0.05)
# For x² with exponential x it is 4x − 2.
SAMPLED = kx.Problem(SQUARE.truth, lambda rng, n: rng.exponential(size=n), noise_sd=0.5)


def run_study(problem, models, n=15, replicates=40, **options):
    return kx.simulate(problem, models, n, replicates, measures=["coef"], **options)


def build_table(*arguments, **options):
    return run_study(*arguments, **options).table(per_coefficient=True)


def summarise_estimates(estimates, true):
    """Return the columns that need no standard errors, from `estimates` `(replicates, terms)`."""
    count = len(estimates)
    sd = estimates.std(axis=0, ddof=1)
    return {
        "true": true,
        "bias": estimates.mean(axis=0) - true,
        "bias_se": sd / count**0.5,
        "empirical_sd": sd,
        "selection_rate": np.mean(estimates != 0, axis=0),
    }


def assert_columns(table, expected, atol=1e-9):
    for name, values in expected.items():
        assert_allclose(table[name], values, atol=atol, err_msg=name)


@pytest.mark.parametrize("cov", [None, "HC0", "HC1", "HC2", "HC3"])
def test_the_table_matches_a_statsmodels_loop(cov):
    table = build_table(UNEQUAL, kx.Linear(cov=cov), seed=2)
    true = np.array([0, 1, 1, 0])
    fits = [
        sm.OLS(y, sm.add_constant(X)).fit(cov_type=cov or "nonrobust", use_t=True)
        for X, y in zip(*UNEQUAL.sample(15, seed=2, replicate=range(40)), strict=True)
    ]
    variances = np.array([fit.bse**2 for fit in fits])
    model_sd = np.sqrt(variances.mean(axis=0))
    limits = np.array([fit.conf_int() for fit in fits])
    coverage = np.mean((limits[..., 0] <= true) & (true <= limits[..., 1]), axis=0)
    expected = summarise_estimates(np.array([fit.params for fit in fits]), true) | {
        "model_sd": model_sd,
        "model_sd_se": stats.sem(variances) / (2 * model_sd),
        "coverage": coverage,
        "coverage_se": np.sqrt(coverage * (1 - coverage) / 40),
        "rejection_rate": np.mean([fit.pvalues < 0.05 for fit in fits], axis=0),
    }
    assert_columns(table, expected)
    assert table.term.tolist() == ["intercept", "x0", "x1", "x2"]
    estimate_columns = [name + suffix for name in ESTIMATES for suffix in ("", "_se")]
    assert list(table) == ["model", "parameter", "value", "term", "true", *estimate_columns]


DUMMY = kx.Problem(
    SQUARE.truth, lambda rng, n: np.c_[rng.random(n), rng.random(n) < 0.1], noise_sd=1
)


@pytest.mark.default_cases(4)
@pytest.mark.filterwarnings("ignore::knn_xp.CollinearityWarning")
@pytest.mark.parametrize("cov", [None, "HC1", "HC3"])
@pytest.mark.parametrize(
    ("problem", "model"),
    [
        (UNEQUAL, kx.Linear(columns=[3, 0, 2, 3])),
        (UNEQUAL, kx.Linear(columns=[2, 1], intercept=False)),
        (SQUARE, kx.Polynomial([3, 1, 2])),
        (SQUARE, kx.Polynomial([1, 8])),
        (kx.Problem(LINEAR.truth, LINEAR.sample(15)[0], 1), kx.Polynomial([1, 2])),
        (kx.Problem(LINEAR.truth, LINEAR.features, 1e-6), kx.Linear()),
        (DUMMY, kx.Linear(columns=[1, 2])),
    ],
    ids=["nested", "origin", "degrees", "leverage", "fixed", "precise", "rank"],
)
@pytest.mark.parametrize("engine", ["portable", "tuned"])
def test_every_setting_states_the_errors_of_lstsq(problem, model, cov, engine):
    model = dataclasses.replace(model, cov=cov)
    table = build_table(problem, model, replicates=8, at=2, engine=engine)
    X, y = problem.sample(15, replicate=range(8))
    expected = []
    for feature_count, degree, intercept in model.list_terms(X.shape[2]):
        fits = kx.lstsq(X[..., :feature_count], y, degree, intercept, cov=cov).table()
        variances = (fits.stderr**2).groupby(fits.term, sort=False)
        expected += np.sqrt(variances.mean()).tolist()
    assert_allclose(table.model_sd, expected, rtol=1e-7)


def test_models_without_standard_errors():
    models = {
        "knn": kx.KNN([1, 2]),
        "ridge": kx.Ridge(4.0),
        "tuned": kx.Tuned(kx.Linear(columns=[1, 2, 3])),
    }
    table = build_table(LINEAR, models, replicates=12)
    X, y = LINEAR.sample(15, replicate=range(12))
    ridge = [Ridge(4.0).fit(*sample) for sample in zip(X, y, strict=True)]
    ridge = np.array([[fit.intercept_, *fit.coef_] for fit in ridge])
    tuned = np.zeros((12, 4))
    for index, count in enumerate(models["tuned"].fit(X, y).chosen):
        tuned[index, : count + 1] = (
            sm.OLS(y[index], sm.add_constant(X[index, :, :count])).fit().params
        )
    assert table.model.tolist() == 4 * ["ridge"] + 4 * ["tuned"]
    assert_columns(table, summarise_estimates(np.hstack([ridge, tuned]), np.tile([0, 1, 1, 0], 2)))
    assert table[INTERVAL_COLUMNS].isna().all(axis=None)
    assert 0 < table.selection_rate.iloc[-1] < 1


def test_the_selection_rate_of_the_lasso():
    table = build_table(LINEAR, kx.Lasso([0.3, 100]), replicates=20)
    samples = zip(*LINEAR.sample(15, replicate=range(20)), strict=True)
    fits = [Lasso(0.3, tol=1e-12).fit(X, y) for X, y in samples]
    estimates = np.array([[fit.intercept_, *fit.coef_] for fit in fits])
    assert_columns(table[:4], summarise_estimates(estimates, np.array([0, 1, 1, 0])), atol=1e-6)
    assert_columns(table[5:], {"bias": [-1, -1, 0], "empirical_sd_se": 0, "selection_rate": 0})


def test_classical_intervals_cover_under_normal_noise():
    n = 8
    table = build_table(kx.problems.sparse_linear(3, 2, 0, noise_sd=2), kx.Linear(), n, 4000)
    assert np.all(abs(table.coverage - 0.95) < 3.5 * table.coverage_se)
    assert np.all(abs(table.bias) < 3.5 * table.bias_se)
    is_null = abs(table["true"]) < 1e-9
    assert_allclose(table.rejection_rate[is_null], 1 - table.coverage[is_null])
    # The mean of an inverse Wishart matrix gives each slope the variance σ² / (n − p − 2).
    slopes = table[1:]
    for name in ("empirical_sd", "model_sd"):
        assert np.all(abs(slopes[name] - 2 / (n - 5) ** 0.5) < 3.5 * slopes[f"{name}_se"])


def test_each_setting_has_its_own_terms_and_best_linear_predictor():
    models = [kx.Polynomial([2, 0, 1]), kx.Linear(intercept=False)]
    table = build_table(SQUARE, models, at=[0.9], loss="absolute")
    assert table.value.tolist() == [2, 2, 2, 0, 1, 1, 1]
    assert table.term.tolist() == ["intercept", "x0", "x0^2", "intercept", "intercept", "x0", "x0"]
    assert_allclose(table["true"], [0, 0, 1, 1 / 3, -1 / 6, 1, 3 / 4], atol=1e-3)
    assert table[ESTIMATES].notna().all(axis=None)

    table = build_table(LINEAR, kx.Linear(columns=[0, 1]))
    assert_allclose(table["true"], [0, 0, 1.35], atol=5e-3)  # x0 stands in for its neighbour.


def test_a_fixed_design_has_named_terms_and_exact_deviations():
    design = pd.DataFrame({"$dose$": np.linspace(0, 1, 12), "age": np.arange(12) % 3})
    table = build_table(kx.Problem(SQUARE.truth, design, 0.5), kx.Linear(), None, 1000)
    X = sm.add_constant(design.to_numpy())
    assert table.term.tolist() == ["intercept", "$dose$", "age"]
    assert_allclose(table["true"], np.linalg.lstsq(X, X[:, 1] ** 2)[0], atol=1e-12)
    sd = 0.5 * np.sqrt(np.diag(np.linalg.inv(X.T @ X)))
    assert np.all(abs(table.empirical_sd - sd) < 3.5 * table.empirical_sd_se)
    assert_allclose(table.empirical_sd_se, sd / (2 * 999) ** 0.5, rtol=0.15)


@pytest.mark.exhaustive
def test_an_estimated_truth_sharpens_with_the_replicates(tmp_path):
    path = tmp_path / "study.npz"
    first = run_study(SAMPLED, kx.Linear(), 60, 50, checkpoint=path)
    second = run_study(SAMPLED, kx.Linear(), 60, 2200, checkpoint=path)
    errors = []
    for study in (first, second):
        table = study.table(per_coefficient=True)
        errors.append(np.sqrt(table.bias_se**2 - table.empirical_sd**2 / study.replicates))
        assert np.all(abs(table["true"] - [-2, 4]) < 4 * errors[-1])
    assert np.all(errors[1] < 0.7 * errors[0])


def test_fits_without_residual_degrees_of_freedom_state_no_errors():
    table = build_table(LINEAR, kx.Linear(columns=[1, 3]), n=4)
    assert table.coverage.notna().tolist() == 2 * [True] + 4 * [False]
    assert table.bias.notna().all()


def test_an_exact_fit_has_no_coverage():
    table = build_table(kx.Problem(SQUARE.truth), kx.Polynomial([1, 2]))
    assert table.coverage.isna().tolist() == 2 * [False] + 3 * [True]
    assert table["true"][2:4].tolist() == pytest.approx([0, 0], abs=1e-12)
    assert_allclose(table[["bias", "empirical_sd", "model_sd"]][2:], 0, atol=1e-12)


def test_replicates_without_a_standard_error_are_reported():
    rare = kx.Problem(np.ravel, lambda rng, n: 1.0 * (rng.random(n) < 0.15), noise_sd=1)
    study = run_study(rare, kx.Linear(cov="HC3"))
    assert any("has no standard error" in sentence for sentence in study.cautions)
    assert study.table(per_coefficient=True)[ESTIMATES].notna().all(axis=None)


@pytest.mark.exhaustive
def test_heavy_tails_are_reported():
    def has_caution(n):
        cautions = run_study(LINEAR, kx.Linear(), n, 300).cautions
        return any("dominate a coefficient" in sentence for sentence in cautions)

    assert has_caution(n=4)
    assert not has_caution(n=30)


def test_two_classes_under_squared_loss():
    problem = kx.Problem(probabilities=lambda X: 0.2 + 0.5 * X[:, 0])
    assert_allclose(build_table(problem, kx.Linear(), loss="squared")["true"], [0.2, 0.5])
    with pytest.raises(ValueError, match="loss='squared'"):
        run_study(problem, kx.Linear())


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("scale", [1e-90, 1e60])
def test_units_do_not_matter(scale):
    def build_scaled_table(scale):
        problem = kx.Problem(lambda X: X[:, 0] / scale, kx.Normal(sd=scale), noise_sd=1)
        return build_table(problem, kx.Linear(cov="HC3")).iloc[1]

    scaled = build_scaled_table(scale)
    unscaled = build_scaled_table(1.0)
    for name in ("true", "bias", "bias_se", "empirical_sd_se", "model_sd", "model_sd_se"):
        assert scale * scaled[name] == pytest.approx(unscaled[name])
    assert scaled.coverage == unscaled.coverage


def test_moments_merge_without_cancellation():
    values = 1e6 + np.random.default_rng(0).exponential(1e-3, size=(50, 3))
    is_counted = np.ones(values.shape, bool)
    is_counted[:20, 0] = False
    parts = zip(np.split(values, [1, 20]), np.split(is_counted, [1, 20]), strict=True)
    merged = Moments.merge_parts([Moments.from_values(*part) for part in parts])
    for column in range(3):
        kept = values[is_counted[:, column], column] - 1e6
        kurtosis = stats.kurtosis(kept, fisher=False)
        expected = [len(kept), 1e6 + kept.mean(), kept.var(), stats.skew(kept), kurtosis]
        assert_allclose(np.array(merged)[:, column], expected, rtol=1e-5)


def assert_same_coefficients(result, expected):
    tables = [each.table(per_coefficient=True) for each in (result, expected)]
    assert_frame_equal(*tables, rtol=1e-9, atol=1e-11)


@pytest.mark.default_cases(2)
@pytest.mark.parametrize(
    ("problem", "models"),
    [
        (UNEQUAL, [kx.Linear(), kx.Linear(columns=[2, 1], cov="HC3"), kx.Ridge([1, 9])]),
        (DUMMY, kx.Linear(cov="HC3")),
    ],
    ids=["full rank", "deficient rank"],
)
def test_every_back_end_gives_the_same_table(be, problem, models):
    expected = run_study(problem, models, replicates=6, at=2, engine="portable")
    assert_same_coefficients(run_study(problem, models, replicates=6, at=2, **be.study), expected)


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("at", [5, None])
def test_checkpoints_executors_and_files(tmp_path, at):
    models = [kx.KNN(2), kx.Polynomial([1, 2], cov="HC3"), kx.Ridge([1, 9])]

    def run_models(replicates=45, **options):
        return run_study(UNEQUAL, models, 20, replicates, at=at, **options)

    whole = run_models(engine="portable", threads=1)
    path = tmp_path / "study.npz"
    run_models(11, checkpoint=path)
    with ThreadPoolExecutor(2) as pool:
        resumed = run_models(checkpoint=path, executor=pool, memory_mb=1)
    for result in (resumed, kx.load(path), pickle.loads(pickle.dumps(resumed))):
        assert_same_coefficients(result, whole)
    with pytest.raises(ValueError, match="another study"):
        kx.simulate(UNEQUAL, models, 20, 50, at=at, checkpoint=path)


def test_other_measures_and_columns_are_unchanged():
    models = [kx.KNN(2), kx.Linear()]
    others = ["train_error", "approximation_error", "estimation_error"]
    study = kx.simulate(LINEAR, models, 15, 40, measures=["coef", *others])
    assert_frame_equal(study.table(), kx.simulate(LINEAR, models, 15, 40, measures=others).table())
    assert_frame_equal(study.table(per_coefficient=True), build_table(LINEAR, models))


@pytest.mark.exhaustive
def test_a_sweep_has_the_table_of_each_cell(tmp_path):
    options = {"n": [15], "p": [2, 3], "replicates": 40, "measures": ["coef"]}
    kx.sweep(kx.problems.sparse_linear, kx.Linear(), **options).save(tmp_path / "sweep.npz")
    table = kx.load(tmp_path / "sweep.npz").table(per_coefficient=True)
    assert table.p.tolist() == 3 * [2] + 4 * [3]
    expected = build_table(kx.problems.sparse_linear(3), kx.Linear())
    assert_frame_equal(table[3:].drop(columns=["n", "p"]).reset_index(drop=True), expected)


@pytest.mark.exhaustive
def test_memory_does_not_grow_with_the_replicates():
    problem = kx.problems.sparse_linear(20)
    models = [kx.Linear(cov="HC3"), kx.Ridge(np.geomspace(0.1, 100, 30))]

    def measure_peak(replicates):
        tracemalloc.start()
        study = run_study(problem, models, 100, replicates, memory_mb=8, at=4)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak, len(pickle.dumps(study))

    measure_peak(2)
    _, small_size = measure_peak(100)
    peak, size = measure_peak(1000)
    assert peak < 9 * 2**20
    assert size < small_size + 1000


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "problem",
    [
        kx.Problem(SQUARE.truth, noise=lambda rng, X: 0.1 * rng.laplace(size=len(X))),
        kx.Problem(SQUARE.truth, lambda rng, n: rng.beta(2, 2, size=n), noise_sd=0.05),
    ],
    ids=["laplace noise", "sampler"],
)
def test_monte_carlo_errors_are_calibrated(problem):
    """Across seeds, each estimate varies by as much as its standard error says."""
    tables = [
        build_table(problem, kx.Linear(cov="HC0"), 10, 200, at=[0.5], seed=seed)
        for seed in range(50)
    ]
    for name in ("bias", "empirical_sd", "model_sd", "coverage"):
        values = np.array([table[name] for table in tables])
        variances = np.array([table[f"{name}_se"] ** 2 for table in tables])
        ratios = values.std(axis=0, ddof=1) / np.sqrt(variances.mean(axis=0))
        assert np.all((ratios > 0.7) & (ratios < 1.33)), (name, ratios)


def test_the_plot_shows_the_table():
    study = run_study(LINEAR, {"$a$": kx.Linear(), "knn": kx.KNN(2), "ridge": kx.Ridge(5.0)})
    table = study.table(per_coefficient=True)
    panels = study.plot(Figure().subplots(1, 2), per_coefficient=True)
    for panel, column in zip(panels, ["bias", "coverage"], strict=True):
        lines = {line.get_label(): line for line in panel.lines}
        assert_allclose(lines["$a$"].get_xdata(), table[column][:4])
        assert_allclose(lines["ridge"].get_xdata(), table[column][4:])
        assert [label.get_text() for label in panel.get_yticklabels()] == table.term[:4].tolist()
    panels = kx.plots.coefficients(study, Figure().subplots(1, 2), settings="ridge")
    assert panels[1].get_xlabel() == "Selection rate"
    with pytest.raises(ValueError, match="knn k=2, which has no coefficients"):
        kx.plots.coefficients(study, settings="knn")
    with pytest.raises(ValueError, match="columns='mse' must be one of"):
        kx.plots.coefficients(study, columns="mse")


def test_bad_requests():
    with pytest.raises(ValueError, match="needs a model with coefficients"):
        run_study(LINEAR, kx.KNN(2))
    with pytest.raises(ValueError, match=r"measures=\['coef'\]"):
        kx.simulate(LINEAR, kx.Linear(), 15, 4).table(per_coefficient=True)
    with pytest.raises(ValueError, match="not both"):
        run_study(LINEAR, kx.Linear()).table(per_point=True, per_coefficient=True)
