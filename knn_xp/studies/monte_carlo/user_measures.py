"""Measures that a user wrote, as `function(fit, X, y)` on a batch of replicates."""

import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.callbacks import call_with_host_fallback
from knn_xp.models import Fit, Model, Training
from knn_xp.models.fitted import FittedModel
from knn_xp.models.selection.tuned import FittedTunedModel, Tuned
from knn_xp.studies.execution.code_digests import digest_user_code

# The columns of a simulation's tables, besides those of the built-in measures.
_TABLE_COLUMNS = (
    *("model", "parameter", "value", "replicate", "point"),
    *("epe", "mse", "noise", "bias", "bias2", "variance", "error", "bayes_error", "net_variance"),
)
# Two batches that share their first replicate, whose measures must therefore agree.
_PROBE_REPLICATES = ([0, 1], [0, 2])
_RELATIVE_TOLERANCE = 1e-4
# A value below this fraction of the size of y may be rounding noise.
_ROUNDING_OF_Y = 1e-9


@dataclass(frozen=True)
class UserMeasure:
    name: str
    function: Callable[[FittedModel, Array, Array], Any]

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.strip() and self.name.isprintable()):
            raise ValueError(
                f"measures has the key {self.name!r}; a key names a column, so it must be "
                "printable text."
            )
        if not callable(self.function):
            raise TypeError(
                f"measures[{self.name!r}] is {self.function!r}, but must be a function(fit, X, y). "
                "To add built-in measures, give a list: ['coef', {'name': function}]."
            )

    def compute_values(self, model: Model, data: Training, fit: Fit, ctx: Context) -> Array:
        """Return the measure `(replicates, settings)` of `fit`, which is `model`'s to `data`."""

        def call_on_host() -> Any:
            host_ctx = replace(ctx.on_host(), continuous_features=ctx.continuous_features)
            host_data = data.on(host_ctx)
            return self._call_function(model, host_data, model.train(host_data, host_ctx), host_ctx)

        values = call_with_host_fallback(
            lambda: self._call_function(model, data, fit, ctx), call_on_host, self._description, ctx
        )
        shape = (data.batch, len(model.values))
        if values.shape not in (shape, (data.batch, 1), (data.batch,)):
            raise ValueError(
                f"{self._description} returned shape {values.shape} for {model.label}. It is "
                "called on a batch of replicates, and must return (replicates, settings), here "
                f"{shape}, or (replicates,). Reduce over the last axis only, with axis=-1."
            )
        return ctx.xp.broadcast_to(ctx.xp.reshape(values, (data.batch, -1)), shape)

    @property
    def _description(self) -> str:
        return f"measures[{self.name!r}](fit, X, y)"

    def _call_function(self, model: Model, data: Training, fit: Fit, ctx: Context) -> Any:
        """The function gets copies of `X` and `y`, since other models read them afterwards."""
        xp = ctx.xp
        X = xp.asarray(xp.broadcast_to(data.X, (data.batch, *data.X.shape[1:])), copy=True)
        y = xp.asarray(data.y[..., 0], copy=True)
        fitted_class = FittedTunedModel if isinstance(model, Tuned) else FittedModel
        return self.function(fitted_class.from_fit(model, data, fit, ctx), X, y)


def create_named_measure(function: Callable[..., Any]) -> UserMeasure:
    """Return the measure that is named after `function`."""
    name = getattr(function, "__name__", "<unnamed>")
    if not name.isidentifier():
        raise ValueError(
            f"measures has the function {name}, whose column needs a name; give it in a dict, "
            "such as measures={'largest': function}."
        )
    return UserMeasure(name, function)


def check_names(measures: Sequence[UserMeasure], builtin_names: Collection[str]) -> None:
    """Raise `ValueError` if a measure or its standard error would replace another column."""
    used_names = {*_TABLE_COLUMNS, *builtin_names}
    for measure in measures:
        name = measure.name
        if used_names & {name, name.removesuffix("_se"), f"{name}_se"}:
            raise ValueError(
                f"measures has the key {name!r}, but that name or its '_se' belongs to another "
                "column; rename it."
            )
        used_names.add(name)


def create_measure_probes(
    measures: Sequence[UserMeasure],
    models: Sequence[Model],
    draw_data: Callable[[np.ndarray], Training],
    ctx: Context,
) -> dict[str, np.ndarray]:
    """Try each function, and return the arrays by which a checkpoint recognises it.

    The code reveals a change that the probed replicates do not show, and the values reveal a
    change in the data that the code reads. `draw_data` takes replicate indices.
    """
    probes = {}
    for measure in measures:
        # Bytecode is comparable within one version of Python only.
        key = f"{sys.implementation.cache_tag} instructions of measures[{measure.name!r}]"
        probes[key] = np.frombuffer(digest_user_code(measure.function), np.uint8)

    # An external estimator may be random, so its measures need not repeat.
    models = [model for model in models if not model.tags.is_external]
    if not (measures and models):
        return probes
    batches = [draw_data(np.array(replicates)) for replicates in _PROBE_REPLICATES]
    max_abs_y = float(np.abs(to_host(batches[0].y)).max())
    first, second = (_compute_on_host(measures, models, data, ctx) for data in batches)
    for measure, values, other_values in zip(measures, first, second, strict=True):
        all_values = np.nan_to_num(np.append(values, other_values), posinf=0, neginf=0)
        tolerance = _RELATIVE_TOLERANCE * np.abs(all_values).max() + _ROUNDING_OF_Y * max_abs_y
        with np.errstate(invalid="ignore"):  # The study reports values that are not finite.
            depends_on_batch = np.any(np.abs(values[0] - other_values[0]) > tolerance)
        if depends_on_batch:
            raise ValueError(
                f"measures[{measure.name!r}] gives a replicate another value when the rest of its "
                "batch changes, but each value must depend on its own replicate alone. Do not "
                "reduce over the first axis, and draw no unseeded random numbers."
            )
        # Rounding is in proportion to y, so the size of y joins the values that set the tolerance.
        key = f"values that measures[{measure.name!r}] gives for the first fits and predictions"
        probes[key] = np.append(all_values, max_abs_y)
    return probes


def _compute_on_host(
    measures: Sequence[UserMeasure], models: Sequence[Model], data: Training, ctx: Context
) -> np.ndarray:
    """Return `(measures, replicates, the settings of all models)`."""
    values_by_model = []
    for model in models:
        fit = model.train(data, ctx)
        values = [measure.compute_values(model, data, fit, ctx) for measure in measures]
        values_by_model.append(to_host(ctx.xp.stack(values)))
    return np.concatenate(values_by_model, axis=2)
