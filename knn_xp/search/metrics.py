"""`Metric`: which distance to use, and the properties that decide how it is searched."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from knn_xp.backend import Array, namespace
from knn_xp.search.metric_arguments import MetricParameters, parse_metric

# The metrics whose power is not 2 or the argument `p`.
_POWERS = {"manhattan": 1.0, "chebyshev": math.inf, "precomputed": 1.0}
_NORM_METRICS = ("euclidean", "manhattan", "chebyshev", "minkowski")
_MINKOWSKI_METRICS = (*_NORM_METRICS, "cosine", "mahalanobis")
_WEIGHTED_METRICS = (*_NORM_METRICS, "sqeuclidean", "seuclidean")


@dataclass(frozen=True)
class Metric:
    """A checked metric. Build one from a user's arguments with `from_arguments`."""

    name: str
    """One of `METRIC_NAMES`, or "pyfunc" for a function."""
    power: float
    """The power of its sums."""
    precision: Any = field(default=None, compare=False)
    """The matrix `VI` of the Mahalanobis distance, or None to estimate it from the rows."""
    parameters: MetricParameters | None = field(default=None, hash=False)
    """The rest of scikit-learn's `metric_params`."""
    checks_radians: bool = field(default=False, compare=False, repr=False)
    """Whether haversine refuses angles out of range. A fit pickled by version 0.4 does not."""

    @classmethod
    def from_arguments(
        cls, metric: Any, p: float | None = None, VI: Any = None, metric_params: Any = None
    ) -> Self:
        """Check the arguments of `neighbors`, and return the metric that they define."""
        name, parameters = parse_metric(metric, p, VI, metric_params)
        if name == "pyfunc":
            return cls(name, power=2.0, parameters=parameters)
        power = float(parameters.pop("p", _POWERS.get(name, 2)))
        precision = parameters.pop("VI", None)
        return cls(name, power, precision, parameters or None, checks_radians=True)

    @property
    def arguments(self) -> tuple[Any, ...]:
        """The arguments of `from_arguments` for this metric, with `metric_params` only if any."""
        p = self.power if self.name == "minkowski" else None
        if self.parameters:
            return self.name, p, self.precision, dict(self.parameters)
        return self.name, p, self.precision

    def get_parameter(self, key: str, default: Any = None) -> Any:
        return self.parameters.get(key, default) if self.parameters else default

    @property
    def is_minkowski(self) -> bool:
        """Whether it is an unweighted Minkowski distance between possibly transformed rows."""
        return self.name in _MINKOWSKI_METRICS and not self.parameters

    @property
    def is_weighted(self) -> bool:
        """Whether it comes from Σ w |u − v|^power, and is not `is_minkowski`."""
        return self.name in _WEIGHTED_METRICS and not self.is_minkowski

    @property
    def is_exact(self) -> bool:
        """Whether its sums need no `pow`, so that every back end computes the same ones."""
        return self.power in (1, 2, math.inf) and (self.is_minkowski or self.name == "precomputed")

    @property
    def is_translation_invariant(self) -> bool:
        """Whether a column may be shifted, which lets float64 tell huge integers apart."""
        return self.name in _WEIGHTED_METRICS or self.name == "mahalanobis"

    @property
    def is_data_dependent(self) -> bool:
        """Whether it estimates its covariance or variances from the training rows."""
        has_parameters = bool(self.parameters) or self.precision is not None
        return self.name in ("mahalanobis", "seuclidean") and not has_parameters

    @property
    def allows_nan(self) -> bool:
        return self.name == "nan_euclidean"

    @property
    def allows_categories(self) -> bool:
        """Whether it may compare values only for equality, so that they need no numeric scale."""
        return self.name in ("hamming", "pyfunc")

    @property
    def allows_scaling(self) -> bool:
        """Whether its columns can be standardised first."""
        return self.is_minkowski or self.is_weighted

    def to_distances(self, sums: Array, *, overwrite: bool = False) -> Array:
        """Return the distances for `sums`, whose memory may be reused if `overwrite`."""
        if self.name == "cosine":  # 1 − cos θ = |u − v|² / 2 for unit vectors
            return sums / 2
        if self.power == 2:
            if overwrite and isinstance(sums, np.ndarray):
                return np.sqrt(sums, out=sums)
            return namespace(sums).sqrt(sums)
        return sums if self.power in (1, math.inf) else sums ** (1 / self.power)
