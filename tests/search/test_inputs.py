"""What a search accepts, and its errors for the rest."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import knn_xp as kx
from tests.oracles import naive_neighbors

ENGINES = ["portable", "tuned"]


def make_read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


FORMS = {
    "read-only": make_read_only,
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "big-endian": lambda x: x.astype(">f8"),
    "float16": lambda x: x.astype(np.float16),
    "longdouble": lambda x: x.astype(np.longdouble),
    "object": lambda x: x.astype(object),
    "list": np.ndarray.tolist,
    "frame": pd.DataFrame,
    "nullable frame": lambda x: pd.DataFrame(x).astype("Float64"),
}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("p", [1, 20])
def test_forms_of_input(engine, form, p):
    rng = np.random.default_rng(p)
    X, queries = (rng.normal(size=(n, p)).astype(np.float16).astype(float) for n in (1500, 40))
    _, indices = kx.neighbors(FORMS[form](X), FORMS[form](queries), 4, engine=engine)
    assert_array_equal(indices, naive_neighbors(X, queries, 4)[1])


def test_booleans_count_as_zero_and_one(be):
    X = np.random.default_rng(0).random((60, 9)) < 0.5
    _, indices = kx.neighbors(be.array(X), k=3, engine=be.engine)
    assert_array_equal(be.host(indices), naive_neighbors(X, None, 3)[1])


def test_frames_are_matched_by_name():
    frame = pd.DataFrame({"a": [0.0, 10], "b": [10, 0]})
    assert kx.neighbors(frame, frame[["b", "a"]])[1].tolist() == [[0], [1]]
    with pytest.raises(ValueError, match=r"columns \['a', 'c'\] but X has \['a', 'b'\]"):
        kx.neighbors(frame, frame.rename(columns={"b": "c"}))


def test_host_input_follows_the_other_to_its_device(be):
    for X, queries in [([0.0, 5], be.array([4.0])), (be.array([0.0, 5]), [4.0])]:
        assert be.host(kx.neighbors(X, queries, engine=be.engine)[1]).tolist() == [[1]]


def test_a_search_leaves_its_input_alone_and_an_index_keeps_a_copy(be):
    X = np.random.default_rng(0).normal(size=(1500, 12))
    rows = be.array(X.copy())
    queries = be.array(X[:40].copy())
    index = kx.Index(rows, engine=be.engine)
    kx.neighbors(rows, queries, 3, engine=be.engine)
    assert_array_equal(be.host(rows), X)
    rows[...] = 0.0
    assert_array_equal(be.host(index.query(queries, 3)[1]), naive_neighbors(X, X[:40], 3)[1])


@pytest.mark.parametrize("memory_mb", [None, 0.01])
@pytest.mark.parametrize(
    ("X_batch_shape", "query_batch_shape"),
    [((), (2, 3)), ((2, 3), ()), ((2, 3), (2, 3)), ((2, 1), (3,)), ((1, 1), (1,)), ((2, 3), None)],
    ids=str,
)
def test_leading_axes_broadcast(be, memory_mb, X_batch_shape, query_batch_shape):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 5, (*X_batch_shape, 30, 2)).astype(float)
    queries = (
        None
        if query_batch_shape is None
        else rng.integers(0, 5, (*query_batch_shape, 7, 2)).astype(float)
    )
    query_rows = None if queries is None else be.array(queries)
    actual = kx.neighbors(be.array(X), query_rows, 4, engine=be.engine, memory_mb=memory_mb)
    distances, indices = map(be.host, actual)
    leading = np.broadcast_shapes(X_batch_shape, query_batch_shape or ())
    assert indices.shape[:-2] == leading
    for member in np.ndindex(leading):
        member_queries = (
            None if queries is None else np.broadcast_to(queries, (*leading, 7, 2))[member]
        )
        sums, expected = naive_neighbors(
            np.broadcast_to(X, (*leading, 30, 2))[member], member_queries, 4
        )
        assert_array_equal(indices[member], expected)
        assert_array_equal(distances[member], np.sqrt(sums))


def test_no_queries_give_no_rows(be):
    distances, indices = kx.neighbors(be.array(np.eye(3)), be.array(np.empty((0, 3))), 2)
    assert be.host(distances).shape == be.host(indices).shape == (0, 2)


@pytest.mark.parametrize(("value", "label"), [(np.nan, "NaN"), (np.inf, "inf"), (-np.inf, "-inf")])
def test_a_missing_value_is_reported_with_its_index(be, value, label):
    valid = np.ones((3000, 3))
    invalid = np.ones((3000, 3))
    invalid[2500, 1] = value
    options = {"engine": be.engine, "memory_mb": 0.01}
    with pytest.raises(ValueError, match=f"X holds {label}.* at row 2500, column 1"):
        kx.neighbors(be.array(invalid), be.array(valid), **options)
    with pytest.raises(ValueError, match=f"queries holds {label}.* at row 2500, column 1"):
        kx.neighbors(be.array(valid), be.array(invalid), **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": []}, "X has no rows"),
        ({"X": np.empty((3, 0))}, "X has no columns"),
        ({"X": [[1, 2], [3]]}, "rows of different lengths"),
        ({"X": [1j, 2]}, "Complex data"),
        ({"X": [1, None]}, "NaN at row 1"),
        ({"X": np.ma.masked_equal([1, 2], 2)}, "masked values"),
        ({"X": pd.DataFrame({"a": [1, 2], "b": [3, "x"]})}, "the text 'x' at row 1, column 'b'"),
        ({"X": pd.DataFrame({"a": [1, pd.NA], "b": [1, 2]})}, "NaN at row 1, column 'a'"),
        ({"X": np.array(["2020", "2021"], "datetime64[D]")}, "values of type datetime64"),
        ({"queries": [1], "k": 4}, "k=4 exceeds the 3 training rows; use k <= 3"),
        ({"k": 3}, "k=3 exceeds the 2 other training rows"),
        ({"k": 0}, "k=0 must be a whole number"),
        ({"k": 1.5}, "k=1.5 must be a whole number"),
        ({"k": [1]}, r"k=\[1\] must be a whole number"),
        ({"queries": [[1, 2]]}, "queries has 2 columns"),
        ({"X": np.eye(3), "queries": [1, 2, 3]}, r"For a single row, pass \[row\]"),
        ({"X": np.ones((2, 3, 1)), "queries": np.ones((3, 3, 1))}, "leading .* do not match"),
        ({"memory_mb": 0}, "memory_mb=0 must be a positive number"),
        ({"threads": 0}, "threads=0 must be a whole number"),
        ({"engine": "fast"}, "engine='fast' must be one of"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        kx.neighbors(**{"X": [1, 2, 3], **arguments})


def test_an_answer_too_large_for_memory_is_refused():
    with pytest.raises(MemoryError, match=r"would need 16,000\.0 GB"):
        kx.neighbors(np.zeros(10**6), np.zeros(10**6), 10**6)
