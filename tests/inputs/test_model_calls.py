"""A model that is called in scikit-learn's style explains how it is used."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

import knn_xp as kx

X = np.arange(12.0)[:, None]
Y = 2 * X[:, 0]
MODELS = [kx.KNN(), kx.Linear(), kx.Spline(), kx.Tuned(kx.KNN([1, 2])), kx.Grid(Ridge(), alpha=[1])]


@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
@pytest.mark.parametrize("method", ["predict", "predict_proba"])
def test_predicting_from_the_model_points_to_the_fit(model, method):
    model.fit(X, Y)
    message = rf"use what fit returns: fit = model.fit\(X, y\); fit.{method}\(queries\)"
    for arguments, keywords in [((X,), {}), ((), {"queries": X}), ((X, Y), {"threads": 1})]:
        with pytest.raises(TypeError, match=message):
            getattr(model, method)(*arguments, **keywords)


def test_effective_parameters_points_to_the_fit():
    with pytest.raises(TypeError, match=r"takes \(X\).*fit.effective_parameters\(\)"):
        kx.Linear().effective_parameters()


def test_the_data_may_be_passed_by_keyword():
    assert_allclose(kx.Linear().predict(X, queries=[20], y=Y), [[40]])
