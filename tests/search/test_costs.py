"""The cost model follows the processor's vector instructions."""

import numpy as np
import pytest

from knn_xp.search.algorithms import SearchShape, costs

SHAPE = SearchShape(batch=1, n=50_000, p=128, m=5000, k=10, power=2)


@pytest.fixture
def estimate_seconds(monkeypatch):
    def clear_caches():
        costs.load_coefficients.cache_clear()
        costs.estimate_costs.cache_clear()

    def estimate_on(extensions):
        configuration = {"SIMD Extensions": {"baseline": extensions[:1], "found": extensions[1:]}}
        monkeypatch.setattr(np, "show_config", lambda mode: configuration)
        clear_caches()
        estimates = costs.estimate_costs(SHAPE, "cpu")
        return {estimate.algorithm.name: estimate.query_seconds for estimate in estimates}

    yield estimate_on
    clear_caches()


def test_narrower_vectors_cost_more_and_dot_products_less(estimate_seconds):
    avx2 = estimate_seconds(["X86_V2", "X86_V3"])
    apple = estimate_seconds(["ASIMD", "ASIMDDP"])
    old_arm = estimate_seconds(["ASIMD"])
    assert avx2["cpu screen"] < apple["cpu screen"] < old_arm["cpu screen"] / 2
    assert avx2["cpu scan"] < apple["cpu scan"] == old_arm["cpu scan"]
