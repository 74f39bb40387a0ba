"""Brute-force search in NumPy, for the first-use checks. This layer cannot import `search`."""

import numpy as np


def find_nearest(
    X: np.ndarray, queries: np.ndarray, k: int, power: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return sums and indices `(..., m, k)`, for `X` `(..., n, p)` and `queries` `(..., m, p)`."""
    differences = np.abs(queries[..., None, :] - X[..., None, :, :])
    if power == np.inf:
        sums = differences.max(axis=-1)
    else:
        with np.errstate(over="ignore", under="ignore"):
            sums = (differences**power).cumsum(axis=-1)[..., -1]  # `sum` would reorder the terms.
    indices = np.argsort(sums, axis=-1, stable=True)[..., :k]
    return np.take_along_axis(sums, indices, axis=-1), indices
