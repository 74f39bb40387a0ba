"""A user's table as the `X` of a model that `takes_tables`, in a fit and then in its queries."""

__lazy_modules__ = ["pandas"]

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from knn_xp.backend import Context
from knn_xp.backend.inputs import Columns, check_not_masked, column_names
from knn_xp.backend.libraries import admitted
from knn_xp.backend.pickles import State, Storable
from knn_xp.backend.sparse import is_sparse
from knn_xp.backend.table_columns import is_numeric_array
from knn_xp.backend.table_schema import TableSchema, convert_table, find_column_indices
from knn_xp.models.input_tables import InputTables, as_table, get_table_shape, take_table_rows
from knn_xp.models.tags import ModelTags


@dataclass(frozen=True, eq=False)
class TableReader(Storable):
    """Converts queries as the training table was converted. It has exactly one of its fields."""

    schema: TableSchema | None = None
    """If set, rows become this schema's matrix."""
    table: Any = None
    """If set, rows become indices: into this copy of the training table, then into the queries."""

    _pickle_kind = "TableReader"

    @property
    def columns(self) -> Columns:
        return column_names(self.table) if self.schema is None else self.schema.names

    @property
    def model_inputs(self) -> dict[str, Any]:
        """The arguments of `Model.bind_inputs`."""
        if self.schema is None:
            return {"columns": self.columns, "tables": InputTables(self.table, None)}
        return {"columns": self.columns, "schema": self.schema}

    def convert_queries(self, queries: Any, ctx: Context) -> tuple[Any, Context]:
        """Return `queries` as numbers, and the context in which to predict them."""
        queries = admitted(queries)
        if self.schema is None:
            queries = match_table(queries, self.table, "queries")
            n = get_table_shape(self.table)[0]
            indices = n + np.arange(get_table_shape(queries)[0])
            return indices[:, None], replace(ctx, query_table=queries)
        if self.schema.keeps_numbers and is_numeric_array(queries):
            return queries, ctx  # They may be a batch, or on a device.
        return self.schema.convert_rows(queries, "queries"), ctx

    def _get_state(self) -> State:
        return {"schema": self.schema, "table": self.table}

    def _set_state(self, state: State) -> None:
        TableReader.__init__(self, schema=state["schema"], table=state["table"])


def read_training_table(X: Any, tags: ModelTags) -> tuple[Any, TableReader | None]:
    """Return `X` as numbers, with its reader; or unchanged, with None, if it needs no reader."""
    if not tags.takes_tables or (is_numeric_array(X) and not is_sparse(X)):
        return X, None
    if not tags.needs_tables:
        schema, matrix = convert_table(X)
        return matrix, TableReader(schema=schema)
    check_not_masked(X, "X")
    table = as_table(X)
    indices = np.arange(get_table_shape(table)[0])
    return indices[:, None], TableReader(table=take_table_rows(table, indices))


def match_table(table: Any, training_table: Any, name: str) -> Any:
    """Return `table` with the columns of `training_table`, and in its library, if it is a frame."""
    expected_names = column_names(training_table)
    if expected_names is None:
        return as_table(table)
    if column_names(table) is None:
        table = pd.DataFrame(table)
        names = None if isinstance(table.columns, pd.RangeIndex) else column_names(table)
    else:
        names = column_names(table)
    indices = find_column_indices(names, table.shape[1], expected_names, len(expected_names), name)

    library = type(training_table).__module__.partition(".")[0]
    if type(table) is type(training_table) and library != "pandas":
        return table.select(list(expected_names))
    frame = table if hasattr(table, "iloc") else table.to_pandas()
    frame = frame.iloc[:, indices].set_axis(list(expected_names), axis=1)
    if library == "polars":
        return importlib.import_module(library).from_pandas(frame)
    if library == "pyarrow":
        return type(training_table).from_pandas(frame, preserve_index=False)
    return frame


@contextmanager
def suggest_preprocessing(table: Any, models: list[Any]) -> Iterator[None]:
    """If `table` is refused for values that `Preprocessed` takes, add that remedy to the error."""
    try:
        yield
    except ValueError as error:
        bare_models = [
            model
            for model in models
            if model.tags.has_feature_columns and not model.tags.takes_tables
        ]
        if not bare_models or not _needs_preprocessing(table):
            raise
        raise ValueError(
            f"{error} Or wrap {bare_models[0].label} in knn_xp.Preprocessed(model), which fills "
            "missing values, and encodes categories and times."
        ) from None


def _needs_preprocessing(table: Any) -> bool:
    if is_sparse(table):
        return False
    try:
        schema, matrix = convert_table(table)
    except (TypeError, ValueError):
        return False
    return not schema.keeps_numbers or bool(np.isnan(matrix).any())
