"""Laws of the features."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import float64, gather
from knn_xp.backend.global_random import GlobalRandomGuard
from knn_xp.backend.inputs import as_rows
from knn_xp.backend.libraries import admitted, for_any_library
from knn_xp.backend.pickles import State, Storable
from knn_xp.backend.scalars import real_number, whole_number
from knn_xp.backend.tiles import tiles
from knn_xp.problems import lattice
from knn_xp.problems.draws import Draws, Purpose, Stream
from knn_xp.problems.scipy_distributions import find_sampler

_SAMPLE_ROWS = 2


class StandardForm(NamedTuple):
    """Features as `mean + factor @ z`, where z has a mean of zero and the identity covariance."""

    mean: np.ndarray
    """`(p,)`."""
    factor: np.ndarray
    """A lower triangle `(p, p)`, or its diagonal `(p,)`."""
    marginal: Literal["normal", "uniform"] | None = None
    """The distribution of each entry of z, if they are independent."""

    def determines_moments(self, degree: int) -> bool:
        """Return True if it gives the mean of any product of two polynomials of this `degree`."""
        return degree <= 1 or self.marginal is not None


class Law(ABC):
    """A way to draw rows of features."""

    has_tails: ClassVar[bool] = False
    """Whether `cover` can move points into unbounded tails."""
    is_continuous: ClassVar[bool] = False
    """Whether the features are known to be continuous, so free of rounding noise and fill codes."""

    @abstractmethod
    def draw(self, draws: Draws, n: int) -> Array:
        """Float64 `(replicates, n, p)`, or `(1, n, p)` if all replicates share it."""

    def cover(self, draws: Draws, m: int, spread: float) -> tuple[Array, Array]:
        """Points `(replicates, m, p)` to average over, and their weights `(replicates, m)`.

        `m` is a power of two. The weighted mean of any function is unbiased for its mean under
        the law. One that `has_tails` moves some points into them: as far as is useful if `spread`
        is 1, and not at all if it is 0.
        """
        return _unweighted(self.draw(draws, m), draws.ctx)

    def get_feature_count(self) -> int:
        """The number of features, p."""
        return self.sample(_SAMPLE_ROWS).shape[1]

    def get_standard_form(self) -> StandardForm | None:
        """The mean and the covariance in closed form, or None if they must be estimated."""
        return None

    def sample(self, n: int, *, seed: int = 0) -> np.ndarray:
        """Draw `n` rows, as a NumPy array `(n, p)`.

        Parameters
        ----------
        n : int
            The number of rows.
        seed : int, default 0
            The same seed gives the same rows.
        """
        return self.draw(Draws.on_host(seed), whole_number("n", n, 1))[0]


@dataclass(frozen=True)
class Uniform(Storable, Law):
    """The uniform distribution on a box, as the features of a `Problem`.

    Parameters
    ----------
    low, high : float or (p,), default 0.0 and 1.0
        The limits, either for all features or for each.
    p : int, optional
        The number of features. By default the length of `low` or `high`, or 1.

    Examples
    --------
    >>> Uniform(-1, 1, p=3).sample(5).shape
    (5, 3)
    """

    low: Any = 0.0
    high: Any = 1.0
    p: int | None = None

    is_continuous: ClassVar[bool] = True

    _pickle_kind = "Uniform"

    def __post_init__(self) -> None:
        _settle(self, "low", "high")
        if not np.all(np.less(self.low, self.high)):
            raise ValueError(f"low={self.low} must be below high={self.high}.")

    def get_feature_count(self) -> int:
        return self.p or 1

    def draw(self, draws: Draws, n: int) -> Array:
        return _affine(
            draws.uniform, (n, self.p), self.low, np.subtract(self.high, self.low), draws
        )

    def cover(self, draws: Draws, m: int, spread: float) -> tuple[Array, Array]:
        low = draws.ctx.asarray(self.low)
        widths = draws.ctx.asarray(np.subtract(self.high, self.low))

        def transform(u: Array, rows: slice) -> tuple[Array, Array]:
            u *= widths
            u += low
            return _unweighted(u, draws.ctx)

        return lattice.map_points(transform, draws, m, self.get_feature_count())

    def get_standard_form(self) -> StandardForm:
        half_width = np.full(self.get_feature_count(), np.subtract(self.high, self.low) / 2)
        return StandardForm(self.low + half_width, half_width / 3**0.5, "uniform")

    def _get_state(self) -> State:
        return {"low": self.low, "high": self.high, "p": self.p}

    def _set_state(self, state: State) -> None:
        vars(self).update(low=state["low"], high=state["high"], p=state["p"])


@dataclass(frozen=True)
class Normal(Storable, Law):
    """A normal distribution, as the features of a `Problem`.

    Parameters
    ----------
    mean, sd : float or (p,), default 0.0 and 1.0
        The mean and standard deviation, either for all features or for each.
    p : int, optional
        The number of features. By default it follows from the other arguments, or is 1.
    cov : (p, p), optional
        A positive definite covariance matrix, instead of `sd`. By default the features are
        independent.

    Examples
    --------
    >>> Normal(cov=[[1, 0.5], [0.5, 1]]).sample(5).shape
    (5, 2)
    """

    mean: Any = 0.0
    sd: Any = 1.0
    p: int | None = None
    cov: Any = None

    has_tails: ClassVar[bool] = True
    is_continuous: ClassVar[bool] = True

    _pickle_kind = "Normal"

    def __post_init__(self) -> None:
        if self.cov is not None:
            cov = _host_rows(self.cov, "cov")
            if np.any(np.not_equal(self.sd, 1)):
                raise ValueError("Give sd or cov, not both.")
            if cov.shape != (self.p or len(cov),) * 2 or not np.allclose(cov, cov.T, atol=0):
                raise ValueError(f"cov (shape {cov.shape}) must be a symmetric p by p matrix.")
            try:
                np.linalg.cholesky(cov)
            except np.linalg.LinAlgError:
                raise ValueError("cov must be positive definite.") from None
            object.__setattr__(self, "cov", tuple(map(tuple, cov.tolist())))
            object.__setattr__(self, "p", len(cov))
        _settle(self, "mean", "sd")
        if not np.all(np.greater(self.sd, 0)):
            raise ValueError(f"sd={self.sd} must be above 0.")

    def get_feature_count(self) -> int:
        return self.p or 1

    def draw(self, draws: Draws, n: int) -> Array:
        if self.cov is None:
            return _affine(draws.normal, (n, self.p), self.mean, self.sd, draws)
        return self._coloured(_affine(draws.normal, (n, self.p), 0.0, 1.0, draws), draws.ctx)

    def cover(self, draws: Draws, m: int, spread: float) -> tuple[Array, Array]:
        ctx = draws.ctx

        def transform(u: Array, rows: slice) -> tuple[Array, Array]:
            white, weights = lattice.widened(lattice.normal(u, ctx), rows, spread, ctx)
            return self._coloured(white, ctx), weights

        return lattice.map_points(transform, draws, m, self.get_feature_count())

    def get_standard_form(self) -> StandardForm:
        p = self.get_feature_count()
        factor = np.full(p, self.sd) if self.cov is None else self._cholesky_factor
        return StandardForm(np.full(p, self.mean), factor, "normal")

    @cached_property
    def _cholesky_factor(self) -> np.ndarray:
        return np.linalg.cholesky(self.cov)

    def _coloured(self, white: Array, ctx: Context) -> Array:
        if self.cov is None:
            return ctx.asarray(self.mean) + ctx.asarray(self.sd) * white
        # BLAS multiplies small matrices much faster if neither is transposed.
        rows = white @ ctx.asarray(np.ascontiguousarray(self._cholesky_factor.T))
        rows += ctx.asarray(self.mean)
        return rows

    def _get_state(self) -> State:
        return {"mean": self.mean, "sd": self.sd, "p": self.p, "cov": self.cov}

    def _set_state(self, state: State) -> None:
        vars(self).update(mean=state["mean"], sd=state["sd"], p=state["p"], cov=state["cov"])


@dataclass(frozen=True)
class Ball(Storable, Law):
    """The uniform distribution in a ball around the origin, as the features of a `Problem`.

    Parameters
    ----------
    radius : float, default 1.0
        The radius of the ball.
    p : int, default 1
        The number of features.

    Examples
    --------
    >>> import numpy as np
    >>> X = Ball(radius=2, p=3).sample(100)
    >>> X.shape, bool(np.linalg.norm(X, axis=1).max() <= 2)
    ((100, 3), True)
    """

    radius: float = 1.0
    p: int = 1

    is_continuous: ClassVar[bool] = True

    _pickle_kind = "Ball"

    def __post_init__(self) -> None:
        real_number("radius", self.radius, positive=True)
        object.__setattr__(self, "p", whole_number("p", self.p, 1))

    def get_feature_count(self) -> int:
        return self.p

    def draw(self, draws: Draws, n: int) -> Array:
        direction = draws.normal(Stream.FEATURES, (n, self.p))
        return self._placed(direction, draws.uniform(Stream.MIXING, (n,)), draws.ctx)

    def cover(self, draws: Draws, m: int, spread: float) -> tuple[Array, Array]:
        ctx = draws.ctx

        def transform(u: Array, rows: slice) -> tuple[Array, Array]:
            direction = lattice.normal(u[..., 1:], ctx)
            return _unweighted(self._placed(direction, u[..., 0], ctx), ctx)

        return lattice.map_points(transform, draws, m, self.p + 1)

    def get_standard_form(self) -> StandardForm:
        standard_deviations = np.full(self.p, self.radius / (self.p + 2) ** 0.5)
        return StandardForm(
            np.zeros(self.p), standard_deviations, "uniform" if self.p == 1 else None
        )

    def _placed(self, direction: Array, u: Array, ctx: Context) -> Array:
        xp, length = ctx.xp, self.radius * u ** (1 / self.p)
        return direction * (length / xp.sqrt(xp.vecdot(direction, direction)))[..., None]

    def _get_state(self) -> State:
        return {"radius": self.radius, "p": self.p}

    def _set_state(self, state: State) -> None:
        vars(self).update(radius=state["radius"], p=state["p"])


@dataclass(frozen=True, eq=False)
class GaussianMixture(Storable, Law):
    """A mixture of spherical normal distributions, as the features of a `Problem`.

    Each row is a randomly chosen centre plus N(0, sd² I).

    Parameters
    ----------
    centres : (components, p)
        The means of the components.
    sd : float, default 1.0
        The standard deviation of each feature within a component.
    weights : (components,), optional
        The relative probabilities of the components. By default they are equal.

    Examples
    --------
    >>> mixture = GaussianMixture([[-1, 0], [1, 0]], weights=[1, 3])
    >>> mixture.sample(5).shape, mixture.posterior([[0, 0]]).round(4)
    ((5, 2), array([[0.25, 0.75]]))
    """

    centres: Any
    sd: float = 1.0
    weights: Any = None

    has_tails: ClassVar[bool] = True
    is_continuous: ClassVar[bool] = True

    _pickle_kind = "GaussianMixture"

    def __post_init__(self) -> None:
        centres = _host_rows(self.centres, "centres")
        weights = np.ones(len(centres))
        if self.weights is not None:
            weights = _host_rows(self.weights, "weights").ravel()
        if len(weights) != len(centres) or np.any(weights < 0) or not np.any(weights):
            raise ValueError(f"weights must be {len(centres)} numbers of at least 0, not all 0.")
        real_number("sd", self.sd, positive=True)
        object.__setattr__(self, "centres", centres)
        object.__setattr__(self, "weights", weights / weights.sum())

    def get_feature_count(self) -> int:
        return self.centres.shape[1]

    def draw(self, draws: Draws, n: int) -> Array:
        return self.draw_with_components(draws, n)[0]

    def draw_with_components(self, draws: Draws, n: int, strata: int = 1) -> tuple[Array, Array]:
        """The rows, and the number `(replicates, n)` of the centre that each picked.

        The rows take turns among `strata` runs of centres, which have equal total weights.
        """
        u = draws.uniform(Stream.MIXING, (n,))
        if strata > 1:
            u = (u + float64(draws.ctx.arange(n) % strata)) / strata
        centres, picked = self._pick(u, draws.ctx)
        return centres + draws.normal(Stream.FEATURES, (n, centres.shape[2]), 0, self.sd), picked

    def cover(self, draws: Draws, m: int, spread: float) -> tuple[Array, Array]:
        ctx = draws.ctx

        def transform(u: Array, rows: slice) -> tuple[Array, Array]:
            offsets, weights = lattice.widened(lattice.normal(u[..., 1:], ctx), rows, spread, ctx)
            return self._pick(u[..., 0], ctx)[0] + self.sd * offsets, weights

        return lattice.map_points(transform, draws, m, self.centres.shape[1] + 1)

    def get_standard_form(self) -> StandardForm:
        mean = self.weights @ self.centres
        between = np.sqrt(self.weights)[:, None] * (self.centres - mean)
        # The covariance itself would round away an `sd` that is small beside the centres' spread.
        upper = np.linalg.qr(np.vstack([between, self.sd * np.eye(len(mean))]), mode="r")
        return StandardForm(mean, upper.T * np.sign(np.diagonal(upper)))

    def _pick(self, u: Array, ctx: Context) -> tuple[Array, Array]:
        """The centre that each uniform number picks, and its number."""
        xp, count = ctx.xp, len(self.centres)
        if np.ptp(self.weights) == 0:
            picked = xp.minimum(xp.astype(u * count, xp.int64), count - 1)
        else:
            edges = ctx.asarray(np.cumsum(self.weights)[:-1])
            picked = xp.reshape(xp.searchsorted(edges, xp.reshape(u, (-1,))), u.shape)
        return gather(ctx.asarray(self.centres[None]), picked), picked

    @for_any_library
    def posterior(self, X: Array) -> Array:
        """Return the probability `(rows, components)` that each row came from each component.

        Parameters
        ----------
        X : (rows, p)
            The rows.
        """
        ctx = Context.of(X)
        xp, X, centres = ctx.xp, float64(as_rows(X, "X", ctx)), ctx.asarray(self.centres)
        (n, p), found = X.shape, ctx.empty((centres.shape[0], X.shape[0]))
        with np.errstate(divide="ignore", under="ignore"):
            for rows in tiles(n, ctx.tile_bytes // (16 * centres.shape[0] * (p + 2))):
                # Rows go last, so that they are the inner loop.
                flat = xp.reshape(X[rows, :].T, (-1,))
                gaps = xp.reshape(flat, (p, 1, -1)) - centres.T[..., None]
                squares = xp.sum(gaps * gaps, axis=0)
                scores = ctx.asarray(np.log(self.weights)[:, None]) - squares / (2 * self.sd**2)
                odds = xp.exp(scores - xp.max(scores, axis=0))
                found[:, rows] = odds / xp.sum(odds, axis=0)
        return found.T

    def _get_state(self) -> State:
        return {"centres": self.centres, "sd": self.sd, "weights": self.weights}

    def _set_state(self, state: State) -> None:
        vars(self).update(centres=state["centres"], sd=state["sd"], weights=state["weights"])


@dataclass(frozen=True)
class Sampled(Storable, Law):
    """A user's `sampler(rng, n)`."""

    sampler: Callable[[np.random.Generator, int], Any]

    _pickle_kind = "SampledDistribution"

    @cached_property
    def _random_guard(self) -> GlobalRandomGuard:
        return GlobalRandomGuard()

    def draw(self, draws: Draws, n: int) -> Array:
        def sample_rows(rng: np.random.Generator, index: int) -> np.ndarray:
            return to_host(self.sampler(rng, n)).copy()  # it may reuse an array

        sets = draws.call_sampler(sample_rows, Stream.FEATURES, self._random_guard)
        if wrong := [X.shape for X in sets if X.ndim not in (1, 2) or len(X) != n]:
            raise ValueError(
                f"features(rng, {n}) returned shape {wrong[0]}; it must return {n} rows, (n, p)."
            )
        X = np.stack(sets).reshape(len(sets), n, -1)
        X = as_rows(
            X[0] if len(sets) == 1 else X, "The result of features(rng, n)", Context.of(threads=1)
        )
        return draws.ctx.asarray(X.reshape(len(sets), n, -1), draws.ctx.xp.float64)

    def _get_state(self) -> State:
        return {"sampler": self.sampler}

    def _set_state(self, state: State) -> None:
        vars(self).update(sampler=state["sampler"])


@dataclass(frozen=True, eq=False)
class FixedDesign(Storable, Law):
    """The same rows in every replicate. Other draws from it pick rows without replacement."""

    X: np.ndarray

    _pickle_kind = "FixedDesign"

    def draw(self, draws: Draws, n: int) -> Array:
        rows = self.X
        if draws.purpose != Purpose.TRAINING and n < len(rows):
            rng = draws.create_generator(Stream.FEATURES)
            rows = rows[np.sort(rng.choice(len(rows), n, replace=False))]
        return draws.ctx.asarray(rows[None])

    def _get_state(self) -> State:
        return {"X": self.X}

    def _set_state(self, state: State) -> None:
        vars(self).update(X=state["X"])


def as_law(features: Any, name: str = "features") -> Law:
    """What `Problem(features=)` was given, as a law."""
    if isinstance(features, Law):
        return features
    if isinstance(features, type):
        raise TypeError(f"{name} is the class {features.__name__}; call it to get a distribution.")
    sampler = find_sampler(features, name)
    if sampler is not None:
        return Sampled(sampler)
    if callable(features):
        return Sampled(features)
    return FixedDesign(_host_rows(features, "features"))


def is_law_like(value: Any, name: str) -> bool:
    """Return True if `value` describes how to draw rows, and False if it is rows or a count."""
    return isinstance(value, Law) or callable(value) or find_sampler(value, name) is not None


def _unweighted(points: Array, ctx: Context) -> tuple[Array, Array]:
    return points, ctx.xp.ones_like(points[..., 0])


def _host_rows(x: Any, name: str) -> np.ndarray:
    rows = np.array(to_host(as_rows(x := admitted(x), name, Context.of(x))), float, order="C")
    if rows.ndim != 2:
        raise ValueError(f"{name} has shape {rows.shape}; it must have one or two axes.")
    return rows


def _settle(law: Any, *names: str) -> None:
    """Turn the named fields into floats or tuples of length p, and settle p."""
    given = {name: _host_rows(getattr(law, name), name).ravel().tolist() for name in names}
    p = max(map(len, given.values())) if law.p is None else whole_number("p", law.p, 1)
    for name, values in given.items():
        if len(values) not in (1, p):
            raise ValueError(f"{name} has {len(values)} values; give one, or one for each of {p}.")
        object.__setattr__(law, name, values[0] if len(values) == 1 else tuple(values))
    object.__setattr__(law, "p", p)


def _affine(fill: Callable[..., Array], shape: Any, shift: Any, scale: Any, draws: Draws) -> Array:
    if np.ndim(shift) == np.ndim(scale) == 0:
        return fill(Stream.FEATURES, shape, shift, scale)
    return draws.ctx.asarray(shift) + draws.ctx.asarray(scale) * fill(Stream.FEATURES, shape)
