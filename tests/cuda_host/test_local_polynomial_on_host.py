"""The conformance of kernel smoothers, with the CUDA kernel run on the host."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from knn_xp.kernels.contracts.local_polynomial import LocalPolynomialRequest
from knn_xp.kernels.contracts.weights import WINDOW_FUNCTIONS
from knn_xp.kernels.cuda.local_polynomial import sums
from tests.kernels.test_local_polynomial import *  # noqa: F403
from tests.kernels.test_local_polynomial import compute_naive_sums

pytestmark = [pytest.mark.cuda_host, pytest.mark.default_cases(1)]


@pytest.mark.parametrize("weight_function", WINDOW_FUNCTIONS)
def test_the_first_use_check_passes(be, weight_function):
    sums._check_kernel(weight_function, be.context())


def test_the_first_use_check_finds_a_wrong_weight(be, damage):
    damage("local", "cube_root * cube_root * cube_root", "cube_root * cube_root")
    with pytest.raises(AssertionError):
        sums._check_kernel("tricube", be.context())


@pytest.mark.parametrize("max_operations", [1, 2**33])
def test_replicates_are_cut_into_runs_and_launches(be, monkeypatch, max_operations):
    monkeypatch.setattr(sums, "MAX_OPERATIONS", max_operations)
    rng = np.random.default_rng(0)
    (X, y), points = rng.random((2, 70, 9, 1)), rng.random((2, 3, 1))
    request = LocalPolynomialRequest(
        X, y, None, X[..., 0], points, None, points, (0.5,), "gaussian", 1, 2, 35
    )
    assert_allclose(
        sums.compute_sums(request, be.context())[0], compute_naive_sums(request), rtol=1e-9
    )
