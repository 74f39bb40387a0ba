"""Training data as models see it: checked, on the device, with exactly one batch axis."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import as_batch, float64, gather, members, result_float, take_rows
from knn_xp.backend.inputs import as_targets, as_weights, batch_shape
from knn_xp.backend.pickles import State, Storable, copy_attributes
from knn_xp.models.labels import are_labels, encode
from knn_xp.models.losses import Loss


@dataclass(frozen=True)
class FeatureLayout(Storable):
    """Which column of the user's table each column of a preprocessed `Training.X` comes from."""

    column_names: tuple[Any, ...]
    """The names of the user's columns, or their indices if they have none."""
    source_indices: tuple[int, ...]
    """For each encoded column, an index into `column_names`. An ignored column does not occur."""
    encoded_names: tuple[Any, ...]
    """For each encoded column: the name of its source, or "name=category"."""
    is_indicator: tuple[bool, ...]
    """For each encoded column: True if it holds 0 or 1, and False if it is standardised."""

    _pickle_kind = "FeatureLayout"

    def _get_state(self) -> State:
        return {
            "column_names": self.column_names,
            "source_indices": self.source_indices,
            "encoded_names": self.encoded_names,
            "is_indicator": self.is_indicator,
        }

    def _set_state(self, state: State) -> None:
        FeatureLayout.__init__(self, **{name: tuple(values) for name, values in state.items()})


@dataclass(frozen=True)
class Training(Storable):
    """A batch of training sets. Any array may have a batch of 1, which all members share."""

    X: Array
    """`(batch, n, p)`, finite, of any real type."""
    y: Array
    """`(batch, n, targets)` float64, or `(batch, n, 1)` class indices."""
    loss: Loss = field(default_factory=lambda: Loss("squared"))
    classes: np.ndarray | None = None
    """The sorted labels, if the loss classifies."""
    weights: Array = None
    """`(batch, n)` sample weights, or None."""
    variances: Array | float | None = None
    """The noise variance, one number or `(batch, n)`. If set, fits give `Estimate.variance`."""
    size: float | None = None
    """The largest absolute value in `X`, if known."""
    in_range: bool = False
    """Whether `X` and the queries are known to be far from overflow and underflow."""
    seeds: np.ndarray | None = None
    """A seed for each member, for external estimators."""
    narrow: bool = False
    """Whether the user gave float32, and so expects it back."""
    numbers: Array = None
    """`(1, n, 1)`: each row's index in the original data, for external estimators."""
    groups: Array = None
    """`(batch, n)`: group labels. A model that holds out rows must hold out whole groups."""
    asks: str = ""
    """Is "ranks" or "probabilities" if external classifiers must give `Estimate.scores`."""
    layout: FeatureLayout | None = None
    """The origin of each column of `X`, for all members; None if they are the user's own."""

    _pickle_kind = "TrainingData"

    @property
    def batch(self) -> int:
        return max([x.shape[0] for x in (self.X, self.y, self.weights) if x is not None])

    @property
    def width(self) -> int:
        """The number of targets, or of classes."""
        return self.y.shape[-1] if self.classes is None else len(self.classes)

    def targets(self, ctx: Context) -> Array:
        """Return the values to average, float64 `(batch, n, width)`: `y`, or class indicators."""
        return self.y if self.classes is None else float64(self.y == ctx.arange(self.width))

    def row_variances(self, ctx: Context) -> Array:
        """Return `variances` as `(batch | 1, n)`, or None."""
        if isinstance(self.variances, float):
            return ctx.zeros((1, self.X.shape[1])) + self.variances
        return self.variances

    def members(self, batch_slice: slice) -> Self:
        """Return a slice of the batch."""
        arrays = self._get_arrays("seeds")
        return self.replace_fields(**{name: members(array, batch_slice) for name, array in arrays})

    def taken(self, member_indices: np.ndarray, ctx: Context) -> Self:
        """Return the members at `member_indices`. Shared arrays stay shared."""
        device_indices = ctx.asarray(member_indices)
        arrays = {
            name: take_rows(array, device_indices)
            for name, array in self._get_arrays()
            if array.shape[0] > 1
        }
        seeds = self.seeds
        if seeds is not None and len(seeds) != 1:
            seeds = take_rows(seeds, member_indices)
        return self.replace_fields(seeds=seeds, **arrays)

    def rows(self, indices: Array) -> Self:
        """Return the rows at `indices` `(batch | 1, count)`."""
        arrays = {name: gather(array, indices) for name, array in self._get_arrays()}
        return self.replace_fields(size=None, **arrays)

    def on(self, ctx: Context) -> Self:
        """Return the same data on the device of `ctx`."""
        return self.replace_fields(
            **{name: ctx.asarray(array) for name, array in self._get_arrays()}
        )

    def replace_fields(self, **fields: Any) -> Self:
        """Return what `dataclasses.replace` would, at a fraction of its cost to a small call."""
        duplicate = copy_attributes(self)
        vars(duplicate).update(fields)
        return duplicate

    def _get_arrays(self, *extra_names: str) -> list[tuple[str, Array]]:
        """Return the name and value of each per-row field that holds an array."""
        names = ("X", "y", "weights", "variances", "numbers", "groups", *extra_names)
        fields = [(name, getattr(self, name)) for name in names]
        return [(name, value) for name, value in fields if hasattr(value, "shape")]

    def _get_state(self) -> State:
        return {
            "X": self.X,
            "y": self.y,
            "loss": self.loss,
            "classes": self.classes,
            "weights": self.weights,
            "variances": self.variances,
            "max_magnitude": self.size,
            "is_in_range": self.in_range,
            "seeds": self.seeds,
            "is_float32": self.narrow,
            "row_indices": self.numbers,
            "groups": self.groups,
            "score_kind": self.asks,
            "layout": self.layout,
        }

    def _set_state(self, state: State) -> None:
        Training.__init__(
            self,
            X=state["X"],
            y=state["y"],
            loss=state["loss"],
            classes=state["classes"],
            weights=state["weights"],
            variances=state["variances"],
            size=state["max_magnitude"],
            in_range=state["is_in_range"],
            seeds=state["seeds"],
            narrow=state["is_float32"],
            numbers=state["row_indices"],
            groups=state["groups"],
            asks=state["score_kind"],
            layout=state.get("layout"),
        )


def checked_training(
    X: Array, size: float, y: Any, loss: Any, sample_weight: Any, ctx: Context
) -> tuple[Training, tuple[int, ...]]:
    """Validate `y`, `loss` and `sample_weight` against `X`, whose largest magnitude is `size`.

    Returns the training data, and the leading axes that its batch axis replaces.
    """
    if y is None:
        raise ValueError("This requires y to be passed, but the target y is None.")
    loss = Loss.checked(loss, labelled=loss is None and are_labels(y))
    classes = None
    if loss.classifies:
        classes, y = encode(y, ctx)
    targets, has_target_axis = as_targets(y, X, ctx)
    is_float32 = result_float(X, X if loss.classifies else targets) == ctx.xp.float32
    if classes is None:
        targets = float64(targets)
    elif has_target_axis:
        raise ValueError(f"y has shape {targets.shape}; to classify, give one label for each row.")
    else:
        loss.check_classes(len(classes))

    arrays = {"X": X, "y": targets}
    if sample_weight is not None:
        arrays["sample_weight"] = as_weights(sample_weight, X, ctx)[..., None]
    leading_shape = batch_shape(**arrays)
    batched = {name: as_batch(array, leading_shape) for name, array in arrays.items()}
    data = Training(
        X=batched["X"],
        y=batched["y"],
        loss=loss,
        classes=classes,
        weights=None if sample_weight is None else batched["sample_weight"][..., 0],
        size=size,
        narrow=is_float32,
    )
    return data, leading_shape
