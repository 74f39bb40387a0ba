"""What scikit-learn's conventions reveal about an estimator that has not been fitted."""

__lazy_modules__ = ["sklearn", "sklearn.utils.metadata_routing"]

import inspect
from collections.abc import Iterator
from numbers import Number
from typing import Any

import numpy as np
import sklearn
from sklearn.utils.metadata_routing import get_routing_for_object

VALIDATION_PARAMETERS = ("cv", "early_stopping", "n_iter_no_change")
"""The parameters that decide whether an estimator holds out rows inside its fit."""

# Parameter values of these types hold no code that could draw random numbers.
_DATA_TYPES = (type(None), Number, str, list, tuple, range, dict, np.ndarray, type)


def get_estimator_type(estimator: Any) -> str | None:
    """Return the type in the estimator's tags, such as "classifier" or "regressor", or None."""
    get_tags = getattr(estimator, "__sklearn_tags__", None)
    return get_tags().estimator_type if get_tags else None


def is_pairwise(estimator: Any) -> bool:
    """Return True if the estimator takes precomputed distances or kernel values as `X`."""
    get_tags = getattr(estimator, "__sklearn_tags__", None)
    return bool(get_tags and get_tags().input_tags.pairwise)


def find_inner_validator(estimators: list[Any]) -> Any:
    """Find the first estimator in or among `estimators` whose fit holds out rows, or else None."""
    return next(filter(_has_inner_validation, _iterate_estimators(estimators)), None)


def find_fit_keywords(estimator: Any, name: str) -> list[str]:
    """Find the keywords by which `fit` takes `name`, which is "groups" or "sample_weight".

    Under metadata routing, the estimator's requests decide. Otherwise groups go to each step with
    a splitter that needs them, and weights to the last step. The list is empty if none uses them.
    """
    if sklearn.get_config()["enable_metadata_routing"] and _supports_routing(estimator):
        return [name] if _is_requested(estimator, "fit", name) else []
    steps = getattr(estimator, "steps", None)
    if not steps:
        return [name] if _has_fit_parameter(estimator, name) else []
    return [
        f"{step_name}__{keyword}"
        for step_name, step in (steps if name == "groups" else steps[-1:])
        if hasattr(step, "fit")
        for keyword in find_fit_keywords(step, name)
    ]


def splits_by_groups(cv: Any) -> bool:
    """Return True if `cv` is a splitter that may use groups."""
    if _supports_routing(cv):
        return _is_requested(cv, "split", "groups")
    return hasattr(cv, "split") and not isinstance(cv, str)


def is_seeded_by_parameters(estimator: Any) -> bool:
    """Return True if `estimator` holds only scikit-learn's or this package's estimators, and data.

    Some of them draw an unused seed from `np.random`, which must not cost them their threads.
    """
    if not _is_library_estimator(estimator):
        return False
    return all(
        _is_library_estimator(value) or isinstance(value, _DATA_TYPES)
        for value in estimator.get_params().values()
    )


def set_default_seeds(estimator: Any, seed: int) -> Any:
    """Set each `random_state` that is None to `seed`, in nested estimators too."""
    parameters = estimator.get_params() if hasattr(estimator, "set_params") else {}
    seeds = {
        name: seed
        for name, value in parameters.items()
        if name.split("__")[-1] == "random_state" and value is None
    }
    return estimator.set_params(**seeds) if seeds else estimator


def _is_library_estimator(value: Any) -> bool:
    package = type(value).__module__.partition(".")[0]
    return package in ("sklearn", "knn_xp") and hasattr(value, "get_params")


def _has_fit_parameter(estimator: Any, name: str) -> bool:
    """Return True if `fit` takes `name`. `**kwargs` take groups only for a splitter's use."""
    parameters = inspect.signature(estimator.fit).parameters
    is_explicit = name in parameters
    has_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if name != "groups":
        return is_explicit or has_kwargs
    if hasattr(estimator, "cv"):
        return splits_by_groups(estimator.cv) and (is_explicit or has_kwargs)
    return is_explicit


def _supports_routing(consumer: Any) -> bool:
    return hasattr(consumer, "get_metadata_routing")


def _is_requested(consumer: Any, method: str, name: str) -> bool:
    return bool(get_routing_for_object(consumer).consumes(method, [name]))


def _iterate_estimators(value: Any) -> Iterator[Any]:
    """Yield the estimators that fitting `value` fits, such as itself and a pipeline's steps."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_estimators(item)
    elif hasattr(value, "fit") and not isinstance(value, type):
        if type(value).__name__ == "FrozenEstimator":  # It was fitted beforehand.
            return
        yield value
        if hasattr(value, "get_params"):
            yield from _iterate_estimators(list(value.get_params(deep=False).values()))


def _has_inner_validation(estimator: Any) -> bool:
    """Return True if it cross-validates or stops early, by scikit-learn's parameter names."""
    cv = getattr(estimator, "cv", "prefit")
    is_prefit = isinstance(cv, str) and cv == "prefit"
    if not is_prefit or type(estimator).__name__.endswith("CV"):
        return True
    n_iter_no_change = getattr(estimator, "n_iter_no_change", None)
    early_stopping = getattr(estimator, "early_stopping", n_iter_no_change)
    return bool(early_stopping) and early_stopping != "auto"
