"""A user's scikit-learn transformer in place of the default preprocessing. It runs on the host."""

__lazy_modules__ = ["pandas", "sklearn", "sklearn.base"]

from typing import Any

import numpy as np
import pandas as pd
import sklearn
from sklearn.base import clone

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.global_random import RandomStream
from knn_xp.backend.inputs import check_finite, measured_rows
from knn_xp.backend.pickles import State, Storable
from knn_xp.backend.sparse import SparseArray, is_sparse
from knn_xp.models.estimator_conventions import set_default_seeds
from knn_xp.models.training import FeatureLayout, Training

_OUTPUT_NAME = "The transformer's output"
# Sparse output with no more columns is made dense, which every option of every model takes.
_MAX_DENSIFIED_WIDTH = 256


class FittedTransformer(Storable):
    """A clone of the transformer of a `Preprocessed` model, fitted to one training set."""

    _pickle_kind = "FittedTransformer"

    model: Any
    layout: FeatureLayout
    """Each output is a column of its own, since a transformer may mix its inputs."""
    transformer: Any
    _random_stream: RandomStream

    def __init__(self, model: Any) -> None:
        self.model = model

    def fit_rows(self, data: Training, ctx: Context) -> Array:
        """Fit to the one member of `data`, and return its rows as `(1, n, outputs)`.

        They come from `fit_transform`, in which `TargetEncoder` holds out each row's own target.
        """
        seed = 0 if data.seeds is None else int(data.seeds[0])
        self._random_stream = RandomStream(seed)
        X = to_host(data.X)[0]
        y = to_host(data.y)[0]
        if data.classes is not None:
            y = data.classes[y]
        if y.shape[1] == 1:
            y = y[:, 0]

        def fit_clone(_: int) -> Any:
            transformer = set_default_seeds(clone(self.model.transformer, safe=False), seed)
            self.transformer = transformer
            features = self._copy_features(X, ctx)
            if hasattr(transformer, "fit_transform"):
                return transformer.fit_transform(features, y.copy())
            transformer.fit(features, y.copy())
            return transformer.transform(self._copy_features(X, ctx))

        with sklearn.config_context(**self.model.sklearn_config):
            guard = self.model.random_guards["fit"]
            (output,) = guard.map_calls(fit_clone, 1, lambda _: self._random_stream)
        rows = self._convert_output(output, len(X), ctx)
        self.layout = self._build_layout(output, rows.shape[1])
        return rows[None, ...]

    def encode_rows(self, rows: Array, ctx: Context) -> Array:
        """Transform `rows` `(batch, m, p)` to `(batch, m, outputs)`."""
        batch, m, p = rows.shape
        X = to_host(rows).reshape(batch * m, p)

        def transform(_: int) -> Any:
            return self.transformer.transform(self._copy_features(X, ctx))

        with sklearn.config_context(**self.model.sklearn_config):
            guard = self.model.random_guards["transform"]
            (output,) = guard.map_calls(transform, 1, lambda _: self._random_stream)
        encoded = self._convert_output(output, len(X), ctx)
        return ctx.xp.reshape(encoded, (batch, m, len(self.layout.source_indices)))

    def _copy_features(self, X: np.ndarray, ctx: Context) -> Any:
        """Return the rows as the user gave them, in a copy that the transformer may modify."""
        if self.model.tables is not None:
            return self.model.tables.take_features(X[:, 0], ctx.query_table)
        if self.model.columns is None:
            return X.copy()
        return pd.DataFrame(X, columns=list(self.model.columns), copy=True)

    def _convert_output(self, output: Any, row_count: int, ctx: Context) -> Array:
        """Check the transformer's output, and return `(row_count, outputs)` for the inner model."""
        tags = self.model.model.tags
        if is_sparse(output):
            width = output.shape[-1]
            if not (tags.takes_sparse and ctx.xp is np and width > _MAX_DENSIFIED_WIDTH):
                ctx.require_room(
                    8 * row_count * width,
                    f"{_OUTPUT_NAME}, of shape {output.shape}, as dense rows",
                    "reduce its columns, for example with TruncatedSVD",
                )
                output = output.toarray()
        rows, _ = measured_rows(output, _OUTPUT_NAME, ctx, check=False, sparse=True)
        if rows.shape[:-1] != (row_count,):
            raise ValueError(
                f"{_OUTPUT_NAME} has shape {rows.shape} for {row_count} rows; it must have one "
                "row for each."
            )
        check_finite(rows, _OUTPUT_NAME, ctx, allow_nan=tags.takes_nan or tags.is_external)
        return rows if isinstance(rows, SparseArray) else ctx.xp.astype(rows, ctx.xp.float64)

    def _build_layout(self, output: Any, width: int) -> FeatureLayout:
        try:
            names = tuple(np.asarray(self.transformer.get_feature_names_out()).tolist())
        except AttributeError:
            names = tuple(getattr(output, "columns", ()))
        if len(names) != width:
            names = tuple(range(width))
        return FeatureLayout(
            column_names=names,
            source_indices=tuple(range(width)),
            encoded_names=names,
            is_indicator=(False,) * width,
        )

    def _get_state(self) -> State:
        return {
            "model": self.model,
            "layout": self.layout,
            "transformer": self.transformer,
            "random_stream": self._random_stream,
        }

    def _set_state(self, state: State) -> None:
        self.model = state["model"]
        self.layout = state["layout"]
        self.transformer = state["transformer"]
        self._random_stream = state["random_stream"]
