"""A kernel that fails its first-use check gives a warning, and portable code gives the answer."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import knn_xp as kx
from knn_xp.kernels import KernelWarning
from knn_xp.kernels.contracts.knn import KNNRequest
from knn_xp.kernels.cuda import first_use
from knn_xp.kernels.cuda.first_use import verify_once
from knn_xp.kernels.cuda.knn import fused, resample_ranks
from knn_xp.kernels.cuda.random import philox
from knn_xp.kernels.cuda.search import algorithms
from tests.kernels import test_conformance as conformance

pytestmark = pytest.mark.cuda_host


@pytest.fixture(autouse=True)
def enable_first_use_checks(be, monkeypatch):
    monkeypatch.setattr(first_use, "verify_once", verify_once)
    monkeypatch.setattr(first_use, "_results", {})


@pytest.mark.default_cases(1)
@pytest.mark.parametrize(
    ("search_name", "power", "k", "dtype"),
    [("_run_scan", 3.5, 1, "u1"), ("_run_tree", math.inf, 1, "f4"), ("_run_screen", 2, 40, "f8")],
)
def test_correct_searches_pass(be, search_name, power, k, dtype):
    rows = np.zeros((50, 2), dtype)
    assert algorithms._supports_search(
        getattr(algorithms, search_name), rows, 1, k, power, be.context()
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("p", [1, 2])
def test_correct_studies_pass(be, p):
    X = np.zeros((1, 1, 50, p))
    request = KNNRequest(X, X[..., 0], None, X[0, :, :1], (5,), True, np.zeros((1, 1, 1)))
    assert fused.supports_request(request, be.context())
    assert resample_ranks.supports_row_count(50, be.context())
    assert verify_once("random numbers", philox._check_kernel, ctx=be.context())


@pytest.mark.exhaustive
def test_the_check_of_a_screen_reaches_its_last_step(be, damage):
    damage("tree", "best.flush();", "broken")
    rows = np.zeros((1, 50, 2))
    with pytest.warns(KernelWarning, match="for search failed"):
        assert algorithms.search_by_screen(rows, rows, 1, 2, be.context()) is None


@pytest.mark.exhaustive
def test_a_wrong_search_warns_once_and_is_replaced(be, damage):
    damage("scan", "row < other.row", "row > other.row")
    with pytest.warns(KernelWarning, match="for search failed"):
        conformance.test_search_matches_the_definition(be, "discrete", (), 333, 3, 7)
    conformance.test_search_matches_the_definition(be, "discrete", (3,), 333, 3, 7)


@pytest.mark.default_cases(1)
@pytest.mark.parametrize(
    ("kernel", "old", "new"), [("draw", "round < 10", "round < 9"), ("window", "own[0]", "broken")]
)
def test_a_study_survives_a_wrong_kernel_and_one_that_does_not_compile(
    be, damage, kernel, old, new
):
    damage(kernel, old, new)
    arguments = (kx.problems.cosine_cubic(), kx.KNN([1, 3]), 20, 4)
    with pytest.warns(KernelWarning):
        actual = kx.simulate(*arguments, at=3, threads=1, engine="tuned").table()
    assert_allclose(actual["mse"], kx.simulate(*arguments, at=3, engine="portable").table()["mse"])


@pytest.mark.default_cases(1)
@pytest.mark.parametrize(
    ("kernel", "old", "new", "p", "model"),
    [
        (
            "weighted_window",
            "left_out(left_out)",
            "left_out(-1)",
            1,
            kx.KNN([1, 3], weights="distance"),
        ),
        ("weighted_path", "-excess / 2", "-excess", 2, kx.KNN([1, 3], weights="gaussian")),
        ("basis", "offsets[member] = mean", "offsets[member] = INF", 1, kx.Polynomial(2)),
        ("factorise", "weights[row] : 1", "weights[row] : 2", 2, kx.Ridge(2)),
    ],
)
def test_each_kind_of_study_survives_a_wrong_kernel(be, damage, kernel, old, new, p, model):
    damage(kernel, old, new)
    arguments = (kx.problems.cubic(p), model, 20, 4)
    with pytest.warns(KernelWarning):
        actual = kx.simulate(*arguments, at=3, threads=1, engine="tuned").table()
    assert_allclose(actual["mse"], kx.simulate(*arguments, at=3, engine="portable").table()["mse"])
