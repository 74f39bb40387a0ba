"""`KNN(feature_weights="learn")`: its predictions, its weights, and their invariances."""

import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import sparse

import knn_xp as kx
from knn_xp.backend import Context
from knn_xp.kernels import registry
from knn_xp.models import Training
from knn_xp.models.knn.feature_weights import fit as fit_module
from knn_xp.models.knn.feature_weights.sample import Sample
from knn_xp.models.knn.feature_weights.surrogate import Parameters, Surrogate
from tests.models.naive_knn import naive_knn

# The table in docs/feature-weights.md.
EXPONENTS = [
    [1, 1, 1, -1, -1, -1],
    [-1, 1, -1, 1, -1, 1],
    [1, -1, -1, -1, 1, 1],
    [-1, -1, 1, 1, 1, -1],
]


def create_model(k=5, **options):
    return kx.KNN(k, feature_weights="learn", **options)


def learn_weights(X, y, **options):
    return np.asarray(create_model().fit(X, y, **options).feature_weights)


def draw_table(n, p=5, seed=0):
    """Only the first two columns matter, and the second is uncorrelated with y."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (n, p))
    return X, X[:, 0] + 2 * X[:, 1] ** 2 + 0.1 * rng.standard_normal(n)


def draw_frame(n):
    X, y = draw_table(n, p=3)
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(X, columns=["slope", "bowl", "noise $1$"])
    frame["region"] = rng.choice(["north", "south", "east"], n)
    frame["colour"] = rng.choice(["red", "green", "blue"], n)
    frame["constant"] = 7
    frame.loc[::9, "noise $1$"] = np.nan
    return frame, y + 2 * (frame["region"] == "east").to_numpy()


def predict_naively(X, y, queries, ks, feature_weights, **options):
    """Return the predictions under each weighting, `(4, len(ks), m)`."""
    ranks = np.argsort(np.argsort(-feature_weights, kind="stable"))
    predictions = []
    for exponents in np.array(EXPONENTS):
        factors = feature_weights * np.sqrt(2.0) ** exponents[ranks % 6] / X.std(axis=0)
        predictions.append(naive_knn(X * factors, y, queries * factors, ks, **options))
    return np.array(predictions)


# Predictions


def test_predictions_average_four_weightings(be):
    X, y = draw_table(40, p=8)
    X *= np.logspace(-3, 4, 8)
    queries = X[:5] * 0.9
    model = create_model([1, 4], weights="distance")
    fit = model.fit(be.array(X), be.array(y), engine=be.engine)
    weights = fit.feature_weights.to_numpy()

    np.testing.assert_array_equal(weights, learn_weights(X, y))
    expected = predict_naively(X, y, queries, [1, 4], weights, weights="distance").mean(axis=0)
    np.testing.assert_allclose(be.host(fit.predict(be.array(queries))), expected, atol=1e-9)


def test_probabilities_and_deviations_pool_the_weightings():
    X, y = draw_table(40)
    queries = draw_table(6, seed=1)[0]
    labels = np.where(y > 0.6, "high", "low")
    fit = create_model().fit(X, labels)
    is_low = (labels == "low") * 1.0
    expected = predict_naively(X, is_low, queries, [5], fit.feature_weights.to_numpy()).mean(axis=0)
    np.testing.assert_allclose(fit.predict_proba(queries)[..., 1], expected, atol=1e-12)
    np.testing.assert_array_equal(fit.predict(queries), np.where(expected > 0.501, "low", "high"))

    weights = learn_weights(X, y)
    mean, mean_square = (
        predict_naively(X, values, queries, [5], weights).mean(axis=0) for values in (y, y**2)
    )
    np.testing.assert_allclose(create_model().std(X, y, queries), np.sqrt(mean_square - mean**2))


@pytest.mark.parametrize(
    ("options", "loss"),
    [
        ({"metric": "manhattan", "scale": True}, "absolute"),
        ({"vote_ties": "nearest"}, "zero_one"),
        ({"vote_ties": "random", "class_weight": "balanced"}, "zero_one"),
    ],
)
def test_one_varying_column_gives_plain_knn(options, loss):
    rng = np.random.default_rng(0)
    X = np.column_stack([np.full(30, 0.1), rng.normal(size=30)])
    y = rng.permutation(30) % 3
    queries = X + np.array([0, 0.01])
    fit = create_model([2, 3], **options).fit(X, y, loss=loss)
    assert list(fit.feature_weights) == [0, 1]
    expected = kx.KNN([2, 3], **options).predict(X, y, queries, loss=loss)
    np.testing.assert_allclose(fit.predict(queries), expected)


# The weights


@pytest.mark.parametrize("engine", ["portable", "tuned"])
def test_surrogate_gradient_matches_finite_differences(engine):
    """The oracle solves for the bandwidths that keep each query's kernel sum constant."""
    rng = np.random.default_rng(0)
    n, k = 14, 4
    X = rng.normal(size=(n, 3))
    targets = rng.normal(size=(n, 2))
    row_weights = rng.uniform(0.5, 1.5, n)
    theta = np.array([0.5, 0.3, 0.2])

    def compute_distances(theta):
        return (X[:, None] - X) ** 2 @ theta + 1e-3 + 1e12 * np.eye(n)

    def compute_kernel(theta, bandwidths):
        return 1 / (1 + (compute_distances(theta) / bandwidths[:, None]) ** 8)

    initial_bandwidths = np.sort(compute_distances(theta), axis=1)[:, k]
    kernel_sums = compute_kernel(theta, initial_bandwidths).sum(axis=1)

    def compute_loss(theta, added_neighbors=0.0):
        bandwidths = initial_bandwidths
        for _ in range(8):
            kernel = compute_kernel(theta, bandwidths)
            excess = kernel.sum(axis=1) - kernel_sums - added_neighbors
            bandwidths = bandwidths * np.exp(-excess / (8 * kernel * (1 - kernel)).sum(axis=1))
        kernel = compute_kernel(theta, bandwidths) * row_weights
        residuals = kernel @ targets / kernel.sum(axis=1, keepdims=True) - targets
        return np.mean(row_weights * (residuals**2).sum(axis=1))

    sample = Sample(X[None], targets[None], row_weights[None, :, None], None)
    parameters = Parameters(theta[None], np.array([[k]]))
    ctx = Context.of(memory_mb=0.003, engine=engine)  # several tiles
    kernel = kx.kernels.find_kernel(registry.FEATURE_WEIGHTS, ctx)
    result = Surrogate(sample, n, ctx, kernel).compute_loss(parameters, with_gradient=True)

    step = 1e-5
    factors = np.exp(step * np.eye(3))
    differences = [compute_loss(theta * row) - compute_loss(theta / row) for row in factors]
    k_difference = compute_loss(theta, k * step) - compute_loss(theta, -k * step)
    assert result.loss[0, 0] == pytest.approx(compute_loss(theta))
    np.testing.assert_allclose(result.weight_gradient[0], np.array(differences) / (4 * step), 1e-5)
    assert result.k_gradient[0, 0] == pytest.approx(k_difference / (4 * step), rel=1e-5)


@pytest.mark.parametrize("target", ["numbers", "classes", "many classes", "several", "outliers"])
def test_irrelevant_columns_get_small_weights(target):
    X, y = draw_table(200)
    y, loss = {
        "numbers": (y, "squared"),
        "classes": (np.digitize(y, [0.3, 1]), "zero_one"),
        "many classes": (np.argsort(np.argsort(y)) // 6, "zero_one"),
        "several": (np.column_stack([X[:, 0], 2 * X[:, 1] ** 2]), "squared"),
        "outliers": (np.where(np.arange(200) % 50, y, 1e6), "absolute"),
    }[target]
    weights = learn_weights(X, y, loss=loss)
    assert weights.max() == 1
    assert weights[2:].max() < 0.75 * weights[:2].min()


def test_finds_an_interaction_and_drops_the_other_columns():
    X, _ = draw_table(400, p=6)
    weights = learn_weights(X, X[:, 2] * X[:, 4])
    assert list(np.flatnonzero(weights)) == [2, 4]


def test_rows_of_weight_zero_teach_nothing():
    X, y = draw_table(120)
    sample_weight = np.arange(120) % 2 * 3.0
    misleading = np.where(sample_weight > 0, y, 1e3 * X[:, 4])
    weights = learn_weights(X, misleading, sample_weight=sample_weight)
    np.testing.assert_array_equal(weights, learn_weights(X, y, sample_weight=sample_weight))
    assert weights[4] < 0.7 * weights[:2].min()
    assert learn_weights(X, misleading).argmax() == 4


def test_rows_of_one_group_do_not_predict_each_other():
    """Column 1 identifies a group, and with it the group's own noise."""
    rng = np.random.default_rng(0)
    groups = np.arange(200) // 5
    X = np.column_stack([rng.normal(size=200), rng.normal(size=40)[groups]])
    y = X[:, 0] + 3 * rng.normal(size=40)[groups]
    grouped, ungrouped = (
        create_model().train(Training(X[None], y[None, :, None], groups=labels), Context.of())
        for labels in (groups[None], None)
    )
    assert grouped.weights[0, 1] < 0.5 * ungrouped.weights[0, 1]


@pytest.mark.default_cases(2)
@pytest.mark.parametrize("n", [50, 270, 1100])
def test_row_order_units_and_tiles_do_not_matter(n):
    X, y = draw_table(n)
    X = np.round(3 * X)
    y = np.round(y)
    fit = create_model([1, 6]).fit(X, y)
    order = np.random.default_rng(1).permutation(n)
    rescaled = X * [1e-120, 0.1, 7, 1e120, 1] + [0, 5, -3, 0, 100]
    other = create_model([1, 6]).fit(
        rescaled[order], 1e150 * y[order], memory_mb=0.05 if n == 50 else 3, threads=1
    )
    np.testing.assert_array_equal(other.feature_weights, fit.feature_weights)
    np.testing.assert_allclose(other.predict(rescaled) / 1e150, fit.predict(X), atol=1e-9)


@pytest.mark.default_cases(3)
@pytest.mark.parametrize(("n", "p"), [(3, 9), (45, 7), (300, 5)])
@pytest.mark.parametrize("option", ["groups", "sample_weight", "loss"])
def test_the_kernel_learns_the_weights_of_portable_code(n, p, option):
    X, y = draw_table(n, p)
    values = {"groups": np.arange(n) // 2, "sample_weight": np.arange(n) % 3, "loss": "zero_one"}
    if option == "loss":
        y = np.argsort(np.argsort(y)) * 4 // n
    actual, expected = (
        create_model(1).fit(X, y, engine=engine, **{option: values[option]}).feature_weights
        for engine in ("tuned", "portable")
    )
    np.testing.assert_array_equal(actual, expected)


def test_searches_beyond_the_budget_are_not_kept():
    X, y = draw_table(60)
    fit = create_model().fit(X, y, memory_mb=0.02)
    np.testing.assert_allclose(fit.predict(X[:3]), create_model().predict(X, y, X[:3]))
    assert fit.trained._searches is None


@pytest.mark.exhaustive
def test_shuffled_and_weighted_batch_is_the_same_on_every_back_end(be):
    X, y = draw_table(260, p=3)
    targets = np.stack([y, X[:, 2]])
    sample_weight = 1.0 + np.arange(260) % 3
    fit = create_model().fit(
        be.array(X[None]), be.array(targets), sample_weight=be.array(sample_weight)
    )
    expected = [learn_weights(X, target, sample_weight=sample_weight) for target in targets]
    np.testing.assert_array_equal(fit.feature_weights, expected)


@pytest.mark.parametrize(
    ("X", "y", "expected"),
    [
        ([[1.0, 2.0]], [3.0], [0, 0]),
        ([[1.0, 2.0], [0.0, 2.0]], [3.0, 4.0], [1, 0]),
        (draw_table(9, p=12)[0], np.full(9, 0.1), np.ones(12)),
        ([[0.3, 1], [0.1 + 0.2, 2], [0.3, 3], [0.1 + 0.2, 4]], [0.0, 1.0, 0.0, 1.0], [0, 1]),
    ],
    ids=["one row", "two rows", "constant target", "rounding noise"],
)
def test_degenerate_tables(X, y, expected):
    fit = create_model(1).fit(X, y)
    np.testing.assert_array_equal(fit.feature_weights, expected)
    np.testing.assert_allclose(fit.predict(X)[0], y)


# Tables, storage and the plot


@pytest.fixture(scope="module")
def table_fit():
    return kx.Tuned(kx.Preprocessed(create_model([3, 8])), cv=2).fit(*draw_frame(120))


def test_weights_are_named_for_the_original_columns(table_fit):
    weights = table_fit.feature_weights
    assert list(weights.index) == list(draw_frame(9)[0])
    assert weights["constant"] == 0
    assert weights[["noise $1$", "colour"]].max() < weights[["slope", "bowl", "region"]].min()


def test_stored_fit_does_not_learn_again(table_fit, tmp_path, monkeypatch):
    queries = draw_frame(10)[0].assign(region="west")
    table_fit.save(tmp_path / "fit.npz")
    monkeypatch.delattr(fit_module, "learn_weights")
    for loaded in (kx.load(tmp_path / "fit.npz"), pickle.loads(pickle.dumps(table_fit))):
        pd.testing.assert_series_equal(loaded.feature_weights, table_fit.feature_weights)
        np.testing.assert_array_equal(loaded.predict(queries), table_fit.predict(queries))


def test_plot_has_a_bar_for_each_of_the_largest_weights(table_fit):
    weights = table_fit.feature_weights
    ax = kx.plots.feature_weights(table_fit, Figure().subplots(), max_columns=5)
    labels = ax.get_yticklabels()
    lengths = [bar.get_width() for bar in ax.patches]
    assert lengths == sorted(weights, reverse=True)[:5]
    assert lengths == [weights[label.get_text()] for label in labels]
    assert not any(label.get_parse_math() for label in labels)
    assert "Not shown: 1 more" in ax.get_xlabel()


def test_invalid_requests():
    X, y = draw_table(10)
    with pytest.raises(ValueError, match=r"must be 'learn' or None.*metric_params"):
        kx.KNN(feature_weights=np.ones(2))
    with pytest.raises(ValueError, match="cannot be combined with metric='cosine'"):
        create_model(metric="cosine")
    with pytest.raises(ValueError, match="cannot be combined with metric_params"):
        create_model(metric="minkowski", metric_params={"w": [1, 2]})
    with pytest.raises(TypeError, match="needs dense rows"):
        create_model().fit(sparse.csr_array(X), y)
    plain_fit = kx.KNN().fit(X, y)
    assert plain_fit.feature_weights is None
    with pytest.raises(ValueError, match="KNN has no feature weights"):
        kx.plots.feature_weights(plain_fit)
    with pytest.raises(ValueError, match=r"batch of training sets of shape \(2,\)"):
        kx.plots.feature_weights(create_model().fit(np.stack([X, X]), np.stack([y, y])))
    with pytest.raises(TypeError, match="not KNN"):
        kx.plots.feature_weights(create_model())


# Studies


@pytest.mark.parametrize("cv", ["loo", [(np.arange(3, 12), np.arange(3))]], ids=["loo", "split"])
def test_held_out_rows_take_no_part_in_learning(cv):
    X, y = draw_table(12)
    all_rows = np.arange(12)
    splits = [(np.delete(all_rows, row), [row]) for row in all_rows] if cv == "loo" else cv
    residuals = [
        create_model(2).predict(X[train], y[train], X[test])[0] - y[test] for train, test in splits
    ]
    result = kx.cross_validate(X, y, create_model(2), cv=cv)
    assert result.best.error == pytest.approx(np.mean(np.square(residuals)))


@pytest.mark.parametrize("design", ["random", "fixed"])
@pytest.mark.default_cases(3)
def test_simulation_matches_one_fit_for_each_replicate(be, design):
    problem = kx.problems.cubic(4)
    if design == "fixed":
        problem = kx.Problem(problem.truth, draw_table(20, p=4, seed=1)[0], 1.0)
    points = draw_table(3, p=4)[0]
    options = {"n": 20, "replicates": 4, "at": points}
    study = kx.simulate(problem, create_model([1, 3]), **options, **be.study)
    serial = kx.simulate(problem, create_model([1, 3]), **options, memory_mb=0.05, threads=1)
    np.testing.assert_allclose(study.table()["mse"], serial.table()["mse"], rtol=1e-9)
    if design == "random":
        batch = problem.sample(20, replicate=range(4))
        predictions = [
            create_model([1, 3]).predict(X, y, points) for X, y in zip(*batch, strict=True)
        ]
        mse = np.mean((np.array(predictions) - problem.truth(points)) ** 2, axis=(0, 2))
        np.testing.assert_allclose(study.table()["mse"], mse, rtol=1e-9)


@pytest.mark.exhaustive
def test_learned_weights_lift_the_curse_of_dimensionality():
    models = [kx.KNN(5), create_model(5)]
    study = kx.simulate(kx.problems.cubic(12, noise_sd=0.2), models, n=100, replicates=32)
    plain_error, weighted_error = study.table()["mse"]
    assert weighted_error < 0.2 * plain_error


@pytest.mark.exhaustive
def test_error_on_pure_noise_is_not_understated():
    """A mean of at most 4k rows has an error of at least σ²(1 + 1/(4k)) on new rows."""
    rng = np.random.default_rng(0)
    ratios = []
    for _ in range(20):
        X = rng.normal(size=(60, 30))
        y = rng.normal(size=60)
        ratios.append(kx.cross_validate(X, y, create_model(5)).best.error / y.var(ddof=1))
    assert np.mean(ratios) > 1.05


@pytest.mark.exhaustive
def test_small_tables_are_not_overfitted():
    """All columns matter equally, so there is nothing to gain."""
    problem = kx.Problem(lambda X: X.sum(axis=1), kx.Normal(p=6), 2.0)
    study = kx.simulate(problem, [kx.KNN(8, scale=True), create_model(8)], n=80, replicates=96)
    plain_error, weighted_error = study.table()["epe"]
    assert weighted_error < 1.05 * plain_error
