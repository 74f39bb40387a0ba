"""Neighbours estimators that choose k by `cross_validate`, with one search for every k."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.utils import Tags
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.metadata_routing import UNUSED
from sklearn.utils.validation import column_or_1d

from knn_xp.backend.scalars import one_of
from knn_xp.backend.sparse import Graph
from knn_xp.estimators.base import convert_to_host, validate_targets
from knn_xp.estimators.supervised import (
    KNeighborsClassifier,
    KNeighborsRegressor,
    SupervisedKNeighbors,
)
from knn_xp.models.losses import Loss
from knn_xp.models.scoring.scorers import parse_score
from knn_xp.studies import cross_validate

_DEFAULT_MAX_K = 30


@dataclass(repr=False, eq=False, kw_only=True)
class KNeighborsCV(SupervisedKNeighbors):
    cv: Any = None
    rule: str = "best"
    scoring: Any = None

    __metadata_request__fit = {"sample_weight": UNUSED}  # noqa: RUF012

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:  # type: ignore[override]
        """Choose k by cross-validation, fit it to all the rows, and return the estimator.

        Parameters
        ----------
        X : (n, p)
            The training rows.
        y : (n,)
            The targets or labels. A regressor also accepts `(n, outputs)`.
        groups : (n,), optional
            A label for each row, such as its subject. Rows with one label are held out together.
        """
        X, options = self._validate_rows_and_metric(X, y)
        y = self._convert_targets(validate_targets(y, X))
        n = X.shape[0]
        one_of("rule", self.rule, ("best", "1se"))
        score = None if self.scoring is None else parse_score(self.scoring, "scoring is")
        ks = self.n_neighbors
        if ks is None:  # any number of folds leaves half of the rows to train on
            ks = range(1, max(1, min(_DEFAULT_MAX_K, n // 2)) + 1)
        model = self._create_model(ks, options)
        if model.class_weight != "balanced":  # fixed weights are in the loss's costs
            model = replace(model, class_weight=None)
        rows = X.matrix() if isinstance(X, Graph) else X
        result = cross_validate(
            rows,
            y,
            model,
            cv=self.cv,
            groups=groups,
            loss=self._create_loss(y),
            scores=self.scoring,
            seed=self.seed,
            progress=False,
            **self._get_resource_options(),
        )
        if score is not None:
            result = result.choose_by(score.column)
        self.n_neighbors_ = (result.best if self.rule == "best" else result.best_1se).value
        self.result_ = result
        self._train_model(X, y, None, options)
        return self

    def _get_neighbor_count(self) -> int:
        return self.n_neighbors_

    def _convert_targets(self, y: Any) -> Any:
        return y

    def _create_loss(self, y: Any) -> Any:
        raise NotImplementedError


@dataclass(repr=False, eq=False)
class KNeighborsRegressorCV(KNeighborsCV, KNeighborsRegressor):
    """`KNeighborsRegressor` with k chosen by cross-validation.

    It minimises the held-out squared error, or the absolute error if `statistic="median"`.

    Parameters
    ----------
    n_neighbors : sequence of int, optional
        The candidates for k. By default 1 to 30, or to half the number of rows if that is less.
    cv : "loo", int, splitter or list of (train, test) row indices, optional
        As in `cross_validate`. By default leave-one-out, or up to 10 folds if there are groups or
        `scoring` is a ranking score, such as "roc_auc". `seed` shuffles the folds.
    rule : "best" or "1se", default "best"
        Choose the best k, or the largest k within one standard error of it.
    scoring : str or scikit-learn scorer, optional
        Choose the k with the highest score instead, computed as in `cross_validate(scores=)`.
    weights, bandwidth, statistic, scale, ties, seed : optional
        As in `KNeighborsRegressor`.
    metric, p, metric_params, algorithm, leaf_size, n_jobs, memory_mb, engine : optional
        As in `NearestNeighbors`.

    Attributes
    ----------
    n_neighbors_ : int
        The chosen k.
    result_ : Result
        The cross-validated error of every candidate, with `table()` and `plot()`.

    Examples
    --------
    >>> KNeighborsRegressorCV([1, 2]).fit([[0], [1], [3], [7]], [0, 2, 4, 10]).n_neighbors_
    1
    """

    n_neighbors: Any = None

    _pickle_kind = "KNeighborsRegressorCV"

    def _create_loss(self, y: Any) -> str:
        return "absolute" if self.statistic == "median" else "squared"


@dataclass(repr=False, eq=False)
class KNeighborsClassifierCV(KNeighborsCV, KNeighborsClassifier):
    """`KNeighborsClassifier` for one output, with k chosen by cross-validation.

    It minimises the held-out error rate. With `class_weight`, each mistake costs the weight of
    the row's true class.

    Parameters
    ----------
    n_neighbors, cv, rule, scoring : optional
        The candidates for k and how one is chosen, as in `KNeighborsRegressorCV`.
    weights, bandwidth, scale, ties, seed, vote_ties, class_weight : optional
        As in `KNeighborsClassifier`.
    metric, p, metric_params, algorithm, leaf_size, n_jobs, memory_mb, engine : optional
        As in `NearestNeighbors`.

    Attributes
    ----------
    n_neighbors_ : int
        The chosen k.
    result_ : Result
        The cross-validated error of every candidate, with `table()` and `plot()`.
    classes_ : (classes,)
        The sorted labels.

    Examples
    --------
    >>> X, y = [[0], [1], [2], [5], [6], [7]], list("aaabbb")
    >>> KNeighborsClassifierCV([5, 3]).fit(X, y).n_neighbors_
    3
    """

    n_neighbors: Any = None

    _pickle_kind = "KNeighborsClassifierCV"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = tags.classifier_tags.multi_label = False
        return tags

    def _convert_targets(self, y: Any) -> Any:
        return y if len(y.shape) == 1 else column_or_1d(convert_to_host(y), warn=True)

    def _create_loss(self, y: Any) -> Any:
        if self.class_weight is None:
            return "zero_one"
        labels = np.asarray(convert_to_host(y))
        costs = compute_class_weight(self.class_weight, classes=np.unique(labels), y=labels)
        if self.class_weight == "balanced":  # each fit weighs the votes by its own rows
            return Loss("cost", mistakes=tuple(costs.tolist()))
        return np.where(np.eye(len(costs)), 0, costs[:, None])
