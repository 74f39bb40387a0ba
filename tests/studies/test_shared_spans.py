"""A study that renews its points measures only some replicates at the shared points."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import knn_xp as kx
from knn_xp.studies.decompositions import main_prediction
from knn_xp.studies.monte_carlo import renewal
from knn_xp.studies.monte_carlo.shared_spans import list_shared_spans
from tests.studies.helpers import Constant, assert_same

CURVE = kx.problems.cosine_cubic()
KNN_AND_POLYNOMIAL = [kx.KNN([1, 4]), kx.Polynomial([0, 2])]
STUDIES = {
    "one feature": {"problem": CURVE, "models": KNN_AND_POLYNOMIAL},
    "two features": {"problem": kx.problems.cubic(2), "models": kx.KNN(3, weights="distance")},
    "moments only": {"problem": kx.problems.cubic(2), "models": kx.Ridge([0.1, 1])},
    "measures": {"problem": CURVE, "models": kx.Polynomial(1), "measures": ["test_error", "coef"]},
    "classes": {"problem": kx.problems.mixture(), "models": kx.KNN([1, 4])},
}


def set_min_omitted_seconds(monkeypatch, seconds):
    monkeypatch.setattr(renewal, "_MIN_OMITTED_SECONDS", seconds)
    monkeypatch.setattr(renewal, "_MIN_OMITTED_SECONDS_ON_GPU", seconds)


def test_the_number_of_measured_replicates_grows_with_the_study():
    counts = [sum(map(len, list_shared_spans(range(stop)))) for stop in (100, 1000, 10**4, 10**6)]
    assert counts == [100, 232, 1152, 82_624]


@pytest.mark.parametrize("min_omitted_seconds", [0, np.inf])
def test_the_point_table_equals_a_loop_over_the_shared_spans(monkeypatch, min_omitted_seconds):
    set_min_omitted_seconds(monkeypatch, min_omitted_seconds)
    result = kx.simulate(CURVE, kx.KNN(1), 9, 530, method="sample")
    X, y = CURVE.sample(9, replicate=[*range(128), *range(448, 512)])
    nearest = np.abs(X - result.points.T).argmin(axis=1)
    predictions = np.take_along_axis(y, nearest, axis=1)
    table = result.table(per_point=True)
    assert_allclose(table.bias, predictions.mean(axis=0) - CURVE.truth(result.points), atol=1e-12)
    assert_allclose(table.variance, predictions.var(axis=0, ddof=1))
    se_ratios = table.bias_se / np.sqrt(table.variance / len(predictions))
    assert 0.85 < np.median(se_ratios) < 1.15


@pytest.mark.parametrize("min_omitted_seconds", [0, np.inf])
def test_medians_keep_their_replicates_and_omit_later_ones(
    monkeypatch, tmp_path, min_omitted_seconds
):
    set_min_omitted_seconds(monkeypatch, min_omitted_seconds)
    monkeypatch.setattr(main_prediction, "_MAX_KEPT_VALUES", 64 * 150)
    run = partial(kx.simulate, CURVE, kx.KNN(1), 9, loss="absolute", checkpoint=tmp_path / "a.npz")
    run(301)
    result = run(530)
    X, y = CURVE.sample(9, replicate=[*range(256), *range(448, 512)])
    predictions = np.take_along_axis(y, np.abs(X - result.points.T).argmin(axis=1), axis=1)

    def compute_risk(values):
        z = np.abs(values - CURVE.truth(result.points)) / CURVE.noise_sd
        return stats.foldnorm.mean(z, scale=CURVE.noise_sd)

    table = result.table(per_point=True)
    assert_allclose(table.error, compute_risk(predictions).mean(axis=0), atol=1e-6)
    median_risk = compute_risk(np.median(predictions[:150], axis=0))
    assert_allclose(table.bias + table.bayes_error, median_risk, atol=1e-6)


def test_kept_predictions_cover_every_replicate():
    result = kx.simulate(CURVE, kx.KNN(1), 9, 300, keep_predictions=True)
    assert result.predictions.shape == (300, 1, 64)
    expected = result.predictions[:, 0].var(axis=0, ddof=1)
    assert_allclose(result.table(per_point=True).variance, expected)


@pytest.mark.parametrize("kind", STUDIES)
def test_the_blocks_do_not_change_the_study(kind, monkeypatch, tmp_path):
    run = partial(kx.simulate, **STUDIES[kind], n=8)
    set_min_omitted_seconds(monkeypatch, np.inf)
    expected = run(replicates=471, engine="portable", threads=1)
    set_min_omitted_seconds(monkeypatch, 0)
    run = partial(run, engine="tuned", checkpoint=tmp_path / "study.npz")
    run(replicates=133)
    assert_same(run(replicates=471, threads=2), expected)


@pytest.mark.default_cases(2)
@pytest.mark.parametrize("models", [KNN_AND_POLYNOMIAL, kx.Linear()], ids=["points", "moments"])
def test_every_backend_can_omit_the_shared_points(be, models, monkeypatch):
    run = partial(kx.simulate, CURVE, models, 5, 147)
    expected = run(engine="portable")
    set_min_omitted_seconds(monkeypatch, 0)
    assert_same(run(**be.study), expected)


def test_chunks_of_an_executor_do_not_change_the_study():
    run = partial(kx.simulate, CURVE, KNN_AND_POLYNOMIAL, 8, 1000)
    with ThreadPoolExecutor(2) as pool:
        assert_same(run(executor=pool), run())


def test_each_replicate_is_fitted_once_after_the_probe():
    row_counts = []

    def record_fit(X, y):
        row_counts.append(len(X))
        return 0.0

    kx.simulate(CURVE, Constant(record_fit), 5, 200)
    assert row_counts == [5] * 201


@pytest.mark.parametrize("memory_mb", [None, 0.1])
def test_a_saved_result_resumes_unless_its_model_has_changed(memory_mb, tmp_path):
    """Without a checkpoint there is no pilot, so the probe of the model is from the first batch."""
    exponents = [1]
    model = kx.KNN(3, weights=lambda distances: (1 + distances) ** -exponents[0])
    run = partial(kx.simulate, CURVE, model, 8)
    path = tmp_path / "study.npz"
    run(6, memory_mb=memory_mb).save(path)
    exponents[0] = 9
    with pytest.raises(ValueError, match="predictions differ"):
        run(10, checkpoint=path)
    exponents[0] = 1
    assert_same(run(10, checkpoint=path), run(10))
