"""The `class_weight` option, converted to row weights."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import float64, gather
from knn_xp.backend.copies import totals
from knn_xp.models.training import Training

type ClassWeight = str | Mapping[object, float] | None

# Up to this many classes, one pass for each costs a device less than a transfer to the host.
_MAX_DEVICE_COUNTED_CLASSES = 8


def apply_class_weights(data: Training, class_weight: ClassWeight, ctx: Context) -> Training:
    """Return `data` with each row's class weight multiplied into its row weight."""
    factors = compute_class_factors(data, class_weight, ctx)
    if factors is None:
        return data
    weights = gather(factors, data.y[..., 0])
    return replace(data, weights=weights if data.weights is None else weights * data.weights)


def compute_class_factors(data: Training, class_weight: ClassWeight, ctx: Context) -> Array:
    """Return the weight `(batch | 1, classes)` of each class's rows, or None."""
    if class_weight is None or data.classes is None:
        return None
    if not isinstance(class_weight, Mapping):  # "balanced"
        return 1 / ctx.xp.maximum(count_class_rows(data, ctx), 1.0)
    labels = data.classes.tolist()
    known_labels = set(labels)
    unknown_labels = [label for label in class_weight if label not in known_labels]
    if unknown_labels:
        raise ValueError(f"class_weight names {unknown_labels}, but the classes are {labels}.")
    return ctx.asarray([[class_weight.get(label, 1) for label in labels]], ctx.xp.float64)


def compute_held_out_gains(data: Training, ctx: Context) -> Array:
    """Return the factor `(1, classes)` by which a balanced class's weight grows without a row."""
    class_sizes = count_class_rows(data, ctx)
    return class_sizes / ctx.xp.maximum(class_sizes - 1, 1.0)


def count_class_rows(data: Training, ctx: Context) -> Array:
    """Return the number of rows in each class, `(batch, classes)`."""
    xp = ctx.xp
    labels = data.y[..., 0]
    if xp is np or data.width > _MAX_DEVICE_COUNTED_CLASSES:
        return ctx.asarray(totals(to_host(labels), np.ones(1), data.width))
    counts = [xp.count_nonzero(labels == label, axis=1) for label in range(data.width)]
    return float64(xp.stack(counts, axis=1))
