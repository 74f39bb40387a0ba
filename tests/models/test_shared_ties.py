"""Under default settings, every interface shares ties and ignores the order of the rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import KFold

import knn_xp as kx
from knn_xp.estimators import KNeighborsClassifier, KNeighborsRegressor
from knn_xp.models import Training, Workload
from knn_xp.models.losses import Loss
from knn_xp.models.protocol import prepare_resamples
from tests.models.naive_knn import naive_knn, naive_weights
from tests.models.test_knn import WEIGHTINGS, predict

KS = [3, 1, 8, 2]
KINDS = ["binary", "rounded", "tenths", "duplicated", "clump"]


def tied_rows(kind, rng, *shape):
    X = rng.normal(size=(*shape, 2))
    match kind:
        case "binary":
            return 1.0 * (X > 0)
        case "rounded":
            return (2 * X).round()
        case "tenths":
            return (X / 3).round(1)
        case "duplicated":
            X[..., :4, :] = X[..., 4:8, :]
        case "clump":
            X[..., ::3, :] = 0
    return X


@pytest.mark.default_cases(12)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "options",
    [{}, {"statistic": "median"}, {"weights": "distance"}, {"scale": True}, {"metric": "chebyshev"},
     {"weights": "distance", "statistic": "median", "scale": True}, {"metric": "mahalanobis"},
     {"weights": lambda d: np.ones(d.shape) / np.arange(1, d.shape[1] + 1)}],
)  # fmt: skip
def test_row_order_changes_no_prediction(kind, options):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        X, y, queries = tied_rows(kind, rng, 90), rng.normal(size=90), tied_rows(kind, rng, 20)
        order, queries, model = rng.permutation(90), np.vstack([queries, X]), kx.KNN(KS, **options)
        assert_allclose(
            model.predict(X[order], y[order], queries), model.predict(X, y, queries), atol=1e-9
        )


@pytest.mark.default_cases(12)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("classes", [2, 5, 40])
@pytest.mark.parametrize(
    "options", [{}, {"vote_ties": "nearest"}, {"class_weight": "balanced"}, {"weights": "distance"}]
)
def test_row_order_changes_no_vote(be, kind, classes, options):
    rng = np.random.default_rng(classes)
    X, y, order = tied_rows(kind, rng, 90), rng.integers(classes, size=90), rng.permutation(90)
    first, second = (
        KNeighborsClassifier(3, engine=be.engine, **options).fit(be.array(X[at]), be.array(y[at]))
        for at in (np.arange(90), order)
    )
    assert_array_equal(be.host(first.predict(be.array(X))), be.host(second.predict(be.array(X))))
    assert_array_equal(be.host(first.predict(None))[order], be.host(second.predict(None)))


def test_rows_sorted_by_class_validate_as_shuffled_ones_do(be):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 2, (1000, 3))
    y = X[:, 0] ^ (rng.random(1000) < 0.25)
    errors = [
        kx.cross_validate(
            be.array(X[at]), be.array(y[at]), kx.KNN(15), loss="zero_one", engine=be.engine
        ).best.error
        for at in (np.argsort(y, stable=True), np.arange(1000))
    ]
    assert errors == pytest.approx([np.mean(y != X[:, 0])] * 2)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("statistic", ["mean", "median"])
@pytest.mark.parametrize("weighting", WEIGHTINGS[:3] + WEIGHTINGS[-1:])
@pytest.mark.parametrize(("sets", "asked"), [(3, 3), (3, 1), (1, 1), (1, 3)])
def test_a_batch_shares_ties_as_its_members_do(be, kind, statistic, weighting, sets, asked):
    rng = np.random.default_rng(sets)
    X, queries = tied_rows(kind, rng, sets, 60), tied_rows(kind, rng, asked, 12)
    X[1:2] = rng.normal(size=(60, 2))
    y = rng.normal(size=(3, 60))
    got = predict(be, kx.KNN(KS, statistic=statistic, **weighting), X, y[..., None], queries)
    for i in range(3):
        rows, at = X[i % sets], queries[i % asked]
        expected = naive_knn(rows, y[i], at, KS, statistic, ties="share", **weighting)
        assert_allclose(got[i], expected, atol=1e-12)


@pytest.mark.default_cases(15)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scheme", ["halves", "bootstrap"])
@pytest.mark.parametrize(
    "options",
    [*WEIGHTINGS[:3], WEIGHTINGS[-1], {"statistic": "median"}, {"classes": 3}, {"classes": 12},
     {"classes": 3, "class_weight": {1: 3}}, {"statistic": "median", "weights": "gaussian"},
     {"classes": 150}],
)  # fmt: skip
def test_resamples_share_ties_among_the_rows_that_they_hold(be, kind, scheme, options):
    rng, ctx, options = np.random.default_rng(1), be.context(), dict(options)
    X, y, queries = tied_rows(kind, rng, 300), rng.normal(size=300), tied_rows(kind, rng, 9)
    data = Training(be.array(X[None]), be.array(y[None, :, None]))
    if classes := options.pop("classes", 0):
        labels = rng.integers(classes, size=300)
        y, codes = np.eye(classes)[labels], be.array(labels[None, :, None])
        data = Training(data.X, codes, Loss("zero_one"), np.arange(classes))
    model = kx.KNN(KS, **options)
    weights = np.where(y[:, 1], 3, 1) if options.pop("class_weight", None) else np.ones(300)
    picks = [rng.choice(300, 150, replace=scheme == "bootstrap") for _ in range(3)]
    picks.append(np.argsort(X[:, 0])[:150])  # one that is far from some queries
    counts = np.stack([np.bincount(rows, minlength=300) for rows in picks]).astype(np.int16)
    workload = Workload(
        operation="resample", data=data, n=150, p=X.shape[1], query_count=9, batch=4, x_batch=1
    )
    plan = model.select_plan(workload, ctx)
    estimator = prepare_resamples(model, plan, data, be.array(queries[None]), 150, ctx)
    got = be.host(estimator(be.array(counts), np.arange(4), ctx)(slice(0, 9)).values)
    for own, rows in zip(got, picks, strict=True):
        expected = naive_knn(
            X[rows], y[rows], queries, KS, ties="share", rows=weights[rows], **options
        )
        assert_allclose(own.swapaxes(0, 1).reshape(expected.shape), expected, atol=1e-12)


@pytest.mark.default_cases(5)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("statistic", ["mean", "median"])
@pytest.mark.parametrize("weighting", WEIGHTINGS[:3])
@pytest.mark.parametrize("folds", [4, 120])
def test_folds_share_ties_among_their_training_rows(be, kind, statistic, weighting, folds):
    rng = np.random.default_rng(2)
    X, y = tied_rows(kind, rng, 120), rng.normal(size=120)
    X[:30] += 9 * (statistic == "mean")  # a fold that is a cluster of its own
    errors = np.empty((len(KS), 120))
    for train, rest in KFold(folds).split(X):
        fitted = naive_knn(X[train], y[train], X[rest], KS, statistic, ties="share", **weighting)
        errors[:, rest] = (fitted - y[rest]) ** 2
    model, cv = kx.KNN(KS, statistic=statistic, **weighting), KFold(4) if folds == 4 else "loo"
    result = kx.cross_validate(be.array(X), be.array(y), model, cv=cv, engine=be.engine)
    assert_allclose(result.table()["error"], errors.mean(axis=1), rtol=1e-10)


def test_held_out_medians_of_weighted_copies():
    rng = np.random.default_rng(3)
    X, y, weights = tied_rows("binary", rng, 80), rng.normal(size=80), rng.exponential(size=80) ** 3
    got = KNeighborsRegressor(statistic="median").fit(X, y, sample_weight=weights).predict(None)
    for row, rest in enumerate(~np.eye(80, dtype=bool)):
        options = {"ties": "share", "rows": weights[rest]}
        assert got[row] == naive_knn(X[rest], y[rest], X[[row]], [5], "median", **options).item()


@pytest.mark.parametrize("kind", ["binary", "rounded", "duplicated"])
@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("noise", [0.5, lambda X: 1 + X[:, 0] ** 2])
def test_a_study_of_discrete_rows_shares_ties(be, kind, p, noise):
    rng = np.random.default_rng(4)
    X, points = tied_rows(kind, rng, 40)[:, :p], tied_rows(kind, rng, 9)[:, :p]
    problem = kx.Problem(lambda X: X[:, 0], lambda rng, n: rng.permutation(X), noise_sd=noise)
    table = kx.simulate(problem, kx.KNN(KS), 40, 16, at=points, **be.study).table()
    w = np.array([[naive_weights(X, point, k, ties="share") for point in points] for k in KS])
    variances = np.broadcast_to(noise(X) if callable(noise) else noise, 40) ** 2
    assert_allclose(table["variance"], (w**2 @ variances).mean(axis=1), atol=1e-9)
    assert_allclose(table["bias2"], ((w @ X[:, 0] - points[:, 0]) ** 2).mean(axis=1), atol=1e-9)


@pytest.mark.parametrize("copies", [2, 30])
def test_a_tied_row_of_weight_zero_raises_no_error_by_coming_first(be, copies):
    X, weights = np.r_[np.zeros(copies), 5:25], np.r_[np.zeros(copies - 1), np.ones(21)]
    got = predict(be, kx.KNN(1), X, np.arange(copies + 20), [0, 5, 6, 7], sample_weight=weights)
    assert_allclose(got[0], copies + np.arange(-1, 3))


def test_a_function_of_the_distances_gets_k_of_them():
    model = kx.KNN(3, weights=lambda d: np.broadcast_to([3.0, 2.0, 1.0], d.shape))
    assert_allclose(model.predict([0, 1, 1, -1, 9], [6, 0, 3, 9, 99], [0]), [[5]])


def test_the_label_follows_the_default_and_the_signature_follows_stored_checkpoints():
    shared, by_index = kx.KNN([3, 1]), kx.KNN([3, 1], ties="index")
    assert (shared.label, by_index.label) == ("KNN", "KNN(ties='index')")
    assert (shared.signature, by_index.signature) == ("KNN(ties='share') k=[3, 1]", "KNN k=[3, 1]")


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("loss", ["squared", "absolute"])
@pytest.mark.parametrize("memory_mb", [None, 0.2])
def test_resamples_of_distinct_rows_that_all_tie(loss, memory_mb):
    y, test = np.random.default_rng(0).normal(size=200), (np.zeros((30, 200)), np.zeros(30))
    study = {"test": test, "loss": loss, "keep_predictions": True, "memory_mb": memory_mb}
    few, every = kx.resample(
        np.eye(200), y, [kx.KNN(3), kx.KNN(100)], 4, **study
    ).predictions.swapaxes(0, -2)
    assert_allclose(few, every)
