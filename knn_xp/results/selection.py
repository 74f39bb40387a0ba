"""The error of the best setting, without the optimism of having selected it."""

import math

import numpy as np

from knn_xp.backend.tiles import tiles
from knn_xp.results.statistics import RowAverage

ERROR_COVARIANCE_PREFIX = "error_covariance."
"""With a score's column, the key in `Result.state` of the errors' covariances with that score."""

_DRAW_COUNT = 2048
_VALUES_PER_TILE = 2**16
# A setting that trails by more standard errors of the difference is never selected.
_MAX_GAP = 6.0
# Settings with linearly dependent losses make the covariance singular.
_DIAGONAL_LOADING = 1e-8


def correct_selection_bias(
    criterion: RowAverage,
    rows: np.ndarray,
    best_row: int,
    errors: RowAverage | None = None,
    cross_covariance: np.ndarray | None = None,
) -> tuple[float, float]:
    """Estimate the error of choosing the least `criterion` among `rows`, and its standard error.

    This is the normal limit of the bootstrap of held-out losses (Tsamardinos, Greasidou and
    Borboudakis, 2018), and needs only their means L and covariance. If Z is normal with that
    covariance, L + Z and L − Z are independent: the first selects a setting, as a bootstrap sample
    does, and the second scores it, as the out-of-bag rows do. Both results are NaN if the
    covariance is unknown.

    By default the `errors` are the criterion. Otherwise `cross_covariance` holds the covariance of
    each error (row) with each criterion (column), and the Z of the errors is replaced by its mean
    given that of the criterion.
    """
    errors = errors or criterion
    if len(rows) == 1:
        return float(errors.value[best_row]), float(errors.se[best_row])
    if criterion.covariance.size == 0 or math.isnan(criterion.se[best_row]):
        return math.nan, math.nan
    rivals, factor = _factorise_differences(criterion, rows, best_row)
    # Candidate 0 is the best setting itself, whose gap is always 0.
    candidates = np.append(best_row, rivals)
    gaps = np.maximum(criterion.value[candidates] - criterion.value[best_row], 0)
    gap_loadings = np.pad(factor, [(1, 0), (0, 0)])
    error_gaps = gaps
    error_loadings = gap_loadings
    if cross_covariance is not None:
        error_gaps = errors.value[candidates] - errors.value[best_row]
        covariance = cross_covariance[np.ix_(candidates, candidates)]
        error_loadings = np.linalg.solve(factor, (covariance[:, 1:] - covariance[:, :1]).T).T

    rng = np.random.default_rng(0)
    total_gap = 0.0
    total_variance = 0.0
    for tile in tiles(_DRAW_COUNT // 2, _VALUES_PER_TILE // len(candidates)):
        draws = rng.standard_normal((tile.stop - tile.start, len(rivals)))
        noise = draws @ gap_loadings.T
        for sign in (1, -1):
            selected = np.argmin(gaps + sign * noise, axis=1)
            error_noise = sign * np.vecdot(draws, error_loadings[selected])
            total_gap += np.sum(error_gaps[selected] - error_noise)
            total_variance += np.sum(errors.se[candidates[selected]] ** 2)
    corrected_error = errors.value[best_row] + total_gap / _DRAW_COUNT
    return float(corrected_error), math.sqrt(total_variance / _DRAW_COUNT)


def _factorise_differences(
    errors: RowAverage, rows: np.ndarray, best_row: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that could beat `best_row`, and the Cholesky factor of their gaps to it."""
    covariance = errors.covariance
    best_variance = covariance[best_row, best_row]
    variances = covariance[rows, rows] + best_variance
    gap_variances = variances - 2 * covariance[rows, best_row]
    gaps = errors.value[rows] - errors.value[best_row]
    is_rival = gap_variances > np.maximum((gaps / _MAX_GAP) ** 2, _DIAGONAL_LOADING * variances)
    rivals = rows[is_rival]
    gap_covariance = covariance[np.ix_(rivals, rivals)] + best_variance
    gap_covariance -= covariance[rivals, best_row]
    gap_covariance -= covariance[rivals, best_row][:, None]
    gap_covariance[np.diag_indices(len(rivals))] += _DIAGONAL_LOADING * variances[is_rival]
    return rivals, np.linalg.cholesky(gap_covariance)
