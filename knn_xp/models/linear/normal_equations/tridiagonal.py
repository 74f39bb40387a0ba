"""Every penalty from one tridiagonal form of the smaller Gram matrix, by a kernel.

Without a penalty, and with no more terms than rows, the CPU kernel uses a Cholesky factor instead.
"""

from knn_xp.backend import Array, Context
from knn_xp.kernels.contracts.ridge import CpuRidgeKernel, RidgeKernel, RidgeSystems
from knn_xp.models.linear.normal_equations.rows import (
    CentredRows,
    LinearSettings,
    compute_products,
    has_varying_columns,
    subtract_column_means,
)
from knn_xp.models.training import Training

MAX_SIZE = 256
"""The limit on min(n, p). Beyond it, the kernel's matrices are far larger than the cache."""
# A solution loses about this factor of its accuracy, which leaves ten digits.
_MAX_GROWTH = 1e6
_BYTES_PER_VECTOR = 64


def estimate_workspace_bytes(settings: LinearSettings, n: int) -> int:
    size = min(n, settings.max_feature_count) + 4
    return _BYTES_PER_VECTOR * size * (size + 33 + 2 * len(settings.alphas))


def estimate_query_bytes(settings: LinearSettings, n: int, ctx: Context) -> int:
    """Return one member's memory for each query. A GPU stores the transformed queries."""
    p = settings.max_feature_count
    if settings.find_wide_settings(n).any():
        return 8 * (n + max(n, p))
    return 8 * p if ctx.on_gpu else 0


def sum_by_tridiagonal_form(
    kernel: RidgeKernel,
    settings: LinearSettings,
    data: Training,
    group_count: int,
    points: Array,
    centre: Array,
    ctx: Context,
) -> Array | None:
    """Return the sums `(groups, 3, m, settings)` at unit noise; None if they would lose digits."""
    X = settings.expand_features(data.X, ctx)
    y = data.y[:, :, 0]
    _, n, p = X.shape
    if settings.find_wide_settings(n).any():
        rows = subtract_column_means(settings, X, y, ctx)
        systems = _create_wide_systems(settings, rows, points[:, :, :p], ctx)
    else:
        systems = _create_tall_systems(settings, X, y, points[:, :, :p], ctx)
    if systems is None:
        return None
    return kernel.compute_sums(systems, centre, group_count, _MAX_GROWTH, ctx)


def sum_by_traces(
    kernel: CpuRidgeKernel,
    settings: LinearSettings,
    node_variance: float,
    data: Training,
    group_count: int,
    points: Array,
    centre: Array,
    ctx: Context,
) -> Array | None:
    """`sum_by_tridiagonal_form` for wide fits, with no solve for the p + 1 nodes that end `points`.

    The slopes give the errors there. Every node gets the mean of their variances: that at their
    centroid, plus `node_variance` times the trace of the slopes' covariance.
    """
    xp = ctx.xp
    X = settings.expand_features(data.X, ctx)
    rows = subtract_column_means(settings, X, data.y[:, :, 0], ctx)
    p = X.shape[2]
    m = points.shape[1] - (p + 1)
    nodes = points[0, m:, :p]
    centroid = xp.mean(nodes, axis=0, keepdims=True)
    queries = xp.concat([points[0, :m, :p], centroid])
    systems = _create_wide_systems(settings, rows, queries[None, ...], ctx)
    if systems is None:
        return None
    result = kernel.solve_systems(systems, centre[:, : m + 1, :], group_count, _MAX_GROWTH)
    if result is None:
        return None

    def sum_groups(values: Array) -> Array:
        return xp.sum(values.reshape(group_count, -1, *values.shape[1:]), axis=1)

    scales = systems.scales[:, :1]
    slopes = (scales[:, :, None] * result.solutions) @ rows.X
    centroid_values = rows.levels[:, None, None] + slopes @ (centroid - rows.means).mT
    node_deviations = slopes.reshape(-1, p) @ (nodes - centroid).T
    errors = centroid_values - centre[:, m:, :].mT
    errors += node_deviations.reshape(errors.shape)
    # The direction that centring emptied has an eigenvalue of 1 once scaled, and adds no variance.
    traces = result.traces - settings.intercept / (1 + systems.penalties) ** 2
    variances = result.sums[:, 2, m, :] + node_variance * sum_groups(traces * scales * scales)

    sums = ctx.empty((group_count, 3, *centre.shape[1:]))
    sums[:, :, :m, :] = result.sums[:, :, :m, :]
    sums[:, 0, m:, :] = sum_groups(errors).mT
    sums[:, 1, m:, :] = sum_groups(errors * errors).mT
    sums[:, 2, m:, :] = variances[:, None, :]
    return sums


def _create_tall_systems(
    settings: LinearSettings, X: Array, y: Array, points: Array, ctx: Context
) -> RidgeSystems | None:
    """With z = (X'X + alpha·I)⁻¹x, the variance is z'X'Xz = z'x − alpha·z'z."""
    xp = ctx.xp
    batch, n, p = X.shape
    means, products = compute_products(X, y, settings.intercept, ctx)
    gram = products[:, :p, :p]
    squares = xp.linalg.diagonal(gram)
    if not has_varying_columns(squares, means[:, :p], n, ctx):
        return None

    if settings.is_standardised or not settings.alphas.any():
        scales = 1 / xp.sqrt(squares)
        penalties = xp.broadcast_to(ctx.asarray(settings.alphas / n), (batch, len(settings.alphas)))
    else:  # The penalty is a multiple of the identity only if all columns are scaled alike.
        mean_squares = squares @ xp.full((p, 1), 1 / p)
        scales = xp.broadcast_to(mean_squares**-0.5, squares.shape)
        penalties = ctx.asarray(settings.alphas) / mean_squares
    return RidgeSystems(
        matrices=gram,
        scales=scales,
        targets=products[:, p, :p],
        levels=means[:, p],
        queries=points.mT,
        shifts=means[:, :p],
        penalties=penalties,
        square_factors=-penalties,
        product_factor=1.0,
        variance_constant=settings.intercept / n,
    )


def _create_wide_systems(
    settings: LinearSettings, rows: CentredRows, points: Array, ctx: Context
) -> RidgeSystems | None:
    """The weights of the rows are z = (XX' + alpha·I)⁻¹Xx, so the variance is z'z."""
    if not rows.is_accurate:
        return None
    xp = ctx.xp
    batch, n, p = rows.X.shape
    gram = rows.X @ rows.X.mT
    mean_squares = xp.mean(xp.linalg.diagonal(gram), axis=1, keepdims=True)
    if settings.intercept:  # Centring emptied one direction, which gets the mean eigenvalue.
        gram += mean_squares[:, :, None] / n
    penalties = ctx.asarray(settings.alphas) / mean_squares

    # The kernel subtracts each member's means, so that its points need no copy.
    weighted_rows = rows.X if rows.inverse_deviations is None else rows.X * rows.inverse_deviations
    origin = rows.means[0]
    queries = weighted_rows.reshape(len(points), -1, p) @ (points - origin).mT
    return RidgeSystems(
        matrices=gram,
        scales=xp.broadcast_to(mean_squares**-0.5, (batch, n)),
        targets=rows.y,
        levels=rows.levels,
        queries=queries.reshape(batch, n, -1),
        shifts=(weighted_rows @ (rows.means - origin).mT)[:, :, 0],
        penalties=penalties,
        square_factors=xp.broadcast_to(1 / mean_squares, penalties.shape),
        product_factor=0.0,
        variance_constant=settings.intercept / n,
    )
