import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import knn_xp as kx
from tests.models.naive_knn import naive_knn
from tests.oracles import read

KS = [3, 1, 8, 2]


def decay(distances):
    return 1 / (1 + distances)


WEIGHTINGS = [
    {},
    {"weights": "distance"},
    {"weights": "gaussian"},
    {"weights": "gaussian", "bandwidth": 0.7},
    {"weights": "epanechnikov"},
    {"weights": "epanechnikov", "bandwidth": 0.7},
    {"weights": decay},
]


def data(discrete, n=60, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.integers(0, 4, (n + 12, 2)) * 1.0 if discrete else rng.normal(size=(n + 12, 2))
    X[-3:] += 0.5
    return X[:n], rng.normal(size=n), X[n:]


def predict(be, model, X, y, queries, method="predict", **options):
    arrays = (be.array(x) for x in (X, y, queries))
    return be.host(getattr(model, method)(*arrays, engine=be.engine, **options))


@pytest.mark.parametrize("max_k", [2, 3, 10, 11])
def test_the_median_for_every_k(max_k):
    y = np.random.default_rng(max_k).normal(size=(40, max_k, 1))
    X = np.arange(max_k)[None, :, None]
    model = kx.KNN(range(1, max_k + 1), statistic="median")
    expected = [np.median(y[:, :k, 0], axis=1) for k in model.k]
    assert_allclose(model.predict(X, y, [[-1]], engine="portable").reshape(40, -1).T, expected)


def test_matches_r(be):
    train, test = read("workshop/train.csv"), read("workshop/test.csv")
    got = predict(be, kx.KNN(range(1, 31)), train.x, train.y, test.x)
    assert_allclose(got.T, read("workshop/knn_test_pred.csv"), rtol=0, atol=1e-10)
    grid = read("workshop/knn_grid_pred.csv")
    got = predict(
        be, kx.KNN([int(name[1:]) for name in grid.columns[1:]]), train.x, train.y, grid.x
    )
    assert_allclose(got.T, grid.iloc[:, 1:], rtol=0, atol=1e-10)


@pytest.mark.default_cases(15)
@pytest.mark.parametrize("statistic", ["mean", "median", "std"])
@pytest.mark.parametrize("ties", ["index", "share"])
@pytest.mark.parametrize("weighting", WEIGHTINGS)
def test_every_rule_matches_the_definition(be, weighting, ties, statistic):
    model = kx.KNN(KS, ties=ties, statistic=None if statistic == "std" else statistic, **weighting)
    method = "std" if statistic == "std" else "predict"
    for discrete, rows in [(False, None), (True, None), (True, np.linspace(0.5, 2, 60))]:
        X, y, queries = data(discrete)
        got = predict(be, model, X, y, queries, method, sample_weight=rows)
        expected = naive_knn(X, y, queries, KS, statistic, ties=ties, rows=rows, **weighting)
        assert_allclose(got, expected, atol=1e-12)


@pytest.mark.parametrize("ties", ["index", "share"])
@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_votes_are_means_of_indicators(be, ties, weights):
    X, y, queries = data(True)
    labels = np.digitize(y, [-0.5, 0.5]) * 7 - 7
    model = kx.KNN(KS, ties=ties, weights=weights)
    shares = naive_knn(X, np.eye(3)[labels // 7 + 1], queries, KS, ties=ties, weights=weights)
    assert_allclose(predict(be, model, X, labels, queries, "predict_proba"), shares, atol=1e-12)
    costs = np.array([[0, 1, 4], [2, 0, 1], [1, 3, 0]])
    for loss, matrix in [("zero_one", 1 - np.eye(3)), (costs, costs)]:
        cheapest = np.argmin((shares @ matrix).round(10), axis=-1)
        assert_array_equal(predict(be, model, X, labels, queries, loss=loss), cheapest * 7 - 7)


@pytest.mark.parametrize("ks", [range(1, 21), [20], [1, 40]])
def test_absolute_loss_takes_the_median(be, ks):
    X, y, queries = data(False)
    got = predict(be, kx.KNN(ks), X, y, queries, loss="absolute")
    assert_allclose(got, naive_knn(X, y, queries, ks, "median"), atol=1e-14)


@pytest.mark.parametrize(
    ("options", "X", "y", "query", "expected"),
    [
        ({"k": 3, "ties": "index"}, np.ones(1200), np.arange(1200), 0, 1),
        ({"k": 3}, np.ones(1200), np.arange(1200), 0, 599.5),
        ({"k": 3, "weights": "distance"}, [2, 2, 3], [4, 8, 100], 2, 6),
        ({"k": 3, "weights": "gaussian", "bandwidth": 1}, [50, 60, 70], [1, 2, 3], 0, 1),
        ({"k": 2, "weights": "distance"}, [1e-320, 2e-320], [3, 6], 0, 4),
        ({"k": 3000}, np.arange(3000), np.arange(3000), -1, 1499.5),
        ({"k": 1}, np.uint8([250, 30]), np.uint8([200, 250]), 5, 250),
        ({"k": 2}, np.uint8([250, 30]), np.uint8([200, 250]), 5, 225),
    ],
)
def test_cases(be, options, X, y, query, expected):
    assert_allclose(predict(be, kx.KNN(**options), X, y, [query]), [[expected]], rtol=1e-12)


@pytest.mark.parametrize("ties", ["index", "share"])
@pytest.mark.parametrize(("rule", "winner"), [("first", "ant"), ("nearest", "zebra")])
def test_tied_vote(be, ties, rule, winner):
    model = kx.KNN(2, vote_ties=rule, ties=ties)
    got = model.predict(be.array([1, 5]), ["zebra", "ant"], be.array([0]), engine=be.engine)
    assert got.tolist() == [[winner]]


def test_nearest_vote_does_not_depend_on_row_order_when_ties_are_shared(be):
    model = kx.KNN(2, vote_ties="nearest", ties="share")
    for y in ([1, 0], [0, 1]):
        assert predict(be, model, [1, -1], y, [0], loss="zero_one") == 0


def test_sample_and_class_weights(be):
    X, y = [1, 2, 3], [0, 0, 1]
    for model, options, expected in [
        (kx.KNN(3), {"sample_weight": [1, 1, 4]}, 2 / 3),
        (kx.KNN(3, class_weight={1: 4}), {}, 2 / 3),
        (kx.KNN(3, class_weight="balanced"), {}, 1 / 2),
    ]:
        assert_allclose(predict(be, model, X, y, [0], "predict_proba", **options)[..., 1], expected)


@pytest.mark.parametrize(
    "labels",
    [
        ["b", "b", "a"],
        [True, True, False],
        pd.Series(["b", "b", "a"]),
        pd.Categorical([-2, -2, -5]),
    ],
)
def test_labels_of_any_type_classify(labels):
    assert kx.KNN(1).predict([0, 1, 9], labels, [0, 1, 9])[0].tolist() == list(labels)


def test_scaling_comes_from_the_training_rows(be):
    X, y, queries = data(False)
    X, queries = X * [1, 1e6] + 5, queries * [3, 2e6]
    expected = naive_knn(X / X.std(axis=0), y, queries / X.std(axis=0), KS)
    assert_allclose(predict(be, kx.KNN(KS, scale=True), X, y, queries), expected, atol=1e-12)


def test_scaling_keeps_whole_numbers_tied_in_any_layout(be):
    X, y, queries = data(True, 300)
    X, queries = X[:, :1] + 3, queries[:, :1] + 3
    for rows in (np.hstack([X, X]), np.asfortranarray(np.hstack([X, X]))):
        got = predict(
            be, kx.KNN([5, 100], scale=True, ties="index"), rows, y, np.hstack([queries, queries])
        )
        assert_allclose(got, naive_knn(X, y, queries, [5, 100]), atol=1e-12)


def test_models_compare_by_value():
    a, b, c = (kx.KNN([1, 2], metric="mahalanobis", VI=s * np.eye(2)) for s in (1, 1, 2))
    assert len({a, b, c}) == 2
    assert a.label == "KNN(metric='mahalanobis', VI=[...])"


@pytest.mark.parametrize("seed", range(3))
def test_shared_ties_ignore_row_order_after_scaling(be, seed):
    X, y, queries = data(True, 300, seed)
    X, queries, order = X * 0.1 + 7, queries * 0.1 + 7, np.argsort(y)
    model = kx.KNN([1, 20, 70], scale=True, ties="share")
    assert_allclose(
        predict(be, model, X, y, queries),
        predict(be, model, X[order], y[order], queries),
        atol=1e-12,
    )


def test_shared_ties_widen_past_many_distinct_rows(be):
    X, y = np.eye(70), np.arange(70.0)
    assert_allclose(predict(be, kx.KNN(2, ties="share"), X, y, np.zeros((1, 70))), 34.5)


def test_random_ties_are_seeded_and_fair():
    def pick(seed):
        return kx.KNN(1, ties="random", seed=seed).predict([1, 1, 1, 1, 9], range(5), [0]).item()

    picks = [pick(seed) for seed in range(200)]
    assert picks[:5] == [pick(seed) for seed in range(5)]
    assert all(30 < picks.count(row) < 70 for row in range(4))


@pytest.mark.parametrize("ties", ["index", "share", "random"])
@pytest.mark.parametrize("memory_mb", [None, 0.01])
def test_batches_and_targets_equal_single_fits(be, ties, memory_mb):
    rng = np.random.default_rng(1)
    X, y, queries = rng.integers(0, 3, (2, 1, 20, 2)), rng.random((2, 3, 20, 4)), rng.random((7, 2))
    model = kx.KNN([1, 4], ties=ties, scale=True)
    got = predict(be, model, X, y, queries, memory_mb=memory_mb)
    assert got.shape == (2, 3, 2, 7, 4)
    for i, j in np.ndindex(2, 3):
        assert_allclose(got[i, j, ..., 2], model.predict(X[i, 0], y[i, j, :, 2], queries))


def test_queries_may_have_more_batch_axes_than_the_data(be):
    rng = np.random.default_rng(2)
    X, y, queries = rng.random((2, 20, 2)), rng.random((2, 20)), rng.random((3, 1, 5, 2))
    got = predict(be, kx.KNN(KS), X, y, queries)
    assert_allclose(got[2, 1], naive_knn(X[1], y[1], queries[2, 0], KS))


@pytest.mark.parametrize("ties", ["index", "share", "random"])
def test_precomputed_distances(be, ties):
    X, y, queries = data(True)
    between = [np.abs(rows[:, None] - X).sum(axis=-1) for rows in (X, queries)]
    got = predict(be, kx.KNN(KS, metric="precomputed", ties=ties), between[0], y, between[1])
    assert_allclose(got, kx.KNN(KS, metric="manhattan", ties=ties).predict(X, y, queries))


def test_shapes_types_and_frames():
    X, y, queries = data(False)
    expected = kx.KNN(3).predict(X, y, queries)
    assert expected.shape == (1, 12)
    assert_array_equal(kx.KNN(3).predict(X, y[:, None], queries), expected)
    assert kx.KNN(3).predict(X, y, queries[:0]).shape == (1, 0)
    assert kx.KNN(3).predict(*(np.float32(a) for a in (X, y, queries))).dtype == np.float32
    assert kx.KNN(1).predict(np.float32([0]), [1 + 1e-12], np.float32([0])).item() == 1 + 1e-12
    frame, asked = (pd.DataFrame(a, columns=["a", "b"]) for a in (X, queries))
    assert_array_equal(kx.KNN(3).predict(frame, y, asked[["b", "a"]]), expected)


def test_a_fit_keeps_its_own_data_and_pickles():
    X, y, queries = data(False)
    fit = kx.KNN(KS).fit(X, y)
    expected = fit.predict(queries)
    X[:], y[:] = 0, 0
    assert_array_equal(fit.predict(queries), expected)
    assert_array_equal(pickle.loads(pickle.dumps(fit)).predict(queries), expected)


@pytest.mark.exhaustive
def test_queries_are_not_cast_whole():
    rng = np.random.default_rng(0)
    queries, X = (
        rng.integers(0, 255, (4000, 1000), np.uint8),
        rng.integers(0, 255, (10, 1000), np.uint8),
    )
    tracemalloc.start()
    kx.KNN(3).predict(X, np.arange(10), queries, memory_mb=1, engine="portable")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * 2**20


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kx.KNN(0), "k=0"),
        (lambda: kx.KNN(2.5), "k=2.5"),
        (lambda: kx.KNN([]), "between 1 and"),
        (lambda: kx.KNN(range(10**12)), "between 1 and"),
        (lambda: kx.KNN(weights="far"), "weights='far'"),
        (lambda: kx.KNN(bandwidth=1), "kernel"),
        (lambda: kx.KNN(4).predict([1, 2], [1, 2], [0]), "k=4 exceeds the 2 training rows"),
        (lambda: kx.KNN(1).predict([1, 2], [1, 2, 3], [0]), "y has shape"),
        (lambda: kx.KNN(1).predict([1, 2], [1, np.nan], [0]), "y holds NaN at row 1"),
        (lambda: kx.KNN(1).predict([1, 2], ["a", None], [0], loss="zero_one"), "missing.*row 1"),
        (lambda: kx.KNN(1).predict([1, 2], ["a", np.nan], [0]), "missing.*row 1"),
        (lambda: kx.KNN(1).predict([1, 2], ["a", "b"], [0], loss="squared"), "text 'a'"),
        (lambda: kx.KNN(1).predict([1, 2], [0, 1], [0], loss=np.eye(3)), "2 classes"),
        (lambda: kx.KNN(1).predict([1, 2], [0, 1], [0], sample_weight=[1, -1]), "negative"),
        (lambda: kx.KNN(1).predict([1, 2], [0, 1], [0], sample_weight=[0, 1]), "weight zero"),
        (lambda: kx.KNN(1, weights=np.sum).predict([1, 2], [0, 1], [0]), "keep the shape"),
        (lambda: kx.KNN(1, class_weight={5: 1}).predict([1], ["a"], [0]), "class_weight names"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_with_shared_ties_the_last_distance_that_weights_see_is_the_kth(be):
    model = kx.KNN(2, ties="share", weights=lambda d: 1.5 - d / d[:, -1:])
    X, y = be.array([0.0, 2, -2, 50]), be.array([0.0, 1, 1, 0])
    assert_allclose(be.host(model.predict(X, y, [0], engine=be.engine)), [[0.25]])


def test_masked_labels_are_refused_and_a_categorical_column_classifies():
    with pytest.raises(ValueError, match="masked"):
        kx.KNN(1).fit([0, 1], np.ma.masked_equal([0, 1], 1), loss="zero_one")
    labels = pd.DataFrame({"kind": pd.Categorical([1, 1, 4])})
    assert kx.KNN(3).predict([0, 1, 2], labels, [0]).tolist() == [[1]]


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"weights": "distance"}, 16 / 11), ({"weights": "gaussian", "bandwidth": 1}, 1)],
)
def test_a_nearest_row_of_weight_zero_leaves_the_rest_their_weights(be, options, expected):
    X, y, weights = (be.array(x, float) for x in ([0, 50, 60], [9, 1, 2], [0, 1, 1]))
    found = kx.KNN(3, **options).predict(X, y, [0], sample_weight=weights, engine=be.engine)
    assert_allclose(be.host(found), [[expected]])


def test_a_frame_of_costs_must_have_sorted_labels():
    costs = pd.DataFrame([[0, 5], [1, 0]], index=["b", "a"], columns=["b", "a"])
    with pytest.raises(ValueError, match="sorted order"):
        kx.KNN(3).fit([0, 1, 2], list("aab"), loss=costs)
    assert kx.KNN(3).predict([0, 1, 2], list("aab"), [0], loss=costs.iloc[::-1, ::-1]) == "b"


@pytest.mark.parametrize("weighting", WEIGHTINGS)
@pytest.mark.parametrize("ties", ["share", "index", "random"])
@pytest.mark.parametrize("kind", ["distinct", "copies", "many copies", "weighted", "precomputed"])
def test_effective_parameters_are_the_trace_of_the_smoother(be, weighting, ties, kind):
    X, y, _ = data(kind != "distinct", 200 if kind == "many copies" else 40)
    options = {"sample_weight": np.linspace(0.1, 3, len(X))} if kind == "weighted" else {}
    if kind == "precomputed":
        X, weighting = np.abs(X[:, None] - X).sum(axis=-1), weighting | {"metric": kind}
    model = kx.KNN([*KS, 14], ties=ties, **weighting)
    smoothers = model.predict(X, np.eye(len(X)), X, **options)
    fit = model.fit(be.array(X), be.array(y), engine=be.engine, **options)
    assert_allclose(fit.effective_parameters(), np.trace(smoothers, axis1=1, axis2=2))


def test_studies_report_the_trace():
    X, y, _ = data(False, 40)
    models = [kx.KNN(10), kx.KNN(10, weights="distance")]
    for result in (
        kx.cross_validate(X, y, models),
        kx.simulate(kx.problems.step(1), models, 40, 8),
    ):
        assert [row.effective_parameters for row in result.settings] == [4, 40]
    X, labels = np.repeat([0, 1], 20), np.arange(40) % 20 < 5
    result = kx.cross_validate(X, labels, kx.KNN([10, 20], class_weight="balanced"))
    assert_allclose([row.effective_parameters for row in result.settings], [2, 2])
    undefined = kx.KNN(1, weights=lambda d: 1.5 - d / d[:, -1:])
    assert np.isnan(
        kx.simulate(kx.problems.step(1), undefined, 9, 8).settings[0].effective_parameters
    )


def test_the_trace_of_many_rows_comes_from_enough_of_them():
    X = np.random.default_rng(0).normal(size=(30_000, 2))
    distances = kx.neighbors(X, X, 11)[0]
    own = 1 / np.exp(-((distances[:, :10] / distances[:, 10:]) ** 2) / 2).sum(axis=1)
    assert_allclose(kx.KNN(10, weights="gaussian").effective_parameters(X), own.sum(), rtol=3e-3)


@pytest.mark.default_cases(3)
@pytest.mark.parametrize(
    ("values", "dtype"),
    [((0.3, 0.1 + 0.2), float), ((1, 1 - 2e-16), float), ((-3e20, -3e20 * (1 + 4e-16)), float),
     ((0.3, np.nextafter(np.float32(0.3), 1)), np.float32),
     ((1e-300, 1e-300 * (1 + 4e-16)), float)],
)  # fmt: skip
def test_scaling_leaves_a_column_that_is_constant_but_for_rounding(be, values, dtype):
    x = np.arange(1000.0)
    X, query = np.c_[x, np.resize(values, 1000)].astype(dtype), [[501, values[0] + 0.01]]
    assert predict(be, kx.KNN(1, scale=True), X, x, query) == 501
    assert predict(be, kx.KNN(1, scale=True), X, x**2, [[501, values[0] + 300]]) == 501**2
    X[:, 0] //= 10  # the copies of a row stay copies
    model = kx.KNN(3, scale=True, weights="distance")
    assert_allclose(predict(be, model, X, x, X[500:502]), 504.5)
    noisy, plain = (
        kx.cross_validate(be.array(rows), be.array(x), model, engine=be.engine).best.error
        for rows in (X, X[:, :1])
    )
    assert noisy == pytest.approx(plain)


@pytest.mark.parametrize(
    "values",
    [np.array([2.0**52, 2.0**52 + 1]), np.float32([20240100, 20240102]), np.array([1e-300, 2e-300]),
     np.array([1, 1 + 1e-12])],
)  # fmt: skip
def test_scaling_keeps_small_differences_that_are_real(be, values):
    X = np.c_[np.arange(100), np.resize(values, 100)].astype(values.dtype)
    assert_array_equal(
        predict(be, kx.KNN(9, scale=True), X, np.arange(100) % 2, X[50:52]), [[0, 1]]
    )
