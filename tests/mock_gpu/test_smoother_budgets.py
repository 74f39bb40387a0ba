"""What a smoother's study may ask of the device."""

import pytest
from numpy.testing import assert_allclose

import knn_xp as kx
from knn_xp.kernels.cuda.local_polynomial import sums as local
from knn_xp.studies.monte_carlo.study import Study
from tests import mock_gpu
from tests.mock_gpu.trace import note, recording

BLOCK, POINTS, BANDWIDTHS = 256, 200, [0.02 * 1.4**i for i in range(10)]


@pytest.mark.parametrize("backend", ["cupy"] * mock_gpu.installed)
def test_a_block_of_local_lines(backend, monkeypatch):
    def counted(name, threads, *arguments, launch=local.launch_kernel, **options):
        """The trace misses what our kernels move, so each array counts as read and written."""
        note("bytes", name, 2 * sum(getattr(x, "nbytes", 0) for x in arguments))
        launch(name, threads, *arguments, **options)

    def traced(replicates):
        problem, model = kx.problems.cosine_cubic(), kx.LocalLinear(BANDWIDTHS)
        with recording() as trace:
            kx.simulate(problem, model, 8, replicates, at=POINTS, backend=backend)
        return trace

    monkeypatch.setattr(local, "launch_kernel", counted)
    monkeypatch.setattr(Study, "choose_block_size", lambda *_: BLOCK)
    traced(2)  # the first use of a kernel is checked, and waits
    few, more = traced(BLOCK), traced(2 * BLOCK)
    assert len(more.of("wait")) - len(few.of("wait")) <= 2
    assert len(more.of("launch")) - len(few.of("launch")) <= 40
    assert more.total("bytes") - few.total("bytes") <= 100_000 * BLOCK


# A model, with its number of features and the plan that must run.
CASES = {
    "partition": (kx.Partition([2, 4, 8, 16]), 1, "default"),
    "partition, many cells": (kx.Partition(range(2, 12)), 5, "default"),
    "spline": (kx.Spline(), 1, "spline.fit.normal_equations"),
    "spline, many df": (kx.Spline(range(2, 13)), 1, "spline.fit.normal_equations"),
    "smoothing spline": (kx.Spline(penalty=[1e-5, 1e-3, 1]), 1, "spline.fit.normal_equations"),
    "thin plate": (kx.ThinPlate(), 2, "thin_plate.fit.bordered"),
    "thin plate, 10": (kx.ThinPlate([0, 1e-3, 1]), 10, "thin_plate.fit.bordered"),
}


@pytest.mark.parametrize("backend", ["cupy"] * mock_gpu.installed)
@pytest.mark.parametrize(("model", "p", "plan"), CASES.values(), ids=CASES)
def test_a_default_study_takes_few_launches(backend, model, p, plan):
    problem = kx.problems.cosine_cubic() if p == 1 else kx.problems.cubic(p)
    kx.simulate(problem, kx.Partition(), 2, 2, backend=backend)  # checks the kernels
    with recording() as trace:
        result = kx.simulate(problem, model, 80, 32, backend=backend)
    assert len(trace.of("launch")) <= 300
    assert len(trace.of("wait")) <= 32
    assert result.plans == {model.label: plan}
    expected = kx.simulate(problem, model, 80, 32, engine="portable")
    assert_allclose(result.table().epe, expected.table().epe, rtol=1e-9)
