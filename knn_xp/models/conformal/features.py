"""Rows as calibration reads them: on the host, whatever form the model takes them in."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.pickles import State, Storable
from knn_xp.backend.sparse import is_sparse, row_size
from knn_xp.backend.table_schema import TableSchema, convert_table
from knn_xp.backend.tiles import tiles
from knn_xp.models.query_hashes import hash_queries
from knn_xp.models.validation.validator import find_input_tables

_HASHED_VALUES_PER_TILE = 2**16


@dataclass(frozen=True)
class Features:
    """m rows of one member of a batch."""

    rows: Array
    """`(1, m, p)`, dense or sparse. Categories are codes, and NaN is a missing value."""
    is_pairwise: bool = False
    """Whether the columns are distances to the training rows, and so not features."""

    @property
    def column_count(self) -> int:
        return 0 if self.is_pairwise else self.rows.shape[2]

    def take_columns(self, columns: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
        """Return these `columns` of the rows at `row_indices`, dense and in float64."""
        if len(columns) == 0:
            return np.empty((len(row_indices), 0))
        if is_sparse(self.rows):
            return self.rows.matrix()[row_indices][:, columns].toarray().astype(float)
        return self.rows[0][np.ix_(row_indices, columns)].astype(float, copy=False)

    def list_frequent_columns(self, max_count: int) -> np.ndarray:
        """List every column of dense rows, or the `max_count` of sparse ones with most nonzeros."""
        if self.is_pairwise or not is_sparse(self.rows):
            return np.arange(self.column_count)
        matrix = self.rows.matrix()
        counts = np.bincount(matrix.indices[matrix.data != 0], minlength=self.column_count)
        return np.sort(np.argsort(-counts, kind="stable")[:max_count])

    def draw_uniforms(self) -> np.ndarray:
        """Return a pseudo-random number in [0, 1) for each row, from its values alone."""
        hashes = np.empty(self.rows.shape[1], np.uint64)
        for tile in tiles(len(hashes), _HASHED_VALUES_PER_TILE // row_size(self.rows)):
            hashes[tile] = hash_queries(self.rows[:, tile, :], is_pairwise=self.is_pairwise)[0]
        return (hashes >> np.uint64(11)) * 2.0**-53


@dataclass(frozen=True)
class FeatureReader(Storable):
    """Converts a model's training rows and queries to `Features`."""

    schema: TableSchema | None = None
    """Set if the model takes indices into a table, which this schema then converts."""

    _pickle_kind = "FeatureReader"

    @classmethod
    def from_model(cls, model: Any) -> Self:
        tables = find_input_tables(model)
        if tables is None:
            return cls()
        try:
            return cls(convert_table(tables.X)[0])
        except (TypeError, ValueError):  # Only the user's transformer can read this table.
            return cls()

    def read_rows(self, model: Any, rows: Array, ctx: Context) -> Features:
        """Read `rows` `(1, m, p)`, which are in the form that `model` takes."""
        tables = find_input_tables(model)
        if tables is None:
            host_rows = rows if is_sparse(rows) else to_host(rows)
            return Features(host_rows, is_pairwise=not model.tags.has_feature_columns)
        if self.schema is None:
            return Features(np.zeros(rows.shape))
        table = tables.take_features(to_host(rows).ravel(), ctx.query_table)
        return Features(self.schema.convert_rows(table, "queries")[None])

    def _get_state(self) -> State:
        return {"schema": self.schema}

    def _set_state(self, state: State) -> None:
        FeatureReader.__init__(self, state["schema"])
