"""The handling of `y` that the k-nearest and the radius estimators share."""

from dataclasses import replace
from typing import Any

import numpy as np

from knn_xp.backend import Array, Context, namespace
from knn_xp.backend.arrays import is_device_array, result_float
from knn_xp.backend.inputs import as_numbers, private_copy
from knn_xp.estimators.base import Classifier, Regressor
from knn_xp.models.labels import decode
from knn_xp.models.training import Training, checked_training


class NeighborsRegressor(Regressor):
    def _create_outputs(
        self, X: Array, max_abs: float, y: Any, weights: Any, ctx: Context
    ) -> list[Training]:
        data, _ = checked_training(X, max_abs, y, "squared", weights, ctx)
        self._target_shape = y.shape[1:]
        first_row = y[:1, ...] if is_device_array(y) else y[:1]
        self._has_float32_targets = result_float(as_numbers(first_row, "y", ctx)) == ctx.xp.float32
        return [replace(data, y=private_copy(data.y, ctx))]

    def _format_predictions(self, values: Array, ctx: Context) -> Array:
        """Return `values` `(m, targets)` with the axes and the precision that `y` had."""
        xp = ctx.xp
        dtype = xp.float32 if self._has_float32_targets else xp.float64
        with ctx.active():
            return xp.astype(xp.reshape(values, (-1, *self._target_shape)), dtype, copy=False)


class NeighborsClassifier(Classifier):
    def _create_outputs(
        self, X: Array, max_abs: float, y: Any, weights: Any, ctx: Context
    ) -> list[Training]:
        y = y if is_device_array(y) else np.asarray(y)
        columns = [y] if y.ndim == 1 else [y[:, j] for j in range(y.shape[1])]
        outputs = [
            checked_training(X, max_abs, labels, "zero_one", weights, ctx)[0] for labels in columns
        ]
        classes = [data.classes for data in outputs]
        self.outputs_2d_ = len(outputs) > 1
        self.classes_: Any = classes if self.outputs_2d_ else classes[0]
        return outputs

    def _get_classes_by_output(self) -> list[np.ndarray]:
        return self.classes_ if self.outputs_2d_ else [self.classes_]

    def _format_predictions(
        self, codes: list[Array], classes: list[np.ndarray], ctx: Context
    ) -> Array:
        """Return each output's `classes` at the indices `codes`, with the axes that `y` had."""
        with ctx.active():
            labels = [
                decode(output_classes, output_codes, ctx)
                for output_classes, output_codes in zip(classes, codes, strict=True)
            ]
            return namespace(labels[0]).stack(labels, axis=1) if self.outputs_2d_ else labels[0]
