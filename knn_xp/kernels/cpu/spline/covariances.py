"""The covariance matrix of each piece's coefficients, from the triangles of the forward sweep."""

from typing import Any

from knn_xp.backend import Array
from knn_xp.kernels.cpu.jit import inline, subroutine
from knn_xp.kernels.cpu.spline.pieces import compute_dot, compute_start_terms


@subroutine
def fill_covariances(system: Any, has_variances: bool, out: Array) -> float:
    """Fill `out` `(pieces, 4, 4)`. Return the largest factor by which it magnifies rounding errors.

    `system` holds the knots, the triangles, each piece's P = Σ w²σ² terms terms', and scratch
    `(4, 4, 4)`. Without variances, `out` is each piece's block C of the inverse normal matrix.

    With variances it is the covariance due to the noise. Back substitution takes the coefficients
    of piece j + 1 to those of piece j by a matrix E. So the rows up to piece j contribute C L C,
    where L is P plus the previous piece's E' L E. The later rows contribute R, which is the next
    piece's E (C P C + R) E'.
    """
    knots, triangles, noise_products, matrices = system
    inverse = matrices[0]  # C
    later_noise = matrices[1]  # R
    back_map = matrices[2]  # E
    scratch = matrices[3]
    last_piece = len(triangles) - 1

    if has_variances:  # Store each L in `out`.
        for piece in range(last_piece + 1):
            _copy_matrix(noise_products[piece], out[piece])
            if piece > 0:
                _fill_back_map(knots, triangles, piece - 1, back_map)
                transform_symmetric(back_map.T, out[piece - 1], scratch, out[piece], 1.0)

    inverse[:] = 0.0
    later_noise[:] = 0.0
    last_triangle = triangles[last_piece]
    inverse[3, 3] = _invert_weight(last_triangle[3, 3])
    inverse[2, 3] = inverse[3, 2] = -last_triangle[2, 3] * inverse[3, 3]
    inverse[2, 2] = _invert_weight(last_triangle[2, 2]) - last_triangle[2, 3] * inverse[2, 3]

    max_growth = 0.0
    for piece in range(last_piece, -1, -1):
        for k in range(4):
            for i in range(k):
                growth = triangles[piece, i, i] * triangles[piece, i, k] ** 2 * inverse[k, k]
                max_growth = max(max_growth, growth)
        if has_variances:
            transform_symmetric(inverse, out[piece], scratch, out[piece], 0.0)
            for k in range(16):
                out[piece, k // 4, k % 4] += later_noise[k // 4, k % 4]
            transform_symmetric(inverse, noise_products[piece], scratch, later_noise, 1.0)
        else:
            _copy_matrix(inverse, out[piece])
        if piece > 0:
            _fill_back_map(knots, triangles, piece - 1, back_map)
            transform_symmetric(back_map, inverse, scratch, inverse, 0.0)
            inverse[0, 0] += _invert_weight(triangles[piece - 1, 0, 0])
            if has_variances:
                transform_symmetric(back_map, later_noise, scratch, later_noise, 0.0)
    return max_growth


@subroutine
def transform_symmetric(
    transform: Array, symmetric: Array, scratch: Array, out: Array, beta: float
) -> None:
    """Set `out` to `beta`·out + T S T', for 4 by 4 matrices. `out` may be `symmetric` itself."""
    for i in range(4):
        for k in range(4):
            scratch[i, k] = compute_dot(transform[i], symmetric[k])
    for i in range(4):
        for k in range(i + 1):
            out[i, k] = out[k, i] = beta * out[i, k] + compute_dot(scratch[i], transform[k])


@subroutine
def _fill_back_map(knots: Array, triangles: Array, piece: int, out: Array) -> None:
    """Fill `out` with E, which takes the coefficients of `piece` + 1 to those of `piece`."""
    curvature, slope, value = compute_start_terms(knots, piece + 1)
    first_equation = triangles[piece, 0]
    for k in range(4):
        out[1, k] = curvature[k]
        out[2, k] = slope[k]
        out[3, k] = value[k]
        out[0, k] = -compute_dot(first_equation, (0.0, curvature[k], slope[k], value[k]))


@inline
def _invert_weight(weight: float) -> float:
    """Return 1 / `weight`, or 0 for a coefficient that has no equation and so stays at zero."""
    return 1 / weight if weight > 0 else 0.0


@inline
def _copy_matrix(source: Array, out: Array) -> None:
    for k in range(16):
        out[k // 4, k % 4] = source[k // 4, k % 4]
