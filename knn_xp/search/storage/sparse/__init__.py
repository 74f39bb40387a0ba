"""Sparse rows.

`storage` keeps a `searcher` for each training set. It computes float32 scores (`scoring`), rules
out most rows by the `bounds` that follow from them, and gives the rest exact `sums`. On a CPU,
`kernel_search` does those three steps in one compiled loop.
"""

from knn_xp.search.storage.sparse.storage import SparseStorage

__all__ = ["SparseStorage"]
