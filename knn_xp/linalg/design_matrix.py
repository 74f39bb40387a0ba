"""A basis evaluated at weighted training rows, and its factorisation against the targets."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64
from knn_xp.linalg.orthogonal import orthonormalize
from knn_xp.linalg.rows import ArrayTuple, map_reduce, split_rows

# Columns that agree to twelve digits are collinear, however exact the inputs are.
COLLINEARITY_TOLERANCE = 1e-12
# Above this condition number, the coordinates get one step of iterative refinement.
_MAX_UNREFINED_CONDITION = 3e3

type PenaltyRows = Callable[[Array], Array]
"""Maps coefficients `(batch, k, terms)` to extra rows `(batch, k, any)` whose targets are zero."""


class Basis(Protocol):
    """Functions of the features that are no larger than about 1 on the training rows."""

    @property
    def size(self) -> int:
        """The number of functions, which are also called terms."""

    def __call__(self, X: Array) -> Array:
        """Evaluate the functions at `X` `(batch | 1, n, p)`, as float64 `(batch, size, n)`."""

    def estimate_rounding_errors(self) -> Array:
        """Return how far the rounding of the features may move each function, `(batch, size)`."""


class Factorisation(NamedTuple):
    """The fields of `Orthonormalisation`, and the projection of the targets."""

    transform: Array
    is_kept: Array
    null_vectors: Array | None
    coordinates: Array
    """`(batch, k, targets)`: the targets' coordinates on the orthonormal functions."""


class Solution(NamedTuple):
    """A fit whose residuals are to be computed."""

    transform: Array
    """`(batch, k, terms)`."""
    coef: Array
    """`(batch, targets, terms)`: the coefficients on the basis, for the targets less an offset."""
    target_scale: Array
    """`(batch | 1, targets)`: a divisor that keeps the squares of residuals in range."""


class RowOutputs(NamedTuple):
    """The results of a fit that have an entry for each row."""

    leverage: Array
    """`(batch, n)`."""
    fitted: Array
    """`(batch, n, targets)`."""
    residuals: Array
    """`(batch, n, targets)`."""


class DesignMatrix:
    """`basis` at the rows `X` `(batch | 1, n, p)`, which have `weights` `(batch | 1, n)` or None.

    The matrix is evaluated one tile of rows at a time, and is cached only if it has a single tile.
    Tiles are sized for `extra_column_count` more values in each row, such as targets.

    Attributes
    ----------
    tolerance : (batch, terms)
        A bound on the norm of each weighted column's error.
    tiles : list of slices
    """

    is_ill_conditioned = False
    """Set by `factorise`. It is stored because recomputing it would synchronise with the device."""

    def __init__(
        self, basis: Basis, X: Array, weights: Array, extra_column_count: int, ctx: Context
    ) -> None:
        self.basis = basis
        self.X = X
        self.weights = weights
        self.extra_column_count = extra_column_count
        self.ctx = ctx
        relative_errors = basis.estimate_rounding_errors() + COLLINEARITY_TOLERANCE
        self.tolerance = relative_errors * self.compute_ones_norm()
        batch = self.tolerance.shape[0]
        self.tiles = split_rows(batch, X.shape[1], basis.size + extra_column_count, ctx)
        self._cached_columns: Array = None

    def get_columns(self, rows: slice) -> Array:
        """Return the unweighted basis at `rows`, one of `tiles`, as `(batch, terms, rows)`."""
        if len(self.tiles) > 1:
            return self.basis(self.X[:, rows, :])
        if self._cached_columns is None:
            self._cached_columns = self.basis(self.X)
        return self._cached_columns

    def evaluate_basis(self, queries: Array) -> Array:
        """Return the basis at `queries`, only for `coef @ result` or for `sum_scaled_squares`."""
        return self.basis(queries)

    def sum_scaled_squares(self, factors: Array, transform: Array, columns: Array) -> Array:
        """Return `factors @ (transform @ columns) ** 2`."""
        functions = transform @ columns
        functions *= functions
        return factors @ functions

    def apply_weights(self, columns: Array, rows: slice) -> Array:
        """Multiply `columns` `(batch, any, rows)` by the square root of each row's weight."""
        if self.weights is None:
            return columns
        return columns * self.ctx.xp.sqrt(self.weights[:, None, rows])

    def compute_gram(self, transform: Array, row_factors: Array = None) -> Array:
        """Return the weighted Gram matrix of `transform @ columns`, `(batch, k, k)`.

        `row_factors` `(batch | 1, n)` multiply the weights.
        """

        def compute_tile(rows: slice) -> ArrayTuple:
            functions = self.apply_weights(transform @ self.get_columns(rows), rows)
            scaled = functions if row_factors is None else functions * row_factors[:, None, rows]
            return (functions @ scaled.mT,)

        return map_reduce(compute_tile, self.tiles, self.ctx)[0]

    def factorise(
        self, y: Array, offset: Array, start: Array = None, penalty: PenaltyRows | None = None
    ) -> Factorisation:
        """Orthonormalise the weighted columns, and project `y - offset` on them.

        `y` is `(batch | 1, n, targets)` and `offset` is `(batch | 1, 1, targets)`. If `start`
        `(batch, k, terms)` is given, only the span of `start @ columns` is used. The columns are
        made orthonormal over the rows and the `penalty` rows together.
        """
        passes = _GramPasses(self, y, offset, penalty)
        transform, is_kept, null_vectors = orthonormalize(
            passes.compute_gram, self.tolerance, self.ctx, start
        )
        coordinates = transform @ passes.moments
        self.is_ill_conditioned = (
            passes.count > 1
            and self.estimate_condition_number(transform) > _MAX_UNREFINED_CONDITION
        )
        if self.is_ill_conditioned:
            # The coordinates have lost digits, which a fit to the residuals restores.
            coef = coordinates.mT @ transform
            correction = transform @ self._compute_residual_moments(y, offset, coef)
            if penalty is not None:
                correction = correction - penalty(transform) @ penalty(coef).mT
            coordinates = coordinates + correction
        return Factorisation(transform, is_kept, null_vectors, coordinates)

    def compute_residuals(
        self, y: Array, offset: Array, solution: Solution, out: RowOutputs
    ) -> ArrayTuple:
        """Fill `out` for the `solution` of a fit to `y - offset`.

        Returns the fit to the residuals `(batch, targets, terms)`, which corrects the rounding of
        `solution.coef`, and Σ w (residual / `solution.target_scale`)², `(batch, targets)`.
        """
        xp = self.ctx.xp
        transform = solution.transform
        is_interpolation = self._is_interpolation(transform)

        def write_tile(rows: slice) -> ArrayTuple:
            columns = self.get_columns(rows)
            fitted = solution.coef @ columns
            residuals = subtract_offset(y, offset, rows) - fitted
            weighted = self.apply_weights(residuals, rows)
            if is_interpolation:
                coordinates = (self.apply_weights(weighted, rows) @ columns.mT) @ transform.mT
                root_weights = self.apply_weights(xp.ones_like(residuals[:, :1, :]), rows)
                leverage = xp.sign(root_weights[:, 0, :])
            else:
                functions = self.apply_weights(transform @ columns, rows)
                coordinates = weighted @ functions.mT
                functions *= functions
                leverage = xp.sum(functions, axis=1)
            tile_outputs = (leverage, fitted.mT + offset, residuals.mT)
            for output, values in zip(out, tile_outputs, strict=True):
                output[:, rows, ...] = xp.astype(values, output.dtype, copy=False)
            weighted = weighted / solution.target_scale[:, :, None]
            return coordinates, xp.vecdot(weighted, weighted)

        coordinates, residual_squares = map_reduce(write_tile, self.tiles, self.ctx)
        return coordinates @ transform, residual_squares

    def estimate_conditions(self, transform: Array) -> Array:
        """Estimate how much each orthonormal function amplifies rounding errors, `(batch, k)`."""
        ones = self.ctx.zeros(transform.shape[2]) + 1
        return (abs(transform) @ ones) * self.compute_ones_norm()

    def estimate_condition_number(self, transform: Array) -> float:
        """Return the largest of `estimate_conditions`, over the whole batch."""
        return float(self.ctx.xp.max(self.estimate_conditions(transform)))

    def compute_ones_norm(self) -> Array | float:
        """Return the norm of a weighted column of ones: `(batch | 1, 1)`, or √n without weights."""
        if self.weights is None:
            return self.X.shape[1] ** 0.5
        return self.ctx.xp.sum(self.weights, axis=1)[:, None] ** 0.5

    def create_identity(self) -> Array:
        """Return the transform that leaves the basis as it is, `(batch, terms, terms)`."""
        xp = self.ctx.xp
        batch, term_count = self.tolerance.shape
        identity = xp.eye(term_count, dtype=xp.float64, device=self.ctx.device)
        return xp.broadcast_to(identity, (batch, term_count, term_count))

    def _is_interpolation(self, transform: Array) -> bool:
        """Return True if a fit in the row space has a function for each row, so leverages of 1."""
        xp = self.ctx.xp
        _, k, term_count = transform.shape
        if k >= term_count:
            return False
        ranks = xp.count_nonzero(xp.any(transform != 0, axis=2), axis=1)
        return bool(xp.all(ranks == self.count_rows()))

    def count_rows(self) -> Array | int:
        """Count the rows of positive weight: `(batch | 1,)`, or n without weights."""
        if self.weights is None:
            return self.X.shape[1]
        return self.ctx.xp.count_nonzero(self.weights, axis=1)

    def _compute_residual_moments(self, y: Array, offset: Array, coef: Array) -> Array:
        """Return Σ w · term · residual, `(batch, terms, targets)`."""

        def compute_tile(rows: slice) -> ArrayTuple:
            columns = self.get_columns(rows)
            residuals = subtract_offset(y, offset, rows) - coef @ columns
            if self.weights is not None:
                residuals = residuals * self.weights[:, None, rows]
            return (columns @ residuals.mT,)

        return map_reduce(compute_tile, self.tiles, self.ctx)[0]


def subtract_offset(y: Array, offset: Array, rows: slice) -> Array:
    """Return `y - offset` at `rows`, in the layout of columns: float64 `(batch, targets, rows)`."""
    return (float64(y[:, rows, :]) - offset).mT


class _GramPasses:
    """The passes over the rows that `orthonormalize` requests.

    The first pass also computes `moments` `(batch, terms, targets)`, the weighted products of the
    columns and the targets, so that a well-conditioned fit evaluates the basis only once.
    """

    def __init__(
        self, design: DesignMatrix, y: Array, offset: Array, penalty: PenaltyRows | None
    ) -> None:
        self.design = design
        self.y = y
        self.offset = offset
        self.penalty = penalty
        self.count = 0
        self.moments: Array = None

    def compute_gram(self, transform: Array | None) -> Array:
        design = self.design
        sums = map_reduce(
            lambda rows: self._compute_tile(transform, rows), design.tiles, design.ctx
        )
        if self.count == 0:
            self.moments = sums[1]
        self.count += 1
        gram = sums[0]
        if self.penalty is None:
            return gram
        penalty_rows = self.penalty(design.create_identity() if transform is None else transform)
        return gram + penalty_rows @ penalty_rows.mT

    def _compute_tile(self, transform: Array | None, rows: slice) -> ArrayTuple:
        design = self.design
        columns = design.apply_weights(design.get_columns(rows), rows)
        functions = columns if transform is None else transform @ columns
        if self.count > 0:
            return (functions @ functions.mT,)
        targets = design.apply_weights(subtract_offset(self.y, self.offset, rows), rows)
        return functions @ functions.mT, columns @ targets.mT
