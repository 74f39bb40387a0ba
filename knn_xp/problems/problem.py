"""A data-generating process whose truth is known."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import float64, gather, is_device_array
from knn_xp.backend.callbacks import call_on_rows
from knn_xp.backend.global_random import GlobalRandomGuard
from knn_xp.backend.inputs import as_numbers, as_rows, check_finite
from knn_xp.backend.pickles import State, Storable, store_function
from knn_xp.backend.scalars import real_number, whole_number
from knn_xp.backend.tiles import fill_tiles, tiles
from knn_xp.models.losses import Loss
from knn_xp.problems.draws import Draws, Stream
from knn_xp.problems.laws import FixedDesign, Law, Uniform, as_law
from knn_xp.problems.row_functions import RowFunction, unwrap_function

Function = Callable[[Array], Any]
_CHECKED_ROWS = 1024
_ROW_FUNCTIONS = ("truth", "noise_sd", "probabilities")


@dataclass(frozen=True, eq=False)
class Problem(Storable):
    """A data-generating process: y = truth(X) + noise, or classes with known probabilities.

    Give either `truth` or `probabilities`. In these and in `noise_sd`, the value at a row must
    depend only on that row.

    Parameters
    ----------
    truth : function, optional
        Maps `X` `(rows, p)` to the mean of y, `(rows,)`. The attribute `problem.truth` also
        accepts a list, a 1-D array or one number.
    features : distribution, function or (n, p), default Uniform()
        `Uniform`, `Normal`, `Ball` or `GaussianMixture`; a SciPy distribution, or a list of
        independent ones; a function `sampler(rng, n)` that returns `(n, p)`; or an array, which
        is a fixed design: every training set has those rows.
    noise_sd : float or function of X, optional
        The standard deviation of normal noise. By default there is no noise.
    noise : function, optional
        Any other noise, instead of `noise_sd`: `sampler(rng, X)` returns one draw for each row.
    probabilities : function, optional
        Maps `X` to P(class 1) `(rows,)`, or to all probabilities `(rows, classes)`. Classes are
        numbered from 0.
    name : str, default ""
        The name in the titles of results.

    Examples
    --------
    >>> problem = Problem(lambda X: 2 * X[:, 0], features=[0.0, 1.0, 2.0])
    >>> problem.sample()[1]
    array([0., 2., 4.])
    >>> problem.truth(0.25), problem.truth([1, 3])
    (0.5, array([2., 6.]))
    """

    truth: Function | None = None
    features: Any = field(default_factory=Uniform)
    noise_sd: float | Function | None = None
    _: KW_ONLY
    noise: Callable[[np.random.Generator, np.ndarray], Any] | None = None
    probabilities: Function | None = None
    name: str = ""
    law: Law = field(init=False, repr=False)

    _pickle_kind = "Problem"

    def __post_init__(self) -> None:
        if (self.truth is None) == (self.probabilities is None):
            raise ValueError("Give truth= for regression or probabilities= for classes, not both.")
        for name in ("truth", "noise", "probabilities"):
            if (value := getattr(self, name)) is not None and not callable(value):
                raise TypeError(f"{name} must be a function, not {type(value).__name__}.")
        if sum(x is not None for x in (self.noise_sd, self.noise, self.probabilities)) > 1:
            raise ValueError("Give only one of noise_sd=, noise= and probabilities=.")
        if self.noise_sd is not None and not callable(self.noise_sd):
            object.__setattr__(self, "noise_sd", real_number("noise_sd", self.noise_sd))
        object.__setattr__(self, "law", as_law(self.features))
        self._wrap_functions()

    def _wrap_functions(self) -> None:
        for name in _ROW_FUNCTIONS:
            function = getattr(self, name)
            if callable(function):
                object.__setattr__(self, name, RowFunction(function, name, self.law))

    @property
    def classifies(self) -> bool:
        """Whether y is a class, which is so if `probabilities` was given."""
        return self.probabilities is not None

    @property
    def is_fixed(self) -> bool:
        return isinstance(self.law, FixedDesign)

    @cached_property
    def _random_guard(self) -> GlobalRandomGuard:
        return GlobalRandomGuard()

    def sample(
        self, n: int | None = None, *, seed: int = 0, replicate: int | Iterable[int] = 0
    ) -> tuple[Any, Any]:
        """Draw a training set: the one that `simulate` uses for this `seed` and `replicate`.

        Parameters
        ----------
        n : int, optional
            The number of rows. Omit it only for a fixed design.
        seed : int, default 0
            The seed of the study.
        replicate : int or sequence of int, default 0
            The index of the replicate. A sequence gives a batch, which `fit` and `lstsq` accept.

        Returns
        -------
        X : (n, p) or (replicates, n, p)
        y : (n,) or (replicates, n)

        Examples
        --------
        >>> X, y = Problem(lambda X: X[:, 0], noise_sd=1).sample(80, replicate=range(2000))
        >>> X.shape, y.shape
        ((2000, 80, 1), (2000, 80))
        """
        n = self.size(n)
        is_batch = isinstance(replicate, Iterable) and getattr(replicate, "ndim", 1) > 0
        indices = _list_replicates(replicate if is_batch else [replicate])
        draws = Draws.on_host(seed, indices[0])
        X, _, y = self.draw(draws, n)
        check_finite(y[0][:, None], "y", draws.ctx)
        self.check_row_by_row(X, draws.ctx)
        if not is_batch:
            return X[0].copy(), y[0].copy()
        return self._sample_batch(indices, draws, X[0], y.dtype)

    def _sample_batch(
        self, indices: Sequence[int], draws: Draws, first_X: np.ndarray, y_dtype: np.dtype
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draw the replicates at `indices` a tile at a time, with the seed of `draws`."""
        ctx = draws.ctx
        n, p = first_X.shape
        replicate_bytes = 8 * n * (p + 1)
        ctx.require_room(
            len(indices) * replicate_bytes,
            f"{len(indices):,} training sets of {n:,} rows",
            "draw fewer replicates at a time",
        )
        X = np.empty((len(indices), n, p))
        y = np.empty((len(indices), n), y_dtype)
        for tile in tiles(len(indices), ctx.tile_bytes // replicate_bytes):
            tile_X, _, y[tile] = self.draw(replace(draws, replicates=np.array(indices[tile])), n)
            if tile_X.shape[2] != p:
                raise ValueError(
                    f"features(rng, n) gave {tile_X.shape[2]} columns, and {p} before."
                )
            X[tile] = tile_X
        check_finite(y[:, :, None], "y", ctx)
        return X, y

    def check_row_by_row(self, X: Array, ctx: Context) -> None:
        """Refuse a function whose value at a row of `X` `(1, n, p)` depends on the other rows."""
        X = X[:, : min(X.shape[1], _CHECKED_ROWS), :]
        n = X.shape[1]
        for name in _ROW_FUNCTIONS:
            if not callable(function := getattr(self, name)):
                continue
            together = to_host(_evaluate(function, name, X, ctx, columns=True))[0]
            # Loose enough for a function that works in float32.
            slack = 1e-4 * np.ptp(together) + 1e-6 * np.abs(together).max()
            for rows in ([n - 1, n // 2], [n // 3, 0, n // 4]):
                few = gather(X, ctx.asarray([rows]))
                apart = to_host(_evaluate(function, name, few, ctx, columns=True))[0]
                if np.any(np.abs(apart - together[rows]) > slack):
                    raise ValueError(
                        f"{name}(X) gives a row another value when the other rows change, but each "
                        "value must depend on its own row alone. Replace statistics of X, such as "
                        "X.max() or X.mean(), with constants, and draw no random numbers in it."
                    )

    def size(self, n: int | None) -> int:
        """The number of training rows, checked."""
        if isinstance(self.law, FixedDesign):
            if n not in (None, len(self.law.X)):
                raise ValueError(f"n={n} but the fixed design has {len(self.law.X)} rows; omit n.")
            return len(self.law.X)
        if n is None:
            raise ValueError("Give n, the number of rows in each training set.")
        return whole_number("n", n, 1)

    def draw(self, draws: Draws, n: int, noisy: bool = True) -> tuple[Array, Array, Array]:
        """`X`, the truth there (None for classes) and, if `noisy`, `y` `(replicates, n)`."""
        ctx, xp, X = draws.ctx, draws.ctx.xp, self.law.draw(draws, n)
        if self.classifies:
            edges = xp.cumulative_sum(self.class_probabilities(X, ctx), axis=-1)[..., :-1]
            passed = draws.uniform(Stream.RESPONSE, (n, 1)) > edges
            return X, None, xp.sum(xp.astype(passed, xp.int64), axis=-1)
        truth = self.mean(X, ctx)
        return X, truth, truth + self.draw_noise(draws, X) if noisy else None

    def mean(self, X: Array, ctx: Context) -> Array:
        """The truth `(batch, n)` at `X` `(batch, n, p)`."""
        return _evaluate(self.truth, "truth", X, ctx)[..., 0]

    def deviation(self, X: Array, ctx: Context) -> Array | float:
        """The deviation of normal noise: one number, or `(batch, n)`."""
        if not callable(self.noise_sd):
            return self.noise_sd or 0.0
        sd = _evaluate(self.noise_sd, "noise_sd", X, ctx)[..., 0]
        return ctx.xp.where(sd < 0, ctx.xp.nan, sd)  # caught later, with no wait for the device

    def draw_noise(self, draws: Draws, X: Array) -> Array | float:
        """The noise `(replicates, n)` at `X` `(replicates | 1, n, p)`; 0.0 if there is none."""
        n = X.shape[1]
        if self.noise is None:
            sd = self.deviation(X, draws.ctx)
            if isinstance(sd, float):
                return sd and draws.normal(Stream.RESPONSE, (n,), 0, sd)
            return sd * draws.normal(Stream.RESPONSE, (n,))
        rows, host = to_host(X), Context.of(threads=1)

        def sample_noise(rng: np.random.Generator, index: int) -> np.ndarray:
            assert self.noise is not None
            values = self.noise(rng, rows[index % len(rows)].copy())
            return as_numbers(values, "The result of noise", host).copy()

        sets = draws.call_sampler(sample_noise, Stream.RESPONSE, self._random_guard)
        if wrong := [values.shape for values in sets if values.shape not in ((n,), (n, 1))]:
            raise ValueError(
                f"noise(rng, X) returned shape {wrong[0]} for {n} rows; it must return ({n},)."
            )
        return draws.ctx.asarray(np.stack(sets).reshape(-1, n), draws.ctx.xp.float64)

    def class_probabilities(self, X: Array, ctx: Context) -> Array:
        """`(batch, n, classes)` at `X` `(batch, n, p)`."""
        xp, values = ctx.xp, _evaluate(self.probabilities, "probabilities", X, ctx, columns=True)
        if values.shape[-1] == 1:
            values = xp.concat([1 - values, values], axis=-1)
            is_valid = xp.min(values) >= -1e-9
        else:
            max_sum_error = xp.max(xp.abs(xp.sum(values, axis=-1) - 1))
            is_valid = (xp.min(values) >= -1e-9) & (max_sum_error < 1e-6)
        if not bool(is_valid):
            raise ValueError(
                "probabilities(X) must return values from 0 to 1 that add up to 1 in each row; "
                f"it gave values from {float(xp.min(values)):g} to {float(xp.max(values)):g}."
            )
        return values

    def bayes_rule(self, X: Any, costs: Any = None) -> np.ndarray:
        """Return the class `(rows,)` with the least expected cost at each row of `X`.

        Parameters
        ----------
        X : (rows, p)
            The rows to classify.
        costs : (classes, classes), optional
            `costs[i][j]` is the cost of predicting class j when the true class is i. By default
            all mistakes cost the same, so the result is the most probable class.

        Examples
        --------
        >>> problem = Problem(probabilities=lambda X: X[:, 0])
        >>> problem.bayes_rule([0.3, 0.7]), problem.bayes_rule([0.3], costs=[[0, 1], [5, 0]])
        (array([0, 1]), array([1]))
        """
        if not self.classifies:
            raise ValueError("Only a problem with probabilities= has a Bayes classifier.")
        ctx, loss = Context.of(X), Loss.checked("zero_one" if costs is None else costs)
        with ctx.active():
            chances = self.class_probabilities(float64(as_rows(X, "X", ctx))[None, ...], ctx)
            loss.check_classes(chances.shape[-1])
            return to_host(loss.decide(chances[0, ...], ctx))

    def _get_state(self) -> State:
        return {
            "truth": store_function(unwrap_function(self.truth)),
            "features": self.features,
            "noise_sd": store_function(unwrap_function(self.noise_sd)),
            "noise": self.noise,
            "probabilities": store_function(unwrap_function(self.probabilities)),
            "name": self.name,
            "distribution": self.law,
        }

    def _set_state(self, state: State) -> None:
        vars(self).update(
            truth=state["truth"],
            features=state["features"],
            noise_sd=state["noise_sd"],
            noise=state["noise"],
            probabilities=state["probabilities"],
            name=state["name"],
            law=state["distribution"],
        )
        self._wrap_functions()


def _list_replicates(replicates: Any) -> Sequence[int]:
    """Return the checked indices. A range stays one, so that its size is checked before use."""
    if isinstance(replicates, range) and replicates:
        whole_number("replicate", min(replicates[0], replicates[-1]), 0)
        return replicates
    if is_device_array(replicates):
        replicates = to_host(replicates)
    indices = [whole_number("replicate", index, 0) for index in replicates]
    if not indices:
        raise ValueError(f"replicate={replicates!r} is empty; give at least one index.")
    return indices


def _evaluate(function: Any, name: str, X: Array, ctx: Context, columns: bool = False) -> Array:
    """`function` at every row of `(batch, n, p)`, as `(batch, n, 1)`, or with more `columns`."""
    xp, (batch, n, p) = ctx.xp, X.shape
    function = unwrap_function(function)

    def at(some: slice, part: slice) -> tuple[Array]:
        rows = xp.reshape(X[some, part, :], (-1, p))
        values, count = call_on_rows(function, rows, f"{name}(X)", ctx), rows.shape[0]
        if values.ndim == 0 and name == "noise_sd":
            values = xp.broadcast_to(values, (count,))
        matrix = values.ndim == 2 and values.shape[0] == count
        if not (values.shape == (count,) or (matrix and (columns or values.shape[1] == 1))):
            raise ValueError(
                f"{name}(X) returned shape {values.shape} for X of shape {rows.shape}; it must "
                f"return one value for each row, shape ({count},). The first feature is X[:, 0]."
            )
        return (xp.reshape(values, (some.stop - some.start, part.stop - part.start, -1)),)

    return fill_tiles(at, batch, n, ctx.tile_bytes // (16 * p + 32), ctx)[0]
