"""The vector `exp2` against NumPy's. The test compiles new code, so it runs in a subprocess."""

import subprocess
import sys

import pytest

SCRIPT = """
import numpy as np
from numba import njit
from knn_xp.kernels.cpu.vectors.exponential import exp2
from knn_xp.kernels.cpu.vectors.simd import LANES, load, store

@njit
def apply_exp2(values):
    for offset in range(0, len(values), LANES):
        store(values, offset, exp2(load(values, offset), min_exponent=-1021.0))
    return values

x = np.r_[np.linspace(-1020.9, 1022, 40_000), np.linspace(-1, 1, 40_000)]
np.testing.assert_allclose(apply_exp2(x.copy()), np.exp2(x), rtol=1e-15)
edge_cases = np.array([0, -3, -1021, -1e5, -1e300, -np.inf, np.nan, -1e-300])
assert apply_exp2(edge_cases).tolist() == [1, 0.125, 0, 0, 0, 0, 0, 1]
"""


@pytest.mark.exhaustive
def test_powers_of_two_are_accurate_and_underflow_to_zero():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
