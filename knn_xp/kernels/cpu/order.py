"""The order of neighbours: by exact sum, then by row index. Arguments are scalars or vectors.

A *sum* is Σ|difference|^power over the columns, or the largest |difference| if `power` is infinite;
see `knn_xp.kernels`. Here `power` must be 2, 1 or infinity.
"""

from typing import Any

from knn_xp.kernels.cpu.jit import inline


@inline
def add_term(total: Any, difference: Any, power: float) -> Any:
    """Return the sum `total` extended by the `difference` in one more column."""
    if power == 2:
        return total + difference * difference
    if power == 1:
        return total + abs(difference)
    return max(total, abs(difference))


@inline
def compute_term(difference: Any, power: float) -> Any:
    """Return the sum of a single column: `add_term` with a `total` of 0."""
    return difference * difference if power == 2 else abs(difference)


@inline
def precedes(total: Any, index: Any, other_total: Any, other_index: Any) -> Any:
    """Return `(total, index) < (other_total, other_index)`, without a branch."""
    return (total < other_total) | ((total == other_total) & (index < other_index))
