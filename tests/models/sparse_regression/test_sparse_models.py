"""What the three sparse regressions share: inputs, batches, studies and storage."""

import pickle
import tracemalloc

import matplotlib.pyplot as plt
import numpy as np
import pytest

import knn_xp as kx
from tests.models.sparse_regression.reference import SOLVER_BACKENDS, make_data

MODELS = {
    "lasso": kx.Lasso([0.5, 0.02], relaxation=[0, 1]),
    "stepwise": kx.ForwardStepwise([0, 2, 5]),
    "best": kx.BestSubset([0, 2, 5]),
}
PROBLEM = kx.problems.sparse_linear(p=6, nonzero_count=3)


@pytest.fixture(params=MODELS)
def model(request):
    return MODELS[request.param]


@pytest.fixture(params=["portable", "tuned"])
def engine(request):
    return request.param


@pytest.mark.default_cases(4)
@pytest.mark.parametrize("be", SOLVER_BACKENDS, indirect=True)
@pytest.mark.parametrize("shares_rows", [False, True])
def test_each_member_and_target_of_a_batch_is_fitted_alone(be, model, shares_rows):
    members = [
        make_data(kind, seed) for seed, kind in enumerate(["plain", "duplicates", "constant"])
    ]
    X = np.stack([members[0][0] if shares_rows else X for X, _ in members])
    y = np.stack([np.column_stack([y, y[::-1]]) for _, y in members])
    queries = X[0, :4] + 1
    rows = X[:1] if shares_rows else X
    predictions = model.predict(be.array(rows), be.array(y), be.array(queries), engine=be.engine)
    for member, target in np.ndindex(3, 2):
        expected = model.predict(X[member], y[member, :, target], queries)
        np.testing.assert_allclose(be.host(predictions)[member, ..., target], expected, atol=1e-10)


@pytest.mark.default_cases(6)
@pytest.mark.parametrize("kind", ["plain", "wide", "indicators", "far"])
def test_whole_weights_repeat_rows(model, engine, kind):
    X, y = make_data(kind)
    weights = (np.arange(len(y)) + 1) % 3
    expected = model.predict(X.repeat(weights, axis=0), y.repeat(weights), X)
    corrupted = np.where(weights[:, None] == 0, 1e200, X)
    predictions = model.predict(corrupted, y, X, sample_weight=weights, engine=engine)
    np.testing.assert_allclose(predictions, expected, atol=1e-9)


def test_the_origin_does_not_matter(model, engine):
    X, y = make_data("plain")
    X = np.round(64 * X)
    y = np.round(64 * y)
    expected = model.predict(X, y, X)
    predictions = model.predict(X + 2.0**50, y + 2.0**30, X + 2.0**50, engine=engine)
    np.testing.assert_allclose(predictions - 2.0**30, expected, atol=1e-6)


def test_rounding_noise_is_never_selected(model, engine):
    X, y = make_data("plain", p=5)
    X[:, 3] = np.where(y > 0, 0.1 + 0.2, 0.3)
    X[:, 4] = X[:, 0] + 1e6
    coef = model.fit(X, y, engine=engine).coef
    assert not coef[:, 3].any()
    assert not (coef[:, 0] * coef[:, 4]).any()


def test_a_float32_total_is_collinear_with_its_parts(engine):
    X, y = make_data("collinear")
    fit = kx.BestSubset(7).fit(X.astype(np.float32), y.astype(np.float32), engine=engine)
    assert fit.effective_parameters().tolist() == [6]
    assert fit.predict(X.astype(np.float32)).dtype == np.float32


@pytest.mark.parametrize("n", [1, 2, 30])
def test_a_constant_target_is_predicted(model, engine, n):
    X, _ = make_data("plain", n=n)
    predictions = model.predict(X, np.full(n, 0.7), X + 1, engine=engine)
    np.testing.assert_allclose(predictions, 0.7, rtol=1e-15)


@pytest.mark.parametrize("class_count", [2, 3])
def test_classes_are_estimated_from_their_indicators(model, class_count):
    X, y = make_data("plain")
    classes = np.argsort(np.argsort(y)) * class_count // len(y)
    indicators = model.predict(X, np.eye(class_count)[classes], X)
    labels = np.array(["a", "b", "c"])
    probabilities = model.predict_proba(X, labels[classes], X)
    np.testing.assert_allclose(probabilities.sum(axis=2), 1)
    np.testing.assert_allclose(np.diff(probabilities), np.diff(indicators), atol=1e-12)
    expected = labels[indicators[-1].argmax(axis=1)]
    np.testing.assert_array_equal(model.predict(X, labels[classes], X)[-1], expected)


@pytest.mark.default_cases(3)
@pytest.mark.parametrize("kind", ["plain", "indicators"])
def test_many_rows_are_tiled_within_the_budget_on_any_threads(model, engine, kind):
    X, y = make_data(kind, n=100_000)
    expected = model.predict(X, y, X[:3], threads=1)
    tracemalloc.start()
    try:
        predictions = model.predict(X, y, X[:3], threads=2, memory_mb=2, engine=engine)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(predictions, expected, atol=1e-10)
    assert peak_bytes < 2 * 2**20


def test_cross_validation_agrees_with_refits(model):
    X, y = make_data("plain")
    losses = []
    for row in range(len(y)):
        others = np.arange(len(y)) != row
        losses.append((model.predict(X[others], y[others], X[[row]])[:, 0] - y[row]) ** 2)
    errors = kx.cross_validate(X, y, model, cv="loo").table()["error"]
    np.testing.assert_allclose(errors, np.mean(losses, axis=0))


@pytest.mark.parametrize(
    ("grid", "get_complexity"),
    [
        (kx.Lasso(np.linspace(0.01, 1, 15)), lambda alpha: -alpha),
        (kx.Lasso([0.1, 0.6, 0.3], relaxation=[1, 0.9, 0]), lambda pair: (-pair[0], pair[1])),
        (kx.ForwardStepwise([7, 2, 5, 0, 3]), lambda size: size),
    ],
)
def test_the_one_standard_error_rule_chooses_the_simplest_candidate(grid, get_complexity):
    X, y = make_data("plain")
    result = kx.cross_validate(X, y, grid)
    is_candidate = result.table()["error"] <= result.best.error + result.best.error_se
    candidates = [value for value, keep in zip(grid.values, is_candidate, strict=True) if keep]
    expected = min(candidates, key=get_complexity)
    assert len(candidates) > 1
    assert grid.values[result.best_1se.row] == expected
    assert kx.Tuned(grid, rule="1se").fit(X, y).chosen == expected
    assert kx.Tuned(grid).fit(X, y).chosen == grid.values[result.best.row]


@pytest.mark.default_cases(2)
@pytest.mark.parametrize("be", SOLVER_BACKENDS, indirect=True)
def test_a_study_is_the_same_on_every_back_end(be):
    models = [*MODELS.values(), kx.Tuned(MODELS["stepwise"], cv=2)]
    expected = kx.simulate(PROBLEM, models, n=20, replicates=8, memory_mb=1, threads=2).table()
    table = kx.simulate(PROBLEM, models, n=20, replicates=8, **be.study).table()
    np.testing.assert_allclose(table["mse"], expected["mse"], rtol=1e-9)


def test_a_study_averages_single_fits(model):
    queries = np.eye(6)
    study = kx.simulate(PROBLEM, model, n=20, replicates=6, at=queries)
    X, y = PROBLEM.sample(20, replicate=range(6))
    predictions = np.array([model.predict(*pair, queries) for pair in zip(X, y, strict=True)])
    expected = np.mean((predictions - [1, 1, 1, 0, 0, 0]) ** 2, axis=(0, 2))
    np.testing.assert_allclose(study.table()["mse"], expected)


def test_a_checkpoint_resumes_and_tells_options_apart(tmp_path):
    options = {"n": 20, "checkpoint": tmp_path / "study.npz"}
    models = list(MODELS.values())
    kx.simulate(PROBLEM, models, replicates=8, **options)
    resumed = kx.simulate(PROBLEM, models, replicates=16, **options)
    expected = kx.simulate(PROBLEM, models, n=20, replicates=16)
    np.testing.assert_allclose(resumed.table()["mse"], expected.table()["mse"])
    models[0] = kx.Lasso([0.5, 0.02], relaxation=[0, 1], scale=True)
    with pytest.raises(ValueError, match="models"):
        kx.simulate(PROBLEM, models, replicates=16, **options)


def test_a_tuned_fit_survives_pickling_and_saving(model, tmp_path):
    X, y = make_data("plain")
    fit = kx.Tuned(model.named("sparse"), cv=3).fit(X, y)
    fit.save(tmp_path / "fit.npz")
    for loaded in (pickle.loads(pickle.dumps(fit)), kx.load(tmp_path / "fit.npz")):
        assert loaded.model.model == model
        assert loaded.chosen == fit.chosen
        np.testing.assert_allclose(loaded.coef, fit.coef)
        np.testing.assert_allclose(loaded.predict(X), fit.predict(X))


@pytest.mark.exhaustive
def test_resampling_and_plots(model):
    X, y = make_data("plain")
    result = kx.resample(X, y, model, 20)
    expected = kx.resample(X, y, model, 20, engine="portable")
    np.testing.assert_allclose(result.table()["variance"], expected.table()["variance"])
    ax = result.plot()
    assert ax.lines
    plt.close(ax.figure)


def test_effective_parameters_need_a_fit(model):
    with pytest.raises(TypeError, match=r"use model.fit\(X, y\).effective_parameters"):
        model.effective_parameters(np.eye(7))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("snr", "winner", "loser"), [(0.15, "lasso", "best"), (6, "best", "lasso")]
)
def test_the_finding_of_hastie_tibshirani_and_tibshirani(snr, winner, loser):
    alphas = np.geomspace(5, 0.01, 20)
    grids = {
        "lasso": kx.Lasso(alphas),
        "relaxed": kx.Lasso(alphas, relaxation=[0, 0.5, 1]),
        "best": kx.BestSubset(range(11)),
    }
    models = {name: kx.Tuned(grid, cv=5) for name, grid in grids.items()}
    study = kx.simulate(kx.problems.sparse_linear(snr=snr), models, n=100, replicates=500)
    gap = study.difference(loser, winner)
    assert gap.estimate > 4 * gap.se
    assert study.difference("relaxed", winner).estimate < gap.estimate / 3


@pytest.mark.exhaustive
def test_a_sweep_with_a_study_of_coefficients():
    models = [kx.Lasso([0.1, 100]), kx.BestSubset(6)]
    problem = kx.problems.sparse_linear(p=6, nonzero_count=3, snr=20)
    sweep = kx.sweep(problem, models, n=[40, 80], replicates=40, measures="coef")
    for study in sweep.results.values():
        rates = study.table(per_coefficient=True)["selection_rate"].to_numpy().reshape(3, 7)
        np.testing.assert_array_equal(rates[:, 1:4], [[1] * 3, [0] * 3, [1] * 3])
        assert np.all((rates[0, 4:] > 0) & (rates[0, 4:] < 1))
