"""The kernels for normal equations, against NumPy's products and inverses."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

from knn_xp import kernels
from knn_xp.kernels import registry
from knn_xp.kernels.contracts.ridge import RidgeSystems
from tests.backends import load


@pytest.fixture(params=["numpy-tuned"])
def tuned(request):
    return load(request.param)


@pytest.mark.parametrize("shape", [(3, 2, 1), (8, 8, 1), (17, 70, 5), (9, 190, 12)])
def test_the_products_equal_those_of_numpy(tuned, shape):
    batch, n, p = shape
    columns = np.random.default_rng(n).normal(5, 1, (batch, n, p + 1))
    ctx = tuned.context()
    kernel = kernels.find_kernel(registry.RIDGE, ctx)
    X, y = tuned.array(columns[:, :, :p]), tuned.array(columns[:, :, p])
    means, products = map(tuned.host, kernel.compute_products(X, y, True, ctx))
    centred = columns - columns.mean(axis=1, keepdims=True)
    assert_allclose(means, columns.mean(axis=1), rtol=1e-13)
    assert_allclose(np.tril(products), np.tril(centred.mT @ centred), rtol=0, atol=1e-10)


@pytest.mark.parametrize("penalty", [0.0, 0.5])
@pytest.mark.parametrize("k", [1, 2, 4, 7, 30])
def test_the_sums_and_their_growth_limit_agree_with_an_inverse(tuned, k, penalty):
    rng = np.random.default_rng(k)
    batch = 11
    X = rng.normal(size=(batch, k + 3, k))
    targets = rng.normal(size=(batch, k))
    queries = rng.normal(size=(5, batch, k))
    systems = RidgeSystems(
        matrices=X.mT @ X,
        scales=np.ones((batch, k)),
        targets=targets,
        levels=np.zeros(batch),
        queries=queries.transpose(1, 2, 0),
        shifts=np.zeros((batch, k)),
        penalties=np.full((batch, 1), penalty),
        square_factors=np.full((batch, 1), -penalty),
        product_factor=1.0,
        variance_constant=0.0,
    )
    matrices = X.mT @ X + penalty * np.eye(k)
    inverses = np.linalg.inv(matrices)
    z = np.matvec(inverses, queries)
    predictions = np.vecdot(z, targets)
    expected = np.sum([predictions, predictions**2, np.vecdot(z, queries - penalty * z)], axis=2)
    growth = np.max(np.linalg.trace(matrices) * np.linalg.trace(inverses)) / k

    ctx = tuned.context()
    kernel = kernels.find_kernel(registry.RIDGE, ctx)
    systems = RidgeSystems(*(tuned.array(field) if np.ndim(field) else field for field in systems))
    compute_sums = partial(kernel.compute_sums, systems, ctx.zeros((1, 5, 1)), 1, ctx=ctx)
    assert_allclose(tuned.host(compute_sums(1.001 * growth))[0, :, :, 0], expected, rtol=1e-9)
    assert compute_sums(0.999 * growth) is None


@pytest.mark.parametrize("k", [1, 4, 7, 30])
def test_the_inverse_factors_equal_those_of_numpy(k):
    kernel = kernels.find_kernel(registry.RIDGE, load("numpy-tuned").context())
    X = np.random.default_rng(k).normal(size=(11, k + 3, k))
    matrices = X.mT @ X
    expected = np.linalg.inv(np.linalg.cholesky(matrices))
    assert_allclose(kernel.invert_factors(np.tril(matrices)), expected, rtol=1e-9, atol=1e-12)
    matrices[9, -1, -1] = -1
    assert kernel.invert_factors(matrices) is None
