"""The problems of the course. Each regression problem takes `noise_sd=`."""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from knn_xp.backend import Array, Context, namespace
from knn_xp.backend.arrays import float64
from knn_xp.backend.callbacks import reads_only
from knn_xp.backend.pickles import State, register_kind
from knn_xp.backend.scalars import real_number, whole_number
from knn_xp.problems.draws import Draws, checked_seed
from knn_xp.problems.laws import GaussianMixture, Normal, Uniform
from knn_xp.problems.problem import Problem

# `Normal` stores each entry as a Python float, and checks and factorises a few array copies.
_BYTES_PER_COVARIANCE = 80
# NumPy sums shorter rows several times as fast a column at a time, and in the same order.
_MIN_COLUMNS_FOR_ROW_SUMS = 8


def cosine_cubic(*, noise_sd: Any = 0.5) -> Problem:
    """Regression on cos(10x) + 4x³ − 5x, with one feature that is uniform on [0, 1].

    Parameters
    ----------
    noise_sd : float or function of X, default 0.5
        The standard deviation of the normal noise.

    Examples
    --------
    >>> cosine_cubic().truth(0)
    1.0
    """
    return Problem(_cosine_cubic, Uniform(0, 1), noise_sd, name="cosine_cubic")


def bump(p: int = 1, *, noise_sd: Any = 0.0) -> Problem:
    """Regression on exp(−8‖x‖²), with features that are uniform on [−1, 1].

    Parameters
    ----------
    p : int, default 1
        The number of features. The truth depends on all of them.
    noise_sd : float or function of X, default 0.0
        The standard deviation of the normal noise.

    Examples
    --------
    >>> bump(p=2).truth([[0, 0], [0.5, 0]]).round(3)
    array([1.   , 0.135])
    """
    return Problem(_bump, Uniform(-1, 1, p), noise_sd, name="bump")


def cubic(p: int = 1, *, noise_sd: Any = 1.0) -> Problem:
    """Regression on (x₁ + 1)³ / 2, with features that are uniform on [−1, 1].

    Parameters
    ----------
    p : int, default 1
        The number of features. The truth depends only on the first.
    noise_sd : float or function of X, default 1.0
        The standard deviation of the normal noise.

    Examples
    --------
    >>> cubic().truth([-1, 0, 1])
    array([0. , 0.5, 4. ])
    """
    return Problem(_cubic, Uniform(-1, 1, p), noise_sd, name="cubic")


def linear(p: int = 1, *, noise_sd: Any = 1.0) -> Problem:
    """Regression on x₁, with features that are uniform on [−1, 1].

    Parameters
    ----------
    p : int, default 1
        The number of features. The truth depends only on the first.
    noise_sd : float or function of X, default 1.0
        The standard deviation of the normal noise.

    Examples
    --------
    >>> X, y = linear(p=3).sample(50)
    >>> X.shape, y.shape
    ((50, 3), (50,))
    """
    return Problem(_linear, Uniform(-1, 1, p), noise_sd, name="linear")


def step(p: int = 1, *, noise_sd: Any = 0.0) -> Problem:
    """Regression on a step: 1 if x₁ > 1/2 and otherwise 0, with features uniform on [0, 1].

    Parameters
    ----------
    p : int, default 1
        The number of features. The truth depends only on the first.
    noise_sd : float or function of X, default 0.0
        The standard deviation of the normal noise.

    Examples
    --------
    >>> step().truth([0.4, 0.6])
    array([0., 1.])
    """
    return Problem(_step, Uniform(0, 1, p), noise_sd, name="step")


def friedman1(p: int = 10, *, noise_sd: Any = 1.0) -> Problem:
    """Regression on Friedman's first benchmark function, with features uniform on [0, 1].

    The truth is 10 sin(π x₁ x₂) + 20 (x₃ − 1/2)² + 10 x₄ + 5 x₅.

    Parameters
    ----------
    p : int, default 10
        The number of features, at least 5. The truth depends only on the first five.
    noise_sd : float or function of X, default 1.0
        The standard deviation of the normal noise.

    Examples
    --------
    >>> friedman1(p=5).truth([[0, 0, 0.5, 1, 1]])
    array([15.])
    """
    return Problem(_friedman1, Uniform(0, 1, whole_number("p", p, 5)), noise_sd, name="friedman1")


def sparse_linear(
    p: int = 10,
    nonzero_count: int | None = None,
    correlation: float = 0.35,
    snr: float = 1.0,
    *,
    noise_sd: Any = None,
) -> Problem:
    """The sum of the first `nonzero_count` of `p` correlated standard normal features.

    This is the simulation of Hastie, Tibshirani and Tibshirani (2020), with their second pattern
    of coefficients: ones, and then zeros. The intercept is 0.

    Parameters
    ----------
    p : int, default 10
        The number of features.
    nonzero_count : int, optional
        The number of coefficients that are 1. By default 5, or `p` if that is smaller.
    correlation : float, default 0.35
        Features i and j have the correlation `correlation ** abs(i - j)`.
    snr : float, default 1.0
        The signal-to-noise ratio: the variance of the truth divided by that of the noise.
    noise_sd : float or function of X, optional
        The standard deviation of the normal noise, instead of `snr`.

    Examples
    --------
    >>> import numpy as np
    >>> problem = sparse_linear(p=6, nonzero_count=4, correlation=0, snr=16)
    >>> problem.truth(np.eye(6)), problem.noise_sd
    (array([1., 1., 1., 1., 0., 0.]), 0.5)
    """
    p = whole_number("p", p, 1)
    if nonzero_count is None:
        nonzero_count = min(5, p)
    nonzero_count = whole_number("nonzero_count", nonzero_count, 0)
    if nonzero_count > p:
        raise ValueError(f"nonzero_count={nonzero_count} exceeds p={p}; use nonzero_count <= {p}.")
    if not (isinstance(correlation, numbers.Real) and -1 < float(correlation) < 1):
        raise ValueError(f"correlation={correlation!r} must be a number above -1 and below 1.")
    snr = real_number("snr", snr, positive=True)
    if noise_sd is not None and snr != 1:
        raise ValueError(f"snr={snr} and noise_sd={noise_sd!r} both set the noise; give only one.")
    if noise_sd is None and nonzero_count == 0:
        raise ValueError("nonzero_count=0 leaves no signal for snr to scale; give noise_sd=.")

    features = Normal(p=p)
    signal_variance = float(nonzero_count)
    if correlation != 0:
        Context.of().require_room(
            _BYTES_PER_COVARIANCE * p * p,
            f"The covariance matrix of p={p:,} features",
            "use a smaller p, or correlation=0",
        )
        indices = np.arange(p)
        powers = float(correlation) ** indices
        covariance = powers[np.abs(indices[:, None] - indices)]
        features = Normal(cov=covariance)
        signal_variance = covariance[:nonzero_count, :nonzero_count].sum()
    if noise_sd is None:
        noise_sd = math.sqrt(signal_variance / snr)
    truth = reads_only(partial(_sum_leading_features, nonzero_count))
    return Problem(truth, features, noise_sd, name="sparse_linear")


def mixture(seed: int = 0, *, centres: Any = None, balanced: bool = False) -> Problem:
    """Classification of two equally likely classes, each a mixture of normal distributions.

    A row is a random centre of its class, plus N(0, I/5).

    Parameters
    ----------
    seed : int, default 0
        The seed of the default centres: ten from N((1, 0), I) for class 0, and ten from
        N((0, 1), I) for class 1.
    centres : (2 * count, p) or (2, count, p), optional
        The centres to use instead, with those of class 0 first.
    balanced : bool, default False
        If True, the rows of every sample alternate between the classes, starting with 0.
        Otherwise each row's class is random. The Bayes rule is the same in both cases.

    Examples
    --------
    >>> import numpy as np
    >>> np.bincount(mixture(balanced=True).sample(200)[1])
    array([100, 100])
    """
    if not isinstance(balanced, bool | np.bool_):
        raise ValueError(f"balanced={balanced!r} must be True or False.")
    if centres is None:
        spread = np.random.default_rng(checked_seed(seed)).normal(size=(2, 10, 2))
        centres = np.eye(2)[:, None, :] + spread
    if np.ndim(centres) == 3 and len(centres) == 2:
        centres = np.concatenate(centres)
    law = GaussianMixture(centres, sd=math.sqrt(1 / 5))
    if len(law.centres) % 2:
        raise ValueError(f"centres has {len(law.centres)} rows; give as many for each class.")
    chances = partial(_second_half, law)
    return _Mixture(features=law, probabilities=chances, name="mixture", balanced=bool(balanced))


CATALOGUE: dict[str, Callable[..., Problem]] = {
    make.__name__: make
    for make in (cosine_cubic, bump, cubic, linear, step, friedman1, sparse_linear, mixture)
}


@dataclass(frozen=True, eq=False)
class _Mixture(Problem):
    balanced: bool = False

    _pickle_kind = "MixtureProblem"

    def draw(self, draws: Draws, n: int, noisy: bool = True) -> tuple[Array, Array, Array]:
        # A row's centre gives its class, with no need to evaluate the posterior.
        X, picked = self.features.draw_with_components(draws, n, 2 if self.balanced else 1)
        return X, None, picked // (len(self.features.centres) // 2)

    def _get_state(self) -> State:
        return super()._get_state() | {"balanced": self.balanced}

    def _set_state(self, state: State) -> None:
        super()._set_state(state)
        vars(self).update(balanced=state["balanced"])


@register_kind("mixture probabilities")
def _second_half(law: GaussianMixture, X: Array) -> Array:
    return namespace(X).sum(law.posterior(X)[:, len(law.centres) // 2 :], axis=1)


@register_kind("cosine_cubic truth")
@reads_only
def _cosine_cubic(X: Array) -> Array:
    x = X[:, 0]
    return namespace(X).cos(10 * x) + (4 * x * x - 5) * x


@register_kind("bump truth")
@reads_only
def _bump(X: Array) -> Array:
    xp = namespace(X)
    return xp.exp(-8 * xp.sum(X * X, axis=1))


@register_kind("cubic truth")
@reads_only
def _cubic(X: Array) -> Array:
    shifted = X[:, 0] + 1
    return shifted * shifted * shifted / 2


@register_kind("linear truth")
@reads_only
def _linear(X: Array) -> Array:
    return namespace(X).asarray(X[:, 0], copy=True)


@register_kind("sparse_linear truth")
def _sum_leading_features(count: int, X: Array) -> Array:
    xp = namespace(X)
    if xp is np and 1 < count < _MIN_COLUMNS_FOR_ROW_SUMS:
        return reduce(np.add, X.T[:count])
    return xp.sum(X[:, :count], axis=1)


@register_kind("step truth")
@reads_only
def _step(X: Array) -> Array:
    return float64(X[:, 0] > 0.5)


@register_kind("friedman1 truth")
@reads_only
def _friedman1(X: Array) -> Array:
    wave = 10 * namespace(X).sin(math.pi * X[:, 0] * X[:, 1])
    return wave + 20 * (X[:, 2] - 0.5) ** 2 + 10 * X[:, 3] + 5 * X[:, 4]
