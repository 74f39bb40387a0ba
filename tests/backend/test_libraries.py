"""Arrays and tables of any library give NumPy's answers, and pickles travel between machines.

The cases for a library that is not installed are skipped; CI has them all.
"""

import pickle
from functools import partial
from operator import attrgetter

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from sklearn.linear_model import Ridge

import knn_xp as kx
from knn_xp import estimators
from tests.oracles import naive_neighbors

RNG = np.random.default_rng(0)
# Far from zero and in float32, where arithmetic in the input's own type picks wrong neighbours.
X, QUERIES = ((4096 + RNG.integers(0, 64, (n, 3)) / 8).astype(np.float32) for n in (60, 7))
Y, LABELS = RNG.normal(size=60).astype(np.float32), RNG.integers(0, 3, 60).astype(np.int32)
NAMES = ["a", "b", "c"]
ARRAYS, TABLES = ["torch", "jax.numpy", "dask.array"], ["pandas", "polars", "pyarrow"]


def made_by(library, values, names=NAMES):
    module = pytest.importorskip(library)
    if library in ARRAYS:
        return module.asarray(np.array(values))
    if values.ndim == 1:
        return module.array(values) if library == "pyarrow" else module.Series(values)
    columns = {name: values[:, NAMES.index(name)] for name in names}
    return module.table(columns) if library == "pyarrow" else module.DataFrame(columns)


def assert_equal(found, expected, library):
    kind = type(made_by(library, Y)) if library in ARRAYS else (np.ndarray, np.generic)
    assert isinstance(found, kind)
    assert_allclose(np.asarray(found), expected, rtol=1e-6)


@pytest.mark.default_cases(2)
@pytest.mark.parametrize("library", ARRAYS + TABLES)
@pytest.mark.parametrize("engine", ["portable", "tuned"])
def test_functions_give_the_same_answers_in_the_callers_arrays(library, engine):
    rows, y, labels = (made_by(library, values) for values in (X, Y, LABELS))
    queries, options = made_by(library, QUERIES, NAMES[::-1]), {"engine": engine}
    sums, indices = naive_neighbors(X, QUERIES, 5)
    index = pickle.loads(pickle.dumps(kx.Index(rows, **options)))
    for found in (kx.neighbors(rows, queries, 5, **options), index.query(queries, 5)):
        assert_equal(found[0], np.sqrt(sums), library)
        assert_equal(found[1], indices, library)
    for model in (kx.KNN([1, 4], scale=True), kx.Polynomial(2), kx.NadarayaWatson(1)):
        expected = model.predict(X, Y, QUERIES)
        assert_equal(model.predict(rows, y, queries, **options), expected, library)
        assert_equal(model.predict(X, y, QUERIES, **options), expected, library)
        classes = model.fit(rows, labels, loss="zero_one", **options).predict(queries)
        assert_equal(classes, model.predict(X, LABELS, QUERIES, loss="zero_one"), library)
    fit, expected = kx.lstsq(rows, y, **options), kx.lstsq(X, Y)
    for name in ("coef", "stderr", "leverage", "rank", "r2"):
        assert_equal(attrgetter(name)(fit), attrgetter(name)(expected), library)
    upper = fit.predict(queries, "confidence").upper
    assert_equal(upper, expected.predict(QUERIES, "confidence").upper, library)
    assert "Least squares on 60 rows" in fit.summary()


@pytest.mark.default_cases(4)
@pytest.mark.parametrize("library", ARRAYS + TABLES)
def test_studies_give_the_same_tables(library):
    rows, y, models = made_by(library, X), made_by(library, Y), [kx.KNN(3), kx.Linear(), Ridge()]
    test = made_by(library, QUERIES, NAMES[::-1]), made_by(library, Y[:7])
    for study in (kx.cross_validate, kx.resample):
        options = {"replicates": 4} if study is kx.resample else {}
        found = study(rows, y, models, test=test, **options).table()
        expected = study(X, Y, models, test=(QUERIES, Y[:7]), **options).table()
        assert_frame_equal(found, expected, rtol=1e-2 if library in TABLES else 1e-9)
        assert_frame_equal(found[:2], expected[:2])
    found = kx.cross_validate(rows, y, models[:2], groups=made_by(library, LABELS))
    assert_frame_equal(found.table(), kx.cross_validate(X, Y, models[:2], groups=LABELS).table())
    found, expected = (
        kx.simulate(kx.Problem(lambda X: X[:, 0], design, 1), models[:2], at=at).table()
        for design, at in ((rows, test[0]), (X, QUERIES))
    )
    assert_frame_equal(found, expected)


@pytest.mark.default_cases(28)
@pytest.mark.parametrize("library", ARRAYS + TABLES)
@pytest.mark.parametrize("name", [name for name in estimators.__all__ if name[0].isupper()])
def test_estimators_give_numpy(library, name):
    y, make = LABELS if "Classifier" in name else Y, getattr(estimators, name)
    make = partial(make, radius=4) if name.startswith("Radius") else make
    fitted = make().fit(made_by(library, X), made_by(library, y))
    method = next(x for x in ("predict", "kneighbors", "transform") if hasattr(fitted, x))
    expected = getattr(make().fit(X, y), method)(QUERIES)
    for one in (fitted, pickle.loads(pickle.dumps(fitted))):
        found = getattr(one, method)(made_by(library, QUERIES))
        assert type(found[0]) is type(expected[0])
        pair = (x.toarray() if hasattr(x, "toarray") else x for x in (found, expected))
        assert_allclose(*pair, rtol=1e-6)
    if method == "predict":
        score = fitted.score(made_by(library, X), made_by(library, y))
        assert score == pytest.approx(make().fit(X, y).score(X, y))


@pytest.mark.parametrize("library", ARRAYS)
def test_closed_forms_and_weights_take_any_array(library):
    assert_equal(kx.theory.best_k(made_by(library, np.float32([100])), p=2), [10], library)
    weights = made_by(library, Y**2)
    assert_equal(kx.lstsq(X, Y, weights=weights).coef, kx.lstsq(X, Y, weights=Y**2).coef, library)


def test_tensors_come_in_without_a_copy_whatever_their_state():
    torch = pytest.importorskip("torch")
    rows = torch.asarray(X.copy())
    index = kx.Index(rows, copy=False)
    assert np.shares_memory(index._storage.X, rows.numpy())
    expected = kx.neighbors(X, QUERIES, 3)[1]
    assert_array_equal(kx.neighbors(rows.clone().requires_grad_(), QUERIES, 3)[1], expected)
    assert_array_equal(kx.neighbors(list(rows), QUERIES, 3)[1], expected)
    narrow = (rows - 4096).bfloat16()
    assert_array_equal(kx.neighbors(narrow, k=3)[1], kx.neighbors(narrow.float().numpy(), k=3)[1])
    with pytest.raises(TypeError, match="Sparse"):
        kx.neighbors(rows.to_sparse())


CALLS = {
    "lstsq": kx.lstsq,
    "fit": kx.KNN(1).fit,
    "cross_validate": lambda X, y: kx.cross_validate(X, y, Ridge(), cv=2),
    "resample": lambda X, y: kx.resample(X, y, kx.KNN(1), 2),
    "test set": lambda *test: kx.cross_validate(np.arange(9), np.arange(9), kx.KNN(1), test=test),
    "weights": lambda X, w: kx.lstsq(X, np.ones(len(X)), weights=w),
    "groups": lambda X, groups: kx.cross_validate(X, np.ones(len(X)), kx.KNN(1), groups=groups),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("labels", [range(12), list("abcdefghijkl"), np.arange(12) // 2])
def test_rows_in_another_order_are_refused(call, labels):
    frame = pd.DataFrame({"x": np.random.default_rng(1).permutation(12)}, labels)
    y = 2 * frame.x
    with pytest.raises(ValueError, match="same row labels in another order"):
        call(frame.sort_values("x"), y)
    call(frame.sort_values("x"), y.sort_values())
    call(frame.set_axis(range(100, 112)), y)


def test_estimators_match_rows_by_position():
    frame = pd.DataFrame({"x": [3.0, 1, 2]})
    fitted = estimators.LinearRegression().fit(frame.sort_values("x"), pd.Series([2.0, 4, 6]))
    assert_allclose(fitted.coef_, [2])


def test_a_row_given_as_a_series_is_matched_by_name():
    frame = pd.DataFrame(np.random.default_rng(0).random((9, 2)), columns=["a", "b"])
    y, row = frame.a + 10 * frame.b, pd.Series({"b": 2, "a": 1})
    assert_allclose(kx.lstsq(frame, y).predict([row, row[::-1]]), [21, 21])
    assert_allclose(kx.Linear().predict(frame, y, [row]), [[21]])
    assert kx.neighbors(frame, [frame.iloc[4][::-1]])[1] == [[4]]
    with pytest.raises(ValueError, match="names must match"):
        kx.lstsq(frame, y).predict([pd.Series({"a": 1, "c": 2})])


def hidden(values):
    return np.ma.masked_array(values, np.arange(values.size).reshape(values.shape) == 3)


@pytest.mark.parametrize(
    "call",
    [
        lambda: kx.neighbors(list(hidden(X))),
        lambda: kx.neighbors(pytest.importorskip("dask.array").from_array(hidden(X))),
        lambda: kx.lstsq(X, list(hidden(Y))),
        lambda: kx.KNN().fit(X, list(hidden(LABELS)), loss="zero_one"),
        lambda: kx.cross_validate(X, Y, kx.KNN(), groups=hidden(1.0 * LABELS)),
        lambda: kx.cross_validate(list(hidden(X)), Y, Ridge(), cv=2),
        lambda: estimators.KNeighborsClassifier().fit(X, hidden(LABELS)),
        lambda: estimators.KNeighborsRegressor().fit(X, Y, sample_weight=hidden(Y**2)),
        lambda: estimators.LinearRegression().fit(X, Y).predict(hidden(X)),
        lambda: estimators.LinearRegression().fit(X, Y).score(X, hidden(Y)),
    ],
)
def test_a_mask_is_never_ignored(call):
    with pytest.raises(ValueError, match="masked"):
        call()


@pytest.mark.parametrize("library", ["polars", "pyarrow"])
def test_nulls_and_text_in_a_table_are_named(library):
    module = pytest.importorskip(library)
    make = module.table if library == "pyarrow" else module.DataFrame
    with pytest.raises(ValueError, match="NaN at row 1, column 'b'"):
        kx.neighbors(make({"a": [1.0, 2], "b": [1, None]}))
    with pytest.raises(ValueError, match="text 'x' at row 0, column 'b'"):
        kx.neighbors(make({"a": [1.0, 2], "b": ["x", "y"]}))
    assert kx.neighbors(make({"a": [1.0, 2], "b": [True, False]}))[0][0] == 2**0.5
