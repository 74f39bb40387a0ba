"""`LocalOutlierFactor`."""

import warnings
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

from sklearn import neighbors
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from knn_xp.backend import Array
from knn_xp.estimators.searching import KNeighborsQueries
from knn_xp.models.outlier_factor import Neighborhoods, compute_threshold

# Only a neighbour with more than k duplicates, whose density is 1e10, gives a lower score.
_DUPLICATES_SCORE = -1e7


def _check_novelty(estimator: Any) -> bool:
    if not estimator.novelty:
        raise AttributeError(
            "score_samples is not available when novelty=False; read negative_outlier_factor_ for "
            "the training rows, or pass novelty=True to score new rows."
        )
    return True


@dataclass(repr=False, eq=False)
class LocalOutlierFactor(KNeighborsQueries, neighbors.LocalOutlierFactor):
    """Finds the rows whose density is low compared with that of their nearest neighbours.

    Rows that tie at the k-th distance share their weight. As in scikit-learn, `fit_predict(X)` and
    `predict(X)` return 1 for an inlier and −1 for an outlier, and `decision_function(X)` returns
    `score_samples(X) - offset_`.

    Parameters
    ----------
    n_neighbors : int, default 20
        The number of neighbours from which each density is estimated.
    contamination : "auto" or float, default "auto"
        The fraction of training rows, up to 0.5, to label as outliers. With "auto", the outliers
        are the rows whose factor exceeds 1.5.
    novelty : bool, default False
        If True, `predict`, `decision_function` and `score_samples` evaluate new rows. Otherwise
        `fit_predict` labels the training rows.
    metric, p, metric_params, algorithm, leaf_size, n_jobs, memory_mb, engine : optional
        As in `NearestNeighbors`.

    Attributes
    ----------
    negative_outlier_factor_ : (n,)
        The negated factor of each training row. It is near −1 for an inlier.
    offset_ : float
        Rows that score below it are outliers.
    n_neighbors_ : int
        `n_neighbors`, or n − 1 if that is less.

    Examples
    --------
    >>> LocalOutlierFactor(n_neighbors=2).fit_predict([[0], [1], [2], [3], [20]])
    array([ 1,  1,  1,  1, -1])
    """

    n_neighbors: int = 20
    _: KW_ONLY
    contamination: str | float = "auto"
    novelty: bool = False

    _pickle_kind = "LocalOutlierFactor"

    def fit(self, X: Any, y: Any = None) -> Self:
        """Store a copy of the training rows, compute their factors, and return the estimator.

        Parameters
        ----------
        X : (n, p)
            The training rows.
        y : optional
            Ignored; it is accepted for use in pipelines.
        """
        index = self._create_index(*self._validate_rows_and_metric(X))
        self.n_neighbors_ = self._limit_neighbor_count(index._storage.row_count)
        self._set_index(index)
        with self._ctx.active():
            neighborhoods = self._find_neighborhoods(None)
            self._k_distances = neighborhoods.k_distances
            self._densities = neighborhoods.compute_densities(self._k_distances)
            scores = neighborhoods.compute_scores(self._densities, self._densities)
            self.negative_outlier_factor_ = scores
            self.offset_ = compute_threshold(scores, self.contamination)
            min_score = float(self._ctx.xp.min(scores))
        if min_score < _DUPLICATES_SCORE and not self.novelty:
            warnings.warn(  # Programs filter this warning by scikit-learn's wording.
                "Duplicate values are leading to incorrect results. Increase the number of "
                "neighbors for more accurate results.",
                stacklevel=2,
            )
        return self

    @available_if(_check_novelty)
    def score_samples(self, X: Any) -> Array:
        """Return the negated outlier factor `(m,)` of each new row. Lower is more abnormal.

        Parameters
        ----------
        X : (m, p)
            The new rows. This method requires `novelty=True`.
        """
        check_is_fitted(self)
        if X is None:
            raise ValueError(
                "X is None; pass new rows, or read negative_outlier_factor_ for the training rows."
            )
        with self._ctx.active():
            neighborhoods = self._find_neighborhoods(X)
            densities = neighborhoods.compute_densities(self._k_distances)
            return neighborhoods.compute_scores(densities, self._densities)

    def _predict(self, X: Any = None) -> Array:
        """The labels that scikit-learn's `predict` and `fit_predict` return, on the device."""
        check_is_fitted(self)
        ctx = self._ctx
        scores = self.negative_outlier_factor_ if X is None else self.score_samples(X)
        with ctx.active():
            return ctx.xp.where(scores < self.offset_, -1, ctx.asarray(1, ctx.xp.int64))

    def _limit_neighbor_count(self, row_count: int) -> int:
        k = self._get_neighbor_count()
        if k > row_count:
            warnings.warn(
                f"n_neighbors ({k}) is greater than the total number of samples ({row_count}). "
                "n_neighbors will be set to (n_samples - 1) for estimation.",
                stacklevel=3,
            )
        return max(1, min(k, row_count - 1))

    def _check_neighbor_count(self, X: Any, k: int) -> None:
        """Programs match scikit-learn's wording for too few rows."""
        n = self.n_samples_fit_
        relation, max_k, m = ("<", n - 1, n) if X is None else ("<=", n, X.shape[0])
        if k > max_k:
            raise ValueError(
                f"Expected n_neighbors {relation} n_samples_fit, but n_neighbors = {k}, "
                f"n_samples_fit = {n}, n_samples = {m}; fit more rows, or ask for fewer neighbours."
            )
        super()._check_neighbor_count(X, k)

    def _find_neighborhoods(self, X: Any) -> Neighborhoods:
        queries = self._validate_queries(X)
        self._check_neighbor_count(queries, self.n_neighbors_)
        return Neighborhoods(self._index, queries, self.n_neighbors_, self._ctx)
