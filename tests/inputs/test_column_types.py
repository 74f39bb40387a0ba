"""Time and categorical columns are refused by name, whatever the library or the interface."""

import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import knn_xp as kx
from knn_xp.estimators import KNeighborsRegressor, LinearRegression
from tests.inputs.interfaces import ALL_CALLS, NEIGHBOR_CALLS

RNG = np.random.default_rng(0)
SIZES, Y = RNG.normal(size=(2, 30))
LEVELS = np.tile([10, 20, 30], 10)
DATES = [datetime.date(2024, 1, day) for day in range(1, 31)]
TIME_COLUMNS = {
    "date": pa.array(DATES),
    "timestamp": pa.array(DATES).cast(pa.timestamp("us")),
    "timestamp with zone": pa.array(DATES).cast(pa.timestamp("ns", "UTC")),
    "duration": pa.array([datetime.timedelta(days) for days in range(30)]),
    "time of day": pa.array([datetime.time(9, minute) for minute in range(30)]),
}
CONVERTERS = {
    "pyarrow": lambda table: table,
    "pyarrow batch": lambda table: table.to_batches()[0],
    "polars": pl.from_arrow,
    "pandas": lambda table: table.to_pandas(),
    "pandas on arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
}
CATEGORICAL_TABLE = pa.table({"size": SIZES, "level": pa.array(LEVELS).dictionary_encode()})


def create_table(day, library="pyarrow"):
    return CONVERTERS[library](pa.table({"size": SIZES, "day": day}))


@pytest.mark.parametrize("library", ["polars", "pyarrow", "pandas"])
@pytest.mark.parametrize("interface", ALL_CALLS)
def test_every_interface_refuses_dates(interface, library):
    with pytest.raises(ValueError, match="the time 2024-01-01 at row 0, column 'day'"):
        ALL_CALLS[interface](create_table(TIME_COLUMNS["date"], library), Y)


@pytest.mark.parametrize("library", CONVERTERS)
@pytest.mark.parametrize("time_type", TIME_COLUMNS)
def test_every_time_type_is_refused_in_rows_queries_and_targets(time_type, library):
    times = create_table(TIME_COLUMNS[time_type], library)
    numbers = create_table(np.arange(30), library)
    fits = [kx.lstsq(numbers, Y), kx.KNN().fit(numbers, Y)]
    fits += [KNeighborsRegressor().fit(numbers, Y), LinearRegression().fit(numbers, Y)]
    methods = [pickle.loads(pickle.dumps(fit)).predict for fit in fits]
    methods += [
        pickle.loads(pickle.dumps(kx.Index(numbers))).query,
        kx.neighbors,
        lambda table: kx.lstsq(numbers, table),
        lambda table: kx.cross_validate(numbers, Y, kx.KNN(), test=(table, Y)),
    ]
    for method in methods:
        with pytest.raises(ValueError, match=r"holds the time .* column 'day'"):
            method(times)


def test_numpy_times_beside_numbers_are_refused():
    rows = [[0.5, np.datetime64("2024-01-01")], [1.5, np.datetime64("2024-01-02")]]
    for call in (kx.neighbors, kx.Index(np.eye(2)).query, kx.lstsq(np.eye(3, 2), Y[:3]).predict):
        with pytest.raises(ValueError, match="the time 2024-01-01 at row 0, column 1"):
            call(rows)


@pytest.mark.parametrize("library", ["pandas", "pandas on arrow", "pyarrow"])
@pytest.mark.parametrize("interface", ALL_CALLS)
def test_every_interface_refuses_categories(interface, library):
    with pytest.raises(ValueError, match=r"categories in column 'level'.*get_dummies"):
        ALL_CALLS[interface](CONVERTERS[library](CATEGORICAL_TABLE), Y)


@pytest.mark.parametrize(
    ("features", "column"),
    [
        (pd.Series(LEVELS, dtype="category", name="level"), "'level'"),
        (pd.Categorical(LEVELS, ordered=True), "0"),
        (pd.DataFrame({"level": pd.Categorical(LEVELS / 10)}), "'level'"),
        (CATEGORICAL_TABLE["level"], "0"),
    ],
    ids=["series", "ordered", "floats", "pyarrow array"],
)
def test_a_single_categorical_feature_is_refused(features, column):
    with pytest.raises(ValueError, match=f"categories in column {column}"):
        kx.lstsq(features, Y)


@pytest.mark.parametrize("dtype", [pl.Categorical, pl.Enum(["10", "20", "30"])], ids=str)
def test_polars_categories_are_refused(dtype):
    frame = pl.DataFrame({"size": SIZES, "level": pl.Series(LEVELS.astype(str)).cast(dtype)})
    with pytest.raises(ValueError, match="column 'level'"):
        kx.lstsq(frame, Y)


@pytest.mark.parametrize("interface", NEIGHBOR_CALLS)
def test_hamming_distance_takes_categories(interface):
    numbers = pd.DataFrame({"level": LEVELS, "sign": np.sign(SIZES)})
    call = NEIGHBOR_CALLS[interface]
    expected = call(numbers, Y, metric="hamming")
    assert_allclose(call(numbers.astype("category"), Y, metric="hamming"), expected)


def test_another_librarys_estimator_gets_the_columns_as_given():
    frame = CATEGORICAL_TABLE.to_pandas().assign(day=pd.to_datetime(DATES))
    pipeline = make_pipeline(make_column_transformer((OneHotEncoder(), ["level"])), Ridge())
    expected = np.mean((cross_val_predict(pipeline, frame, Y, cv=KFold(3)) - Y) ** 2)
    for rows in (frame, pl.from_pandas(frame)):
        assert_allclose(kx.cross_validate(rows, Y, pipeline, cv=KFold(3)).best.error, expected)
