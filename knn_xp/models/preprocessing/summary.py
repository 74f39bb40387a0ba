"""What the default preprocessing did to each column of one training set."""

import numpy as np

from knn_xp.backend import to_host
from knn_xp.backend.table_schema import TableSchema
from knn_xp.models.column_summary import ColumnSummary
from knn_xp.models.preprocessing.categories import POOLED
from knn_xp.models.preprocessing.encoder import Encoder, list_category_labels


def summarise_columns(
    encoder: Encoder, schema: TableSchema, X: np.ndarray
) -> tuple[ColumnSummary, ...]:
    """Describe each column of `X` `(n, p)`, to which `encoder` was fitted."""
    medians = to_host(encoder.statistics.fill_values)[0, 0]
    fill_values = dict(zip(encoder.number_columns.tolist(), medians.tolist(), strict=True))
    summaries = []
    for index, name in enumerate(encoder.layout.column_names):
        kind = schema.kinds[index]
        labels = schema.labels[index]
        summary = ColumnSummary(
            name=name,
            kind="number" if kind == "empty" else kind,
            missing_count=int(np.count_nonzero(np.isnan(X[:, index]))),
        )
        if index in fill_values:
            summary = summary._replace(fill_value=fill_values[index] + schema.origins[index])
        elif labels is not None and index in encoder.assignments:
            assignment = encoder.assignments[index]
            summary = summary._replace(
                categories=tuple(list_category_labels(labels, assignment)),
                pooled_count=int(np.count_nonzero(assignment == POOLED)),
            )
        elif summary.missing_count == len(X):
            summary = summary._replace(ignored_reason="no values")
        elif labels is not None and len(np.unique(X[:, index])) > 1:
            summary = summary._replace(ignored_reason="no frequent category")
        else:
            summary = summary._replace(ignored_reason="constant")
        summaries.append(summary)
    return tuple(summaries)
