"""The capabilities of a `Grid` follow from its settings."""

import pytest
from sklearn.linear_model import Ridge, RidgeCV, SGDRegressor
from sklearn.pipeline import Pipeline

import knn_xp as kx


@pytest.mark.parametrize(
    ("estimator", "values", "expected_type"),
    [
        (Ridge(), {"alpha": [1, 2]}, type(None)),
        (RidgeCV(), {"fit_intercept": [False, True]}, RidgeCV),
        (
            Pipeline([("last", SGDRegressor())]),
            {"last__early_stopping": [False, True]},
            SGDRegressor,
        ),
        (SGDRegressor(early_stopping=True), {"early_stopping": [False]}, type(None)),
        (Pipeline([("last", Ridge())]), {"last": [Ridge(), RidgeCV()]}, RidgeCV),
        (Pipeline([("last", RidgeCV())]), {"last": [Ridge()]}, type(None)),
    ],
)
def test_the_inner_validator_is_that_of_the_settings(estimator, values, expected_type):
    assert type(kx.Grid(estimator, **values).tags.inner_validator) is expected_type
