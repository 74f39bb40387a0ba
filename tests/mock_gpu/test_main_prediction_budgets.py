"""What kNN studies under absolute loss and with classes may ask of the device."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import knn_xp as kx
from knn_xp.studies.decompositions import main_prediction
from tests.mock_gpu.test_budgets import cupy, traced  # noqa: F401
from tests.mock_gpu.trace import recording

pytestmark = pytest.mark.usefixtures("cupy")

PROBLEM = kx.problems.cosine_cubic()


@pytest.mark.parametrize(
    ("problem", "ks", "loss"),
    [
        (PROBLEM, range(1, 13), "absolute"),
        (kx.problems.friedman1(5), [1, 3], "absolute"),
        (kx.problems.mixture(), [1, 3], None),
    ],
    ids=["medians, one feature", "medians", "classes"],
)
def test_a_default_study_keeps_to_the_launch_budget(problem, ks, loss):
    study = partial(kx.simulate, problem, kx.KNN(ks), 12, loss=loss, backend="cupy")
    study(2)  # the first use of a kernel is checked
    with recording() as trace:
        study(32)
    assert len(trace.of("launch")) <= 300
    assert len(trace.of("wait")) <= 25


def test_the_launches_of_running_medians_do_not_grow_with_k():
    generator = np.random.default_rng(0)
    X, y, queries = generator.random((50, 1)), generator.random(50), generator.random((3, 1))
    to_device = kx.backend.Context.named("cupy").asarray
    launch_counts = set()
    for max_k in (4, 40):
        model = kx.KNN(range(1, max_k + 1), statistic="median")
        predict = partial(model.predict, to_device(X), y, queries)
        launch_counts.add(len(traced(predict).of("launch")))
        assert_allclose(predict().get(), model.predict(X, y, queries, engine="portable"))
    assert len(launch_counts) == 1


def test_only_kept_predictions_reach_the_host(monkeypatch):
    monkeypatch.setattr(main_prediction, "_MAX_KEPT_VALUES", 0)
    study = partial(kx.simulate, PROBLEM, kx.KNN([1, 3]), 8, at=9, loss="absolute")
    byte_counts = []
    for replicate_count in (128, 512):
        with recording() as trace:
            study(replicate_count, backend="cupy", engine="portable")
        byte_counts.append(trace.total("wait"))
    assert 0 < byte_counts[1] <= byte_counts[0]


def test_medians_of_kept_predictions_on_the_device_match_the_host(monkeypatch):
    monkeypatch.setattr(main_prediction, "_MIN_UPLOADED_VALUES", 0)
    study = partial(kx.simulate, PROBLEM, kx.KNN([1, 3]), 8, 45, at=5, loss="absolute")
    actual, expected = (
        study(backend=backend, engine="portable").table(per_point=True).select_dtypes("number")
        for backend in ("cupy", "numpy")
    )
    assert_allclose(actual, expected, rtol=1e-9, atol=1e-12)
