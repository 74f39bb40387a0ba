"""How a caller reads what a fit's preprocessing did, through any fits that wrap it."""

from typing import Any, NamedTuple, Protocol, runtime_checkable


class ColumnSummary(NamedTuple):
    """What the default preprocessing did to one column of the training rows."""

    name: Any
    """Its name, or its index if the columns have no names."""
    kind: str
    """One of "number", "boolean", "time" and "category"."""
    missing_count: int
    """The number of missing values."""
    fill_value: float | None = None
    """The median, which replaces a missing value; in days for times. None for categories."""
    categories: tuple[str | None, ...] = ()
    """The labels with an indicator of their own. None among them is the missing value."""
    pooled_count: int = 0
    """The number of rare categories that share one more indicator."""
    ignored_reason: str | None = None
    """None if the column is used, or else "no values", "constant" or "no frequent category"."""


@runtime_checkable
class PreprocessingFit(Protocol):
    def summarise_columns(self) -> tuple[ColumnSummary, ...] | None:
        """Describe each column of a fit to one training set, or return None if none is known."""


def find_column_summaries(fit: Any) -> tuple[ColumnSummary, ...] | None:
    """Return the summaries of `fit`, or None unless it used the default preprocessing."""
    return fit.summarise_columns() if isinstance(fit, PreprocessingFit) else None
