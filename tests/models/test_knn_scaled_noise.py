"""Standardising must not stretch a column that is constant but for rounding noise."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import knn_xp as kx
from tests.models.test_rounding_noise import make_differences
from tests.models.test_smoothers import predict


@pytest.mark.parametrize("options", [{"scale": True}, {"metric": "seuclidean"}], ids=str)
@pytest.mark.parametrize(
    ("operand", "unit", "dtype"),
    [(70, 1, float), (70, 2.2, float), (1e6, 1, float), (70, 1, np.float32)],
)
def test_constant_difference_changes_no_neighbor(be, options, operand, unit, dtype):
    constant, _, _ = make_differences(1, operand, dtype=dtype)
    rng = np.random.default_rng(1)
    x = rng.random((len(constant), 1)).astype(dtype)
    y = np.sin(4 * x[:, 0]) + rng.normal(0, 0.1, len(x))
    X, model = np.c_[x, unit * constant], kx.KNN([1, 7], **options)
    assert_allclose(predict(be, model, X, y, X), model.predict(x, y, x), atol=1e-12)
    actual = kx.cross_validate(be.array(X), be.array(y), model, cv="loo", engine=be.engine)
    assert actual.best.error == pytest.approx(kx.cross_validate(x, y, model, cv="loo").best.error)
