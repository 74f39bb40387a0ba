"""A column means the same in every dtype and frame library."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import knn_xp as kx

Y = np.array([1.0, 4.0, 2.0, 8.0, 5.0, 7.0])
NUMBERS = [3, 1, None, 7, 1, 12]
FLAGS = [True, False, None, False, True, False]
LABELS = ["3", "1", None, "7", "1", "12"]
MODEL = kx.Preprocessed(kx.Ridge(1))


def map_numbers(function):
    return [None if number is None else function(number) for number in NUMBERS]


def make_frame(values, dtype=None):
    return pd.DataFrame({"x": pd.Series(values, dtype=dtype)})


def make_polars_frame(values, dtype=None):
    return pl.DataFrame({"x": pl.Series(values, dtype=dtype)})


DATES = map_numbers(lambda day: datetime.date(2024, 1, day))
INSTANTS = map_numbers(lambda day: datetime.datetime(2024, 1, day))
DURATIONS = map_numbers(datetime.timedelta)
TIMES = map_numbers(datetime.time)
DICTIONARY = pa.array(LABELS).dictionary_encode()

# Each list holds the same column, so a fit to one of them can predict any other.
FRAMES = {
    "numbers": [
        *(make_frame(NUMBERS, dtype) for dtype in (float, "float32", object, "Int8", "Float64")),
        *(make_frame(NUMBERS, dtype) for dtype in ("int64[pyarrow]", "double[pyarrow]")),
        make_frame([3, 1.0, pd.NA, 7, 1, 12], object),
        make_frame([3, 1, pd.NaT, Decimal(7), 1.0, 12], object),
        make_frame(map_numbers(Decimal), pd.ArrowDtype(pa.decimal128(5, 1))),
        make_frame(NUMBERS, pd.SparseDtype(float)),
        *(make_polars_frame(NUMBERS, dtype) for dtype in (pl.UInt8, pl.Float32, pl.Decimal(5, 1))),
        make_polars_frame([3.0, 1.0, np.nan, 7.0, 1.0, 12.0]),
        pa.table({"x": NUMBERS}),
        [[number] for number in NUMBERS],
        np.array(NUMBERS, float),
        pd.Series(NUMBERS),
        pl.Series(NUMBERS),
    ],
    "large integers": [
        make_frame(map_numbers(lambda number: 2**60 + number), dtype)
        for dtype in ("Int64", "uint64[pyarrow]")
    ]
    + [make_polars_frame(map_numbers(lambda number: 2**60 + number))],
    "dates": [
        make_frame(DATES, object),
        make_frame(INSTANTS, object),
        *(make_frame(INSTANTS, f"datetime64[{unit}]") for unit in ("s", "ns", "us, UTC")),
        make_frame(make_frame(INSTANTS, "datetime64[s, UTC]").x.dt.tz_convert("Asia/Tokyo")),
        make_frame(DATES, "date32[pyarrow]"),
        make_frame(INSTANTS, "timestamp[ms, tz=UTC][pyarrow]"),
        make_frame(INSTANTS, "period[D]"),
        make_polars_frame(DATES),
        make_polars_frame(INSTANTS, pl.Datetime("ns", "UTC")),
        pa.table({"x": DATES}),
        np.array(DATES, "datetime64[D]"),
    ],
    "durations": [
        *(make_frame(DURATIONS, dtype) for dtype in (object, "m8[s]", "duration[ns][pyarrow]")),
        make_polars_frame(DURATIONS),
    ],
    "times of day": [
        make_frame(TIMES),
        make_frame(TIMES, "time64[us][pyarrow]"),
        make_polars_frame(TIMES),
    ],
    "flags": [
        *(make_frame(FLAGS, dtype) for dtype in (object, "boolean", "bool[pyarrow]")),
        make_polars_frame(FLAGS),
    ],
    "labels": [
        *(make_frame(LABELS, dtype) for dtype in (object, "str", "string[python]", "category")),
        make_frame(LABELS, pd.ArrowDtype(pa.string())),
        make_frame(LABELS, pd.CategoricalDtype(["7", "unused", "3", "12", "1"], ordered=True)),
        make_frame(pd.arrays.ArrowExtensionArray(DICTIONARY)),
        make_frame(pd.Categorical(NUMBERS)),
        make_frame(["3", 1, np.nan, 7.0, "1", 12], object),
        make_polars_frame(LABELS),
        make_polars_frame(LABELS, pl.Categorical),
        make_polars_frame(LABELS, pl.Enum(["7", "unused", "3", "12", "1"])),
        pa.table({"x": DICTIONARY}),
        [{"x": label} for label in LABELS],
        np.array(LABELS, object)[:, None],
        LABELS,
    ],
}


def encode_by_hand(kind):
    if kind == "labels":
        return np.array([[label == other for other in set(LABELS)] for label in LABELS], float)
    if kind == "flags":
        return np.array(FLAGS) == np.True_
    filled = np.array([3, 1, 3, 7, 1, 12])
    return (filled - filled.mean()) / filled.std()


@pytest.mark.parametrize(
    ("kind", "index"), [(kind, index) for kind in FRAMES for index in range(len(FRAMES[kind]))]
)
def test_every_dtype_gives_the_same_fit_and_the_same_queries(kind, index):
    encoded = encode_by_hand(kind)
    expected = kx.Ridge(1).predict(encoded, Y, encoded)
    frame = FRAMES[kind][index]
    reference = FRAMES[kind][0]
    assert_allclose(MODEL.predict(frame, Y, reference), expected)
    assert_allclose(MODEL.predict(reference, Y, frame), expected)


@pytest.mark.parametrize("kind", FRAMES)
def test_a_query_column_of_only_missing_values_may_have_any_dtype(kind):
    fit = MODEL.fit(FRAMES[kind][0], Y)
    expected = fit.predict(FRAMES[kind][0])[:, 2:3]
    for queries in (make_frame([None]), make_frame([np.nan]), make_polars_frame([None])):
        assert_allclose(fit.predict(queries), expected)
    assert fit.predict(FRAMES[kind][0][:0]).shape == (1, 0)


def test_queries_are_matched_by_name():
    table = pd.DataFrame({"a": NUMBERS, "b": LABELS})
    fit = MODEL.fit(table, Y)
    expected = fit.predict(table)
    assert_allclose(fit.predict(table[["b", "a"]].assign(y=Y)), expected)
    assert_allclose(fit.predict(table.to_numpy()), expected)
    assert_allclose(fit.predict([table.iloc[3][::-1]]), expected[:, 3:4])
    assert_allclose(fit.predict(table.assign(b=NUMBERS)), expected)


def test_a_column_may_be_named_like_an_attribute_of_another_library():
    table = pd.DataFrame({"schema": NUMBERS, "collect": LABELS})
    renamed = table.set_axis(["a", "b"], axis=1)
    assert_allclose(MODEL.predict(table, Y, table), MODEL.predict(renamed, Y, renamed))


@pytest.mark.parametrize(
    ("queries", "message"),
    [
        ({"a": [1]}, r"lacks the columns \['b'\]"),
        ({"a": ["1"], "b": ["1"]}, "Column 'a' of queries.*holds text.*held numbers"),
        ({"a": DATES, "b": LABELS}, "Column 'a' of queries.*holds times"),
        ({"a": [0, np.inf], "b": ["1", "1"]}, r"Column 'a' of queries.*inf \(infinity\) at row 1"),
        ({"a": [1j], "b": ["1"]}, "Column 'a' of queries.*complex"),
        ({"a": [1], "b": [["1"]]}, "Column 'b' of queries.*unhashable"),
        ([1, "1"], r"pass \[row\]"),
        (pd.DataFrame([[1, "1", "3"]], columns=list("abb")), "repeated names"),
    ],
)
def test_unusable_queries_are_refused(queries, message):
    fit = MODEL.fit({"a": NUMBERS, "b": LABELS}, Y)
    with pytest.raises(ValueError, match=message):
        fit.predict(queries)


@pytest.mark.parametrize("kind", ["numbers", "dates", "flags", "labels"])
@pytest.mark.parametrize("index", [0, -1])
def test_a_bare_model_points_to_preprocessed(kind, index):
    frame = FRAMES[kind][index]
    with pytest.raises(ValueError, match=r"wrap KNN in knn_xp\.Preprocessed"):
        kx.KNN(1).fit(frame, Y)
    with pytest.raises(ValueError, match=r"wrap Linear in knn_xp\.Preprocessed"):
        kx.cross_validate(frame, Y, [MODEL, kx.Linear()])


def test_a_refusal_that_preprocessed_shares_does_not_point_to_it():
    with pytest.raises(ValueError, match=r"infinity.* first\.$"):
        kx.KNN(1).fit([0, np.inf], [0, 1])
