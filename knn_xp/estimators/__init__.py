"""scikit-learn's estimators, by the same names and arguments, on exact search and least squares."""

from knn_xp import migrations
from knn_xp.estimators.choosing import KNeighborsClassifierCV, KNeighborsRegressorCV
from knn_xp.estimators.graphs import (
    KNeighborsTransformer,
    RadiusNeighborsTransformer,
    kneighbors_graph,
    radius_neighbors_graph,
)
from knn_xp.estimators.imputer import KNNImputer
from knn_xp.estimators.linear import LinearRegression
from knn_xp.estimators.neighbors import NearestNeighbors
from knn_xp.estimators.outliers import LocalOutlierFactor
from knn_xp.estimators.radius import RadiusNeighborsClassifier, RadiusNeighborsRegressor
from knn_xp.estimators.supervised import KNeighborsClassifier, KNeighborsRegressor

migrations.install_old_names()  # for the modules that were just loaded

__all__ = [
    "KNNImputer",
    "KNeighborsClassifier",
    "KNeighborsClassifierCV",
    "KNeighborsRegressor",
    "KNeighborsRegressorCV",
    "KNeighborsTransformer",
    "LinearRegression",
    "LocalOutlierFactor",
    "NearestNeighbors",
    "RadiusNeighborsClassifier",
    "RadiusNeighborsRegressor",
    "RadiusNeighborsTransformer",
    "kneighbors_graph",
    "radius_neighbors_graph",
]
