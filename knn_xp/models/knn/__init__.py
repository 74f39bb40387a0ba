"""k-nearest neighbours: one search, then weights, ties and votes for every k.

`model` has the options, `fit` the portable algorithm, and `dispatch` every choice of a faster path.
"""

from knn_xp.models.knn.model import KNN

__all__ = ["KNN"]
