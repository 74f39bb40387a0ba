"""The manual's formulas for the standard errors of dependent losses, under squared loss."""

import numpy as np


def compute_group_excess(error, train_error, groups):
    group_count = len(np.unique(groups))
    optimism = np.maximum(1 - train_error / error, 0)
    return optimism + (1 - group_count / len(groups)) * (optimism / 2 + 10 / group_count)


def compute_difference_se(covariance, excess):
    """Take the 2 × 2 `covariance` of two errors under independence, and each one's `excess`."""
    excess = np.asarray(excess)
    contrast = np.sqrt(1 + excess / 2) * [1, -1]
    common = np.sqrt(np.diag(covariance) * excess / 2)
    return np.sqrt(contrast @ covariance @ contrast + (common[0] - common[1]) ** 2)
