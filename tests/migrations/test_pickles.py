"""Objects pickled by each version load, and give the answers that they gave then."""

import pickle
from operator import attrgetter

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import knn_xp as kx
from knn_xp.estimators import KNeighborsRegressor, LinearRegression, NearestNeighbors
from tests.oracles import DATA

STORED = sorted((file.parts[-3], file.stem) for file in DATA.glob("v*/pickles/*.pickle"))
# Whole numbers, so that rows tie and each rule for ties shows.
QUERIES = np.array([[1, 1], [2, 3], [4, 1], [3, 3], [2.5, 1.5], [1.3, 3.9]])


def load(name, version="v1"):
    return pickle.loads((DATA / version / "pickles" / f"{name}.pickle").read_bytes())


def queries_for(name):
    if "precomputed" in name:
        return np.random.default_rng(0).integers(0, 5, (6, 30)) * 1.0
    if "frame" in name:
        return pd.DataFrame(QUERIES, columns=["a", "b"])
    return QUERIES[:, :1] if "line" in name.split("-") else QUERIES


def answers(name, thing):
    """What a user can ask of `thing`, as arrays by name."""
    queries, kind = queries_for(name), name.split("-")[0]
    if kind in ("result", "sweep"):
        return dict(thing.table().select_dtypes("number").items())
    if kind == "index":
        asked = queries[["b", "a"]] if "frame" in name else queries
        return dict(zip(("distances", "indices"), thing.query(asked, 4), strict=True))
    if kind == "model":
        X = np.random.default_rng(0).integers(1, 5, (30, 2))
        return {"predict": thing.predict(X, np.arange(30.0), queries)}
    found = {}
    if hasattr(thing, "kneighbors"):
        found["distances"], found["indices"] = thing.kneighbors(queries)
    if hasattr(thing, "transform"):
        found["graph"] = thing.transform(queries).toarray()
    if hasattr(thing, "predict"):
        found["predict"] = thing.predict(queries)
    if "classifier" in name:
        shares = thing.predict_proba(queries)
        found["shares"] = np.hstack(shares) if isinstance(shares, list) else shares
    for attribute in ("n_neighbors_", "coef_", "intercept_"):
        if hasattr(thing, attribute):
            found[attribute] = getattr(thing, attribute)
    return found


@pytest.mark.default_cases(69)
@pytest.mark.parametrize(("version", "name"), STORED)
def test_a_stored_object_answers_as_it_did(version, name):
    expected = {}
    for file in (DATA / version / "pickles").glob("answers*.npz"):
        with np.load(file) as stored:
            expected |= {x.split("/")[1]: stored[x] for x in stored if x.startswith(f"{name}/")}
    assert expected
    thing = load(name, version)
    for one in (thing, pickle.loads(pickle.dumps(thing))):
        found = answers(name, one)
        for key, values in expected.items():
            if values.dtype.kind == "f":
                assert_allclose(found[key], values, rtol=1e-9, atol=1e-12, err_msg=key)
            else:
                assert_array_equal(found[key], values, err_msg=key)


def test_a_stored_estimator_keeps_its_rule_for_ties():
    regressor = load("regressor-default")
    assert regressor.get_params()["ties"] == "index"
    assert load("model-knn") == kx.KNN([3, 1], ties="index")
    assert regressor.set_params(n_neighbors=2).predict(QUERIES).shape == (6,)
    assert regressor.predict(None).shape == (30,)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "mahalanobis"])
def test_a_pickle_holds_the_rows_once_and_no_private_class(metric):
    X = np.random.default_rng(0).integers(1, 3, (2000, 10)) * 1.0
    regressor = KNeighborsRegressor(metric=metric, scale=True).fit(X, X[:, 0])
    regressor.predict(X)  # ties build more to search
    for thing in (kx.Index(X, metric=metric), NearestNeighbors(metric=metric).fit(X), regressor):
        stored = pickle.dumps(thing)
        assert len(stored) < 1.15 * X.nbytes
        assert not [name for name in (b"Space", b"Context", b"Training") if name in stored]


def test_what_version_1_fitted_to_tensors_loads():
    pytest.importorskip("torch")
    stored = pickle.loads((DATA / "v1" / "tensors.pickle").read_bytes())
    X, index, regressor, classifier, line = stored[0].numpy(), *stored[1:]
    assert_array_equal(index.query(X, 3)[1], kx.neighbors(X, X, 3)[1])
    for one, y in ((regressor, X[:, 0]), (classifier, 1 * (X[:, 0] > 0.5)), (line, X[:, 0])):
        assert_allclose(one.predict(X), clone(one).fit(X, y).predict(X))


def contexts():
    X = np.arange(6.0)[:, None]
    return {
        kx.Index(X): "_storage.ctx",
        KNeighborsRegressor().fit(X, X): "_outputs.ctx",
        LinearRegression().fit(X, X): "_fit._predictor.basis.ctx",
        kx.KNN().fit(X, X): "ctx",
    }


def test_a_pickle_takes_the_threads_of_the_machine_that_loads_it(monkeypatch):
    monkeypatch.setattr("knn_xp.backend.context.available_threads", lambda: 1)
    stored = {pickle.dumps(thing): path for thing, path in contexts().items()}
    chosen = pickle.dumps(kx.Index([1.0], threads=3, memory_mb=7))
    monkeypatch.setattr("knn_xp.backend.context.available_threads", lambda: 9)
    assert [attrgetter(path)(pickle.loads(one)).threads for one, path in stored.items()] == [9] * 4
    assert load("index-euclidean")._storage.ctx.threads == 9
    ctx = pickle.loads(chosen)._storage.ctx
    assert (ctx.threads, ctx.memory) == (3, 7 * 2**20)


def test_a_newer_pickle_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr("knn_xp.backend.pickles.VERSION", 4)
        stored = [pickle.dumps(thing) for thing in contexts()]
    for one in stored:
        with pytest.raises(ValueError, match="version 4, newer"):
            pickle.loads(one)


def test_options_that_wait_for_the_next_fit_still_do_after_loading():
    X = np.random.default_rng(0).random((30, 2)) * [1, 100]
    fitted = KNeighborsRegressor().fit(X, X[:, 0]).set_params(scale=True, metric="cosine")
    assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict(X), fitted.predict(X))
