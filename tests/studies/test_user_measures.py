"""Measures that are a user's own functions, against loops over the same training sets."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor

import knn_xp as kx
from knn_xp.backend import namespace

PROBLEM = kx.problems.sparse_linear(3, 2)
ALPHAS = [0.5, 20.0]


def get_largest(fit, X, y):
    return namespace(X).max(abs(fit.coef), axis=-1)


def compute_first_residual(fit, X, y):
    return y[:, :1] - fit.predict(X[:, :1, :])[..., 0]


def run_study(measures, models=None, replicates=9, problem=PROBLEM, **options):
    models = models or kx.Ridge(ALPHAS)
    return kx.simulate(problem, models, 12, replicates, measures=measures, **options)


@pytest.mark.default_cases(2)
@pytest.mark.parametrize("problem", [PROBLEM, kx.Problem(PROBLEM.truth, PROBLEM.sample(12)[0], 1)])
def test_functions_match_a_loop(be, problem):
    measures = [get_largest, "train_error", {"residual": compute_first_residual}]
    study = run_study(measures, problem=problem, at=2, **be.study)
    expected = []
    for X, y in zip(*problem.sample(12, replicate=range(9)), strict=True):
        for alpha in ALPHAS:
            fit = Ridge(alpha).fit(X, y)
            expected.append([abs(fit.coef_).max(), y[0] - fit.predict(X[:1])[0]])
    records = study.table(per_replicate=True)
    assert list(records)[-3:] == ["get_largest", "train_error", "residual"]
    assert_allclose(records[["get_largest", "residual"]], expected)
    by_setting = records.groupby("value").residual
    assert_allclose(study.table().residual, by_setting.mean())
    assert_allclose(study.table().residual_se, by_setting.sem())


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("memory_mb", [None, 0.05])
def test_any_model_can_predict(memory_mb):
    def compute_total(fit, X, y):
        return fit.predict(np.tile(X, (1, 20, 1))).sum(axis=-1) / 20

    models = [kx.KNN(3), KNeighborsRegressor(3), kx.Tuned(kx.KNN([3, 3]))]
    study = run_study({"total": compute_total}, models, 4, at=2, memory_mb=memory_mb)
    samples = zip(*PROBLEM.sample(12, replicate=range(4)), strict=True)
    expected = [KNeighborsRegressor(3).fit(X, y).predict(X).sum() for X, y in samples]
    assert_allclose(study.table(per_replicate=True).total, np.repeat(expected, 3))


@pytest.mark.default_cases(1)
def test_a_function_for_numpy_alone_runs_on_the_host(be, recwarn):
    def compute_median(fit, X, y):
        if not isinstance(X, np.ndarray):
            raise TypeError("NumPy arrays only")
        return np.median(fit.coef, axis=-1)

    study = run_study(compute_median, at=2, **be.study)
    assert_allclose(study.table().compute_median, run_study(compute_median).table().compute_median)
    assert any("runs on the host" in str(each.message) for each in recwarn) == ("cupy" in be.name)


def test_tuned_fits_and_classes():
    measures = {
        "k": lambda fit, X, y: fit.chosen,
        "mistakes": lambda fit, X, y: (fit.predict(X) != y[:, None]).mean(axis=-1),
        "is_balanced": lambda fit, X, y: y.sum(axis=1) == 6,
    }
    model = kx.Tuned(kx.KNN([1, 3, 5]))
    problem = kx.problems.mixture(balanced=True)
    study = run_study([measures, "chosen", "train_error"], model, problem=problem)
    records = study.table(per_replicate=True)
    assert_allclose(records.k, records.chosen)
    assert_allclose(records.mistakes, records.train_error)
    assert_allclose(records.is_balanced, 1)


def test_a_function_cannot_change_the_study():
    def overwrite_data(fit, X, y):
        X[:] = 0
        y[:] = 0
        return y[:, 0]

    models = [kx.Ridge(ALPHAS), kx.KNN(2)]
    expected = run_study("train_error", models).table()
    table = run_study([overwrite_data, "train_error"], models).table()
    assert_frame_equal(table[list(expected)], expected)


def test_checkpoints_executors_files_and_sweeps(tmp_path):
    measures = {"mse.$a$": get_largest, "state": compute_first_residual}
    path = tmp_path / "study.npz"
    expected = run_study(measures, replicates=20).table(per_replicate=True)
    run_study(measures, replicates=7, checkpoint=path, engine="portable")
    with ThreadPoolExecutor(2) as pool:
        resumed = run_study(measures, replicates=20, checkpoint=path, executor=pool)
    swept = kx.sweep(PROBLEM, kx.Ridge(ALPHAS), n=[12], replicates=20, measures=measures)
    for result in (resumed, kx.load(path), swept):
        assert_frame_equal(result.table(per_replicate=True)[list(expected)], expected, rtol=1e-9)


def test_a_checkpoint_notices_a_changed_function(tmp_path):
    def create_measures(limit=100, weights=(1.0, 1.0, 1.0), name="size"):
        weights = np.array(weights)
        return {name: lambda fit, X, y: np.minimum(fit.coef @ weights, limit)}

    path = tmp_path / "study.npz"
    run_study(create_measures(), checkpoint=path)
    changed = [
        create_measures(limit=99),  # No replicate shows this change.
        create_measures(weights=(1.0, 1.0, 2.0)),
        create_measures(name="other"),
        {"size": get_largest},
        [create_measures(), "coef"],
    ]
    for measures in changed:
        with pytest.raises(ValueError, match=r"another study.*measures"):
            run_study(measures, checkpoint=path)
    assert run_study(create_measures(), replicates=10, checkpoint=path).replicates == 10


@pytest.mark.parametrize(
    ("measures", "message"),
    [
        ({"a": lambda fit, X, y: fit.coef}, r"returned shape \(2, 2, 3\) for Ridge"),
        ({"a": lambda fit, X, y: 1.0}, r"returned shape \(\) .* \(replicates, settings\)"),
        ({"a": lambda fit, X, y: fit.intercept.T}, "first axis"),
        ({"a": lambda fit, X, y: y[:, 0] - y[:, 0].mean()}, "its own replicate alone"),
        ({"a": lambda fit, X, y: np.where(y[:, 0] > 1, np.nan, 0)}, "measure 'a' is NaN"),
        ({"a": lambda fit, X, y: ["text"] * len(X)}, r"The result of measures\['a'\]"),
        ({"a": "coef"}, "must be a function"),
        ({1: get_largest}, "printable text"),
        ({"variance": get_largest}, "another column"),
        ({"mse_se": get_largest}, "another column"),
        ([get_largest, get_largest], "another column"),
        (lambda fit, X, y: y[:, 0], "give it in a dict"),
    ],
)
def test_bad_functions(measures, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run_study(measures)
