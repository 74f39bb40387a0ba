"""The best predictor within a fixed basis: least squares on the truth, over the features."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from knn_xp.backend import Context, to_host
from knn_xp.backend.tiles import tiles
from knn_xp.models import Linear, Training
from knn_xp.models.fixed_basis import Terms, merge_terms
from knn_xp.models.linear.fit import PolynomialFit
from knn_xp.models.linear.nested import fit_nested
from knn_xp.problems import Problem
from knn_xp.problems.draws import Purpose
from knn_xp.problems.laws import FixedDesign
from knn_xp.results.clustered import compute_t_ratio
from knn_xp.studies.decompositions.tails import is_defined_in_the_tails, scale_host_tile
from knn_xp.studies.moments.points import MIN_SET_SIZE, PointSource, compute_mean_response

# The variation between fits to this many independent groups of points gives the standard error.
_GROUP_COUNT = 8
_MIN_POINTS_PER_TERM = 2
_MAX_SET_SIZE = 1024
_MAX_FEATURE_VALUES = 2**21
_TILE_VALUES = 2**17
# A standard error below this fraction of the largest coefficient is rounding error.
_EXACT_TOLERANCE = 1e-11


class BestCoefficients(NamedTuple):
    values: np.ndarray
    """`(settings, terms)`, in the order and units of `CoefficientFit.compute_coefficients`."""
    se: np.ndarray


def estimate_best_coefficients(
    problem: Problem,
    terms_list: Sequence[Terms],
    seed: int,
    ctx: Context,
    *,
    point_count: int = 2**17,
) -> BestCoefficients:
    """Return the coefficients that minimise E(fit − truth)², for each of one model's `terms_list`.

    They are exact for a fixed design, and if the truth lies in the basis. Otherwise they come
    from about `point_count` quasi-random points, or fewer if there are many features.
    """
    distribution = problem.law
    if isinstance(distribution, FixedDesign):
        X = distribution.X[None]
        truth = to_host(compute_mean_response(problem, ctx.asarray(X), ctx))
        (values,) = _fit_coefficients(terms_list, Training(X, truth[..., None]), ctx)
        return BestCoefficients(values, np.zeros_like(values))

    reaches_tails = distribution.has_tails and is_defined_in_the_tails(
        problem, distribution, seed, ctx
    )
    p = distribution.sample(MIN_SET_SIZE).shape[1]
    source = PointSource(problem, distribution, p, reaches_tails, seed)
    min_group_size = _MIN_POINTS_PER_TERM * merge_terms(terms_list).size
    best = _fit_sample(source, terms_list, min_group_size, MIN_SET_SIZE, ctx)
    point_count = min(point_count, _MAX_FEATURE_VALUES // p)
    group_size = point_count // _GROUP_COUNT
    is_exact = np.all(best.se <= _EXACT_TOLERANCE * np.abs(best.values).max())
    if is_exact or group_size <= min_group_size:
        return best
    set_size = MIN_SET_SIZE if source.is_sampler else _MAX_SET_SIZE
    return _fit_sample(source, terms_list, group_size, set_size, ctx)


def fit_best_members(terms_list: Sequence[Terms], data: Training, ctx: Context) -> PolynomialFit:
    """Return least-squares fits to `data` on each of `terms_list`, whichever model they are of."""
    parts = fit_nested(data, dict(enumerate(terms_list)), ctx)
    return PolynomialFit(Linear(), data, parts, list(terms_list))


def _fit_sample(
    source: PointSource, terms_list: Sequence[Terms], group_size: int, set_size: int, ctx: Context
) -> BestCoefficients:
    """Fit to all points, and to each group of at least `group_size` of them."""
    p = source.p
    set_count = _GROUP_COUNT * -(-group_size // set_size)
    host_ctx = ctx.on_host()
    host_ctx.require_room(
        16 * set_count * set_size * (p + 2),
        f"The points that give the true coefficients of {p:,} features",
        "use fewer features or a lower degree",
    )
    X = np.empty((set_count, set_size, p))
    weights = np.empty((set_count, set_size))
    truth = np.empty((set_count, set_size))
    for tile in tiles(set_count, scale_host_tile(_TILE_VALUES, ctx) // (set_size * p)):
        indices = range(tile.start, tile.stop)
        sets = source.draw_sets(indices, set_size, Purpose.BEST_FIT, host_ctx, ctx)
        X[tile], weights[tile], truth[tile] = sets

    def fit_groups(group_count: int) -> np.ndarray:
        data = Training(
            X=X.reshape(group_count, -1, p),
            y=truth.reshape(group_count, -1, 1),
            weights=weights.reshape(group_count, -1),
        )
        fit_ctx = replace(ctx, continuous_features=source.distribution.is_continuous)
        return _fit_coefficients(terms_list, data, fit_ctx)

    standard_deviation = fit_groups(_GROUP_COUNT).std(axis=0, ddof=1)
    se = standard_deviation * compute_t_ratio(_GROUP_COUNT) / _GROUP_COUNT**0.5
    return BestCoefficients(fit_groups(1)[0], se)


def _fit_coefficients(terms_list: Sequence[Terms], data: Training, ctx: Context) -> np.ndarray:
    """Return `(batch, settings, terms)`, for `data` on the host."""
    host_ctx = replace(ctx.on_host(), continuous_features=ctx.continuous_features)
    fit = fit_best_members(terms_list, data, host_ctx)
    return fit.compute_coefficients(host_ctx)[..., 0]
