"""Batched PyTorch versions of the models, written as an expert would for one study.

Each takes training rows `X` `(batch, n, p)`, targets `y` `(batch, n)` and queries `(batch, m, p)`,
and returns the predictions `(batch, m, settings)`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def compute_distances(queries: Tensor, X: Tensor) -> Tensor:
    if X.shape[-1] == 1:  # cdist is slow for one feature
        return (queries - X.mT).abs()
    return torch.cdist(queries, X)


def gather_rows(y: Tensor, indices: Tensor) -> Tensor:
    return y.gather(1, indices.flatten(1)).view_as(indices)


def average_prefixes(values: Tensor) -> Tensor:
    counts = torch.arange(1, values.shape[-1] + 1, device=values.device)
    return values.cumsum(dim=-1) / counts


def predict_knn(X: Tensor, y: Tensor, queries: Tensor, max_k: int) -> Tensor:
    indices = compute_distances(queries, X).topk(max_k, largest=False).indices
    return average_prefixes(gather_rows(y, indices))


def predict_weighted_knn(X: Tensor, y: Tensor, queries: Tensor, max_k: int) -> Tensor:
    distances, indices = compute_distances(queries, X).topk(max_k, largest=False)
    weights = 1 / distances.clamp_min(1e-20)
    return (weights * gather_rows(y, indices)).cumsum(dim=-1) / weights.cumsum(dim=-1)


def predict_scaled_knn(X: Tensor, y: Tensor, queries: Tensor, max_k: int) -> Tensor:
    scales = X.std(dim=1, keepdim=True)
    return predict_knn(X / scales, y, queries / scales, max_k)


def predict_knn_classes(X: Tensor, y: Tensor, queries: Tensor, max_k: int) -> Tensor:
    return (predict_knn(X, y, queries, max_k) > 0.5).to(y.dtype)


def predict_knn_medians(X: Tensor, y: Tensor, queries: Tensor, ks: Sequence[int]) -> Tensor:
    indices = compute_distances(queries, X).topk(max(ks), largest=False).indices
    values = gather_rows(y, indices)
    medians = []
    for k in ks:
        ordered = values[..., :k].sort().values
        medians.append((ordered[..., (k - 1) // 2] + ordered[..., k // 2]) / 2)
    return torch.stack(medians, dim=-1)


def predict_tuned_knn(X: Tensor, y: Tensor, queries: Tensor, max_k: int) -> Tensor:
    others = compute_distances(X, X).topk(max_k + 1, largest=False).indices[..., 1:]
    held_out = average_prefixes(gather_rows(y, others))
    best = (held_out - y[..., None]).square().sum(dim=1).argmin(dim=1)
    return predict_knn(X, y, queries, max_k).take_along_dim(best[:, None, None], dim=2)


def _center_rows(X: Tensor, y: Tensor, queries: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The centred rows, targets `(batch, n, 1)` and queries, and the mean target."""
    X_mean = X.mean(dim=1, keepdim=True)
    y_mean = y.mean(dim=1)[:, None, None]
    return X - X_mean, y[..., None] - y_mean, queries - X_mean, y_mean


def _solve_positive_definite(matrices: Tensor, right_sides: Tensor) -> Tensor:
    factors = torch.linalg.cholesky_ex(matrices).L
    halfway = torch.linalg.solve_triangular(factors, right_sides, upper=False)
    return torch.linalg.solve_triangular(factors.mT, halfway, upper=True)


def predict_linear(X: Tensor, y: Tensor, queries: Tensor) -> Tensor:
    X, y, queries, y_mean = _center_rows(X, y, queries)
    return y_mean + queries @ _solve_positive_definite(X.mT @ X, X.mT @ y)


def fit_coefficients(X: Tensor, y: Tensor, is_robust: bool = False) -> tuple[Tensor, Tensor]:
    """Return the coefficients `(batch, 1 + p)`, and their classical or HC3 standard errors."""
    design = torch.nn.functional.pad(X, (1, 0), value=1.0)
    _, n, term_count = design.shape
    identity = torch.eye(term_count, dtype=X.dtype, device=X.device)
    inverse = _solve_positive_definite(design.mT @ design, identity)
    coef = inverse @ (design.mT @ y[..., None])
    residuals = y[..., None] - design @ coef
    if is_robust:
        weights = design @ inverse
        leverage = (weights * design).sum(dim=2, keepdim=True)
        variances = ((residuals / (1 - leverage)).square().mT @ weights.square())[:, 0]
    else:
        noise_variance = residuals.square().sum(dim=1) / (n - term_count)
        variances = noise_variance * inverse.diagonal(dim1=1, dim2=2)
    return coef[..., 0], variances.sqrt()


def predict_polynomials(X: Tensor, y: Tensor, queries: Tensor, degrees: Sequence[int]) -> Tensor:
    """For one feature on [0, 1]."""
    design = torch.linalg.vander(2 * X[..., 0] - 1, N=max(degrees) + 1)
    query_design = torch.linalg.vander(2 * queries[..., 0] - 1, N=max(degrees) + 1)
    gram = design.mT @ design
    moments = design.mT @ y[..., None]
    predictions = []
    for degree in degrees:
        size = degree + 1
        coef = torch.linalg.solve(gram[:, :size, :size], moments[:, :size])
        predictions.append(query_design[..., :size] @ coef)
    return torch.cat(predictions, dim=-1)


def predict_ridge(X: Tensor, y: Tensor, queries: Tensor, alphas: Sequence[float]) -> Tensor:
    """One batched Cholesky factorisation for each alpha, of the smaller Gram matrix."""
    X, y, queries, y_mean = _center_rows(X, y, queries)
    is_wide = X.shape[2] > X.shape[1]
    gram = X @ X.mT if is_wide else X.mT @ X
    right_sides = y if is_wide else X.mT @ y
    identity = torch.eye(gram.shape[-1], dtype=X.dtype, device=X.device)
    solutions = [_solve_positive_definite(gram + a * identity, right_sides) for a in alphas]
    coef = torch.cat(solutions, dim=-1)
    return y_mean + queries @ (X.mT @ coef if is_wide else coef)


def predict_lasso(X: Tensor, y: Tensor, queries: Tensor, alphas: Sequence[float]) -> Tensor:
    """Accelerated proximal gradient steps on the Gram matrices, for all alphas, to about 1e-6."""
    X, y, queries, y_mean = _center_rows(X, y, queries)
    gram = X.mT @ X / X.shape[1]
    step_sizes = 1 / gram.abs().sum(dim=2).amax(dim=1)[:, None, None]
    transition = torch.eye(X.shape[2], dtype=X.dtype, device=X.device) - step_sizes * gram
    offset = step_sizes * (X.mT @ y) / X.shape[1]
    bounds = step_sizes * X.new_tensor(alphas)
    coef = extrapolated = X.new_zeros(len(X), X.shape[2], len(alphas))
    for iteration in range(1, 1000):
        values = torch.baddbmm(offset, transition, extrapolated)
        previous, coef = coef, values - values.clamp(-bounds, bounds)
        if iteration % 10 == 0 and (coef - previous).abs().max() < 1e-6:
            break
        extrapolated = torch.lerp(previous, coef, 1.5)
    return y_mean + queries @ coef


def predict_stepwise(X: Tensor, y: Tensor, queries: Tensor, max_size: int) -> Tensor:
    """The sweep operator on the Gram matrices, for the sizes from 0 to `max_size`."""
    X, y, queries, y_mean = _center_rows(X, y, queries)
    batch, _, p = X.shape
    members = torch.arange(batch, device=X.device)
    table = X.mT @ torch.cat([X, y], dim=2)
    is_chosen = torch.zeros(batch, p, dtype=torch.bool, device=X.device)
    path = [X.new_zeros(batch, p)]
    for _ in range(max_size):
        pivots = table.diagonal(dim1=1, dim2=2).masked_fill(is_chosen, torch.inf)
        best = (table[:, :, p].square() / pivots).argmax(dim=1)
        row = table[members, best] / pivots[members, best, None]
        table -= table[members, :, best][:, :, None] * row[:, None, :]
        table[members, best] = row
        is_chosen[members, best] = True
        path.append(table[:, :, p] * is_chosen)
    return y_mean + queries @ torch.stack(path, dim=2)


def _iterate_gaussian_weights(differences: Tensor, bandwidths: Sequence[float]):
    for bandwidth in bandwidths:
        yield torch.softmax(differences.square() * (-0.5 / bandwidth**2), dim=-1)


def predict_nadaraya_watson(
    X: Tensor, y: Tensor, queries: Tensor, bandwidths: Sequence[float]
) -> Tensor:
    all_weights = _iterate_gaussian_weights(compute_distances(queries, X), bandwidths)
    return torch.cat([weights @ y[..., None] for weights in all_weights], dim=-1)


def predict_local_linear(
    X: Tensor, y: Tensor, queries: Tensor, bandwidths: Sequence[float]
) -> Tensor:
    """For one feature."""
    x = X[..., 0]
    terms = torch.stack([x, x * x, y, x * y], dim=-1)
    predictions = []
    for weights in _iterate_gaussian_weights(queries - X.mT, bandwidths):
        mean_x, mean_xx, mean_y, mean_xy = (weights @ terms).unbind(dim=-1)
        slopes = (mean_xy - mean_x * mean_y) / (mean_xx - mean_x * mean_x)
        predictions.append(mean_y + slopes * (queries[..., 0] - mean_x))
    return torch.stack(predictions, dim=-1)


def predict_partition(X: Tensor, y: Tensor, queries: Tensor, bins: Sequence[int]) -> Tensor:
    """For one feature."""
    low, high = X[..., 0].aminmax(dim=1, keepdim=True)
    positions = (X[..., 0] - low) / (high - low)
    query_positions = (queries[..., 0] - low) / (high - low)
    predictions = []
    for bin_count in bins:
        cells = (positions * bin_count).long().clamp(0, bin_count - 1)
        query_cells = (query_positions * bin_count).long().clamp(0, bin_count - 1)
        zeros = y.new_zeros(len(y), bin_count)
        counts = zeros.scatter_add(1, cells, torch.ones_like(y))
        means = zeros.scatter_add(1, cells, y) / counts
        means = torch.where(counts > 0, means, y.mean(dim=1, keepdim=True))
        predictions.append(means.gather(1, query_cells))
    return torch.stack(predictions, dim=-1)


def predict_natural_spline(X: Tensor, y: Tensor, queries: Tensor, df: int) -> Tensor:
    """On the truncated power basis, with `df` knots at quantiles of one feature."""
    levels = torch.linspace(0, 1, df, dtype=X.dtype, device=X.device)
    knots = X[..., 0].quantile(levels, dim=1).T[:, None, :]

    def expand_basis(x: Tensor) -> Tensor:
        cubes = (x - knots).clamp_min(0) ** 3
        scaled = (cubes[..., :-1] - cubes[..., -1:]) / (knots[..., -1:] - knots[..., :-1])
        return torch.cat([x, scaled[..., :-1] - scaled[..., -1:]], dim=-1)

    return predict_linear(expand_basis(X), y, expand_basis(queries))


def predict_thin_plate(X: Tensor, y: Tensor, queries: Tensor, penalty: float) -> Tensor:
    def expand_basis(points: Tensor) -> Tensor:
        distances = torch.cdist(points, X)
        radial = torch.xlogy(distances.square(), distances)
        return torch.cat([radial, torch.ones_like(points[..., :1]), points], dim=-1)

    batch, n, p = X.shape
    system = X.new_zeros(batch, n + p + 1, n + p + 1)
    system[:, :n] = expand_basis(X)
    system[:, n:, :n] = system[:, :n, n:].mT
    system.diagonal(dim1=1, dim2=2)[:, :n] += penalty
    right_sides = torch.nn.functional.pad(y, (0, p + 1))[..., None]
    return expand_basis(queries) @ torch.linalg.solve(system, right_sides)
