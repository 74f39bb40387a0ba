"""The types, beyond JSON's, that a saved fit may hold: as labels, column names or options.

This table is all that a file can construct. A file has only its keys, which never change.
"""

__lazy_modules__ = ["decimal", "fractions", "pandas", "scipy.sparse", "sklearn", "zoneinfo"]

import datetime
import decimal
import fractions
import inspect
import uuid
import zoneinfo
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from sklearn import model_selection

# These splitters hold nothing but their arguments, unlike an estimator.
_SPLITTER_NAMES = (
    "GroupKFold",
    "GroupShuffleSplit",
    "KFold",
    "LeaveOneGroupOut",
    "LeaveOneOut",
    "LeavePGroupsOut",
    "LeavePOut",
    "PredefinedSplit",
    "RepeatedKFold",
    "RepeatedStratifiedKFold",
    "ShuffleSplit",
    "StratifiedGroupKFold",
    "StratifiedKFold",
    "StratifiedShuffleSplit",
    "TimeSeriesSplit",
)


class ValueType(NamedTuple):
    """A conversion between a value and a tuple of simpler values."""

    get_fields: Callable[[Any], tuple[Any, ...]]
    create_value: Callable[..., Any]


def get_type_name(cls: type) -> str:
    """Return `PACKAGE.CLASS`, which survives a library's moving the class between its modules."""
    return f"{cls.__module__.partition('.')[0]}.{cls.__qualname__}"


def _get_text(value: Any) -> tuple[str]:
    return (str(value),)


def _get_datetime_fields(value: datetime.datetime) -> tuple[str, str | None]:
    """Return the time with its UTC offset, and the name of its time zone if it has one."""
    return value.isoformat(), getattr(value.tzinfo, "key", None)


def _create_datetime(text: str, zone_name: str | None) -> datetime.datetime:
    value = datetime.datetime.fromisoformat(text)
    return value if zone_name is None else value.astimezone(zoneinfo.ZoneInfo(zone_name))


def _create_timestamp(text: str, zone_name: str | None, unit: Any) -> Any:
    value = pd.Timestamp(text).as_unit(unit)
    return value if zone_name is None else value.tz_convert(zoneinfo.ZoneInfo(zone_name))


def _create_object_array(shape: tuple[int, ...], items: list[Any]) -> np.ndarray:
    return np.fromiter(items, object, len(items)).reshape(shape)


def _get_frame_fields(frame: Any) -> tuple[list[Any], ...]:
    columns = [column.to_numpy() for _, column in frame.items()]
    return columns, list(frame.index), list(frame.columns)


def _create_frame(columns: list[np.ndarray], row_labels: list[Any], names: list[Any]) -> Any:
    return pd.DataFrame(dict(enumerate(columns)), row_labels).set_axis(names, axis=1)


def _create_csr_array(
    data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, shape: tuple[int, int]
) -> Any:
    matrix = csr_array((data, indices, indptr), shape=shape)
    matrix.check_format()  # Kernels do not check bounds.
    return matrix


def _get_splitter_fields(splitter: Any) -> tuple[dict[str, Any]]:
    # A repeated splitter keeps the arguments of its inner splitter in `cvargs`.
    attributes = getattr(splitter, "cvargs", {}) | vars(splitter)
    return ({name: attributes[name] for name in inspect.signature(type(splitter)).parameters},)


def _create_splitter(class_name: str, arguments: dict[str, Any]) -> Any:
    return getattr(model_selection, class_name)(**arguments)


_CSR_TYPE = ValueType(attrgetter("data", "indices", "indptr", "shape"), _create_csr_array)

# The lambdas defer the imports of pandas and the other lazy modules.
VALUE_TYPES = {
    "builtins.bytes": ValueType(lambda value: (value.hex(),), bytes.fromhex),
    "builtins.float": ValueType(_get_text, float),  # JSON lacks NaN and the infinities.
    "builtins.frozenset": ValueType(tuple, lambda *items: frozenset(items)),
    "builtins.range": ValueType(attrgetter("start", "stop", "step"), range),
    "builtins.set": ValueType(tuple, lambda *items: set(items)),
    "builtins.slice": ValueType(attrgetter("start", "stop", "step"), slice),
    "builtins.tuple": ValueType(tuple, lambda *items: items),
    "datetime.date": ValueType(_get_text, datetime.date.fromisoformat),
    "datetime.datetime": ValueType(_get_datetime_fields, _create_datetime),
    "datetime.time": ValueType(_get_text, datetime.time.fromisoformat),
    "datetime.timedelta": ValueType(
        attrgetter("days", "seconds", "microseconds"), datetime.timedelta
    ),
    "decimal.Decimal": ValueType(_get_text, lambda text: decimal.Decimal(text)),
    "fractions.Fraction": ValueType(
        attrgetter("numerator", "denominator"), lambda *terms: fractions.Fraction(*terms)
    ),
    # Only arrays of objects: any other is a member of the archive.
    "numpy.ndarray": ValueType(lambda array: (array.shape, list(array.flat)), _create_object_array),
    "pandas.DataFrame": ValueType(_get_frame_fields, _create_frame),
    "pandas.Interval": ValueType(
        attrgetter("left", "right", "closed"), lambda *fields: pd.Interval(*fields)
    ),
    "pandas.NAType": ValueType(lambda _: (), lambda: pd.NA),
    "pandas.NaTType": ValueType(lambda _: (), lambda: pd.NaT),
    "pandas.Period": ValueType(
        attrgetter("ordinal", "freqstr"),
        lambda ordinal, frequency: pd.Period(ordinal=ordinal, freq=frequency),
    ),
    "pandas.Series": ValueType(
        lambda series: (series.to_numpy(), list(series.index)), lambda *fields: pd.Series(*fields)
    ),
    "pandas.Timedelta": ValueType(lambda value: (value.asm8,), lambda value: pd.Timedelta(value)),
    "pandas.Timestamp": ValueType(
        lambda value: (*_get_datetime_fields(value), value.unit), _create_timestamp
    ),
    "scipy.csr_array": _CSR_TYPE,
    "scipy.csr_matrix": _CSR_TYPE,
    "uuid.UUID": ValueType(_get_text, uuid.UUID),
    **{
        f"sklearn.{name}": ValueType(_get_splitter_fields, partial(_create_splitter, name))
        for name in _SPLITTER_NAMES
    },
}
