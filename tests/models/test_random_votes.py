"""`vote_ties="random"`: fair draws that depend on the seed and the query alone."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from scipy.stats import chisquare

import knn_xp as kx
from knn_xp.estimators import KNeighborsClassifier
from tests.studies.cross_validation.helpers import run_cross_validation

MODEL = kx.KNN([2, 4], vote_ties="random", seed=5)


def labelled(classes=3, levels=None):
    rng = np.random.default_rng(0)
    X = rng.random((160, 2)) if levels is None else rng.integers(0, levels, (160, 2)) * 1.0
    return X[:120], rng.permutation(120) % classes, X[120:]


@pytest.mark.parametrize(
    "queries", [np.linspace(0, 1, 3000), 1.7e9 + np.arange(3000)], ids=["fractions", "times"]
)
def test_each_tied_class_wins_equally_often(queries):
    def winners(seed):
        model = kx.KNN(7, vote_ties="random", seed=seed)
        return model.predict(np.arange(7), [0, 0, 1, 2, 2, 3, 3], queries, loss="zero_one")[0]

    counts = np.bincount(winners(0))
    assert counts[1] == 0
    assert chisquare(counts[[0, 2, 3]]).pvalue > 1e-3
    assert np.mean(winners(0) == winners(2**40)) == pytest.approx(1 / 3, abs=0.03)


@pytest.mark.parametrize("classes", [2, 3, 60])
@pytest.mark.parametrize("levels", [None, 12])
def test_only_the_seed_and_the_query_matter(be, classes, levels):
    X, y, queries = labelled(classes, levels)
    expected = MODEL.predict(X, y, queries, loss="zero_one", engine="portable")
    shares = MODEL.predict_proba(X, y, queries)
    won = np.take_along_axis(shares, expected[..., None], axis=2)[..., 0]
    assert_allclose(won, shares.max(axis=2))
    assert (expected != shares.argmax(axis=2)).any()
    arrays = map(be.array, (X[::-1], y[::-1], queries[::-3]))
    found = MODEL.predict(*arrays, loss="zero_one", engine=be.engine, memory_mb=0.02)
    assert_array_equal(be.host(found), expected[:, ::-3])


def test_the_order_of_precomputed_distances_does_not_matter():
    (X, y, queries), model = labelled(), kx.KNN(2, metric="precomputed", vote_ties="random")
    found = [
        model.predict(
            cdist(X[order], X[order]), y[order], cdist(queries, X[order]), loss="zero_one"
        )
        for order in (slice(None), slice(None, None, -1))
    ]
    assert_array_equal(*found)


@pytest.mark.parametrize("levels", [None, 4])
def test_held_out_rows_get_the_draws_of_refits(be, levels):
    X, y, _ = labelled(levels=levels)
    rest = np.array([np.delete(np.arange(120), row) for row in range(120)])
    wrong = MODEL.predict(X[rest], y[rest], X[:, None], loss="zero_one")[..., 0] != y[:, None]
    assert_allclose(
        run_cross_validation(be, X, y, MODEL, loss="zero_one").table().error, wrong.mean(axis=0)
    )


def test_the_estimator_agrees_and_survives_pickling():
    X, y, queries = labelled()
    fitted = KNeighborsClassifier(2, vote_ties="random", seed=5).fit(X, y)
    expected = MODEL.predict(X, y, queries, loss="zero_one")[0]
    assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict(queries), expected)


@pytest.mark.exhaustive
def test_a_study_is_the_same_on_every_back_end(be):
    problem, options = kx.problems.mixture(), {"n": 30, "replicates": 64}
    ours = kx.simulate(problem, MODEL, **options, **be.study).table()
    plain = kx.simulate(problem, MODEL, **options, engine="portable", memory_mb=0.2).table()
    assert_allclose(ours[["error", "bias"]], plain[["error", "bias"]], rtol=1e-9)


def test_each_replicate_draws_anew():
    """The two rows always disagree, so the prediction at any point is the toss of a coin."""
    problem = kx.Problem(probabilities=lambda X: X[:, 0], features=[0.0, 1.0])
    study = kx.simulate(problem, kx.KNN(2, vote_ties="random"), replicates=2000, at=[0.1])
    assert study.table().error[0] == pytest.approx(0.5, abs=0.03)
