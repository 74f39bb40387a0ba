"""The decomposition of a problem's error at given points, from its truth and its noise."""

from knn_xp.backend import Array, Context, to_host
from knn_xp.models.losses import Loss
from knn_xp.problems import Problem
from knn_xp.studies.decompositions.base import Decomposition
from knn_xp.studies.decompositions.main_prediction import Absolute, Classes
from knn_xp.studies.decompositions.noise import SampledNoise, tabulate_normal_excess
from knn_xp.studies.decompositions.squared import Squared


def create_decomposition(
    problem: Problem,
    loss: Loss,
    points: Array,
    integrates_noise: bool,
    noise: SampledNoise,
    ctx: Context,
) -> Decomposition:
    """Return the decomposition at `points` `(m, p)` or `(batches, m, p)`, on the device.

    `noise` is used only if the problem has a noise sampler.
    """
    xp = ctx.xp
    X = xp.reshape(points, (1, -1, points.shape[-1]))

    def reshape_like_points(values: Array) -> Array:
        return xp.reshape(ctx.asarray(values), (*points.shape[:-1], *values.shape[1:]))

    variance_se = None
    if problem.classifies:
        probabilities = reshape_like_points(problem.class_probabilities(X, ctx)[0, ...])
        class_count = probabilities.shape[-1]
        if loss.classifies:
            loss.check_classes(class_count)
            return Classes(loss.risks(probabilities, ctx))
        if loss.name != "squared" or class_count != 2:
            raise ValueError(
                f"loss={loss.name!r} does not suit {class_count} classes; use 'zero_one' or "
                "a cost matrix (or 'squared', for two classes)."
            )
        truth = probabilities[..., 1]
        variance = probabilities[..., 0] * probabilities[..., 1]
    elif loss.classifies:
        raise ValueError(
            "This loss needs classes; give Problem(probabilities=...) or use 'squared'."
        )
    else:
        truth, noise_sd = map(reshape_like_points, evaluate_truth(problem, X, ctx))
        if loss.name == "absolute":
            if problem.noise is None:
                return Absolute(truth, scale=noise_sd, excess=ctx.asarray(tabulate_normal_excess()))
            fields = map(reshape_like_points, noise.estimate_absolute_risks(to_host(points)))
            median, scale, excess, bayes_se, optimism = fields
            return Absolute(truth + median, scale, excess, bayes_se, optimism)
        variance = noise_sd * noise_sd
        if problem.noise is not None:
            estimates = noise.estimate_variance(to_host(points))
            variance, variance_se = map(reshape_like_points, estimates)
    return Squared(
        truth=truth,
        centre=truth[..., None],
        integrates_noise=integrates_noise,
        noise=variance,
        noise_se=variance_se,
    )


def evaluate_truth(problem: Problem, X: Array, ctx: Context) -> tuple[Array, Array]:
    """Return the truth and the noise's standard deviation at `X` `(1, n, p)`, both finite."""
    truth = problem.mean(X, ctx)
    noise_sd = problem.deviation(X, ctx)
    _require_finite(truth, X, "truth(X) must be finite, but is NaN or infinity", ctx)
    if isinstance(noise_sd, float):  # `Problem` has checked it.
        return truth[0, :], ctx.xp.full_like(truth[0, :], noise_sd)
    rule = "noise_sd(X) must be finite and at least 0, but is negative, NaN or infinity"
    _require_finite(noise_sd, X, rule, ctx)
    return truth[0, :], noise_sd[0, :]


def _require_finite(values: Array, X: Array, message: str, ctx: Context) -> None:
    is_finite = ctx.xp.isfinite(values[0, :])
    if not bool(ctx.xp.all(is_finite)):
        invalid_row = to_host(X)[0][~to_host(is_finite)][0]
        raise ValueError(f"{message} at X = {invalid_row.tolist()}.")
