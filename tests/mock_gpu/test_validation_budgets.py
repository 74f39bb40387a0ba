"""What tuning and cross-validation may ask of the device, and move to the host."""

from functools import partial

import numpy as np
import pytest
from pandas.testing import assert_frame_equal

import knn_xp as kx
from knn_xp.studies.monte_carlo import standard_errors
from knn_xp.studies.monte_carlo.study import Study
from tests.mock_gpu.test_budgets import cupy, traced  # noqa: F401
from tests.mock_gpu.trace import recording

pytestmark = pytest.mark.usefixtures("cupy")


def trace_tuned_study(k_count, replicate_count, **options):
    model = kx.Tuned(kx.KNN(range(1, k_count + 1)), **options)
    problem = kx.problems.cosine_cubic()
    return traced(partial(kx.simulate, problem, model, 20, replicate_count, backend="cupy"))


@pytest.mark.parametrize(
    "model",
    [
        kx.Tuned(kx.KNN(range(1, 13))),
        kx.Tuned(kx.KNN(range(1, 9)), cv=5, rule="1se"),
        kx.Tuned(kx.Ridge([0.1, 1, 10])),
        kx.Preprocessed(kx.KNN(range(1, 9))),
    ],
    ids=["tuned kNN", "folds and 1se", "tuned ridge", "preprocessed"],
)
def test_a_default_study_of_a_wrapped_model_is_within_the_launch_budget(model):
    run_study = partial(kx.simulate, kx.problems.cosine_cubic(), model, 20, 32, backend="cupy")
    assert len(traced(run_study).of("launch")) <= 300


@pytest.mark.parametrize("options", [{}, {"cv": 3}, {"rule": "1se"}], ids=str)
def test_tuning_a_block_neither_waits_nor_loops_over_settings(options, monkeypatch):
    monkeypatch.setattr(Study, "choose_block_size", lambda *_: 32)
    few_settings, many_settings = (trace_tuned_study(count, 32, **options) for count in (2, 8))
    assert len(many_settings.of("launch")) <= len(few_settings.of("launch"))
    tuning_waits = [line for line in many_settings.places("wait") if "models/selection" in line]
    assert len(tuning_waits) <= 1  # The pilot, of one replicate, retrains its selected setting.


def test_leave_one_out_moves_no_rows_to_or_from_the_host(cupy):  # noqa: F811
    rows = cupy.asarray(np.random.default_rng(0).normal(size=(5000, 4)))
    trace = traced(partial(kx.cross_validate, rows[:, 1:], rows[:, 0], kx.Ridge([0.1, 10])))
    assert trace.total("wait") + trace.total("upload") < 2000


def test_the_device_summarises_many_resampled_test_rows(monkeypatch):
    monkeypatch.setattr(standard_errors, "_MAX_HOST_SUMS", 0)
    X, y = kx.problems.friedman1(5).sample(60)
    run_study = partial(kx.resample, X, y, kx.KNN([1, 3]), 40)
    with recording() as trace:
        actual = run_study(backend="cupy")
    assert any("standard_errors.py" in line for line in trace.places("launch"))
    expected = run_study()
    for per_point in (False, True):
        assert_frame_equal(actual.table(per_point), expected.table(per_point), rtol=1e-9)
