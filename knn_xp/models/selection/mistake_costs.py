"""A model's `class_weight` as the cost of a mistake, so that tuning does not cancel the weights."""

from collections.abc import Iterable, Mapping
from typing import Any

from knn_xp.backend import Array, Context
from knn_xp.models.knn.class_weights import compute_class_factors, count_class_rows
from knn_xp.models.tags import is_tuned, unwrap_model
from knn_xp.models.training import Training

type ClassWeight = str | Mapping[Any, float]


def find_class_weight(models: Iterable[Any]) -> ClassWeight | None:
    """Find the `class_weight` on which all the weighted `models` agree.

    Return None if there is none, or if weights are themselves being compared.
    """
    class_weights = _collect_class_weights(models)
    if not class_weights or any(weight != class_weights[0] for weight in class_weights):
        return None
    return class_weights[0]


def compute_mistake_costs(data: Training, class_weight: ClassWeight | None, ctx: Context) -> Array:
    """Compute the cost `(batch | 1, classes)` of a mistake in each true class.

    Return None unless there is a `class_weight` under 0-1 loss: a user's cost matrix has priority.
    Balanced costs make the mean cost 1 − balanced accuracy.
    """
    if class_weight is None or data.loss.name != "zero_one":
        return None
    if isinstance(class_weight, Mapping):
        labels = set(data.classes.tolist())  # type: ignore[union-attr]
        known_weights = {label: class_weight[label] for label in labels & class_weight.keys()}
        return compute_class_factors(data, known_weights, ctx)
    xp = ctx.xp
    class_sizes = count_class_rows(data, ctx)
    class_count = xp.sum(xp.minimum(class_sizes, 1.0), axis=1, keepdims=True)
    return data.X.shape[1] / (class_count * xp.maximum(class_sizes, 1.0))


def _collect_class_weights(models: Iterable[Any]) -> list[ClassWeight | None]:
    """List the `class_weight` of each setting of those `models` that have any."""
    class_weights = []
    for model in models:
        setting_weights = _list_class_weights(model)
        if any(weight is not None for weight in setting_weights):
            class_weights += setting_weights
    return class_weights


def _list_class_weights(model: Any) -> list[ClassWeight | None]:
    """List the `class_weight` of each setting, or one for all of them."""
    model = unwrap_model(model)
    if is_tuned(model):
        return _collect_class_weights(model.models)
    if model.tags.is_external:
        return [_get_class_weight(estimator) for estimator in model.clone_estimators()]
    return [_get_class_weight(model)]


def _get_class_weight(estimator: Any) -> ClassWeight | None:
    """Get the `class_weight` of an estimator, or of the last step of a pipeline."""
    steps = getattr(estimator, "steps", None)
    if isinstance(steps, list) and steps:
        return _get_class_weight(steps[-1][1])
    class_weight = getattr(estimator, "class_weight", None)
    if isinstance(class_weight, str) and class_weight.startswith("balanced"):
        return "balanced"
    return class_weight if isinstance(class_weight, Mapping) else None
