"""From the attributes that versions 1 and 2 pickled to the state of version 3, for each kind.

Each converter pops the attributes that it knows from `old`. The rest are the user's. Pickle
restores the parts first, so a part is either one of today's objects, to be read by `read_state`, or
an old internal object, to be read by `vars`.
"""

import copy
import math
import operator
from collections.abc import Callable
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from knn_xp.migrations.objects import State, create_object, read_state

_KNN_OPTIONS = (
    "k metric p VI metric_params weights bandwidth statistic scale ties vote_ties class_weight seed"
)
_ESTIMATOR_KEYS = {
    "_index": "index",
    "_targets": "target_shape",
    "_narrow": "is_float32",
    "_columns_of_y": "targets",
    "_fit": "fit",
}
_LEAST_SQUARES_CACHES = (
    "_errors terms studentized_internal studentized_external cooks_distance f_statistic f_pvalue "
    "log_likelihood aic bic"
)
# By the top package of an array's class, the library that must make the results.
_LIBRARIES = {"torch": "torch", "jax": "jax.numpy", "jaxlib": "jax.numpy", "dask": "dask.array"}


def convert_state(kind: str, old: dict[str, Any]) -> tuple[State, dict[str, Any]]:
    """Return the state of version 3, and the attributes in `old` that belong to the user."""
    attributes = dict(old)
    state = _CONVERTERS[kind](attributes)
    return state, attributes


def _pop_fields(old: dict[str, Any], names: str) -> State:
    """Remove and return the attributes with these space-separated `names`, where they exist."""
    return {name: old.pop(name) for name in names.split() if name in old}


def _find_library(array: Any) -> str | None:
    return _LIBRARIES.get(type(array).__module__.partition(".")[0])


def _convert_array(array: Any) -> Any:
    """Version 1 kept other libraries' arrays as they were; later versions hold NumPy's."""
    library = _find_library(array)
    if library == "torch":
        return array.numpy(force=True)
    return array if library is None else np.asarray(array)


# Models


def _convert_model(old: dict[str, Any], options: str, derived: str = "") -> State:
    _pop_fields(old, derived)
    return {"options": _pop_fields(old, options), "name": old.pop("_name", None)}


def _convert_knn(old: dict[str, Any]) -> State:
    state = _convert_model(old, _KNN_OPTIONS, derived="distance")
    return state | {"VI_columns": None, "checks_radians": False}


def _convert_tuned(old: dict[str, Any]) -> State:
    state = _convert_model(old, "model cv rule seed", derived="validation")
    return state | {"tuning_version": 1}


def _convert_external_estimator(old: dict[str, Any]) -> State:
    return {
        "estimator": old.pop("estimator"),
        "columns": old.pop("columns"),
        "tables": old.pop("given", None),  # None outside a running study
        "sklearn_config": old.pop("config", None),
        "name": old.pop("_name", None),
    }


def _convert_grid(old: dict[str, Any]) -> State:
    grid = {"parameter_names": old.pop("names"), "combinations": old.pop("combinations")}
    return _convert_external_estimator(old) | grid


# Fitted models


def _convert_loss(old: dict[str, Any]) -> State:
    return {
        "name": old.pop("name"),
        "costs": old.pop("costs"),
        "mistake_costs": old.pop("mistakes", None),
    }


def _convert_training_data(old: dict[str, Any]) -> State:
    is_moderate = old.pop("moderate", False)  # the first name of `in_range`
    return {
        "X": _convert_array(old.pop("X")),
        "y": _convert_array(old.pop("y")),
        "loss": old.pop("loss"),
        "classes": old.pop("classes"),
        "weights": _convert_array(old.pop("weights")),
        "variances": old.pop("variances"),
        "max_magnitude": old.pop("size"),
        "is_in_range": old.pop("in_range", is_moderate),
        "seeds": old.pop("seeds"),
        "is_float32": old.pop("narrow"),
        "row_indices": old.pop("numbers", None),
        "groups": old.pop("groups", None),
        "score_kind": old.pop("asks", ""),
    }


def _convert_sparse_array(old: dict[str, Any]) -> State:
    return {"matrix": old.pop("source"), "row_indices": old.pop("numbers")}


def _convert_fitted_model(old: dict[str, Any]) -> State:
    del old["classes"]  # `data` holds them too.
    return {
        "model": old.pop("model"),
        "data": old.pop("data"),
        "context": old.pop("ctx"),
        "fit": _replace_internal_fits(old.pop("trained"), set()),
        "batch_shape": old.pop("_leading"),
        "columns": old.pop("columns"),
        "origin": old.pop("origin", None),
        "library": old.pop("library", None),
        "reads_times_as_ticks": True,
    }


def _replace_internal_fits(value: Any, visited_ids: set[int]) -> Any:
    """Return `value` with each old internal fit replaced by one that trains on first use.

    A user's own fit is kept. It may hold internal fits, in its attributes or containers, and those
    are replaced in place. `visited_ids` guards against cycles.
    """
    if type(value) is tuple:
        items = tuple(_replace_internal_fits(item, visited_ids) for item in value)
        return value if all(map(operator.is_, items, value)) else items
    attributes = getattr(value, "__dict__", {})
    if type(value).__module__.startswith("knn_xp."):
        is_converted = hasattr(value, "_pickle_kind")
        is_old_fit = not is_converted and "model" in attributes and "data" in attributes
        return _create_deferred_fit(attributes) if is_old_fit else value
    if id(value) in visited_ids or isinstance(value, type | ModuleType | FunctionType):
        return value
    visited_ids.add(id(value))
    if isinstance(value, list):
        value[:] = [_replace_internal_fits(item, visited_ids) for item in value]
        return value
    entries = value if isinstance(value, dict) else attributes
    for key, item in list(entries.items()):
        replacement = _replace_internal_fits(item, visited_ids)
        if replacement is not item:
            entries[key] = replacement
    return value


def _create_deferred_fit(old: dict[str, Any]) -> Any:
    model = old["model"]
    if "space" in old and "weighted" not in old:
        # Version 1 of kNN had already multiplied the class weights into `data`.
        model_state = read_state(model)
        model_state["options"]["class_weight"] = None
        model = create_object("KNN", model_state)
    return create_object("Fit", {"model": model, "data": old["data"]})


def _convert_tuned_fit(old: dict[str, Any]) -> State:
    parts = [
        {"members": members, "fit": _replace_internal_fits(fit, set()), "setting_indices": indices}
        for members, fit, indices in old.pop("parts")
    ]
    return _pop_fields(old, "model data chosen cv_error order") | {"parts": parts}


def _convert_external_fit(old: dict[str, Any]) -> State:
    _pop_fields(old, "on_indicators X")
    return _pop_fields(old, "model data estimators") | {"random_streams": {}}


# Least squares


def _convert_coefficients(old: dict[str, Any]) -> State:
    return {
        "predictor": _convert_predictor(vars(old.pop("_predictor"))),
        "batch_shape": old.pop("_leading"),
        "columns": old.pop("_columns"),
        "library": old.pop("_library", _find_library(old["coef"])),
        "reads_times_as_ticks": True,
        "coef": old.pop("coef"),
        "intercept": old.pop("intercept"),
    }


def _convert_least_squares(old: dict[str, Any]) -> State:
    _pop_fields(old, _LEAST_SQUARES_CACHES)
    effects, constant = old.pop("_effects", (None, None))  # added with the diagnostics
    rows = None
    if "residuals" in old:  # `LinearRegression` kept nothing for each row.
        rows = _pop_fields(old, "fitted residuals leverage")
        rows |= {"weights": old.pop("_weights", None), "leverage_complements": None}
    state = _convert_coefficients(old) | _pop_fields(old, "sigma r2 rank df_residual")
    return state | {
        "target_names": old.pop("_targets"),
        "cov": old.pop("cov", None),
        "is_centred": old.pop("_centred", None),
        "effects": effects,
        "constant": constant,
        "y_error": 0.0,
        "rows": rows,
    }


def _convert_predictor(old: dict[str, Any]) -> State:
    sandwich = None
    if old.get("sandwich") is not None:
        meat, unknown = old["sandwich"][:2]
        sandwich = {"meat": meat, "unknown": unknown, "outliers": None}
    return {
        "context": vars(old["basis"])["ctx"],
        "basis": _convert_basis(vars(old["basis"])),
        "transform": _convert_array(old["transform"]),
        "solution": _convert_array(old["solution"]),
        "sigma": _convert_array(old["sigma"]),
        "df_residual": _convert_array(old["freedom"]),
        "is_float32": "float32" in str(old["dtype"]),
        "limits": old.get("limits"),
        "is_wide": old.get("wide", False),
        "origin": old.get("origin"),
        "sandwich": sandwich,
        "new_row_variance": None,
    }


def _convert_basis(old: dict[str, Any]) -> State:
    newton = None
    if "pivot" in old:
        names = ("feature", "parent", "shift", "mix", "pivot", "residue")
        newton = {name: old[name] for name in names}
    return {
        "degree": old["degree"],
        "has_intercept": old["intercept"],
        "is_chebyshev": old["chebyshev"],
        "centre": _convert_array(old["centre"]),
        "scale": _convert_array(old["scale"]),
        "resolution": _convert_array(old["grain"] if "grain" in old else old["resolution"]),
        "newton": newton,
    }


# Indexes and estimators


def _convert_index(old: dict[str, Any]) -> State:
    if "_space" in old:
        old.update(_convert_version_1_index(old))
    name, p, VI, *parameters = old.pop("metric")
    metric_params = parameters[0] if parameters else None
    return _pop_fields(old, "X columns origin library limits") | {
        "metric": {"name": name, "p": p, "VI": VI, "metric_params": metric_params},
        "checks_radians": False,
        "legacy_feature_checks": True,
        "reads_times_as_ticks": True,
    }


def _convert_version_1_index(old: dict[str, Any]) -> dict[str, Any]:
    """Return what version 2 stored."""
    space = vars(old.pop("_space"))
    metric = vars(space["metric"])
    p = metric["power"] if metric["name"] == "minkowski" else None
    X = _convert_array(space["X"])
    shape = tuple(old.pop("_shape"))
    return {
        "X": X.reshape(shape) if hasattr(X, "reshape") else _reshape_portably(X, shape),
        "metric": (metric["name"], p, metric["precision"]),
        "columns": old.pop("_columns"),
        "origin": None,
        "library": _find_library(space["X"]),
        "limits": read_state(space["ctx"])["limits"],
    }


def _reshape_portably(X: Any, shape: tuple[int, ...]) -> Any:
    return X.__array_namespace__().reshape(X, shape)


def _convert_estimator(old: dict[str, Any]) -> State:
    state = {key: old.pop(name) for name, key in _ESTIMATOR_KEYS.items() if name in old}
    return state | {"reads_times_as_ticks": True}


def _convert_neighbors_estimator(old: dict[str, Any]) -> State:
    training = None
    if "_outputs" in old:
        del old["_index"]
        training = _convert_version_1_outputs(vars(old.pop("_outputs")))
    elif "_fitted" in old:
        training = old.pop("_fitted") | {"legacy_feature_checks": True}
        training["model"] = create_object("KNN", _convert_knn(dict(training["model"])))
    return _convert_estimator(old) | {"training": training}


def _convert_version_1_outputs(old: dict[str, Any]) -> State:
    outputs = [read_state(data) for data in old["outputs"]]
    return {
        "model": old["model"],
        "X": outputs[0]["X"],
        "weights": outputs[0]["weights"],
        "outputs": [(data["y"], data["classes"]) for data in outputs],
        "columns": old["columns"],
        "origin": None,
        "legacy_feature_checks": True,
    }


def _convert_linear_regression(old: dict[str, Any]) -> State:
    if "_fit" in old:
        fit_state = read_state(old["_fit"])
        if fit_state["library"] is not None:  # Only version 1 kept such arrays here.
            fit_state["library"] = None
            for key in ("coef", "intercept"):
                fit_state[key] = _convert_array(fit_state[key])
                old[f"{key}_"] = _convert_array(old[f"{key}_"])
            old["_fit"] = create_object("LeastSquares", fit_state)
        # Version 1 shared `coef_` with the fit, which would hide a user's edit of it.
        old["coef_"] = copy.deepcopy(old["coef_"])
    return _convert_estimator(old)


# Results and problems


def _convert_result(old: dict[str, Any]) -> State:
    """Return the header and the arrays of a saved file of format version 2."""
    statistics = {name: vars(statistic) for name, statistic in old.pop("statistics").items()}
    arrays = {f"state.{name}": values for name, values in old.pop("state").items()}
    for name, parts in statistics.items():
        arrays |= {f"{name}.{part}": values for part, values in parts.items()}
    header = {
        "about": old.pop("about"),
        "settings": [read_state(setting) for setting in old.pop("settings")],
        "statistics": {name: _find_statistic_kind(parts) for name, parts in statistics.items()},
    }
    return {"header": header, "arrays": arrays}


def _find_statistic_kind(parts: dict[str, Any]) -> str:
    if "covariance" in parts:
        return "rows"
    return "batches" if "estimate" in parts else "points"


def _convert_sweep(old: dict[str, Any]) -> State:
    return {"results": old.pop("results"), "factors": old.pop("factors", ("n", "p"))}


def _convert_setting(old: dict[str, Any]) -> State:
    return _pop_fields(old, "model parameter value effective_parameters")


def _convert_choice(old: dict[str, Any]) -> State:
    state = _convert_setting(old) | _pop_fields(old, "row error error_se")
    return state | {"corrected_error": math.nan, "corrected_error_se": math.nan}


def _convert_problem(old: dict[str, Any]) -> State:
    state = _pop_fields(old, "truth features noise_sd noise probabilities name")
    return state | {"distribution": old.pop("law")}


def _convert_mixture_problem(old: dict[str, Any]) -> State:
    return _convert_problem(old) | {"balanced": old.pop("balanced", False)}


_CONVERTERS: dict[str, Callable[[dict[str, Any]], State]] = {
    "KNN": _convert_knn,
    "Linear": partial(_convert_model, options="intercept columns", derived="degree"),
    "Polynomial": partial(_convert_model, options="degree intercept"),
    "Ridge": partial(_convert_model, options="alpha degree"),
    "Spline": partial(_convert_model, options="df penalty"),
    "ThinPlate": partial(_convert_model, options="penalty"),
    "Partition": partial(_convert_model, options="bins limits"),
    "NadarayaWatson": partial(_convert_model, options="bandwidth kernel"),
    "LocalLinear": partial(_convert_model, options="bandwidth kernel"),
    "LocalPolynomial": partial(_convert_model, options="bandwidth kernel degree"),
    "Tuned": _convert_tuned,
    "ExternalEstimator": _convert_external_estimator,
    "Grid": _convert_grid,
    "Loss": _convert_loss,
    "TrainingData": _convert_training_data,
    "SparseArray": _convert_sparse_array,
    "Graph": _convert_sparse_array,
    "FittedModel": _convert_fitted_model,
    "FittedTunedModel": _convert_fitted_model,
    "TunedFit": _convert_tuned_fit,
    "ExternalFit": _convert_external_fit,
    "Coefficients": _convert_coefficients,
    "LeastSquares": _convert_least_squares,
    "Index": _convert_index,
    "NearestNeighbors": _convert_estimator,
    "KNeighborsTransformer": _convert_estimator,
    "RadiusNeighborsTransformer": _convert_estimator,
    "RadiusNeighborsRegressor": _convert_estimator,
    "RadiusNeighborsClassifier": _convert_estimator,
    "KNeighborsRegressor": _convert_neighbors_estimator,
    "KNeighborsClassifier": _convert_neighbors_estimator,
    "KNeighborsRegressorCV": _convert_neighbors_estimator,
    "KNeighborsClassifierCV": _convert_neighbors_estimator,
    "LinearRegression": _convert_linear_regression,
    "Result": _convert_result,
    "Sweep": _convert_sweep,
    "Setting": _convert_setting,
    "Choice": _convert_choice,
    "Difference": partial(_pop_fields, names="estimate se"),
    "Problem": _convert_problem,
    "MixtureProblem": _convert_mixture_problem,
    "Uniform": partial(_pop_fields, names="low high p"),
    "Normal": partial(_pop_fields, names="mean sd p cov"),
    "Ball": partial(_pop_fields, names="radius p"),
    "GaussianMixture": partial(_pop_fields, names="centres sd weights"),
    "SampledDistribution": partial(_pop_fields, names="sampler"),
    "FixedDesign": partial(_pop_fields, names="X"),
}
