"""Least squares with a penalty on the absolute values of the coefficients."""

import itertools
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.scalars import MAX_SETTINGS, grid, real_number
from knn_xp.kernels import registry
from knn_xp.kernels.contracts.sparse_regression import LassoKernel
from knn_xp.kernels.registry import KernelSpec
from knn_xp.models.sparse_regression import lasso_path, lasso_splitting
from knn_xp.models.sparse_regression.base import SparseRegression
from knn_xp.models.sparse_regression.fit import ProblemTile, SolverCost

# A path takes one to three steps for each column, so only a fault would reach this limit.
_MAX_STEPS_PER_COLUMN = 200
# With fewer columns, a CPU kernel follows the path faster than splitting converges.
_MIN_COLUMNS_TO_SPLIT = 400


class LassoSetting(NamedTuple):
    """A setting of a `Lasso` that has several values of both parameters."""

    alpha: float
    relaxation: float

    def __str__(self) -> str:
        return f"({self.alpha:.6g}, {self.relaxation:.6g})"


@dataclass(frozen=True)
class Lasso(SparseRegression):
    """The lasso: least squares with an L1 penalty, solved exactly along its whole path.

    It minimises Σ w r² / (2 Σ w) + alpha·‖coef‖₁, for residuals r and sample weights w. As in
    scikit-learn, the intercept is not penalised. If the minimum is not unique, as with duplicate
    columns, the earlier column is preferred.

    Parameters
    ----------
    alpha : float or sequence of float, default 1.0
        The strength of the penalty. Each value is one setting. With 0, the result is the
        least-squares fit with the smallest ‖coef‖₁.
    relaxation : float or sequence of float, default 0.0
        From 0 to 1. The coefficients are (1 − relaxation) times the lasso's, plus relaxation times
        those of least squares on the selected columns. If both parameters have several values,
        the settings are all pairs `(alpha, relaxation)`, and `relaxation` varies fastest.
    scale : bool, default False
        Whether the penalty applies to the coefficients of standardised features. Coefficients are
        reported in the original units in both cases.

    Examples
    --------
    >>> X, y = [[-1, 1], [-1, -1], [1, 1], [1, -1]], [1.5, 0.5, 5.5, 4.5]
    >>> Lasso(alpha=[0, 1, 2]).predict(X, y, [[1, 1]]).round(4)
    array([[5.5],
           [4. ],
           [3. ]])
    >>> Lasso(alpha=1, relaxation=1).predict(X, y, [[1, 1]]).round(4)
    array([[5.]])
    """

    alpha: Any = 1.0
    _: KW_ONLY
    relaxation: Any = 0.0
    scale: bool = False

    _pickle_kind = "Lasso"
    _kernel_spec: ClassVar[KernelSpec[Any]] = registry.LASSO

    def __post_init__(self) -> None:
        alphas = grid("alpha", self.alpha, real_number)
        relaxations = grid("relaxation", self.relaxation, _check_relaxation)
        if len(alphas) * len(relaxations) > MAX_SETTINGS:
            raise ValueError(
                f"{len(alphas):,} values of alpha and {len(relaxations):,} of relaxation give too "
                f"many settings; use at most {MAX_SETTINGS:,} pairs."
            )
        if not isinstance(self.scale, bool | np.bool_):
            raise ValueError(f"scale={self.scale!r} must be True or False.")
        relaxation = relaxations if len(relaxations) > 1 else relaxations[0]
        vars(self).update(alpha=alphas, relaxation=relaxation, scale=bool(self.scale))

    @property
    def parameter(self) -> str:  # type: ignore[override]
        if not isinstance(self.relaxation, tuple):
            return "alpha"
        return "relaxation" if np.size(self.alpha) == 1 else "alpha, relaxation"

    @property
    def values(self) -> tuple[Any, ...]:
        return self._settings if self.parameter == "alpha, relaxation" else super().values

    @property
    def _settings(self) -> tuple[LassoSetting, ...]:
        pairs = itertools.product(self.alpha, np.ravel(self.relaxation).tolist())
        return tuple(itertools.starmap(LassoSetting, pairs))

    def _list_complexities(self) -> list[tuple[float, ...]]:
        return [(-alpha, relaxation) for alpha, relaxation in self._settings]

    def _format_label(self, **defaults: Any) -> str:
        if self.parameter == "relaxation":
            unpacked = self._replace(alpha=self.alpha[0])
            return super(Lasso, unpacked)._format_label(**defaults)
        return super()._format_label(alpha=self.alpha, **defaults)

    def _solve_tile(self, kernel: LassoKernel | None, tile: ProblemTile, ctx: Context) -> Array:
        xp = ctx.xp
        problems, feature_deviations, target_deviations, is_well_conditioned = tile
        alphas = np.repeat(self.alpha, np.size(self.relaxation))
        order = np.argsort(-alphas, kind="stable")
        relaxations = np.take(self.relaxation, order % np.size(self.relaxation))
        target_scales = xp.where(target_deviations > 0, target_deviations, 1.0)
        with np.errstate(over="ignore", under="ignore"):
            scaled_alphas = ctx.asarray(alphas[order]) / target_scales[:, None]
        if self.scale:
            penalty_weights = xp.ones_like(feature_deviations)
        else:
            penalty_weights = 1 / xp.where(feature_deviations > 0, feature_deviations, 1.0)
        max_steps = _MAX_STEPS_PER_COLUMN * problems.X.shape[2]
        scaled_alphas = xp.minimum(scaled_alphas, np.finfo(float).max.item())
        arguments = (problems, penalty_weights, scaled_alphas, ctx.asarray(relaxations), max_steps)
        coef = None
        has_kernel = kernel is not None
        prefers_kernel = has_kernel and problems.X.shape[2] < _MIN_COLUMNS_TO_SPLIT
        if is_well_conditioned and not (prefers_kernel or relaxations.any()):
            coef = lasso_splitting.solve_if_faster(
                problems, penalty_weights, scaled_alphas, ctx, has_kernel=has_kernel
            )
        if coef is None:
            coef = (kernel or lasso_path).solve_lasso(*arguments, ctx)
        if bool(xp.any(xp.isnan(coef[:, -1, 0]))):
            raise ValueError(
                f"The lasso's path did not reach alpha={min(self.alpha):g} in {max_steps:,} steps; "
                "drop nearly collinear columns from X, or use a larger alpha."
            )
        if np.all(order[:-1] < order[1:]):
            return coef
        return xp.take(coef, ctx.asarray(np.argsort(order)), axis=1)

    def _estimate_solver_cost(self, n: int, p: int) -> SolverCost:
        k = min(n, p + 1)
        setting_count = len(self.alpha) * np.size(self.relaxation)
        basis_size = k * (k + p)
        vector_count = 4 * lasso_path.SEGMENTS_PER_BLOCK + 10 * setting_count + 32
        return SolverCost(
            bytes_per_problem=8 * (3 * basis_size + vector_count * p),
            seconds_per_problem=k * (3e-6 + 3e-9 * basis_size + 1e-9 * setting_count * p),
            call_seconds=3e-4 * k,
        )


def _check_relaxation(name: str, value: Any) -> float:
    relaxation = real_number(name, value)
    if relaxation > 1:
        raise ValueError(
            f"{name}={value} must be between 0, the lasso, and 1, least squares on its columns."
        )
    return relaxation
