"""Feature weights by gradient descent on `surrogate`, for a batch of training sets at once.

With u the logarithms of the squared weights, and u₀ those from `relevance`, it minimises

    (n / 2) log loss(u, k) + Σ (u − u₀ − mean(u − u₀))² / (2 τ²).

That is a Gaussian likelihood under a log-normal prior, so few rows stay near u₀ and many outweigh
it. The number of steps is fixed, the last iterates are averaged and the result is rounded, so that
rounding errors do not reach the weights, and a device is never waited for.
"""

import math

from knn_xp import kernels
from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64, members
from knn_xp.backend.threads import run_parallel, serial_blas
from knn_xp.backend.tiles import reuse_memory, tiles
from knn_xp.kernels import registry
from knn_xp.kernels.contracts.feature_weights import SurrogateKernel
from knn_xp.models.knn.feature_weights.columns import ColumnSources
from knn_xp.models.knn.feature_weights.relevance import estimate_squared_weights
from knn_xp.models.knn.feature_weights.sample import Sample, create_sample, shuffle_sample
from knn_xp.models.knn.feature_weights.surrogate import (
    BYTES_PER_PAIR,
    MAX_UNSHUFFLED_ROWS,
    Parameters,
    Surrogate,
)
from knn_xp.models.training import Training
from knn_xp.search.transforms import Transform

_STEP_COUNT = 24
_AVERAGED_STEP_COUNT = 12
# A step predicts at least this many rows, and more if one pass over all rows needs that.
_MIN_QUERY_COUNT = MAX_UNSHUFFLED_ROWS
_MAX_CANDIDATE_COUNT = 1024
_MAX_SAMPLE_SIZE = _STEP_COUNT * _MAX_CANDIDATE_COUNT

_PRIOR_STANDARD_DEVIATION = 0.5  # τ
_WEIGHT_LEARNING_RATE = 0.3
_K_LEARNING_RATE = 0.15
_INITIAL_K = 8
_MIN_K = 3
_MAX_K = 30
# The decay of the moving averages of the loss and the gradient, and that of the squared gradient.
_MEAN_DECAY = 0.7
_SQUARE_DECAY = 0.9
# Adam does not rescale smaller gradients, which may be rounding errors.
_GRADIENT_OFFSET = 1e-4
# Added to a loss, so that one of 0 has a logarithm. The targets have a variance of 1.
_LOSS_OFFSET = 1e-5

# Weights below one of these fractions of the largest become 0. Each next threshold is preferred
# unless it raises the loss by more than the tolerance.
_PRUNING_THRESHOLDS = (0.0, 0.1, 0.2, 0.3)
_PRUNING_TOLERANCE = 0.01
_WEIGHT_RESOLUTION = 2.0**-8

# The working memory for one value of the rows.
_BYTES_PER_VALUE = 80
# With more columns, the matrix products of portable code are faster than the kernel.
_MAX_KERNEL_COLUMNS = 200
_SECONDS_PER_PAIR = 1.2e-8
_SECONDS_PER_PAIR_AND_COLUMN = 1.5e-10


def learn_weights(
    data: Training, standardisation: Transform, sources: ColumnSources, ctx: Context
) -> Array:
    """Return weights `(batch, sources)`. Each member's largest is 1, unless no column varies."""
    _, n, p = data.X.shape
    thread_ctx = ctx.per_thread() if data.batch > 1 else ctx
    is_varying = sources.sum_encoded(standardisation.column_factors[:, 0, :]) > 0
    kernel = None
    if p <= _MAX_KERNEL_COLUMNS:
        seconds_saved = data.batch * estimate_learning_seconds(n, p)
        kernel = kernels.find_kernel(registry.FEATURE_WEIGHTS, ctx, seconds_saved=seconds_saved)

    def learn_tile(batch_slice: slice) -> Array:
        member_data = data.members(batch_slice)
        rows = standardisation.apply(member_data.X, thread_ctx, batch_slice)
        sample = create_sample(member_data, rows, thread_ctx)
        del rows
        if n > MAX_UNSHUFFLED_ROWS:  # otherwise each step has all rows, in any order
            sample = shuffle_sample(sample, _MAX_SAMPLE_SIZE, thread_ctx)
        learner = _Learner(sample, sources, members(is_varying, batch_slice), kernel, thread_ctx)
        return learner.learn_weights()

    member_bytes = _BYTES_PER_VALUE * n * (p + 2)
    if kernel is None:
        member_bytes += BYTES_PER_PAIR * _count_pairs(n)
    tile_size = min(thread_ctx.tile_bytes // member_bytes, math.ceil(data.batch / ctx.threads))
    batch_slices = tiles(data.batch, tile_size)
    reuse_memory(ctx)
    with serial_blas():  # the products are too small for several threads
        return ctx.xp.concat(run_parallel(learn_tile, batch_slices, ctx.threads))


def estimate_learning_seconds(n: int, p: int) -> float:
    """Return the time that `learn_weights` takes for one training set."""
    pair_seconds = _SECONDS_PER_PAIR + p * _SECONDS_PER_PAIR_AND_COLUMN
    return _STEP_COUNT * _count_pairs(n) * pair_seconds


def _count_queries(n: int) -> int:
    return min(n, max(_MIN_QUERY_COUNT, min(n, _MAX_SAMPLE_SIZE) // _STEP_COUNT))


def _count_pairs(n: int) -> int:
    """Return the number of distances in one step."""
    return _count_queries(n) * min(n, _MAX_CANDIDATE_COUNT)


class _MovingAverage:
    """An exponential moving average, without the bias of its start at 0."""

    def __init__(self, decay: float) -> None:
        self._decay = decay
        self._total: Array = 0.0
        self._total_weight = 0.0

    def add_value(self, value: Array) -> Array:
        """Return the average that includes `value`."""
        self._total = self._decay * self._total + value
        self._total_weight = self._decay * self._total_weight + 1
        return self._total / self._total_weight


class _Adam:
    """Kingma and Ba's optimiser."""

    def __init__(self, learning_rates: Array) -> None:
        self._negated_rates = -learning_rates
        self._mean = _MovingAverage(_MEAN_DECAY)
        self._mean_square = _MovingAverage(_SQUARE_DECAY)

    def compute_step(self, gradient: Array) -> Array:
        scale = self._mean_square.add_value(gradient * gradient) ** 0.5 + _GRADIENT_OFFSET
        return self._negated_rates * self._mean.add_value(gradient) / scale


class _Learner:
    """The descent on one `sample`. Sources that are not `is_varying` take no part in it."""

    def __init__(
        self,
        sample: Sample,
        sources: ColumnSources,
        is_varying: Array,
        kernel: SurrogateKernel | None,
        ctx: Context,
    ) -> None:
        self._sample = sample
        self._sources = sources
        self._mask = float64(is_varying)
        self._kernel = kernel
        self._ctx = ctx
        self._row_count = sample.X.shape[1]
        self._prior_mean = ctx.xp.log(estimate_squared_weights(sample, sources, ctx))
        self._prior_precision = _PRIOR_STANDARD_DEVIATION**-2 / sample.count_effective_rows(ctx)
        self._source_count = ctx.xp.maximum(ctx.xp.sum(self._mask, axis=1, keepdims=True), 1.0)
        batch = self._prior_mean.shape[0]
        self._log_k = ctx.zeros((batch, 1)) + math.log(_INITIAL_K)

    def learn_weights(self) -> Array:
        xp = self._ctx.xp
        log_squared_weights = self._run_descent()
        weights = self._mask * xp.exp(log_squared_weights / 2)
        weights = weights / xp.maximum(xp.max(weights, axis=1, keepdims=True), 1e-300)
        return self._prune_weights(xp.round(weights / _WEIGHT_RESOLUTION) * _WEIGHT_RESOLUTION)

    def _run_descent(self) -> Array:
        """Return the mean of the last iterates of u, `(batch, sources)`."""
        xp = self._ctx.xp
        query_count = _count_queries(self._row_count)
        # One optimiser takes the steps of u and, in its last column, of log k.
        rates = [_WEIGHT_LEARNING_RATE] * self._sources.count + [_K_LEARNING_RATE]
        optimiser = _Adam(self._ctx.asarray(rates, xp.float64))
        mean_loss = _MovingAverage(_MEAN_DECAY)
        iterate = self._prior_mean
        iterate_sum = 0.0
        surrogate = self._create_surrogate(0, query_count)
        for step in range(_STEP_COUNT):
            if step > 0 and self._row_count > MAX_UNSHUFFLED_ROWS:
                surrogate = self._create_surrogate(step * query_count, query_count)
            parameters = self._create_parameters(self._mask * xp.exp(iterate))
            result = surrogate.compute_loss(parameters, with_gradient=True)
            loss = mean_loss.add_value(result.loss) + _LOSS_OFFSET
            gradient = self._sources.sum_encoded(result.weight_gradient) / loss
            gradient += self._compute_prior_gradient(iterate)
            steps = optimiser.compute_step(xp.concat([gradient, result.k_gradient / loss], axis=1))

            iterate = iterate + steps[:, :-1]
            log_k = self._log_k + steps[:, -1:]
            self._log_k = xp.minimum(xp.maximum(log_k, math.log(_MIN_K)), math.log(_MAX_K))
            if step >= _STEP_COUNT - _AVERAGED_STEP_COUNT:
                iterate_sum = iterate_sum + iterate
        return iterate_sum / _AVERAGED_STEP_COUNT

    def _compute_prior_gradient(self, iterate: Array) -> Array:
        """A common factor of the weights changes no neighbour, so the prior ignores it."""
        deviations = self._mask * (iterate - self._prior_mean)
        mean_deviation = self._ctx.xp.sum(deviations, axis=1, keepdims=True) / self._source_count
        return self._prior_precision * self._mask * (deviations - mean_deviation)

    def _prune_weights(self, weights: Array) -> Array:
        """Set the small `weights` to 0, as far as that does not raise the loss."""
        xp = self._ctx.xp
        surrogate = self._create_surrogate(0, 2 * _count_queries(self._row_count))
        best_weights = weights
        best_loss = self._ctx.zeros(self._log_k.shape) + math.inf
        for index, threshold in enumerate(_PRUNING_THRESHOLDS):
            pruned = xp.where(weights < threshold, 0.0, weights)
            result = surrogate.compute_loss(self._create_parameters(pruned**2), with_gradient=False)
            loss = (result.loss + _LOSS_OFFSET) * (1 - _PRUNING_TOLERANCE) ** index
            best_weights = xp.where(loss < best_loss, pruned, best_weights)
            best_loss = xp.minimum(loss, best_loss)
        return best_weights

    def _create_surrogate(self, first_row: int, max_query_count: int) -> Surrogate:
        """Its candidates are consecutive rows of the sample, which wrap around at its end."""
        candidates = self._sample
        candidate_count = min(self._row_count, _MAX_CANDIDATE_COUNT)
        if self._row_count > MAX_UNSHUFFLED_ROWS:
            indices = self._ctx.arange(first_row, first_row + candidate_count) % self._row_count
            candidates = candidates.take_rows(indices[None, :])
        query_count = min(candidate_count, max_query_count)
        return Surrogate(candidates, query_count, self._ctx, self._kernel)

    def _create_parameters(self, squared_weights: Array) -> Parameters:
        """`squared_weights` are `(batch, sources)`, on any scale."""
        xp = self._ctx.xp
        totals = xp.maximum(xp.sum(squared_weights, axis=1, keepdims=True), 1e-300)
        k = xp.minimum(xp.round(xp.exp(self._log_k)), float(self._row_count // 3))
        return Parameters(
            squared_weights=self._sources.expand_sources(squared_weights / totals),
            k=xp.astype(k, xp.int64),
        )
