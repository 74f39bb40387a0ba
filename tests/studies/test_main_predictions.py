"""The main predictions of a batch and of its halves, against plain medians and counts."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from knn_xp.studies.decompositions.main_prediction import Absolute, Classes
from knn_xp.studies.decompositions.noise import tabulate_normal_excess

BATCH_COUNT, POINT_COUNT, SETTING_COUNT = 2, 3, 4


def compute_expected_bias(compute_main_risk, predictions, bayes_risk):
    fit_count = predictions.shape[1]
    halves = np.split(predictions, [fit_count // 2], axis=1)
    half_risk = sum(half.shape[1] / fit_count * compute_main_risk(half) for half in halves)
    return 2 * compute_main_risk(predictions) - half_risk - bayes_risk


@pytest.mark.parametrize("fit_count", [2, 3, 6, 9, 40])
def test_the_bias_of_a_median(be, fit_count):
    generator = np.random.default_rng(fit_count)
    shape = (BATCH_COUNT, fit_count, POINT_COUNT, SETTING_COUNT)
    predictions = generator.normal(size=shape).round(1)
    truth, scale = generator.uniform(0.5, 1, (2, BATCH_COUNT, POINT_COUNT, 1))

    def compute_median_risk(values):
        z = np.abs(np.median(values, axis=1) - truth) / scale
        return stats.foldnorm.mean(z, scale=scale)

    decomposition = Absolute(truth[..., 0], scale[..., 0], tabulate_normal_excess())
    terms = decomposition.to_device(be.context()).compute_main_terms(be.array(predictions))
    expected = compute_expected_bias(compute_median_risk, predictions, scale * np.sqrt(2 / np.pi))
    assert_allclose(be.host(terms["bias"]), expected, atol=1e-7)


@pytest.mark.parametrize(("fit_count", "class_count"), [(2, 2), (3, 3), (8, 20), (9, 40)])
def test_the_bias_of_a_mode(be, fit_count, class_count):
    generator = np.random.default_rng(fit_count)
    shape = (BATCH_COUNT, fit_count, POINT_COUNT, SETTING_COUNT)
    predictions = generator.integers(class_count, size=shape, dtype=np.int8)
    risks = generator.random((BATCH_COUNT, POINT_COUNT, class_count))

    def compute_mode_risk(values):
        mode_risks = np.empty((BATCH_COUNT, POINT_COUNT, SETTING_COUNT))
        for batch, point, setting in np.ndindex(mode_risks.shape):
            counts = np.bincount(values[batch, :, point, setting], minlength=class_count)
            mode_risks[batch, point, setting] = risks[batch, point, counts == counts.max()].mean()
        return mode_risks

    terms = Classes(be.array(risks)).compute_main_terms(be.array(predictions))
    bayes_risk = risks.min(axis=2, keepdims=True)
    expected = compute_expected_bias(compute_mode_risk, predictions, bayes_risk)
    assert_allclose(be.host(terms["bias"]), expected, atol=1e-12)
