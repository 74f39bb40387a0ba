"""`vote_ties="random"`: each query draws its own order of the classes.

The draw is a function of the seeds and the query's values. So it does not depend on the order of
the rows, on which queries are passed together, or on the back end. In a study, each replicate has
its own seed, so that the draws count as variance.
"""

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64
from knn_xp.backend.philox import LOW, philox
from knn_xp.models.knn.interfaces import KNNOptions
from knn_xp.models.query_hashes import hash_queries
from knn_xp.models.training import Training

DRAW_BYTES = 80
"""Working memory for each query and class."""


def draw_class_order(model: KNNOptions, data: Training, queries: Array, ctx: Context) -> Array:
    """Return `Estimate.preference` `(batch | 1, m, 1, classes)`: a random key for each class."""
    xp = ctx.xp
    host_hashes = hash_queries(queries, is_pairwise=not model.tags.has_feature_columns)
    query_hashes = ctx.asarray(host_hashes)[:, :, None, None]
    member_seeds = ctx.asarray(np.array([0] if data.seeds is None else data.seeds, np.uint64))
    class_indices = ctx.arange(data.width, dtype=xp.uint64)
    counter = (
        query_hashes & LOW,
        query_hashes >> 32,
        member_seeds[:, None, None, None] & LOW,
        class_indices,
    )
    seed = int(model.seed)
    key = (seed & LOW, (seed >> 32) & LOW)
    return float64(philox(counter, key)[0])
