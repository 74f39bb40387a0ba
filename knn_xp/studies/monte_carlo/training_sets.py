"""The training sets of a block of replicates, in the forms that a simulation's models need."""

from dataclasses import dataclass, replace

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64
from knn_xp.models import Training
from knn_xp.problems import Problem
from knn_xp.problems.draws import Draws


@dataclass(frozen=True, kw_only=True)
class TrainingSampler:
    """Draws training sets of `n` rows from `problem`, with the options of `template`."""

    problem: Problem
    template: Training
    n: int
    p: int
    needs_noise: bool
    """Whether a model or a measure needs responses with sampled noise."""
    needs_variances: bool
    """Whether a model integrates the noise out."""
    needs_seeds: bool
    """Whether a model draws random numbers. Its seeds make a GPU wait."""

    def draw_sets(self, draws: Draws) -> tuple[Training, Training]:
        """Return the data with sampled noise, and with the truth and the noise's variance.

        If one of the two is not needed, it has only its features.
        """
        ctx = draws.ctx
        X, truth, y = self.problem.draw(draws, self.n, noisy=self.needs_noise)
        if X.shape[2] != self.p:
            raise ValueError(f"features(rng, n) gave {X.shape[2]} columns, and {self.p} before.")
        template = replace(self.template, X=X)

        noisy_data = template
        if self.needs_noise:
            y = y if template.loss.classifies else float64(y)
            y = ctx.xp.broadcast_to(y, (len(draws.replicates), self.n))
            noisy_data = replace(template, y=_check_responses(y, ctx)[..., None])
        if self.needs_seeds:
            noisy_data = replace(noisy_data, seeds=draws.model_seeds())

        noiseless_data = template
        if self.needs_variances:
            deviation = self.problem.deviation(X, ctx)
            variances = deviation * deviation
            if not isinstance(deviation, float):
                variances = _check_responses(variances, ctx)
            truth = _check_responses(truth, ctx)
            noiseless_data = replace(template, y=truth[..., None], variances=variances)
        return noisy_data, noiseless_data


def _check_responses(values: Array, ctx: Context) -> Array:
    """Return `values`, which must be finite.

    On a GPU a check would wait for the device, so bad `values` all become NaN instead, and the
    runner reports them.
    """
    xp = ctx.xp
    if xp.isdtype(values.dtype, "integral"):
        return values
    if ctx.on_gpu:
        return values + 0 * xp.sum(values)
    if not bool(xp.all(xp.isfinite(values))):
        raise ValueError("truth(X) or the noise is NaN or infinite, or noise_sd(X) is negative.")
    return values
