"""scikit-learn's own conformance checks, with no expected failures."""

import pytest
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

from knn_xp import estimators

ALL = [getattr(estimators, name)() for name in estimators.__all__ if name[0].isupper()]
PRECOMPUTED = [
    estimators.NearestNeighbors(metric="precomputed"),
    estimators.KNeighborsRegressor(metric="precomputed"),
    estimators.RadiusNeighborsRegressor(metric="precomputed"),
]
NOVELTY = [estimators.LocalOutlierFactor(novelty=True)]
# Some checks fit more features than rows or fewer rows than k, and some give graphs in no order.
pytestmark = pytest.mark.filterwarnings(
    "ignore::knn_xp.CollinearityWarning",
    "ignore:n_neighbors .* is greater:UserWarning",
    "ignore::sklearn.exceptions.EfficiencyWarning",
)


@pytest.mark.default_cases(22)
@parametrize_with_checks(ALL + PRECOMPUTED + NOVELTY)
def test_scikit_learn_check(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", ALL, ids=repr)
def test_column_names(estimator):
    check_dataframe_column_names_consistency(type(estimator).__name__, estimator)
