"""`KNNImputer`, against scikit-learn's and against a loop over cells."""

import math
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import impute

import knn_xp as kx
from knn_xp.estimators import KNNImputer
from knn_xp.models.imputation import lists

ENGINES = ["portable", "tuned"]


def generate_rows(kind, n, p=4, missing_fraction=0.2, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    if kind == "discrete":
        X = np.round(X)
    elif kind == "offset":
        X += 1e9
    elif kind == "outlier":
        X[::17] *= 1e12
    elif kind == "mixed units":
        X *= 1000.0 ** np.arange(p)
    elif kind == "rare column":
        X[rng.random(n) < 0.9, 0] = np.nan
    elif kind == "mostly missing":
        missing_fraction = 0.8
    X[rng.random((n, p)) < missing_fraction] = np.nan
    return X


def impute_by_loop(X, queries, k, weights="uniform"):
    """Donors that tie at the k-th distance share the weight that nearer ones leave."""
    p = X.shape[1]
    imputed = queries.copy()
    for row, column in np.argwhere(np.isnan(queries)):
        donors = X[~np.isnan(X[:, column])]
        squares = (donors - queries[row]) ** 2
        counts = np.sum(~np.isnan(squares), axis=1)
        if not counts.any():
            imputed[row, column] = donors[:, column].mean()
            continue
        sums = np.nancumsum(squares, axis=1)[counts > 0, -1]
        distances = np.sqrt(sums * p / counts[counts > 0])
        neighbor_count = min(k, len(distances))
        kth_distance = np.sort(distances)[neighbor_count - 1]
        is_nearer = distances < kth_distance
        is_tied = distances == kth_distance
        donor_weights = is_nearer + is_tied * (neighbor_count - is_nearer.sum()) / is_tied.sum()
        if weights == "distance":
            donor_weights *= distances == 0 if distances.min() == 0 else 1 / distances
        imputed[row, column] = np.average(donors[counts > 0, column], weights=donor_weights)
    return imputed


@pytest.mark.default_cases(7)
@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize("k", [1, 7, 500])
@pytest.mark.parametrize(
    "kind",
    ["normal", "discrete", "offset", "outlier", "mixed units", "rare column", "mostly missing"],
)
@pytest.mark.parametrize("engine", ENGINES)
def test_values_match_a_loop_over_cells(engine, kind, k, weights):
    X = generate_rows(kind, 300)
    queries = np.r_[X[:60], generate_rows(kind, 60, seed=1)]
    imputer = KNNImputer(n_neighbors=k, weights=weights, engine=engine).fit(X)
    expected = impute_by_loop(X, queries, k, weights)
    scale = np.nanmax(abs(X), axis=0)
    assert_allclose(imputer.transform(queries) / scale, expected / scale, rtol=1e-13, atol=1e-15)


@pytest.mark.parametrize("kind", ["normal", "discrete"])
def test_arrays_stay_on_their_device(be, kind):
    X = generate_rows(kind, 200)
    X = np.c_[X, np.full(len(X), np.nan)]
    imputer = KNNImputer(n_neighbors=3, add_indicator=True, engine=be.engine)
    imputed = be.host(imputer.fit_transform(be.array(X)))
    expected = np.c_[impute_by_loop(X[:, :4], X[:, :4], 3), np.isnan(X)]
    assert_allclose(imputed, expected, atol=1e-14)


def compute_manhattan(a, b, missing_values):
    is_common = (a != missing_values) & (b != missing_values)
    return abs(a - b)[is_common].mean() if is_common.any() else math.nan


@pytest.mark.default_cases(6)
@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"weights": "distance", "n_neighbors": 9},
        {"weights": lambda distances: np.exp(-distances)},
        {"weights": lambda distances: None},
        {"missing_values": -1, "add_indicator": True},
        {"missing_values": -1, "metric": compute_manhattan},
    ],
    ids=lambda parameters: "-".join(parameters),
)
@pytest.mark.parametrize("engine", ENGINES)
def test_answers_and_attributes_match_scikit_learn(engine, parameters):
    frames = [pd.DataFrame(generate_rows("normal", 40, 5, seed=seed)) for seed in (0, 1)]
    frames[0][2] = np.nan
    frames[1].iloc[0] = np.nan
    marker = parameters.get("missing_values", np.nan)
    X, queries = (frame.add_prefix("x").fillna(marker) for frame in frames)
    actual = KNNImputer(**parameters, engine=engine).set_output(transform="pandas").fit(X)
    expected = impute.KNNImputer(**parameters).set_output(transform="pandas").fit(X)
    pd.testing.assert_frame_equal(actual.transform(queries), expected.transform(queries))
    assert expected.get_params().items() <= actual.get_params().items()
    assert type(actual.indicator_) is type(expected.indicator_)


@pytest.mark.parametrize("engine", ENGINES)
def test_row_order_memory_and_threads_change_no_value(engine):
    X = generate_rows("discrete", 150)
    order = np.random.default_rng(0).permutation(len(X))
    expected = KNNImputer(engine=engine, n_jobs=1).fit_transform(X)
    actual = KNNImputer(engine=engine, n_jobs=3, memory_mb=0.2).fit_transform(X[order])
    assert_allclose(actual, expected[order], atol=1e-14)


@pytest.mark.parametrize("scale", [2.0**-600, 2.0**600])
@pytest.mark.parametrize("engine", ENGINES)
def test_squares_that_overflow_or_underflow_change_no_donor(engine, scale):
    X = generate_rows("normal", 150)
    imputed = KNNImputer(engine=engine, weights="distance").fit_transform(scale * X)
    assert_allclose(imputed / scale, impute_by_loop(X, X, 5, "distance"), atol=1e-14)


@pytest.mark.parametrize("memory_mb", [0.2, None])
def test_rows_with_few_values_match_a_loop_over_cells(memory_mb):
    X = generate_rows("normal", 200, p=30, missing_fraction=0.9)
    queries = generate_rows("normal", 12, p=30, missing_fraction=0.9, seed=1)
    queries[0] = np.nan
    queries[1, 1:] = 0.5
    imputer = KNNImputer(weights="distance", engine="portable", memory_mb=memory_mb).fit(X)
    expected = impute_by_loop(X, queries, 5, "distance")
    assert_allclose(imputer.transform(queries), expected, atol=1e-14)


def test_a_search_holds_at_most_three_copies_of_the_rows():
    X = generate_rows("normal", 1000, p=300, missing_fraction=0.99)
    memory_mb = 1
    imputer = KNNImputer(engine="portable", memory_mb=memory_mb, n_jobs=1).fit(X)
    imputer.transform(X[:1])  # Lazy imports must not count towards the peak.
    tracemalloc.start()
    try:
        imputer.transform(X[:1])
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 3.5 * X.nbytes + memory_mb * 2**20


def test_an_outlier_does_not_lengthen_the_lists_of_other_rows(monkeypatch):
    list_sizes = []
    list_rows = lists._ListImputer._list_rows

    def record_size(imputer, queries, length):
        list_sizes.append(queries.shape[1] * length)
        return list_rows(imputer, queries, length)

    monkeypatch.setattr(lists._ListImputer, "_list_rows", record_size)
    X = generate_rows("normal", 600, missing_fraction=0.1)
    X[0] = 1e15
    KNNImputer(engine="portable").fit_transform(X)
    assert 0 < sum(list_sizes) < 20 * len(X)


def test_a_kept_empty_feature_is_zero_and_has_its_name():
    frame = pd.DataFrame({"a": [1, np.nan, 3], "empty": np.nan, "b": [0, 1, 9]})
    imputer = KNNImputer(n_neighbors=1, keep_empty_features=True, add_indicator=True)
    imputed = imputer.set_output(transform="pandas").fit_transform(frame)
    assert imputed.iloc[1].to_dict() == {
        "a": 1,
        "empty": 0,
        "b": 1,
        "missingindicator_a": 1,
        "missingindicator_empty": 1,
    }


def test_copy_decides_whether_the_input_is_filled():
    X = generate_rows("normal", 30).astype(np.float32)
    original = X.copy()
    expected = KNNImputer().fit_transform(X)
    assert expected.dtype == np.float32
    assert_array_equal(X, original)
    imputer = KNNImputer(copy=False)
    assert imputer.fit_transform(X) is X
    assert_array_equal(X, expected)
    assert_array_equal(imputer.transform(original), expected)


@pytest.mark.parametrize(
    ("parameters", "X", "message"),
    [
        ({}, [[1, np.inf]], "infinity"),
        ({"missing_values": -1}, [[1, np.nan]], "NaN"),
        ({}, np.ma.masked_equal([[1.0, 2.0]], 2), "mask"),
        ({"n_neighbors": 0}, [[1]], "n_neighbors"),
        ({"metric": "euclidean"}, [[1]], "metric"),
        ({"weights": np.negative}, [[1, 2], [2, np.nan]], "negative"),
    ],
)
def test_bad_input_is_an_error(parameters, X, message):
    with pytest.raises(ValueError, match=message):
        KNNImputer(**parameters).fit_transform(X)


def test_a_pickle_names_no_internals():
    X = generate_rows("normal", 30)
    imputer = KNNImputer().fit(X)
    pickled = pickle.dumps(imputer)
    assert b"knn_xp." not in pickled
    assert_array_equal(pickle.loads(pickled).transform(X), imputer.transform(X))


@pytest.mark.parametrize("kind", ["normal", "offset", "outlier", "mixed units"])
def test_the_search_by_lower_bounds_is_exact(kind):
    """These rows are enough to be selected by group minima, in several blocks."""
    X = generate_rows(kind, 700, 5, missing_fraction=0.1)
    squares = (X[:30, None] - X) ** 2
    with np.errstate(invalid="ignore"):
        distances = np.nancumsum(squares, axis=2)[..., -1] * 5 / np.sum(squares >= 0, axis=2)
    expected = np.argsort(np.sqrt(distances), axis=1, kind="stable")[:, :4]
    _, indices = kx.neighbors(X, X[:30], 4, metric="nan_euclidean", memory_mb=0.5)
    assert_array_equal(indices, expected)
