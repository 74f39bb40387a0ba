"""Wide rows, which the batched scan ranks by float32 products, against the definition."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import knn_xp as kx
from knn_xp.backend import Context
from knn_xp.kernels.contracts.batched_scan import should_use_products
from knn_xp.kernels.contracts.knn import KNNRequest
from knn_xp.kernels.cpu.knn import fused
from tests.kernels.cpu.test_study_kernels import check_nearest, draw_rows
from tests.kernels.test_conformance import compute_naive_sums
from tests.oracles import KINDS

SERIAL = Context.of(threads=1)
# n, p, m, k
SHAPES = [(150, 16, 70, 1), (301, 131, 41, 7), (2300, 33, 40, 12)]


def draw_sphere(rng, n, p, thickness):
    """Rows whose distances from the origin differ by a fraction of `thickness`."""
    rows = rng.normal(size=(n, p))
    radii = 1 + thickness * rng.random((n, 1))
    return rows / np.linalg.norm(rows, axis=1, keepdims=True) * radii


@pytest.mark.default_cases(12)
@pytest.mark.parametrize("kind", [*KINDS, "rounded", "inflated"])
@pytest.mark.parametrize(("n", "p", "m", "k"), SHAPES)
def test_neighbors_are_exact(kind, n, p, m, k):
    assert should_use_products(n, p, m, k, needs_sums=True)
    rng = np.random.default_rng(n)
    X = draw_rows(kind, rng, 2, n, p)
    check_nearest("lanes", X, draw_rows(kind, rng, 1, m, p), k, ctx=SERIAL)
    check_nearest("lanes", X, X[:, :m], k, ctx=SERIAL)


@pytest.mark.parametrize("p", [24, 255, 256, 257, 530])
@pytest.mark.parametrize("n", [198, 199, 203])
def test_neighbors_are_exact_with_partial_tiles_blocks_and_an_odd_pack_count(n, p):
    assert should_use_products(n, p, 40, 3, needs_sums=True)
    rng = np.random.default_rng(n + p)
    check_nearest("lanes", rng.normal(size=(2, n, p)), rng.normal(size=(2, 40, p)), 3, ctx=SERIAL)


@pytest.mark.parametrize("outlier_index", [0, 8, 63])
def test_a_query_beyond_float32_does_not_affect_the_adjacent_pack(outlier_index):
    rng = np.random.default_rng(3)
    queries = rng.normal(size=(1, 64, 20))
    queries[0, outlier_index] *= 1e40
    check_nearest("lanes", rng.normal(size=(3, 200, 20)), queries, 3, ctx=SERIAL)


@pytest.mark.parametrize("scale", [1e-30, 1e-12, 1e14, 1e19, 1e60])
def test_neighbors_are_exact_beyond_the_range_of_float32(scale):
    rng = np.random.default_rng(0)
    X = scale * rng.normal(size=(1, 200, 20))
    check_nearest("lanes", X, scale * rng.normal(size=(1, 40, 20)), 3, ctx=SERIAL)


@pytest.mark.default_cases(2)
@pytest.mark.parametrize("thickness", [0, 1e-7, 1e-5, 1e-4, 1e-3, 1e-2])
def test_rows_that_float32_cannot_order_get_their_exact_order(thickness):
    rng = np.random.default_rng(1)
    X = draw_sphere(rng, 300, 70, thickness)[None]
    queries = thickness * rng.normal(size=(1, 64, 70)) / 10
    check_nearest("lanes", X, queries, 9, ctx=SERIAL)

    y = rng.normal(size=(1, 1, 300))
    arguments = (X[None], y, 1.0, queries, tuple(range(1, 10)), True, np.zeros((1, 64, 1)))
    sums = fused.compute_sums(KNNRequest(*arguments, "lanes"), SERIAL)
    assert_allclose(sums, compute_naive_sums(*arguments), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("scale", [False, True])
def test_a_few_duplicates_share_their_weight(scale):
    rng = np.random.default_rng(2)
    X = rng.normal(size=(8, 200, 24))
    X[:, 170:185] = X[:, 185:] = X[:, :15]
    y = rng.normal(size=(8, 200))
    queries = rng.normal(size=(96, 24))
    model = kx.KNN(k=range(1, 9), scale=scale)
    expected = model.predict(X, y, queries, engine="portable")
    assert_allclose(model.predict(X, y, queries, engine="tuned"), expected, atol=1e-12)
