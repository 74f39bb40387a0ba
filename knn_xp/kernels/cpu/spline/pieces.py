"""The cubic on one piece of a spline, as a linear function of that piece's four coefficients."""

from typing import Any

from knn_xp.backend import Array
from knn_xp.kernels.cpu.jit import inline, subroutine
from knn_xp.kernels.cpu.vectors.simd import pointer


@inline
def compute_dot(left: Any, right: Any) -> float:
    """Return the dot product of the first four entries of two arrays or tuples."""
    return left[0] * right[0] + left[1] * right[1] + left[2] * right[2] + left[3] * right[3]


@inline
def describe_piece(knots: Array, piece: int) -> tuple[float, float, float]:
    """Return the length of `piece`, and a factor on the curvature at its start and at its end.

    The factor is 1 at an interior knot. At the outer knots it is 0, because the spline is natural.
    """
    start = knots[max(piece - 1, 0)]
    end = knots[min(piece, len(knots) - 1)]
    start_factor = 1.0 if knots[0] < start < knots[-1] else 0.0
    end_factor = 1.0 if knots[0] < end < knots[-1] else 0.0
    return end - start, start_factor, end_factor


@inline
def find_piece(knots: Array, x: float) -> int:
    """Return the piece that contains `x`.

    It counts the knots below `x` at strides of 256, 16 and 1. Unlike bisection, that has no
    branches to mispredict.
    """
    knot_values = pointer(knots, 0)
    first = 0
    remaining_count = len(knots)
    stride = 256
    while stride:
        below_count = 0
        for j in range(first + stride - 1, first + remaining_count, stride):
            below_count += int(knot_values[j] < x)
        first += below_count * stride
        remaining_count = min(stride - 1, len(knots) - first)
        stride //= 16
    return first


@inline
def compute_value_terms(knots: Array, piece: int, x: float) -> tuple[float, float, float, float]:
    """Return the factor on each coefficient of `piece` in the spline's value at `x`."""
    h, start_factor, end_factor = describe_piece(knots, piece)
    t = x - knots[min(piece, len(knots) - 1)]
    if h == 0:
        return 0.0, 0.0, t, 1.0
    cubic = t * t * t / (6 * h)
    return -start_factor * cubic, end_factor * (t * t / 2 + cubic), t, 1.0


@inline
def _compute_derivative_terms(knots: Array, piece: int, x: float) -> Any:
    """Return the factors on the coefficients of `piece` in the slope and the curvature at `x`."""
    h, start_factor, end_factor = describe_piece(knots, piece)
    t = x - knots[min(piece, len(knots) - 1)]
    if h == 0:
        return (0.0, 0.0, 1.0, 0.0), (0.0, 0.0, 0.0, 0.0)
    quadratic = t * t / (2 * h)
    slope = (-start_factor * quadratic, end_factor * (t + quadratic), 1.0, 0.0)
    curvature = (-start_factor * t / h, end_factor * (1 + t / h), 0.0, 0.0)
    return slope, curvature


@inline
def compute_start_terms(knots: Array, piece: int) -> Any:
    """Return each coefficient's factor in the curvature, slope and value where `piece` starts."""
    h, start_factor, end_factor = describe_piece(knots, piece)
    curvature = (start_factor, 0.0, 0.0, 0.0)
    slope = (-start_factor * h / 2, -end_factor * h / 2, 1.0, 0.0)
    value = (start_factor * h * h / 6, end_factor * h * h / 3, -h, 1.0)
    return curvature, slope, value


@subroutine
def fill_refinements(fine_knots: Array, knots: Array, refinements: Array, parents: Array) -> None:
    """For each piece of `fine_knots`, find the piece of `knots` that contains it: its parent.

    `refinements` gets the matrix that takes the parent's coefficients to those of the fine piece.
    """
    parent = 0
    for piece in range(len(refinements)):
        start = fine_knots[max(piece - 1, 0)]
        end = fine_knots[min(piece, len(fine_knots) - 1)]
        while parent < len(knots) and (knots[parent] < end or piece == len(fine_knots)):
            parent += 1
        parents[piece] = parent
        value = compute_value_terms(knots, parent, end)
        slope, curvature = _compute_derivative_terms(knots, parent, end)
        _, start_curvature = _compute_derivative_terms(knots, parent, start)
        for k in range(4):
            refinements[piece, 0, k] = start_curvature[k]
            refinements[piece, 1, k] = curvature[k]
            refinements[piece, 2, k] = slope[k]
            refinements[piece, 3, k] = value[k]
