"""The lasso's path, forward selection and the search for best subsets, on standardised rows."""

from typing import NamedTuple, Protocol

import numpy as np

from knn_xp.backend import Array, Context

ZERO_TOLERANCE = 1e-13
"""A correlation or coefficient of unit-norm vectors is rounding error up to this size."""
TIE_TOLERANCE = 1e-9
"""Columns whose criteria agree to this fraction are tied, and the first of them is chosen."""
KNOT_TOLERANCE = 1e-12
"""An alpha within this fraction below a knot of the lasso's path counts as being at the knot."""
MAX_GROWTH = 1e4
"""The limit on 1 / the least eigenvalue of correlations, which multiplies rounding errors."""


class Regressions(NamedTuple):
    """Least-squares problems with no intercept. `y` and each column have a norm of at most 1.

    All arrays are float64. `X` and `tolerances` may have a batch of 1, which all problems share.
    """

    X: Array
    """`(batch | 1, k, p)`."""
    y: Array
    """`(batch, k)`."""
    tolerances: Array
    """`(batch | 1, p)`: the norm of each column's rounding error. A combination of columns that is
    no longer than the root sum of squares of its errors counts as zero."""
    is_triangular: bool
    """Whether `X` is known to be upper triangular."""


class Selection(NamedTuple):
    """The steps of forward selection. Once no independent column is left, a step changes no fit."""

    order: Array
    """`(batch, steps)`: the index of the column that each step adds."""
    factor: Array
    """`(batch, steps, p + 1)`: the coordinates of the columns, and last of y, on each step's new
    unit vector. They are zeros for a step whose column depends on earlier ones."""
    coef: Array
    """`(batch, steps + 1, steps)`: row s is the fit to the first s columns of `order`."""
    noise_level: Array
    """`(batch,)`: the largest residual norm that counted as zero in any step's column."""


class Correlations(NamedTuple):
    """The weighted moments of the p columns of X, and after them those of y."""

    mean: Array
    """`(batch, columns)`."""
    standard_deviation: Array
    """`(batch, columns)`. It may be NaN for a column whose sums lost digits, as a constant's do."""
    matrix: Array
    """`(batch, p, columns)`: the correlations."""


class CorrelationKernel(Protocol):
    def compute_correlations(
        self, X: Array, y: Array, weights: Array | None, ctx: Context
    ) -> Correlations:
        """`X` is `(batch, n, p)`, `y` `(batch, n, targets)` and `weights` `(batch | 1, n)`."""

    def factorise_correlations(self, matrix: Array, ctx: Context) -> Array | None:
        """Return the upper Cholesky factor of `Correlations.matrix`, with y's coordinates after it.

        Returns None if the features of any member exceed `MAX_GROWTH`.
        """


class LassoKernel(Protocol):
    def solve_lasso(
        self,
        problems: Regressions,
        penalty_weights: Array,
        alphas: Array,
        relaxations: Array,
        max_steps: int,
        ctx: Context,
    ) -> Array:
        """Minimise ‖y − Xβ‖² / 2 + alpha·Σ `penalty_weights`·|β|. Return `(batch, settings, p)`.

        `penalty_weights` `(batch | 1, p)` are positive, and `alphas` `(batch, settings)` do not
        increase along a row. `relaxations` `(settings,)` weigh in least squares on the active
        columns. Settings that `max_steps` changes of the active set do not reach are NaN.
        """


class SubsetKernel(Protocol):
    def select_forward(self, problems: Regressions, step_count: int, ctx: Context) -> Selection:
        """Add, `step_count` times, the column that most reduces the residual sum of squares."""

    def search_subsets(
        self, factor: Array, costs: Array, noise_level: Array, sizes: np.ndarray, ctx: Context
    ) -> Array:
        """For each of the increasing `sizes`, find the best subset of at most that many columns.

        `factor` `(batch, p, p + 1)` is upper triangular, with y as its last column. A subset's
        objective is the norm of its residual plus the `costs` `(batch, p)` of its columns. A column
        whose residual norm is at most `noise_level` `(batch,)` cannot be added. Returns int64 bit
        masks `(batch, sizes)`.
        """


def list_admitting_sizes(sizes: np.ndarray, p: int) -> np.ndarray:
    """For 0 to p + 1 columns, return the least of `sizes` that admits as many, or else p + 1."""
    return np.append(sizes, p + 1)[np.searchsorted(sizes, np.arange(p + 2))]


class PredictionSumsKernel(Protocol):
    def sum_prediction_errors(
        self, points: Array, slopes: Array, intercepts: Array, centre: Array, group_count: int
    ) -> Array:
        """Return Σe and Σe², `(groups, 2, m, settings)`, where e = prediction − `centre`.

        The sums are over each group's consecutive members. `points` is `(groups | 1, m, p)`,
        `slopes` `(batch, settings, p)`, `intercepts` `(batch, settings)` and `centre`
        `(groups | 1, m, settings)`.
        """
