"""Learning feature weights takes a fixed number of launches for each step, and no waits."""

from functools import partial

import pytest

import knn_xp as kx
from knn_xp.models.knn.feature_weights import learner
from tests.mock_gpu.test_budgets import cupy, traced  # noqa: F401

pytestmark = pytest.mark.usefixtures("cupy")


def count_launches_and_waits(monkeypatch, *, step_count, n=12, p=2, ks=(1, 2), replicates=2):
    monkeypatch.setattr(learner, "_STEP_COUNT", step_count)
    model = kx.KNN(ks, feature_weights="learn")
    study = partial(kx.simulate, kx.problems.cubic(p), model, n, replicates, at=2, backend="cupy")
    trace = traced(study)
    return len(trace.of("launch")), len(trace.of("wait"))


@pytest.mark.parametrize("n", [12, 260])
def test_a_step_has_a_launch_budget_and_no_wait(monkeypatch, n):
    few, more = (count_launches_and_waits(monkeypatch, step_count=count, n=n) for count in (2, 4))
    # At fixed points a pilot learns too, so the two further steps run twice.
    assert 0 < more[0] - few[0] <= 4 * 140
    assert more[1] == few[1]


def test_launches_and_waits_do_not_grow_with_columns_settings_or_replicates(monkeypatch):
    small = count_launches_and_waits(monkeypatch, step_count=2, p=3, replicates=4)
    large = count_launches_and_waits(monkeypatch, step_count=2, p=11, ks=range(1, 9), replicates=16)
    assert large == small
