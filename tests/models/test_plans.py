"""Every plan can be forced, is reported in `Result.plans`, and agrees with the portable plan."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import knn_xp as kx
from knn_xp.models import force_plan
from knn_xp.models.knn import dispatch
from tests.models.test_protocol import Mean

KS = [1, 4, 7]
REGRESSION = kx.problems.cosine_cubic()
TWO_FEATURES = kx.Problem(lambda X: X[:, 0] * X[:, 1], kx.Uniform(0, 1, p=2), noise_sd=0.3)
CLASSIFICATION = kx.problems.mixture()


def make_data(*, has_ties=False):
    generator = np.random.default_rng(0)
    X = generator.normal(size=(120, 2))
    if has_ties:
        X = np.round(X)
    return X, X[:, 0] + generator.normal(size=120)


def run_simulation(model, problem=REGRESSION, **options):
    options = {"n": 30, "replicates": 12, "at": 9, "engine": "tuned"} | options
    return kx.simulate(problem, model, **options)


def run_validation(model, *, has_ties=False, **options):
    return kx.cross_validate(*make_data(has_ties=has_ties), model, engine="tuned", **options)


def run_resampling(model, *, has_ties=False, **options):
    return kx.resample(*make_data(has_ties=has_ties), model, 12, engine="tuned", **options)


KNN = kx.KNN(KS)
SCALED_KNN = kx.KNN(KS, scale=True)

# A workload that each plan supports.
PLAN_CASES = {
    "default": partial(run_simulation, Mean()),
    "leave_one_out.refit": partial(run_validation, Mean(), cv="loo"),
    "folds.refit": partial(run_validation, KNN, cv=4),
    "resample.refit": partial(run_resampling, KNN),
    "sparse_regression.study_sums.kernel": partial(
        run_simulation, kx.Lasso(np.geomspace(1, 0.01, 9)), TWO_FEATURES
    ),
    "knn.predict.search": partial(run_simulation, KNN),
    "knn.predict.distinct_rows": partial(run_validation, KNN, has_ties=True, cv=4),
    "knn.predict.kernel": partial(run_simulation, KNN, method="sample"),
    "knn.predict.binary_means": partial(
        run_simulation, kx.KNN(KS, vote_ties="random"), CLASSIFICATION
    ),
    "knn.study_sums.kernel": partial(run_simulation, KNN),
    "knn.leave_one_out.search": partial(run_validation, KNN, has_ties=True),
    "knn.leave_one_out.distinct_rows": partial(run_validation, KNN, has_ties=True),
    "knn.leave_one_out.by_member": partial(run_simulation, kx.Tuned(SCALED_KNN), TWO_FEATURES),
    "knn.leave_one_out.batch_scan": partial(run_simulation, kx.Tuned(SCALED_KNN), TWO_FEATURES),
    "knn.leave_one_out.kernel": partial(run_simulation, kx.Tuned(KNN)),
    "knn.leave_one_out.rescaled_kernel": partial(
        run_simulation, kx.Tuned(SCALED_KNN), TWO_FEATURES
    ),
    "knn.folds.filtered_search": partial(run_validation, KNN, cv=2, memory_mb=0.1),
    "knn.resample.shared_order": partial(run_resampling, KNN, has_ties=True),
    "knn.resample.pooled_ties": partial(run_resampling, KNN, has_ties=True),
    "knn.resample.median_ties": partial(run_resampling, KNN, has_ties=True, loss="absolute"),
}


def assert_same_estimates(actual, expected):
    actual_table = actual.table().select_dtypes("number")
    expected_table = expected.table().select_dtypes("number")
    assert_allclose(actual_table, expected_table, rtol=1e-9, atol=1e-12)


def list_plans(result):
    (names,) = result.plans.values()
    return names.split(" + ")


@pytest.mark.parametrize("name", PLAN_CASES)
def test_a_forced_plan_agrees_with_the_portable_plan(name):
    with force_plan(name):
        actual = PLAN_CASES[name]()
    with force_plan("default"):
        expected = PLAN_CASES[name]()
    assert name in list_plans(actual)
    assert not any("kernel" in plan for plan in list_plans(expected))
    assert_same_estimates(actual, expected)


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("knn.leave_one_out.search", KNN),
        ("linear.leave_one_out.leverage", kx.Polynomial([1, 2])),
        ("local_polynomial.leave_one_out.leverage", kx.LocalLinear(1.0)),
        ("partition.leave_one_out.downdate", kx.Partition([2, 3])),
        ("spline.leave_one_out.leverage", kx.Spline(penalty=[0.1])),
        ("spline.leave_one_out.sweeps", kx.Spline([3, 5])),
        ("thin_plate.leave_one_out.leverage", kx.ThinPlate([0.1])),
    ],
)
def test_a_leave_one_out_shortcut_agrees_with_refits(name, model):
    """These plans are not optional, so the comparison is with one explicit split for each row."""
    X, y = (array[:30] for array in make_data())
    rows = np.arange(len(y))
    splits = [(np.delete(rows, row), [row]) for row in rows]
    actual = kx.cross_validate(X[:, :1], y, model, cv="loo", engine="tuned")
    with force_plan("folds.refit"):
        expected = kx.cross_validate(X[:, :1], y, model, cv=splits, engine="portable")
    assert name in list_plans(actual)
    assert_allclose(actual.table().error, expected.table().error, rtol=1e-7)


def test_every_knn_plan_has_a_case():
    constants = [value for value in vars(dispatch).values() if isinstance(value, str)]
    names = {value for value in constants if value.startswith("knn.")}
    assert names == {name for name in PLAN_CASES if name.startswith("knn.")}


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (partial(run_simulation, KNN), "knn.study_sums.kernel"),
        (partial(run_simulation, KNN, keep_predictions=True), "knn.predict.kernel"),
        (partial(run_simulation, KNN, engine="portable"), "knn.predict.search"),
        (partial(run_validation, KNN), "knn.leave_one_out.search"),
        (partial(run_resampling, KNN, scheme="bootstrap"), "knn.resample.shared_order"),
    ],
)
def test_the_plan_that_knn_selects(run, expected):
    assert run().plans == {"KNN": expected}


def test_each_label_has_its_own_plan():
    result = run_simulation({"neighbours": KNN, "mean": Mean()})
    assert result.plans == {"neighbours": "knn.study_sums.kernel", "mean": "default"}


def test_a_fallback_is_recorded_by_name():
    """The kernel has no median at a shared tie."""
    design = kx.Problem(lambda X: X[:, 0], features=np.repeat([0.0, 1.0, 2.0], 4), noise_sd=1)
    result = run_simulation(kx.KNN(3), design, n=None, at=None, loss="absolute")
    assert list_plans(result) == ["knn.predict.kernel.declined", "knn.predict.search"]


@pytest.mark.parametrize("run", [run_simulation, run_validation, run_resampling])
def test_plans_come_back_from_workers_and_files(run, tmp_path):
    expected = run(KNN).plans
    with ThreadPoolExecutor(2) as executor:
        result = run(KNN, executor=executor)
    assert result.plans == expected != {}
    result.save(tmp_path / "result.npz")
    assert kx.load(tmp_path / "result.npz").plans == expected


def test_a_result_from_before_plans_has_none():
    result = run_simulation(KNN)
    del result.about["plans"]
    assert result.plans == {}


@pytest.mark.parametrize("name", ["knn.study_sums.kernel", "knn.misspelt"])
def test_forcing_a_plan_that_does_not_run_is_an_error(name):
    with pytest.raises(RuntimeError, match="did not run"), force_plan(name):
        run_simulation(KNN, engine="portable")
    assert run_simulation(KNN).plans == {"KNN": "knn.study_sums.kernel"}


def test_a_prediction_of_one_row_selects_no_plan(monkeypatch):
    X, y = make_data()
    fits = [model.fit(X, y) for model in (KNN, kx.Tuned(KNN), kx.Tuned(kx.Polynomial([1, 2])))]
    monkeypatch.delattr(kx.models.Workload, "from_data")
    for fit in fits:
        assert fit.predict(X[:1]).shape[-1] == 1
