"""`NearestNeighbors`."""

from dataclasses import dataclass
from typing import Any, Self

from sklearn import neighbors

from knn_xp.estimators.searching import KNeighborsQueries, RadiusQueries


@dataclass(repr=False, eq=False)
class NearestNeighbors(KNeighborsQueries, RadiusQueries, neighbors.NearestNeighbors):
    """Exact search for the nearest training rows, or for those within a radius.

    Parameters
    ----------
    n_neighbors : int, default 5
        The default number of neighbours for `kneighbors`.
    radius : float, default 1.0
        The default radius for `radius_neighbors`.
    metric : str, function or DistanceMetric, default "minkowski"
        Any metric of `knn_xp.neighbors`. With `p=2`, the default is Euclidean distance.
    p : float, default 2
        The power of the "minkowski" metric.
    metric_params : dict, optional
        Further arguments of the metric, such as "w", "V" or "VI".
    algorithm, leaf_size : optional
        Accepted for compatibility with scikit-learn. The algorithm is always chosen from the data.
    n_jobs, memory_mb, engine : optional
        CPU threads, working memory and kernel use. See "Shared options" in the API overview.

    Examples
    --------
    >>> NearestNeighbors(n_neighbors=2).fit([[0], [1], [3]]).kneighbors([[2.5]])
    (array([[0.5, 1.5]]), array([[2, 1]]))
    """

    n_neighbors: Any = 5
    radius: Any = 1.0

    _has_extended_options = True

    _pickle_kind = "NearestNeighbors"

    def fit(self, X: Any, y: Any = None) -> Self:
        """Store a copy of the training rows, and return the estimator.

        Parameters
        ----------
        X : (n, p), KDTree, BallTree or fitted neighbours estimator
            The training rows, or an object that holds them.
        y : optional
            Ignored; it is accepted for use in pipelines.
        """
        if self.n_neighbors is not None:
            self._get_neighbor_count()
        self._set_index(self._create_index(*self._validate_rows_and_metric(X)))
        return self
