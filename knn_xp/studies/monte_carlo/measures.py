"""What a simulation records of each replicate, beside the sums that decompose its error."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64
from knn_xp.backend.scalars import one_of
from knn_xp.backend.tiles import tiles
from knn_xp.models import Estimate, Fit, Model, Training
from knn_xp.models.losses import Loss
from knn_xp.models.plan import choose_tile_size
from knn_xp.models.selection.tuned import Tuned, TunedFit
from knn_xp.models.validation.validator import CrossValidator
from knn_xp.problems import Problem
from knn_xp.problems.draws import Draws, Purpose
from knn_xp.results.settings import to_json_value
from knn_xp.studies.decompositions.base import Decomposition
from knn_xp.studies.decompositions.known_truth import create_decomposition
from knn_xp.studies.decompositions.noise import SampledNoise
from knn_xp.studies.moments.error_measures import SPLIT_MEASURES
from knn_xp.studies.monte_carlo.user_measures import UserMeasure, check_names, create_named_measure

MEASURES = ("test_error", "train_error", "optimism", "cv_error", "chosen", *SPLIT_MEASURES)
"""The built-in measures that have one value for each replicate and setting."""
COEFFICIENTS = "coef"
"""The measure that sums each coefficient over the replicates, and records none."""
NOT_TUNED = -1.0
"""The record of "chosen" for a model that is not `Tuned`."""
# Draws for each training row, where a user's sampler gives the noise. Any count is unbiased.
_NOISE_DRAWS = 32


@dataclass(frozen=True)
class Measures:
    """The requested measures, and the `validator` for cv_error if `cv=` was given."""

    names: tuple[str, ...]
    """Built-in measures and the names of `user_measures`, in the order given."""
    validator: CrossValidator | None
    user_measures: tuple[UserMeasure, ...] = ()

    @classmethod
    def from_arguments(cls, measures: Any, cv: Any, seed: int) -> Self | None:
        """Parse a user's `measures=` and `cv=`. Return None if no measure is requested."""
        entries = _list_entries(measures)
        user_measures = tuple(entry for entry in entries if isinstance(entry, UserMeasure))
        check_names(user_measures, (*MEASURES, COEFFICIENTS))
        names = tuple(dict.fromkeys(getattr(entry, "name", entry) for entry in entries))
        if cv is not None and "cv_error" not in names:
            raise ValueError(
                f"cv={cv!r} is for the measure 'cv_error'; add that to measures=. For a model that "
                "tunes itself, use Tuned(model, cv=)."
            )
        if not names:
            return None
        return cls(names, None if cv is None else CrossValidator(cv, seed), user_measures)

    @property
    def recorded(self) -> tuple[str, ...]:
        """The measures that each replicate keeps. If there are any, one is its test error."""
        if self.names == (COEFFICIENTS,):
            return ()
        builtin_names = [name for name in MEASURES if name in ("test_error", *self.names)]
        return (*builtin_names, *(measure.name for measure in self.user_measures))

    @property
    def split_names(self) -> list[str]:
        """The measures that split the error into approximation and estimation error."""
        return [name for name in SPLIT_MEASURES if name in self.names]

    @property
    def identity(self) -> dict[str, Any]:
        """What must be equal for a checkpoint to be resumed."""
        identity: dict[str, Any] = {"measures": list(self.recorded)}
        if COEFFICIENTS in self.names:
            identity["measures"].append(COEFFICIENTS)
        if self.validator:
            identity["cv"] = str(self.validator)
        return identity

    def select_validator(self, model: Any) -> CrossValidator | None:
        """Return what computes the model's cv_error; None if not requested, or its tuning does."""
        if "cv_error" not in self.names:
            return None
        if self.validator:
            return self.validator
        return None if isinstance(model, Tuned) else CrossValidator()

    def check(self, model: Model, n: int, p: int, loss: Loss) -> None:
        """Raise if the folds of cv_error would be too small for `model`."""
        validator = self.select_validator(model)
        if validator:
            validator.check_fold_size(model, n, p, loss)

    def create_metadata(self, models: tuple[Model, ...]) -> dict[str, Any]:
        """Return what a result needs to read the records. "choices" has each setting's grid."""
        choices = [
            list(map(to_json_value, model.choices)) if isinstance(model, Tuned) else None
            for model in models
            for _ in model.values
        ]
        column_names = [name for name in self.names if name != COEFFICIENTS]
        return {"measures": column_names, "recorded": list(self.recorded), "choices": choices}


@dataclass(frozen=True)
class ScoringPoints:
    """`points` `(m, p)` of equal weight; or `(batches, m, p)`, with `weights` `(batches, m)`."""

    points: Array
    weights: Array
    decomposition: Decomposition


@dataclass
class Recorder:
    """The measures of one block of replicates, whose training sets with noise are `data`."""

    measures: Measures
    problem: Problem
    data: Training
    draws: Draws
    test: ScoringPoints
    ctx: Context

    def __call__(self, model: Model, fit: Fit, test_error: Array = None) -> Array:
        """Return `(replicates, recorded, settings)`. "chosen" is an index into the tuned grid.

        A given `test_error` replaces that at the test points.
        """
        ctx = self.ctx
        values = {"test_error": self._compute_test_error(fit) if test_error is None else test_error}
        for name in set(SPLIT_MEASURES) & set(self.measures.names):  # See `ErrorMeasures`.
            values[name] = ctx.xp.zeros_like(values["test_error"])
        if "train_error" in self.measures.names or "optimism" in self.measures.names:
            values |= self._compute_training_measures(fit)
        if isinstance(fit, TunedFit):
            values["cv_error"] = fit.cv_error[:, None]
            values["chosen"] = float64(fit.chosen)[:, None]
        else:
            values["chosen"] = ctx.zeros(values["test_error"].shape) + NOT_TUNED
        validator = self.measures.select_validator(fit.model)
        if validator:
            values["cv_error"] = validator.compute_errors(fit.model, self.data, fit, ctx).error
        for measure in self.measures.user_measures:
            values[measure.name] = measure.compute_values(model, self.data, fit, ctx)
        return ctx.xp.stack([values[name] for name in self.measures.recorded], axis=1)

    def _compute_test_error(self, fit: Fit) -> Array:
        """The expected loss at each test point is known, so no y is drawn for them."""
        ctx = self.ctx
        xp = ctx.xp
        test = self.test
        replicate_count = self.data.batch
        m = test.points.shape[-2]
        weights = ctx.zeros((1, m)) + 1 if test.weights is None else test.weights
        weights = (weights / xp.sum(weights, axis=1, keepdims=True))[:, None, None, :]
        total = 0.0
        for tile in self._split_queries(fit, m):
            predictions = estimate_at_points(
                fit, test.points, replicate_count, ctx, tile
            ).compute_predictions(self.data, ctx)
            by_batch = xp.reshape(predictions, (weights.shape[0], -1, *predictions.shape[1:3]))
            total += weights[..., tile] @ test.decomposition.compute_risk(by_batch, tile)
        return xp.reshape(total, (replicate_count, -1))

    def _compute_training_measures(self, fit: Fit) -> dict[str, Array]:
        """Optimism is the expected loss on new y at the training rows, less the training loss."""
        ctx = self.ctx
        xp = ctx.xp
        data = self.data
        n = data.X.shape[1]
        training_loss = 0.0
        in_sample_loss = 0.0
        for rows in self._split_queries(fit, n):
            fitted = fit.estimate(data.X[:, rows, :], ctx).compute_predictions(data, ctx)[..., 0]
            training_loss += xp.sum(data.loss.incurred(data.y[:, rows, :], fitted, ctx), axis=1)
            if "optimism" in self.measures.names:
                decomposition = self._in_sample_decomposition
                in_sample_loss += xp.sum(
                    decomposition.compute_risk(fitted[:, None, ...], rows), axis=(1, 2)
                )
        return {"train_error": training_loss / n, "optimism": (in_sample_loss - training_loss) / n}

    @cached_property
    def _in_sample_decomposition(self) -> Decomposition:
        X = self.data.X
        if self.problem.noise is not None:  # Each replicate draws its own, in a fixed design too.
            X = self.ctx.xp.broadcast_to(X, (self.data.batch, *X.shape[1:]))
        draws = replace(self.draws, purpose=Purpose.IN_SAMPLE)
        noise = SampledNoise(self.problem, draws, _NOISE_DRAWS)
        return create_decomposition(
            self.problem, self.data.loss, X, integrates_noise=False, noise=noise, ctx=self.ctx
        )

    def _split_queries(self, fit: Fit, query_count: int) -> list[slice]:
        ctx = replace(self.ctx, memory=min(self.ctx.memory // 2, 32 * self.ctx.tile_bytes))
        return tiles(query_count, choose_tile_size(fit.model, fit.data, ctx))


def _list_entries(measures: Any) -> list[Any]:
    """Return the built-in names and the `UserMeasure`s in a user's `measures=`."""
    if measures is None:
        return []
    if isinstance(measures, str | Mapping) or not isinstance(measures, Iterable):
        measures = [measures]
    entries: list[Any] = []
    for entry in measures:
        if isinstance(entry, Mapping):
            entries += [UserMeasure(name, function) for name, function in entry.items()]
        elif callable(entry):
            entries.append(create_named_measure(entry))
        else:
            entries.append(one_of("measures", entry, (*MEASURES, COEFFICIENTS)))
    return entries


def estimate_at_points(
    fit: Fit, points: Array, replicate_count: int, ctx: Context, tile: slice
) -> Estimate:
    """Estimate at a `tile` of `points`: shared ones `(m, p)`, or `(batches, m, p)`."""
    xp = ctx.xp
    points = points[..., tile, :]
    tile_shape = points.shape[-2:]
    queries: Array = xp.reshape(points, (-1, 1, *tile_shape))
    batch_count = queries.shape[0]
    if batch_count > 1:
        shape = (batch_count, replicate_count // batch_count, *tile_shape)
        queries = xp.broadcast_to(queries, shape)
    return fit.estimate(xp.reshape(queries, (-1, *tile_shape)), ctx)
