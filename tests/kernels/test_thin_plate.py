"""Shifted systems against a general solver, and thin plates against portable code."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import knn_xp as kx
from knn_xp import kernels
from knn_xp.backend import Context
from knn_xp.kernels import registry


@pytest.mark.parametrize("kind", ["full", "low rank", "diagonal", "blocks", "zero", "tiny"])
@pytest.mark.parametrize("n", [1, 2, 3, 8, 9, 17, 70])
def test_shifted_systems(n, kind):
    rng = np.random.default_rng(n)
    root = rng.normal(size=(3, n, 2 if kind == "low rank" else n))
    sides = np.arange(n) % 3
    masks = {"diagonal": np.eye(n), "blocks": sides[:, None] == sides, "zero": 0, "tiny": 1e-160}
    matrices = root @ root.mT * masks.get(kind, 1)
    y, shifts = rng.normal(size=(3, n, 2)), rng.uniform(1, 2, (3, 1)) * [1e-3, 1, 1e100]
    solutions = kernels.find_kernel(registry.THIN_PLATE, Context.of(engine="tuned")).solve_shifted(
        matrices, y, shifts
    )
    for s, actual in enumerate(np.split(solutions, 3, axis=2)):
        expected = np.linalg.solve(matrices + shifts[:, s, None, None] * np.eye(n), y)
        assert_allclose(actual, expected, atol=1e-9 * abs(expected).max())


@pytest.mark.default_cases(8)
@pytest.mark.parametrize("count", [1, 4, 9])
@pytest.mark.parametrize(("n", "p"), [(2, 3), (40, 1), (150, 2), (230, 4)])
def test_thin_plates_by_each_method(n, p, count):
    rng = np.random.default_rng(n)
    X, y, w = rng.random((2, n, p)), rng.normal(size=(2, n, 2)), rng.integers(1, 4, (2, n))
    X[:, -1], w[:, 1], queries = X[:, 0], 0, rng.random((5, p))
    penalties = np.geomspace(1e-5, 1e3, count)

    def predict(penalties, engine):
        return kx.ThinPlate(penalties).predict(X, y, queries, sample_weight=w, engine=engine)

    # A penalty of zero calls for the eigenvectors.
    expected = predict([*penalties, 0], "portable")[:, :count]
    for engine in ("tuned", "portable"):
        assert_allclose(predict(penalties, engine), expected, atol=1e-8)
