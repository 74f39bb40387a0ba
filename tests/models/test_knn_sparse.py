"""kNN on sparse rows predicts as on the same rows made dense, alone and in the studies."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import ShuffleSplit
from sklearn.naive_bayes import MultinomialNB

import knn_xp as kx
from tests.search.test_sparse import generate_rows

OPTIONS = [
    {}, {"metric": "cosine"}, {"metric": "cosine", "weights": "distance"},
    {"metric": "manhattan", "ties": "index", "weights": "gaussian"}, {"ties": "random"},
    {"metric": "chebyshev", "statistic": "median"},
]  # fmt: skip


def data(kind, n=150):
    rng = np.random.default_rng(n)
    return generate_rows(kind, rng, n, 30), rng.integers(0, 3, n), generate_rows(kind, rng, 25, 30)


@pytest.mark.default_cases(2)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("kind", ["short", "counts", "copies"])
def test_fits_and_validation_match_the_dense_ones(kind, options):
    (X, y, queries), model = data(kind), kx.KNN(k=[1, 4, 9], **options)
    rows, asked, plain = sp.csr_array(X), sp.csr_array(queries), {"engine": "portable"}
    expected, fit = (
        model.fit(X, y, **plain),
        pickle.loads(pickle.dumps(model.fit(rows, y, **plain))),
    )
    for found in (fit.predict(asked), fit.predict(queries), expected.predict(asked)):
        assert_allclose(found, expected.predict(queries), atol=1e-12)
    assert_allclose(fit.effective_parameters(), expected.effective_parameters())
    for cv in ("loo", 3):
        found, dense = (kx.cross_validate(x, y, model, cv=cv, **plain).table() for x in (rows, X))
        assert_allclose(
            found[["error", "train_error"]], dense[["error", "train_error"]], atol=1e-12
        )


@pytest.mark.exhaustive
@pytest.mark.parametrize("cv", ["loo", 4, ShuffleSplit(3, test_size=0.5, random_state=0), "test"])
def test_classes_tuning_and_other_libraries(cv):
    X, y, queries = data("copies", 60)
    knn = kx.KNN(k=[1, 5], metric="cosine", class_weight="balanced")
    models = [knn, kx.Tuned(knn, cv=3 if isinstance(cv, str) else cv), MultinomialNB()]

    def errors(train, test):
        how = {"test": (test(queries), y[:25])} if cv == "test" else {"cv": cv}
        found = kx.cross_validate(train(X), y, models, loss="zero_one", engine="portable", **how)
        return found.table()[["error", "train_error"]]

    expected = errors(np.asarray, np.asarray)
    assert_allclose(errors(sp.coo_matrix, np.asarray), expected)
    if cv == "test":
        assert_allclose(errors(sp.csr_array, sp.csc_array), expected)
        assert_allclose(errors(np.asarray, sp.csc_array), expected)


@pytest.mark.default_cases(4)
@pytest.mark.parametrize("options", [{}, {"statistic": "median"}, {"ties": "random"}], ids=str)
@pytest.mark.parametrize("scheme", ["halves", "bootstrap"])
def test_resampling_matches_the_dense_one(scheme, options):
    (X, y, queries), model = data("counts", 60), kx.KNN(k=[1, 5], metric="cosine", **options)
    run = {"replicates": 8, "scheme": scheme, "engine": "portable"}
    for test in (0.3, (queries, y[:25])):
        found, dense = (kx.resample(x, y, model, test=test, **run) for x in (sp.csr_array(X), X))
        assert_allclose(*(x.table()[["error", "variance"]] for x in (found, dense)), atol=1e-12)


@pytest.mark.parametrize("ties", ["share", "index"])
def test_studies_with_generate_rows_zeros_agree_on_both_engines(ties):
    problem = kx.Problem(
        truth=lambda X: X[..., 0], features=lambda rng, n: rng.integers(-1, 2, (n, 2)), noise_sd=1
    )
    model = kx.KNN(k=[1, 9], metric="cosine", ties=ties)
    portable, tuned = (
        kx.simulate(problem, model, n=20, replicates=16, engine=x).table().mse
        for x in ("portable", "tuned")
    )
    assert_allclose(tuned, portable, rtol=1e-9)


def test_a_query_that_shares_no_term_gets_the_mean_of_all_rows():
    X, y = sp.random_array((400, 50), density=0.1, rng=0), np.arange(400.0)
    X = sp.hstack([X, sp.csr_array((400, 1))])
    queries = sp.csr_array(([1.0], ([0], [50])), shape=(2, 51))
    assert_allclose(kx.KNN(k=3, metric="cosine").predict(X, y, queries), y.mean())


def tying_rows(kind, rng, n):
    """Rows of two terms each, most pairs of which tie."""
    X = np.zeros((n, 120))
    first = rng.integers(0, 4 if kind == "one-hot" else 60, n)
    X[np.arange(n), first], X[np.arange(n), rng.integers(60, 120, n)] = 1, 1
    if kind != "one-hot":
        X *= rng.random(X.shape) - (kind == "signed") / 2
        X[:2], X[5:17] = 0, X[4] if kind == "copies" else X[5:17]
    return X


@pytest.mark.default_cases(1)
@pytest.mark.parametrize(
    ("kind", "engine"),
    [("text", "portable"), ("copies", "tuned"), ("signed", "tuned"), ("one-hot", "portable")],
)
@pytest.mark.parametrize(
    ("options", "loss"),
    [
        ({}, "squared"),
        ({"weights": "distance"}, "zero_one"),
        ({"weights": "gaussian", "metric": "euclidean"}, "squared"),
        ({"class_weight": "balanced", "vote_ties": "nearest"}, "zero_one"),
        ({"weights": lambda d: 1 / (1 + d)}, "squared"),
    ],
)
def test_long_ties_are_shared_as_among_dense_rows(options, loss, kind, engine):
    rng, model = np.random.default_rng(1), kx.KNN(k=[1, 6], **{"metric": "cosine", **options})
    X, queries, weights = tying_rows(kind, rng, 100), tying_rows(kind, rng, 20), rng.random(100)
    y = rng.integers(0, 3, 100) if loss == "zero_one" else rng.normal(size=(100, 2))

    def results(rows, engine):
        run = {"loss": loss, "engine": engine}
        fit = model.fit(rows, y, sample_weight=weights, **run)
        yield fit.predict(queries) if loss == "squared" else fit.predict_proba(queries)
        for cv in ("loo", 4):
            yield kx.cross_validate(rows, y, model, cv=cv, **run).table()[["error", "train_error"]]
        one = y if y.ndim == 1 else y[:, 0]
        yield kx.resample(rows, one, model, replicates=8, scheme="bootstrap", **run).table().error

    pairs = zip(results(sp.csr_array(X), engine), results(X, "portable"), strict=True)
    for found, expected in pairs:
        assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_the_trace_counts_a_row_of_zeros_as_tied_with_all(weights):
    X, model = data("text", 40)[0], kx.KNN(k=3, metric="cosine", weights=weights)
    X[:5] = 0
    smoother = model.predict(X, np.eye(40), X)[0]
    assert_allclose(model.effective_parameters(sp.csr_array(X)), np.trace(smoother))


def test_random_votes_depend_on_the_query_alone():
    X, y, queries = data("text")
    fit = kx.KNN(k=2, vote_ties="random").fit(sp.csr_array(X), y, loss="zero_one")
    found = fit.predict(sp.csr_array(queries))[0]
    assert_array_equal(fit.predict(queries[::-1])[0], found[::-1])
    shares = fit.predict_proba(queries)[0]
    assert_allclose(shares[np.arange(25), found], shares.max(axis=1))
    assert np.any(found != shares.argmax(axis=1))


def test_a_checkpoint_knows_its_sparse_rows(tmp_path):
    X, y, _ = data("text")
    run = {"y": y, "models": kx.KNN(k=3), "checkpoint": tmp_path / "cv.npz"}
    first = kx.cross_validate(sp.csr_array(X), **run)
    assert kx.cross_validate(sp.csc_array(X), **run).best.error == first.best.error
    with pytest.raises(ValueError, match="digest of the data"):
        kx.cross_validate(sp.csr_array(X[:, ::-1]), **run)


def test_models_that_need_dense_rows_say_so():
    X, y, queries = data("text")
    with pytest.raises(TypeError, match="scale=True centres the columns"):
        kx.KNN(scale=True).fit(sp.csr_array(X), y)
    with pytest.raises(TypeError, match="X is sparse, and Ridge needs dense rows"):
        kx.cross_validate(sp.csr_array(X), y, [kx.KNN(), kx.Ridge()])
    with pytest.raises(TypeError, match="X is sparse, and Linear needs dense rows"):
        kx.Linear().fit(sp.csr_array(X), y)
    fit = kx.Linear().fit(X, y)
    assert_array_equal(fit.predict(sp.csr_array(queries)), fit.predict(queries))
