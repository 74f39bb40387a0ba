"""The fit of a `Preprocessed` model: what each training set taught, and the inner model's fit."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import take_rows
from knn_xp.backend.pickles import State, Storable
from knn_xp.backend.sparse import stored_like
from knn_xp.backend.table_schema import TableSchema
from knn_xp.models.column_summary import ColumnSummary
from knn_xp.models.fitted_coefficients import NamedCoefficients, get_coefficient_terms
from knn_xp.models.fixed_basis import CoefficientFit, list_basis_terms
from knn_xp.models.learned_weights import FeatureWeights, find_feature_weights
from knn_xp.models.preprocessing.coefficients import convert_coefficients
from knn_xp.models.preprocessing.encoder import Encoder, fit_encoders
from knn_xp.models.preprocessing.summary import summarise_columns
from knn_xp.models.preprocessing.transformers import FittedTransformer
from knn_xp.models.protocol import Estimate, Fit
from knn_xp.models.training import Training


class _Group(NamedTuple):
    """Members of the batch whose encoded rows have the same columns, and so share one fit."""

    members: Array
    """`(count,)`: their indices in the batch, or None if they are all of it."""
    encoder: Encoder | FittedTransformer
    fit: Fit


class PreprocessedFit(Storable, Fit):
    """Each member is encoded by what its own rows gave, and by nothing from the other members."""

    _pickle_kind = "PreprocessedFit"
    model: Any
    """The `Preprocessed`, which imports this module."""
    data: Training
    _groups: list[_Group]

    def __init__(self, model: Any, data: Training, ctx: Context) -> None:
        super().__init__(model, data)
        if model.transformer is None:
            self._groups = list(self._train_with_encoders(ctx))
        else:
            self._groups = list(self._train_with_transformers(ctx))

    def estimate(self, queries: Array, ctx: Context) -> Estimate:
        return self._map_groups(lambda group, rows: group.fit.estimate(rows, ctx), queries, ctx)

    def estimate_selected(self, queries: Array, setting_indices: Array, ctx: Context) -> Estimate:
        def estimate_group(group: _Group, rows: Array) -> Estimate:
            return group.fit.estimate_selected(rows, _take_members(setting_indices, group), ctx)

        return self._map_groups(estimate_group, queries, ctx)

    def effective_parameters(self, ctx: Context) -> np.ndarray:
        return self._groups[0].fit.effective_parameters(ctx)

    def compute_coefficients(self, ctx: Context) -> Array:
        """Return `(batch, settings, terms, outputs)`. The model must have a fixed basis."""
        parts = [
            ctx.asarray(self._convert_coefficients(group, ctx).values) for group in self._groups
        ]
        return self._concatenate_members(ctx, *parts)

    def compute_named_coefficients(self, ctx: Context) -> NamedCoefficients | None:
        group = self._groups[0]
        if list_basis_terms(group.fit.model, len(group.encoder.layout.source_indices)) is None:
            return None
        return self._convert_coefficients(group, ctx)

    def get_feature_weights(self) -> FeatureWeights | None:
        return find_feature_weights(self._groups[0].fit)

    def summarise_columns(self) -> tuple[ColumnSummary, ...] | None:
        encoder = self._groups[0].encoder
        if not isinstance(encoder, Encoder):
            return None
        X = self._read_values(to_host(self.data.X), Context.of())
        return summarise_columns(encoder, self._get_schema(), X[0])

    def _train_with_encoders(self, ctx: Context) -> Iterator[_Group]:
        X = self._read_values(self.data.X, ctx)
        encoders = fit_encoders(X, self._get_schema(), ctx, scale=self.model.scale)
        for member_indices, encoder in encoders:
            data = replace(self.data, X=X)
            members = None
            if len(encoders) > 1:
                data = data.taken(member_indices, ctx)
                members = ctx.asarray(member_indices)
            data = replace(data, X=encoder.encode_rows(data.X, ctx))
            yield _Group(members, encoder, self._train_inner_model(data, encoder, ctx))

    def _train_with_transformers(self, ctx: Context) -> Iterator[_Group]:
        """A transformer may use y, so members that share their rows cannot share it."""
        batch = self.data.batch
        for member in range(batch):
            data = self.data.members(slice(member, member + 1))
            transformer = FittedTransformer(self.model)
            data = replace(data, X=transformer.fit_rows(data, ctx), in_range=False)
            members = None if batch == 1 else ctx.arange(member, member + 1)
            yield _Group(members, transformer, self._train_inner_model(data, transformer, ctx))

    def _train_inner_model(
        self, data: Training, encoder: Encoder | FittedTransformer, ctx: Context
    ) -> Fit:
        model = self.model.model
        layout = encoder.layout
        # Another library's estimator gets an array, since some refuse "=" or "<" in a name.
        if self.model.columns is not None and not model.tags.is_external:
            model = model.bind_inputs(columns=layout.encoded_names)
        _, n, p = data.X.shape
        model.check(n, p, data.loss)
        return model.train(replace(data, size=None, layout=layout), ctx)

    def _map_groups(
        self, estimate_group: Callable[[_Group, Array], Estimate], queries: Array, ctx: Context
    ) -> Estimate:
        """Call `estimate_group` on each group's encoded `queries`, and join the members."""
        if self.model.transformer is None:
            queries = self._read_values(queries, ctx)
        estimates = []
        for group in self._groups:
            rows = group.encoder.encode_rows(_take_members(queries, group), ctx)
            estimates.append(estimate_group(group, stored_like(rows, group.fit.data.X)))
        first, *others = estimates
        return first.combine(partial(self._concatenate_members, ctx), *others)

    def _concatenate_members(self, ctx: Context, *arrays: Array) -> Array:
        """Join an array `(members | 1, ...)` for each group into one that is in batch order."""
        if len(arrays) == 1:
            return arrays[0]
        xp = ctx.xp
        full_arrays = [
            xp.broadcast_to(array, (group.members.shape[0], *array.shape[1:]))
            for array, group in zip(arrays, self._groups, strict=True)
        ]
        order = xp.argsort(xp.concat([group.members for group in self._groups]))
        return take_rows(xp.concat(full_arrays), order)

    def _convert_coefficients(self, group: _Group, ctx: Context) -> NamedCoefficients:
        """A transformer cannot be undone, so its outputs remain the features."""
        layout = group.encoder.layout
        terms = get_coefficient_terms(group.fit.model, len(layout.source_indices))
        values = to_host(cast(CoefficientFit, group.fit).compute_coefficients(ctx))
        if not isinstance(group.encoder, Encoder):
            return NamedCoefficients(values, terms, layout.encoded_names)
        origins = self._get_schema().origins
        return convert_coefficients(values, terms, group.encoder, origins)

    def _read_values(self, rows: Array, ctx: Context) -> Array:
        """Return `rows` `(batch, m, p)` as the schema's matrix, if they are indices into tables."""
        tables = self.model.tables
        if tables is None:
            return rows
        features = tables.take_features(to_host(rows).ravel(), ctx.query_table)
        values = self.model.schema.convert_rows(features, "queries")
        return ctx.asarray(values.reshape(*rows.shape[:2], -1))

    def _get_schema(self) -> TableSchema:
        p = self.data.X.shape[2]
        return self.model.schema or TableSchema.from_numbers(self.model.columns, p)

    def _get_state(self) -> State:
        groups = [group._asdict() for group in self._groups]
        return {"model": self.model, "data": self.data, "groups": groups}

    def _set_state(self, state: State) -> None:
        self.model = state["model"]
        self.data = state["data"]
        self._groups = [_Group(**group) for group in state["groups"]]


def _take_members(array: Array, group: _Group) -> Array:
    """Return the part of `array` `(batch | 1, ...)` that belongs to `group`."""
    if group.members is None or array.shape[0] == 1:
        return array
    return take_rows(array, group.members)
