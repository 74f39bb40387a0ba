"""Algorithms that search dense rows under a Minkowski distance.

`direct` defines the result, and every other algorithm returns the same result faster. `registry`
lists them, `costs` estimates their run times, and `dispatcher` chooses among them.
"""

from knn_xp.search.algorithms.costs import CostEstimate, estimate_costs
from knn_xp.search.algorithms.dispatcher import Dispatcher, force_algorithm
from knn_xp.search.algorithms.registry import (
    ALGORITHMS,
    SearchAlgorithm,
    SearchShape,
    get_algorithm,
)

__all__ = [
    "ALGORITHMS",
    "CostEstimate",
    "Dispatcher",
    "SearchAlgorithm",
    "SearchShape",
    "estimate_costs",
    "force_algorithm",
    "get_algorithm",
]
