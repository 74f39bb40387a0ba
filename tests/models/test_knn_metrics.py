"""kNN under each kind of metric, against the same model on distances computed by SciPy."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.metrics import DistanceMetric

import knn_xp as kx
from tests.search.test_every_metric import CASES, W, compute_distance_matrix, generate_rows

NAMES = ["haversine", "weighted 1", "nan_euclidean", "hamming", "jaccard", "russellrao", "function"]


def mse(result):
    table = result.table()
    return table["mse" if "mse" in table else "error"].to_numpy()


@pytest.mark.default_cases(3)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("kind", ["normal", "binary"])
def test_studies_of_data_match_precomputed_distances(name, kind):
    (metric, parameters, distance), rng = CASES[name], np.random.default_rng(0)
    X, y = generate_rows(kind, name, rng, 60), rng.normal(size=60)
    own = kx.KNN([1, 4], metric=metric, metric_params=parameters)
    pairs = (
        (X, own),
        (compute_distance_matrix(distance, X, X), kx.KNN([1, 4], metric="precomputed")),
    )
    for study in (
        lambda X, model: pickle.loads(pickle.dumps(model.fit(X, y))).predict(X),
        lambda X, model: mse(kx.cross_validate(X, y, model, cv="loo")),
        lambda X, model: mse(kx.cross_validate(X, y, model, cv=4)),
        lambda X, model: mse(kx.resample(X, y, model, replicates=8)),
    ):
        assert_allclose(*(study(*pair) for pair in pairs), atol=1e-12)


@pytest.mark.parametrize(
    "options",
    [
        {"metric": "seuclidean"},
        {"metric": "sqeuclidean", "scale": True},
        {"metric": "minkowski", "p": 3, "metric_params": {"w": W}, "scale": True},
    ],
)
def test_a_row_left_out_is_left_out_of_the_variances(options):
    rng = np.random.default_rng(0)
    X, y = rng.standard_t(3, size=(50, 5)), rng.normal(size=50)
    model, errors = kx.KNN(4, weights="gaussian", bandwidth=2.0, **options), []
    for i in range(50):
        rest, others = np.delete(X, i, axis=0), np.delete(y, i)
        spread = rest.std(axis=0) if "scale" in options else rest.std(axis=0, ddof=1)
        name = options["metric"].replace("seuclidean", "euclidean")
        given = {"p": 3, "w": W} if name == "minkowski" else {}
        distances = cdist(X[i : i + 1] / spread, rest / spread, name, **given)[0]
        near = np.argsort(distances)[:4]
        weights = np.exp((distances.min() ** 2 - distances[near] ** 2) / 8)
        errors.append(y[i] - np.average(others[near], weights=weights))
    assert_allclose(mse(kx.cross_validate(X, y, model, cv="loo")), np.mean(np.square(errors)))


@pytest.mark.default_cases(9)
@pytest.mark.parametrize(
    ("options", "same"),
    [
        ({"metric": "sqeuclidean"}, {}),
        ({"metric": "seuclidean"}, {"scale": True}),
        ({"metric_params": {"w": [3] * 10}}, {}),
        ({"metric": DistanceMetric.get_metric("manhattan")}, {"metric": "manhattan"}),
    ],
)
def test_simulate(be, options, same):
    models = {"own": kx.KNN([1, 3], **options), "same": kx.KNN([1, 3], **same)}
    found = mse(kx.simulate(kx.problems.friedman1(), models, n=30, replicates=6, at=8, **be.study))
    assert_allclose(found[:2], found[2:], rtol=1e-9)


def test_missing_values_need_every_model_to_take_them():
    X, y = generate_rows("normal", "nan_euclidean", np.random.default_rng(0), 40), np.arange(40.0)
    model = kx.KNN([2, 3], metric="nan_euclidean", vote_ties="random")
    assert np.isfinite(mse(kx.cross_validate(X, y > 9, kx.Tuned(model), loss="zero_one"))).all()
    assert np.isfinite(mse(kx.cross_validate(X, y, model, test=(X[:9], y[:9])))).all()
    with pytest.raises(ValueError, match="X holds NaN"):
        kx.cross_validate(X, y, [model, kx.KNN(2)])


def test_models_with_arrays_compare_and_have_short_names():
    one, same, other = (kx.KNN(metric_params={"w": np.full(20, x)}) for x in (1, 1, 2))
    assert one == same != other
    assert hash(one) == hash(same)
    assert one.label == "KNN(metric_params={'w': [...]})"
    assert kx.KNN(metric_params={}).signature == "KNN(ties='share') k=[5]"


def test_a_checkpoint_knows_other_weights(tmp_path):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(40, 9)), rng.normal(size=40)
    first, second = (kx.KNN(metric_params={"w": rng.random(9)}) for _ in range(2))
    kx.cross_validate(X, y, first, checkpoint=tmp_path / "cv")
    with pytest.raises(ValueError, match="checkpoint"):
        kx.cross_validate(X, y, second, checkpoint=tmp_path / "cv")


def test_scale_is_refused_where_it_would_change_the_meaning():
    with pytest.raises(ValueError, match="'jaccard' takes the values as they stand"):
        kx.KNN(metric="jaccard", scale=True)
