"""SciPy's distributions as samplers of features. They are recognised without importing SciPy."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class DistributionSampler:
    """`sampler(rng, n)` for independent `distributions`, each with one or more columns."""

    distributions: tuple[Any, ...]

    def __call__(self, rng: "np.random.Generator", n: int) -> np.ndarray:
        samples = [_sample_distribution(each, rng, n) for each in self.distributions]
        return np.hstack([np.reshape(sample, (n, -1)) for sample in samples])


def find_sampler(features: Any, name: str) -> DistributionSampler | None:
    """The sampler for a distribution, or a list of them; None if `features` is anything else."""
    distributions = tuple(features) if isinstance(features, list | tuple) else (features,)
    if not distributions or not all(map(_is_distribution, distributions)):
        return None
    for distribution in distributions:
        if getattr(distribution, "shapes", None):
            raise TypeError(
                f"{name} holds the distribution {distribution.name} without its parameters; call "
                f"it, as in {distribution.name}({distribution.shapes})."
            )
    return DistributionSampler(distributions)


def _is_distribution(value: Any) -> bool:
    """Classic distributions have `rvs`. Random variables, such as `stats.Normal()`, have `icdf`."""
    value_type = type(value)  # A data frame has its columns as attributes.
    return hasattr(value_type, "rvs") or hasattr(value_type, "icdf")


def _sample_distribution(distribution: Any, rng: "np.random.Generator", n: int) -> Any:
    if not hasattr(distribution, "rvs"):
        return distribution.sample(n, rng=rng)
    # A univariate distribution with an array of parameters needs their shape within `size`.
    is_univariate = hasattr(distribution, "support")
    parameter_shape = np.shape(distribution.support()[0]) if is_univariate else ()
    return distribution.rvs(size=(n, *parameter_shape), random_state=rng)
