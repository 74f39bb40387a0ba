"""What `Lasso`, `ForwardStepwise` and `BestSubset` have in common."""

from abc import abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NoReturn

import numpy as np

from knn_xp import kernels
from knn_xp.backend import Array, Context
from knn_xp.kernels import registry
from knn_xp.kernels.contracts.sparse_regression import PredictionSumsKernel
from knn_xp.kernels.registry import KernelSpec
from knn_xp.models.base import BuiltinModel
from knn_xp.models.fixed_basis import Terms
from knn_xp.models.plan import Footprint, Plan, Workload, create_default_plan, should_use
from knn_xp.models.sparse_regression.compression import is_tall
from knn_xp.models.sparse_regression.fit import ProblemTile, SolverCost, SparseFit
from knn_xp.models.training import Training

STUDY_SUMS_PLAN = "sparse_regression.study_sums.kernel"


class SparseRegression(BuiltinModel):
    """A linear model with an intercept, which selects its columns from the training rows."""

    takes_weights: ClassVar[bool] = True
    ignores_origin: ClassVar[bool] = True

    _kernel_spec: ClassVar[KernelSpec[Any]]

    @property
    def complexity_ranks(self) -> np.ndarray:
        """The settings' order for the one-standard-error rule; see `rank_complexity`."""
        ranks = np.unique(self._list_complexities(), axis=0, return_inverse=True)[1]
        return np.stack([ranks, np.zeros(len(ranks))])

    def list_terms(self, p: int) -> list[Terms]:
        """Return the terms that span each setting's fits to rows of `p` features."""
        return [Terms(p, degree=1, intercept=True)] * len(self.values)

    def train(self, data: Training, ctx: Context) -> SparseFit:
        _, n, p = data.X.shape
        cost = self._estimate_solver_cost(n, p)
        seconds = cost.call_seconds + data.batch * data.width * cost.seconds_per_problem
        kernel = kernels.find_kernel(self._kernel_spec, ctx, seconds_saved=seconds)
        return SparseFit(self, data, partial(self._solve_tile, kernel), cost, ctx)

    def effective_parameters(self, X: Any, **options: Any) -> NoReturn:
        """Raise `TypeError`: the number of selected columns depends on y."""
        raise TypeError(
            f"The effective parameters of {self.label} depend on y as well as X; use "
            "model.fit(X, y).effective_parameters()."
        )

    def footprint(self, n: int, p: int, width: int) -> Footprint:
        cost = self._estimate_solver_cost(n, p)
        output_count = len(self.values) * width
        row_bytes = 16 * min(n, 2**15) * (p + width) + 24 * n * width
        factorisation_bytes = 56 * p * p if is_tall(n, p) else 0
        coef_bytes = 24 * p * output_count
        return Footprint(
            fixed=row_bytes + factorisation_bytes + coef_bytes + cost.bytes_per_problem,
            per_query=16 * p + 32 * output_count,
            fixed_seconds=n * p * (2e-9 + 1e-10 * min(n, p)) + width * cost.seconds_per_problem,
            seconds_per_query=2e-9 * (p + output_count) + 1e-10 * p * output_count,
            kernel_share=0.5,
        )

    def select_plan(self, workload: Workload, ctx: Context) -> Plan:
        kernel_names = [self._kernel_spec.name]
        if is_tall(workload.n, workload.p):
            kernel_names.append(registry.CORRELATIONS.name)
        plan = create_default_plan(self, workload, kernel_names=kernel_names)
        if not (workload.is_regression_study and should_use(STUDY_SUMS_PLAN)):
            return plan
        plan = replace(plan, kernel_names=(*kernel_names, registry.PREDICTION_SUMS.name))
        kernel = kernels.find_kernel(registry.PREDICTION_SUMS, ctx)
        if kernel is None:
            return plan
        return replace(
            plan,
            name=STUDY_SUMS_PLAN,
            # Each replicate may be its own group, with padded sums, centres and points.
            cost=replace(plan.cost, per_query=24 * (len(self.values) + 8) + 16 * workload.p),
            compute_sums=partial(self._compute_sums, kernel),
        )

    def _compute_sums(
        self,
        kernel: PredictionSumsKernel,
        data: Training,
        group_count: int,
        points: Array,
        centre: Array,
        ctx: Context,
    ) -> Array:
        return self.train(data, ctx).compute_study_sums(kernel, group_count, points, centre, ctx)

    @abstractmethod
    def _list_complexities(self) -> list[tuple[float, ...]]:
        """Return a sort key for each setting, which is least for the simplest."""

    @abstractmethod
    def _solve_tile(self, kernel: Any, tile: ProblemTile, ctx: Context) -> Array:
        """See `TileSolver`. `kernel` is the module of `_kernel_spec`, or None."""

    @abstractmethod
    def _estimate_solver_cost(self, n: int, p: int) -> SolverCost:
        """Estimate the cost of `_solve_tile` without a kernel, after a fit to `n` rows."""
