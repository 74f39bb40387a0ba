"""Batched cuSOLVER and cuBLAS routines that the array API lacks."""

import numpy as np

from knn_xp.backend.arrays import Array


def compute_cholesky_factors(matrices: Array) -> Array | None:
    """The lower Cholesky factors of CuPy `matrices` `(batch, k, k)`.

    Returns None if one of them is not positive definite. That check waits for the device.
    """
    import cupy
    import cupyx

    try:
        with cupyx.errstate(linalg="raise"):
            return cupy.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        return None


def invert_cholesky_factors(matrices: Array) -> Array | None:
    """The inverses of `compute_cholesky_factors`, or None if that fails."""
    import cupy
    from cupyx.scipy.linalg import solve_triangular

    factors = compute_cholesky_factors(matrices)
    if factors is None:
        return None
    identities = cupy.zeros(matrices.shape)
    identities.reshape(len(matrices), -1)[:, :: matrices.shape[1] + 1] = 1
    # cuBLAS solves in place, with no copy, if each matrix is in column-major order.
    return solve_triangular(factors, identities.mT, lower=True, overwrite_b=True)
