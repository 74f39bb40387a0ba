"""What `lstsq` may ask of the device."""

import numpy as np
import pytest

import knn_xp as kx
from tests import mock_gpu
from tests.mock_gpu.trace import recording

pytestmark = pytest.mark.parametrize("backend", ["cupy"] * mock_gpu.installed)


def trace_fit(backend, batch, p, intercept):
    cupy = pytest.importorskip(backend)
    rows = np.random.default_rng(0).normal(size=(batch, 150, p + 1))
    X = cupy.asarray(rows[:, :, 1:].copy())
    y = cupy.asarray(rows[:, :, 0].copy())
    kx.lstsq(X[:2], y[:2], intercept=intercept)  # The first use of a kernel is checked, and waits.
    with recording() as trace:
        kx.lstsq(X, y, intercept=intercept)
    return trace


def list_solver_waits(trace):
    """The check for NaN waits once for a small array, and twice for a large one."""
    return [location for location in trace.places("wait") if "inputs.py" not in location]


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(
    "shapes",
    [[(2, 2), (40, 5)], [(2, 15), (40, 60)], [(1, 2), (1, 60)]],
    ids=["kernels", "array code", "one fit"],
)
def test_launches_and_waits_do_not_grow_with_the_batch_or_the_columns(backend, shapes, intercept):
    small, large = (trace_fit(backend, batch, p, intercept) for batch, p in shapes)
    # A reduction of a large array takes a few more launches.
    assert len(large.of("launch")) <= len(small.of("launch")) + 10 <= 125
    assert list_solver_waits(large) == list_solver_waits(small)
    assert len(large.of("wait")) <= 10
