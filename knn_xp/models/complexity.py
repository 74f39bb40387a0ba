"""Which setting is the simplest, for the one-standard-error rule."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.models.tags import unwrap_model

# Parameters of this library's models.
IS_LARGER_SIMPLER = dict.fromkeys(("k", "alpha", "penalty", "bandwidth"), True)
IS_LARGER_SIMPLER |= dict.fromkeys(("degree", "df", "bins", "columns"), False)
# Another library may give these names other meanings, so they only break ties of training error.
_IS_LARGER_USUALLY_SIMPLER = IS_LARGER_SIMPLER | {
    "C": False,
    "ccp_alpha": True,
    "gamma": False,
    "length_scale": True,
    "max_depth": False,
    "max_leaf_nodes": False,
    "min_impurity_decrease": True,
    "min_samples_leaf": True,
    "min_samples_split": True,
    "n_components": False,
    "n_knots": False,
    "radius": True,
}
# Training errors are tied if they differ by this fraction of the held-out error.
_TRAIN_ERROR_TOLERANCE = 1e-9


def find_complexity_ranks(model: Any) -> np.ndarray | None:
    """Return the ranks that `model` gives its own settings, as `rank_complexity` does; or None."""
    return getattr(unwrap_model(model), "complexity_ranks", None)


def rank_complexity(names: Sequence[str], combinations: Sequence[Sequence[Any]]) -> np.ndarray:
    """Rank the settings of a grid by their parameters, `(2, settings)`. Lower is simpler.

    Row 0 comes from `n_neighbors`, and has priority over the training error. Row 1 breaks ties.
    """
    ranks = np.zeros((2, len(combinations)))
    for name, values in zip(names, zip(*combinations, strict=True), strict=True):
        parameter = name.rpartition("__")[2]
        if not all(value is None or isinstance(value, numbers.Real) for value in values):
            continue
        # None means no limit, as for max_depth.
        limits = [np.inf if value is None else value for value in values]
        value_ranks = np.unique(limits, return_inverse=True)[1]
        if parameter == "n_neighbors":
            ranks[0] -= value_ranks
        elif parameter in _IS_LARGER_USUALLY_SIMPLER:
            ranks[1] += -value_ranks if _IS_LARGER_USUALLY_SIMPLER[parameter] else value_ranks
    return ranks


def mask_simplest(
    candidates: Array, ranks: np.ndarray, train_error: Array, best_error: Array, ctx: Context
) -> Array:
    """Narrow the mask `candidates` `(batch, settings)` to the simplest settings.

    `ranks` is from `rank_complexity`, and `best_error` `(batch, 1)` is the least held-out error.
    """
    xp = ctx.xp
    criteria = [
        (ctx.asarray(ranks[0]), 0.0),
        (-train_error, _TRAIN_ERROR_TOLERANCE * xp.abs(best_error)),
        (ctx.asarray(ranks[1]), 0.0),
    ]
    for criterion, tolerance in criteria:
        complexity = xp.where(candidates, criterion, xp.inf)
        min_complexity = xp.min(complexity, axis=1, keepdims=True)
        candidates = candidates & (complexity <= min_complexity + tolerance)
    return candidates
