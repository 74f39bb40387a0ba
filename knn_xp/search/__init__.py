"""Exact neighbour search.

- `index` is the public interface, and `radius` keeps a radius query within the memory budget.
- `storage` holds the training rows in the form that their metric needs.
- `metrics`, `transforms` and `sums` define the distances.
- `reductions` define what a search keeps of them: the k nearest rows, or those within a radius.
- `algorithms` search dense rows under a Minkowski distance, and choose the fastest way to do so.
"""

from knn_xp.search.index import Index, neighbors, within

__all__ = ["Index", "neighbors", "within"]
