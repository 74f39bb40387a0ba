"""Batched, tiled linear algebra for least squares that does not depend on units.

Read `design_matrix`, `orthogonal` and `polynomials` first: they define an ordinary fit. The other
modules handle ill-conditioned or rank-deficient data, or are fast paths.

Shapes in docstrings use `n` rows, `p` features, `terms` basis functions and `k` orthonormal
functions. `batch | 1` is a batch axis that may be broadcast. A design matrix is stored transposed,
as `(batch, terms, n)`, so its *columns* lie along the last axis.
"""
