"""The launches and waits of default kNN calls."""

import numpy as np
import pytest

import knn_xp as kx
from knn_xp.search.algorithms import force_algorithm
from tests.mock_gpu.test_budgets import cupy, traced  # noqa: F401


@pytest.mark.parametrize("scale", [False, True])
def test_a_default_study_is_within_the_launch_budget(cupy, scale):  # noqa: F811
    model = kx.KNN([1, 4], scale=scale)
    trace = traced(lambda: kx.simulate(kx.problems.friedman1(10), model, 20, 32, backend="cupy"))
    assert len(trace.of("launch")) <= 300


def test_one_query_on_a_built_tree_launches_no_reduction(cupy):  # noqa: F811
    rows = cupy.asarray(np.random.default_rng(0).normal(size=(301, 3)))
    index = kx.Index(rows[1:])
    with force_algorithm("cuda tree"):
        trace = traced(lambda: index.query(rows[:1], 10))
    assert len(trace.of("launch")) <= 2  # the search, and the square roots
    assert len(trace.of("wait")) <= 3
