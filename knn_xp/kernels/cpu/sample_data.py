"""The rows on which the warm-up functions of the search kernels run."""

import numpy as np


def make_sample_rows() -> np.ndarray:
    """Return rows `(400, 16)`: enough to reach every compiled function of a tree or a scan."""
    return np.sin(np.arange(400 * 16.0)).reshape(400, 16)
