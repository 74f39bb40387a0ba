"""The nearest donors of missing cells under `nan_euclidean`; see `knn_xp.models.imputation`."""

from typing import Protocol

from knn_xp.backend import Array, Context


class DonorKernel(Protocol):
    def supports_rows(self, X: Array, queries: Array, ctx: Context) -> bool:
        """Return whether memory suffices, and no squared difference can overflow or underflow."""

    def find_donors(
        self, X: Array, queries: Array, is_imputed: Array, k: int, ctx: Context
    ) -> tuple[Array, Array]:
        """Return the distances and values `(cells, k)` of the donors of `queries[is_imputed]`.

        `X` `(n, p)` and `queries` `(m, p)` are float64, with NaN for a missing value. An entry at
        the k-th distance has the mean value of all the donors at that distance. If fewer than `k`
        donors have a distance, the other entries are infinitely far.
        """
