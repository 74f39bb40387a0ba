"""`engine="auto"` counts the time that a study really lost without its kernels."""

import itertools
from collections import defaultdict
from types import SimpleNamespace

import pytest

import knn_xp as kx
from knn_xp.kernels import loading
from knn_xp.studies.execution import runner


@pytest.fixture
def measure_lost_seconds(monkeypatch):
    """Return a function that runs a study without kernels, under a clock that it controls."""
    monkeypatch.setattr(loading, "request_cpu_kernels", lambda *_: False)

    def run_study(chunk_seconds, engine="auto"):
        clock = itertools.count(step=chunk_seconds)
        monkeypatch.setattr(runner, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
        monkeypatch.setattr(loading, "_lost_seconds", defaultdict(float))
        kx.simulate(kx.problems.cosine_cubic(), kx.KNN([1, 9]), 80, 40, threads=1, engine=engine)
        return loading.get_lost_seconds()

    return run_study


def test_time_beyond_the_estimate_is_counted_up_to_a_limit(measure_lost_seconds):
    assert measure_lost_seconds(1e-9) == 0
    limit = measure_lost_seconds(1000)
    assert 0 < limit == measure_lost_seconds(2000) < 1
    assert 0 < measure_lost_seconds(limit) < limit


def test_portable_code_by_request_loses_nothing(measure_lost_seconds):
    assert measure_lost_seconds(1000, engine="portable") == 0
