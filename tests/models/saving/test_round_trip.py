"""A saved fit gives the answers of the original, whatever its model and data."""

import datetime
import decimal
import fractions
import json
import pickle
import subprocess
import sys
import uuid
import warnings
import zoneinfo

import numpy as np
import pandas as pd
import pyarrow
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import model_selection

import knn_xp as kx
from knn_xp.backend.value_types import VALUE_TYPES
from knn_xp.models.knn.feature_weights.fit import FeatureWeightedFit
from knn_xp.models.validation.validator import CrossValidator
from tests.migrations import corpus, saved_fits
from tests.migrations.corpus import LABELS, PORTABLE, QUERIES, WEIGHTS, X, Y
from tests.migrations.test_corpus import assert_same_answer

OSLO = zoneinfo.ZoneInfo("Europe/Oslo")
CLASS_INDICES = np.unique(LABELS, return_inverse=True)[1]
UNSAVABLE_NAMES = ("function", "Grid", "unseeded", "user's")


@pytest.fixture
def save_and_load(tmp_path):
    def save_and_load(fit, **options):
        fit.save(tmp_path / "model.npz", **options)
        return kx.load(tmp_path / "model.npz")

    return save_and_load


@pytest.mark.default_cases(3)
@pytest.mark.parametrize("model_name", corpus.MODELS)
def test_every_model_round_trips_or_is_refused(model_name, save_and_load, tmp_path):
    fit_count = 0
    for name, create_fit, queries in corpus.list_cases():
        if not name.startswith(f"fit/{model_name}/"):
            continue
        try:
            with warnings.catch_warnings(action="ignore", category=kx.CollinearityWarning):
                fit = create_fit()
        except ValueError:
            assert name.endswith(("fill code", "degrees"))  # New fits refuse such data.
            fit_count += 1
            continue
        fit_count += 1
        if any(word in model_name for word in UNSAVABLE_NAMES):
            with pytest.raises(TypeError, match="Pickle the fit"):
                save_and_load(fit)
            assert list(tmp_path.iterdir()) == []
            continue
        loaded = save_and_load(fit)
        assert type(loaded) is type(fit)
        assert loaded.model.signature == fit.model.signature
        expected = corpus.compute_answers(name, fit, queries)
        assert expected
        assert_same_answer(corpus.compute_answers(name, loaded, queries), expected, name)
    assert fit_count > 0


@pytest.mark.default_cases(3)
@pytest.mark.parametrize("is_calibrated", [False, True])
def test_a_fit_from_any_back_end_loads_on_numpy(be, is_calibrated, save_and_load):
    model = kx.Tuned(kx.Preprocessed(kx.KNN([3, 7])) if is_calibrated else kx.KNN([3, 7]), cv=2)
    fit = model.fit(be.array(X), be.array(Y), sample_weight=be.array(WEIGHTS), engine=be.engine)
    loaded = save_and_load(fit.calibrate() if is_calibrated else fit)
    assert (loaded.calibrations is not None) == is_calibrated
    predictions = loaded.predict(QUERIES)
    assert type(predictions) is np.ndarray
    assert_allclose(predictions, be.host(fit.predict(be.array(QUERIES))), rtol=1e-12)
    expected_bounds = [be.host(bound) for bound in fit.predict_interval(be.array(QUERIES), 0.8)]
    assert_allclose(loaded.predict_interval(QUERIES, 0.8), expected_bounds, rtol=1e-9)


LABEL_SETS = {
    "text": np.array(["", "NaN", "é\n\"'"]),
    "objects": np.array(["a", "b", "c\0"], object),
    "variable width": np.array(["a", "bb", "ccc"], np.dtypes.StringDType()),
    "bytes": np.array([b"a", b"b", b"\xff"], object),
    "Booleans": np.array([False, True, True]),
    "large integers": np.array([2**70, 2**70 + 1, -1], object),
    "categorical": pd.Categorical(["low", "high", "middle"], ["low", "middle", "high"], True),
    "intervals": pd.cut([0.5, 1.5, 2.5], [0, 1, 2, 3]),
    "datetime64": np.array(["2020-01-01", "2021-01-01", "2022-01-01"], "M8[D]"),
    "dates": np.array([datetime.date(2020, 1, day) for day in (1, 2, 3)]),
    "timestamps": pd.date_range("2020-03-28", periods=3, tz=OSLO),
    "periods": pd.period_range("2020Q1", periods=3, freq="Q"),
    "decimals": np.array([decimal.Decimal(text) for text in ("0.10", "0.2", "3")]),
}


@pytest.mark.parametrize("name", LABEL_SETS)
def test_labels_keep_their_values_and_types(name, save_and_load):
    labels = LABEL_SETS[name][CLASS_INDICES]
    fit = kx.KNN(3).fit(X, labels, loss="zero_one", **PORTABLE)
    loaded = save_and_load(fit)
    assert list(map(repr, loaded.classes)) == list(map(repr, fit.classes))
    assert_array_equal(loaded.predict(QUERIES), fit.predict(QUERIES), strict=True)


@pytest.mark.parametrize(
    "columns",
    [[7, 3], [0.5, "0.5"], [("a", 1), ("a", 2)], pd.to_datetime(["2020-01-01", "2021-01-01"])],
    ids=str,
)
def test_column_names_of_any_type_still_match_queries(columns, save_and_load):
    frame = pd.DataFrame(X, columns=columns)
    weights = pd.Series([9.0, 1.0], frame.columns[::-1])
    fit = kx.KNN(3, metric_params={"w": weights}).fit(frame, Y, **PORTABLE)
    loaded = save_and_load(fit)
    reversed_queries = pd.DataFrame(QUERIES, columns=columns).iloc[:, ::-1]
    assert loaded.columns == fit.columns
    assert_array_equal(loaded.predict(reversed_queries), fit.predict(reversed_queries))


def test_metadata_keeps_its_values_and_types(save_and_load):
    metadata = {
        "target": "price",
        "numbers": [0, -0.0, 0.1, 2**80, float("nan"), -float("inf"), True, None],
        "scalars": (np.float32(0.1), np.int8(3), np.str_(""), np.datetime64("2020", "Y")),
        "times": [
            datetime.datetime(2020, 1, 2, 3, 4, 5, 6, OSLO),
            datetime.time(1, 2),
            datetime.timedelta(-1, 2, 3),
            pd.Timestamp("2020-01-01 00:00:00.000000001"),
            pd.Timedelta(3, "ns"),
            pd.NaT,
        ],
        "others": [pd.NA, fractions.Fraction(1, 3), uuid.UUID(int=5), np.dtype("f4")],
        "containers": [{1}, frozenset("a"), range(1, 9, 2), slice(None, 3), {(1, 2): {}}, ()],
        "arrays": [np.zeros((0, 2)), np.arange(6).reshape(2, 3).T, np.array(1.5)],
        "tags": {"object": 0, "array": "array.0"},
    }
    fit = kx.Linear().fit(X, Y, **PORTABLE)
    loaded = save_and_load(fit, metadata=metadata)
    assert fit.metadata == {}
    for restored in (loaded, save_and_load(loaded), pickle.loads(pickle.dumps(loaded))):
        assert repr(restored.metadata) == repr(metadata)
    assert save_and_load(loaded, metadata={}).metadata == {}


def test_every_splitter_keeps_its_arguments(save_and_load):
    arguments = {"LeavePGroupsOut": [2], "LeavePOut": [2], "PredefinedSplit": [[0, 1, 1]]}
    names = [name.removeprefix("sklearn.") for name in VALUE_TYPES if name.startswith("sklearn.")]
    splitters = [getattr(model_selection, name)(*arguments.get(name, ())) for name in names]
    splitters.append(model_selection.RepeatedKFold(n_splits=3, n_repeats=2, random_state=4))
    loaded = save_and_load(kx.KNN(1).fit(X, Y, **PORTABLE), metadata={"splitters": splitters})
    assert repr(loaded.metadata["splitters"]) == repr(splitters)


def test_a_loaded_fit_is_not_tuned_again(save_and_load, monkeypatch):
    fit = kx.Tuned(kx.KNN([1, 3, 7])).fit(X, Y, **PORTABLE)
    monkeypatch.delattr(CrossValidator, "compute_errors")
    loaded = save_and_load(fit)
    assert (loaded.chosen, loaded.cv_error) == (fit.chosen, fit.cv_error)
    assert_array_equal(loaded.predict(QUERIES), fit.predict(QUERIES))


def test_the_file_says_that_it_holds_training_rows_and_holds_them_once(tmp_path):
    path = tmp_path / "model.npz"
    kx.Tuned(kx.KNN([1, 3])).fit(X, Y, **PORTABLE).save(path)
    with np.load(path, allow_pickle=False) as archive:
        header = json.loads(archive["header"].item())
        copy_count = sum(np.array_equal(array, X[None]) for array in archive.values())
    assert (header["model"], header["holds_training_rows"]) == ("Tuned(KNN)", True)
    assert kx.load(path).holds_training_rows
    assert copy_count == 1


@pytest.mark.exhaustive
def test_a_new_process_gives_the_same_predictions(tmp_path):
    fits = [
        kx.Tuned(kx.KNN([1, 3, 7], scale=True)).fit(X, LABELS),
        kx.KNN(2, ties="random", vote_ties="random", seed=3).fit(np.round(3 * X), LABELS),
        kx.Tuned(kx.Ridge([0.1, 1], degree=2)).fit(X, Y, **PORTABLE),
    ]
    paths = [tmp_path / f"{index}.npz" for index in range(len(fits))]
    for fit, path in zip(fits, paths, strict=True):
        fit.save(path)
    code = f"""
import json, sys
import knn_xp as kx
predictions = [kx.load(path).predict({QUERIES.tolist()}).tolist() for path in sys.argv[1:]]
print(json.dumps([predictions, sorted({{"sklearn", "pandas", "scipy"}} & set(sys.modules))]))
"""
    output = subprocess.check_output([sys.executable, "-W", "error", "-c", code, *paths])
    predictions, heavy_modules = json.loads(output)
    assert predictions == [fit.predict(QUERIES).tolist() for fit in fits]
    assert heavy_modules == []


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_a_loaded_fit_to_a_table_learns_nothing_again(library, save_and_load, monkeypatch):
    table, prices, queries, _ = saved_fits.DATASETS["table"]
    if library == "polars":
        polars = pytest.importorskip("polars")
        table, queries = (polars.from_pandas(x.astype({"band": str})) for x in (table, queries))
    elif library == "pyarrow":
        table, queries = map(pyarrow.Table.from_pandas, (table, queries))
    model = kx.Preprocessed(kx.KNN(5, feature_weights="learn"))
    fit = model.fit(table, prices.to_numpy(), **PORTABLE)
    for fit_class in (type(fit.trained), FeatureWeightedFit):
        monkeypatch.setattr(fit_class, "__init__", None)
    loaded = save_and_load(fit)
    assert_array_equal(loaded.predict(queries), fit.predict(queries))
    pd.testing.assert_series_equal(loaded.feature_weights, fit.feature_weights)
