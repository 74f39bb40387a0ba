"""The accumulators of held-out losses."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from knn_xp.backend import Context
from knn_xp.models import Estimate, Training
from knn_xp.studies.real_data import row_losses


@pytest.mark.parametrize("has_covariance", [True, False])
@pytest.mark.parametrize("has_repeats", [True, False])
def test_merged_moments_equal_those_of_all_the_rows(has_repeats, has_covariance, monkeypatch):
    if not has_covariance:
        monkeypatch.setattr(row_losses, "MAX_COVARIANCE_SETTINGS", 1)
    losses = 1e4 + np.random.default_rng(0).exponential([1, 5], (30, 2))
    data = Training(None, np.zeros((1, 30, 1)))
    chunk_sums = []
    for rows in np.split(np.arange(30), [1, 12]):
        accumulator = row_losses.RowLossAccumulator(
            30, 2, is_held_out=True, has_repeats=has_repeats
        )
        estimate = Estimate(np.sqrt(losses[None, rows, :, None]))
        accumulator.add_estimates([estimate], data, rows, Context.of())
        chunk_sums.append(accumulator.get_sums())
    first, second, third = chunk_sums
    accumulator.set_sums(accumulator.merge_sums(first, accumulator.merge_sums(second, third)))
    summary = accumulator.compute_summary()

    deviations = losses - losses.mean(axis=0)
    assert_allclose(summary.estimate.value, losses.mean(axis=0))
    assert_allclose(summary.estimate.se, deviations.std(axis=0, ddof=1) / 30**0.5)
    expected_skewness = (deviations**3).sum(axis=0) / (deviations**2).sum(axis=0) ** 1.5
    assert_allclose(summary.skewness, expected_skewness)
    expected_covariance = np.cov(losses.T) / 30 if has_covariance else np.empty((0, 0))
    assert_allclose(summary.estimate.covariance, expected_covariance)
