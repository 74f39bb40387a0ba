"""The private parts of scikit-learn that knn_xp uses, so that a release that changes one fails.

Each test names the module that relies on the behaviour, and that would have to change.
"""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn import impute, metrics, model_selection, neighbors
from sklearn.base import BaseEstimator
from sklearn.utils import _safe_indexing
from sklearn.utils.metadata_routing import UNUSED, get_routing_for_object

import knn_xp as kx
from knn_xp import estimators

X = np.array([[0.0, 1.0], [1.0, 3.0], [4.0, 2.0]])
ESTIMATOR_CLASSES = [
    value for value in map(vars(estimators).get, estimators.__all__) if isinstance(value, type)
]


def test_safe_indexing_is_the_only_private_import():
    private_names = set()
    for path in Path(kx.__file__).parent.rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        statements = re.findall(r"(?:from|import) sklearn\b[^\n(]*(?:\([^)]*\))?", source)
        private_names.update(re.findall(r"\b_\w+", " ".join(statements)))
    assert private_names == {"_safe_indexing"}


def list_private_names(cls, package):
    """Return the private names that the bases of `cls` from `package` define."""
    bases = [base for base in cls.__mro__ if base.__module__.startswith(package)]
    return {name for base in bases for name in vars(base) if re.match("_[a-z]", name)}


def test_private_names_collide_only_where_an_override_is_intended():
    """Otherwise a new private method of a base class could be shadowed by one of ours."""
    generated_names = {"_abc_impl", "_sklearn_auto_wrap_output_keys"}
    overrides = set()
    for cls in ESTIMATOR_CLASSES:
        names = list_private_names(cls, "knn_xp") & list_private_names(cls, "sklearn")
        overrides.update(f"{cls.__name__}.{name}" for name in names - generated_names)
    assert overrides == {"LocalOutlierFactor._predict"}


@pytest.mark.parametrize("library", ["pandas", "pyarrow", "polars"])
def test_safe_indexing_selects_rows_and_columns_by_position(library):
    """models/input_tables.py and models/validation/row_order.py."""
    columns = {"a": [10, 20, 30], "b": ["x", "y", "z"]}
    if library == "pandas":
        table = pd.DataFrame(columns, index=[2, 1, 0])
    elif library == "pyarrow":
        table = pa.table(columns)
    else:
        table = pytest.importorskip("polars").DataFrame(columns)
    rows = _safe_indexing(table, np.array([2, 0, 2]))
    assert type(rows) is type(table)
    assert np.asarray(_safe_indexing(rows, 1, axis=1)).tolist() == ["z", "x", "z"]


def test_safe_indexing_selects_rows_of_lists_and_sparse_matrices():
    """models/input_tables.py."""
    indices = np.array([2, 0])
    assert _safe_indexing(["x", "y", "z"], indices) == ["z", "x"]
    assert np.array_equal(_safe_indexing(sparse.csr_array(X), indices).toarray(), X[indices])


def test_a_scorer_exposes_its_function_sign_options_and_method():
    """models/scoring/scorers.py."""
    scorer = metrics.make_scorer(metrics.f1_score, greater_is_better=False, pos_label="b")
    assert scorer._score_func is metrics.f1_score
    assert scorer._sign == -1
    assert scorer._kwargs == {"pos_label": "b"}
    assert scorer._response_method == "predict"
    assert metrics.get_scorer("neg_log_loss")._response_method == "predict_proba"
    assert "decision_function" in metrics.get_scorer("roc_auc")._response_method


def test_the_module_of_a_metric_identifies_regression():
    """models/scoring/scorers.py."""
    for function in (metrics.r2_score, metrics.mean_pinball_loss, metrics.mean_squared_error):
        assert function.__module__ == "sklearn.metrics._regression"
    assert metrics.f1_score.__module__.startswith("sklearn.metrics")
    assert metrics.f1_score.__module__ != "sklearn.metrics._regression"


def test_the_state_of_a_distance_metric_holds_its_parameters():
    """search/metric_arguments.py."""
    get_metric = metrics.DistanceMetric.get_metric
    minkowski = get_metric("minkowski", p=3, w=np.array([1.0, 2.0]))
    assert type(minkowski).__name__.startswith("MinkowskiDistance")
    power, weights, _ = minkowski.__getstate__()
    assert (power, weights.tolist()) == (3, [1, 2])
    assert len(get_metric("minkowski", p=3).__getstate__()[1]) == 0
    assert get_metric("seuclidean", V=np.array([4.0, 9.0])).__getstate__()[1].tolist() == [4, 9]
    precision = np.diag([2.0, 3.0])
    assert np.array_equal(get_metric("mahalanobis", VI=precision).__getstate__()[2], precision)
    custom = get_metric(np.dot, out=None)
    assert type(custom).__name__.startswith("PyFuncDistance")
    assert custom.__getstate__()[3:] == (np.dot, {"out": None})


@pytest.mark.parametrize("tree_class", [neighbors.KDTree, neighbors.BallTree])
def test_the_state_of_a_tree_holds_its_metric(tree_class):
    """estimators/options.py."""
    state = tree_class(X, metric="manhattan").__getstate__()
    (metric,) = [part for part in state if isinstance(part, metrics.DistanceMetric)]
    assert type(metric).__name__.startswith("ManhattanDistance")


def test_a_repeated_splitter_stores_its_arguments_in_cvargs():
    """backend/value_types.py."""
    assert model_selection.RepeatedKFold(n_splits=3).cvargs == {"n_splits": 3}


def test_a_neighbors_estimator_exposes_its_rows_and_tree():
    """estimators/options.py reads `_fit_X`, and estimators/searching.py the other two."""
    estimator = neighbors.NearestNeighbors(algorithm="kd_tree").fit(X)
    assert np.array_equal(estimator._fit_X, X)
    assert isinstance(estimator._tree, neighbors.KDTree)
    assert estimator._fit_method == "kd_tree"


def test_a_neighbors_estimator_can_be_fitted_on_one_of_ours():
    """scikit-learn reads those three attributes, which estimators/searching.py provides."""
    fitted = estimators.NearestNeighbors(algorithm="kd_tree").fit(X)
    estimator = neighbors.NearestNeighbors(n_neighbors=2).fit(fitted)
    assert estimator.kneighbors([[4, 3]], return_distance=False).tolist() == [[2, 1]]


@pytest.mark.parametrize(
    "estimator",
    [
        estimators.KNNImputer(copy="yes"),
        estimators.LocalOutlierFactor(contamination=2),
        estimators.RadiusNeighborsRegressor(radius=-1),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_validate_params_applies_the_inherited_constraints(estimator):
    """estimators/searching.py and imputer.py."""
    with pytest.raises(ValueError, match=f"parameter of {type(estimator).__name__} must be"):
        estimator._validate_params()


@pytest.mark.parametrize(
    "transformer_class", [neighbors.KNeighborsTransformer, neighbors.RadiusNeighborsTransformer]
)
def test_a_graph_transformer_names_its_columns_from_n_features_out(transformer_class):
    """estimators/graphs.py."""
    transformer = transformer_class().fit(X)
    transformer._n_features_out = 7
    assert len(transformer.get_feature_names_out()) == 7


def test_the_imputer_names_its_columns_from_the_valid_mask_and_the_indicator():
    """estimators/imputer.py."""
    imputer = impute.KNNImputer(add_indicator=True)
    imputer.n_features_in_ = 3
    imputer._valid_mask = np.array([True, False, True])
    imputer._fit_indicator(np.array([[False, True, False], [False, True, True]]))
    assert imputer.indicator_.features_.tolist() == [1, 2]
    expected = ["x0", "x2", "missingindicator_x1", "missingindicator_x2"]
    assert imputer.get_feature_names_out().tolist() == expected


def test_the_outlier_factor_gets_its_labels_from_private_predict():
    """estimators/outliers.py overrides `_predict`."""
    detector = neighbors.LocalOutlierFactor(n_neighbors=1)
    detector._predict = lambda X=None: ("labels", X)
    assert detector.fit_predict(X) == ("labels", None)
    assert detector.set_params(novelty=True).predict("queries") == ("labels", "queries")


def test_a_class_attribute_declares_the_metadata_of_fit():
    """estimators/supervised.py and choosing.py."""

    class Weighted(BaseEstimator):
        __metadata_request__fit = {"sample_weight": None}  # noqa: RUF012

        def fit(self, X, y, **params):
            return self

    class Unweighted(Weighted):
        __metadata_request__fit = {"sample_weight": UNUSED}  # noqa: RUF012

    assert get_routing_for_object(Weighted()).fit.requests == {"sample_weight": None}
    assert get_routing_for_object(Unweighted()).fit.requests == {}
