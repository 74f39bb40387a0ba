"""scikit-learn's conventions. Shapes and names are checked here; values, once, by the core."""

import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Tags, get_tags
from sklearn.utils.validation import check_is_fitted, validate_data

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import is_device_array
from knn_xp.backend.column_types import convert_times_to_ticks
from knn_xp.backend.inputs import as_numbers, check_not_masked, measured_rows
from knn_xp.backend.libraries import admitted
from knn_xp.backend.machine import available_threads
from knn_xp.backend.origins import EXACT_INTEGERS
from knn_xp.backend.pickles import State, Storable

# The key of each private attribute in a pickle's state. The others follow scikit-learn's
# conventions, and are stored under their own names.
_STATE_KEYS = {
    "_index": "index",
    "_target_shape": "target_shape",
    "_has_float32_targets": "is_float32",
    "_target_columns": "targets",
    "_fit": "fit",
    "_fit_X": "rows",
    "_valid_mask": "is_nonempty_column",
    "_k_distances": "k_distances",
    "_densities": "densities",
    "_reads_times_as_ticks": "reads_times_as_ticks",
}


# As dataclasses, estimators get the constructor that scikit-learn asks for: it only stores.
@dataclass(repr=False, eq=False, kw_only=True)
class Estimator(Storable, BaseEstimator):
    n_jobs: int | None = None
    memory_mb: float | None = None
    engine: str = "auto"

    _reads_times_as_ticks = False
    """True if version 0.4 fitted it, which may have taken times for numbers."""

    def _get_user_attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _STATE_KEYS}

    def _get_state(self) -> State:
        return {key: vars(self)[name] for name, key in _STATE_KEYS.items() if name in vars(self)}

    def _set_state(self, state: State) -> None:
        for name, key in _STATE_KEYS.items():
            if key in state:
                setattr(self, name, state[key])

    def _get_resource_options(self) -> dict[str, Any]:
        threads = self.n_jobs
        if threads is not None and (not isinstance(threads, numbers.Integral) or threads == 0):
            raise ValueError(f"n_jobs={threads!r} must be a number of threads, -1 or None.")
        if threads is not None and threads < 0:
            threads = None if threads == -1 else max(1, available_threads() + 1 + threads)
        return {"memory_mb": self.memory_mb, "threads": threads, "engine": self.engine}

    def _validate_training_rows(self, X: Any, y: Any = None) -> Any:
        """Return `X` as a table, and record its number of features and their names."""
        X = _convert_table(X)
        validate_data(self, X, y, skip_check_array=True)
        self.__dict__.pop("_reads_times_as_ticks", None)
        return X

    def _validate_queries(self, X: Any) -> Any:
        """Return `X` as a table, or raise unless it has the training features. None stays None."""
        check_is_fitted(self)
        if X is None:
            return None
        if self._reads_times_as_ticks:
            X = convert_times_to_ticks(X)
        X = _convert_table(X)
        if X.shape[1] != self.n_features_in_:
            # scikit-learn reports invalid values before a wrong number of features.
            allow_nan = get_tags(self).input_tags.allow_nan
            measured_rows(X, "X", Context.of(X), sparse=True, allow_nan=allow_nan)
        return validate_data(self, X, reset=False, skip_check_array=True)


class Regressor(RegressorMixin):
    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the R² of the predictions, averaged over the targets.

        Parameters
        ----------
        X : (m, p)
            The test rows.
        y : (m,) or (m, targets)
            Their true values.
        sample_weight : (m,), optional
            The weight of each row in the score.
        """
        predictions = to_host(self.predict(X))
        return r2_score(
            convert_to_host(y),
            predictions,
            sample_weight=convert_to_host(sample_weight, "sample_weight"),
        )


class Classifier(ClassifierMixin):
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy: the fraction of rows for which every output is predicted correctly.

        Parameters
        ----------
        X : (m, p)
            The test rows.
        y : (m,) or (m, outputs)
            Their true labels.
        sample_weight : (m,), optional
            The weight of each row in the score.
        """
        predictions = to_host(self.predict(X))
        return accuracy_score(
            convert_to_host(y),
            predictions,
            sample_weight=convert_to_host(sample_weight, "sample_weight"),
        )


def convert_to_host(x: Any, name: str = "y") -> Any:
    """Return `x` for scikit-learn's functions. Masked values, which they would read, raise."""
    x = admitted(x)
    check_not_masked(x, name)
    return to_host(x) if is_device_array(x) else x


def as_array(x: Any) -> Array:
    """Return `x` if it is an array or data frame, and otherwise convert it to a NumPy array."""
    x = admitted(x)
    if hasattr(x, "shape"):
        return x
    values = np.asarray(x)
    # Among strings, NumPy converts a NaN to the label "nan".
    return np.array(x, object) if values.dtype.kind == "U" and "nan" in values else values


def validate_targets(y: Any, X: Array) -> Array:
    """Return `y` as `(n,)` or `(n, outputs)`. The core would treat further axes as a batch."""
    if hasattr(y, "tocsr"):
        raise TypeError("y is sparse, which is not supported; pass y.toarray().")
    check_not_masked(y)
    y = as_array(y)
    shape = y.shape
    n = X.shape[0]
    if len(shape) not in (1, 2) or shape[0] != n or 0 in shape:
        raise ValueError(f"y has shape {shape}; X has {n} rows, so give ({n},) or ({n}, outputs).")
    return y


def validate_weights(weights: Any, X: Array) -> Array:
    """Return `weights` as `(n,)`, or None. A scalar gives every row that weight."""
    if weights is None:
        return None
    check_not_masked(weights, "sample_weight")
    if isinstance(weights, numbers.Real):
        return np.full(X.shape[0], weights)
    weights = as_array(weights)
    shape = tuple(weights.shape)
    if shape != (X.shape[0],):
        raise ValueError(f"sample_weight has shape {shape}; X needs one of {(X.shape[0],)}.")
    return weights


def _convert_nested_lists(rows: Any) -> np.ndarray:
    """Return a numeric array, or an object array if float64 could round very large integers."""
    values = as_numbers(rows, "X", Context.of())
    may_be_rounded = values.dtype.kind == "f" and np.any(np.abs(values) >= EXACT_INTEGERS)
    return np.array(rows, object) if may_be_rounded else values


def _convert_table(X: Any) -> Any:
    """Return `X` as an array or data frame with two axes, neither of them empty."""
    X = admitted(X)
    if not hasattr(X, "shape"):
        X = _convert_nested_lists(X)
    shape = tuple(X.shape)
    if len(shape) != 2:
        raise ValueError(
            f"X has shape {shape}, but must be 2-D, (rows, features). Reshape your data with "
            "X.reshape(-1, 1) if it has one feature, or X.reshape(1, -1) if it is one row."
        )
    if 0 in shape:
        axis_name = "feature" if shape[0] else "sample"
        raise ValueError(
            f"X has 0 {axis_name}(s) (shape={shape}) while a minimum of 1 is required."
        )
    return X
