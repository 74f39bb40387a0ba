"""Least squares on the features, or on all their monomials up to each degree."""

from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property, partial
from typing import Any, ClassVar, cast

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.scalars import grid, one_of, whole_number
from knn_xp.kernels import registry
from knn_xp.kernels.contracts.polynomial import CudaPolynomialKernel, PolynomialKernel
from knn_xp.least_squares.sandwich import LEVERAGE_POWERS
from knn_xp.linalg.compiled import MAX_KERNEL_COLUMNS, find_polynomial_kernel, fit_on_gpu
from knn_xp.linalg.fill_codes import report_column_names
from knn_xp.linalg.polynomials import (
    PolynomialBasis,
    check_degree,
    check_intercept,
    count_terms,
    is_wide,
)
from knn_xp.models.features import ModelWithColumnNames
from knn_xp.models.fixed_basis import Terms, list_basis_terms
from knn_xp.models.linear.fit import PolynomialFit
from knn_xp.models.linear.nested import fit_nested, should_factorise_in_term_space
from knn_xp.models.linear.normal_equations.plans import select_linear_plan
from knn_xp.models.linear.normal_equations.rows import LinearSettings
from knn_xp.models.linear.projection import Projection, estimate_projection_cost
from knn_xp.models.linear.study_sums import SettingIndex, add_group_axis, compute_study_sums
from knn_xp.models.losses import Loss
from knn_xp.models.plan import (
    Footprint,
    Plan,
    Workload,
    create_default_plan,
    create_placeholder,
    should_use,
)
from knn_xp.models.tags import ModelTags
from knn_xp.models.training import Training

STUDY_SUMS_PLAN = "linear.study_sums.kernel"


@dataclass(frozen=True)
class Polynomial(ModelWithColumnNames):
    """Polynomial regression: least squares on every monomial up to a total degree.

    If the rows do not determine the coefficients, those of minimum norm are used, as in `lstsq`.
    Class probabilities are estimated by regression on the class indicators.

    Parameters
    ----------
    degree : int or sequence of int, default 2
        The total degree, at most 100. Each value is one setting, and one factorisation serves all.
    intercept, cov : optional
        As in `Linear`.

    Examples
    --------
    >>> Polynomial(degree=[0, 1, 2]).predict([0, 1, 2], [0.0, 1.0, 4.0], [3]).round(4)
    array([[1.6667],
           [5.6667],
           [9.    ]])
    """

    degree: Any = 2
    _: KW_ONLY
    intercept: bool = True
    cov: str | None = None

    parameter: ClassVar[str] = "degree"
    takes_weights: ClassVar[bool] = True

    _pickle_kind = "Polynomial"

    def __post_init__(self) -> None:
        object.__setattr__(self, "degree", grid("degree", self.degree, check_degree))
        check_intercept(self.intercept, min(self.degree))
        if self.cov is not None:
            one_of("cov", self.cov, LEVERAGE_POWERS)

    @cached_property
    def tags(self) -> ModelTags:
        return replace(super().tags, has_leave_one_out_shortcut=True)

    @property
    def ignores_origin(self) -> bool:  # type: ignore[override]
        return bool(self.intercept)

    def check(self, n: int, p: int, loss: Loss, *, others: bool = False) -> None:
        count_terms(p, max(self.degree), self.intercept)  # Raises if there are too many.

    def is_linear(self, loss: Loss) -> bool:
        return True

    def list_terms(self, p: int) -> list[Terms]:
        """Return the terms of each setting, on rows of `p` features."""
        return [Terms(p, degree, self.intercept) for degree in self.degree]

    def train(self, data: Training, ctx: Context) -> PolynomialFit:
        terms_list = self.list_terms(data.X.shape[2])
        with report_column_names(self.column_names):
            parts = fit_nested(data, dict(enumerate(terms_list)), ctx)
        return PolynomialFit(self, data, parts, terms_list)

    def footprint(self, n: int, p: int, width: int) -> Footprint:
        return estimate_polynomial_cost(n, max(self.list_terms(p)), len(self.values), width)

    def select_plan(self, workload: Workload, ctx: Context) -> Plan:
        terms_list = list_basis_terms(self, workload.p)
        if terms_list is None:  # A subclass trains in its own way.
            return super().select_plan(workload, ctx)
        plan = self._select_factorising_plan(workload, ctx)
        counts = [terms.coefficient_count - 1 for terms in terms_list]
        settings = LinearSettings(
            alphas=np.zeros(len(counts)),
            feature_counts=np.array(counts),
            intercept=bool(self.intercept),
            degree=max(self.degree),
        )
        return select_linear_plan(self, settings, plan, workload, ctx)

    def _select_factorising_plan(self, workload: Workload, ctx: Context) -> Plan:
        terms = max(self.list_terms(workload.p))
        plan = create_default_plan(self, workload, kernel_names=list_kernel_names(terms))
        if not (workload.is_regression_study and should_use(STUDY_SUMS_PLAN)):
            return plan
        kernel = find_study_kernel(workload, terms, ctx)
        if kernel is None:
            return plan
        return replace(
            plan,
            name=STUDY_SUMS_PLAN,
            cost=replace(plan.cost, per_query=0),
            compute_sums=partial(self._compute_sums, kernel),
        )

    def _compute_sums(
        self,
        kernel: PolynomialKernel,
        data: Training,
        group_count: int,
        points: Array,
        centre: Array,
        ctx: Context,
    ) -> Array:
        terms_list = self.list_terms(points.shape[-1])
        points, centre = add_group_axis(points, centre, len(terms_list), ctx)
        term_counts = np.array([terms.size for terms in terms_list])
        feature_count, degree, _ = max(terms_list)
        has_constant_noise = isinstance(data.variances, float)
        if data.weights is None and (has_constant_noise or data.variances is None):
            gpu_fit = fit_on_gpu(data.X[:, :, :feature_count], data.y, degree, kernel, ctx)
            if gpu_fit is not None:
                basis, solution = gpu_fit
                return cast(CudaPolynomialKernel, kernel).compute_sums(
                    points[:, :, :feature_count],
                    basis,
                    solution,
                    term_counts=term_counts,
                    centre=centre,
                    group_count=group_count,
                    with_variance=has_constant_noise,
                    ctx=ctx,
                    variance=data.variances or 0.0,
                )
        sum_part = partial(_sum_part, kernel, term_counts, group_count)
        return compute_study_sums(self.train(data, ctx), sum_part, group_count, points, centre, ctx)


@dataclass(frozen=True)
class Linear(Polynomial):
    """Linear regression by least squares, on all the features or on the first few.

    Parameters
    ----------
    columns : int or sequence of int, optional
        Each value j is one setting: a fit to the first j columns. With 0 it is the mean of y. By
        default there is one setting, which uses every column.
    intercept : bool, default True
        Whether to fit an intercept.
    cov : "HC0", "HC1", "HC2" or "HC3", optional
        The robust standard errors that `simulate(measures=["coef"])` evaluates, as in `lstsq`. By
        default it evaluates the classical ones. Predictions do not depend on `cov`.

    Examples
    --------
    >>> Linear().predict([0, 1, 2, 3], [1.0, 3.0, 2.0, 4.0], [10]).round(4)
    array([[9.3]])
    >>> Linear(columns=[0, 1, 2]).predict([[0, 0], [1, 0], [0, 1]], [0, 4.0, 2], [[1, 1]]).round(4)
    array([[2.],
           [4.],
           [6.]])
    """

    degree: Any = field(default=1, init=False, repr=False)
    columns: Any = None

    _pickle_kind = "Linear"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.columns is None:
            return
        object.__setattr__(self, "columns", grid("columns", self.columns, _check_columns))
        if min(self.columns) == 0 and not self.intercept:
            raise ValueError(
                "columns=0 with intercept=False leaves nothing to fit; use columns >= 1."
            )

    @property
    def parameter(self) -> str:  # type: ignore[override]
        return "degree" if self.columns is None else "columns"

    def check(self, n: int, p: int, loss: Loss, *, others: bool = False) -> None:
        if self.columns is not None and max(self.columns) > p:
            raise ValueError(
                f"columns={max(self.columns)} exceeds the {p} columns of X; use columns <= {p}."
            )

    def list_terms(self, p: int) -> list[Terms]:
        # A fit to no columns is a polynomial of degree 0 in the first.
        return [
            Terms(feature_count=max(count, 1), degree=min(count, 1), intercept=self.intercept)
            for count in self.columns or [p]
        ]

    def footprint(self, n: int, p: int, width: int) -> Footprint:
        terms_list = self.list_terms(p)
        if should_factorise_in_term_space(n, terms_list):
            size = max(terms_list).size
            return estimate_projection_cost(size, size, len(terms_list), width)
        # Each smaller fit that has more terms than rows keeps its own factorisation.
        smaller_sizes = [terms.size for terms in sorted(set(terms_list))[:-1]]
        extra_term_count = sum(size for size in smaller_sizes if is_wide(n, size))
        cost = super().footprint(n, p, width)
        return replace(
            cost,
            fixed=cost.fixed + 24 * (n + 1) * extra_term_count,
            per_query=cost.per_query + 8 * extra_term_count,
        )


def estimate_polynomial_cost(
    n: int, terms: Terms, setting_count: int, output_count: int
) -> Footprint:
    """Return the cost of a fit. A kernel stores no columns, so the rows are most of its memory."""
    cost = estimate_projection_cost(n, terms.size, setting_count, output_count)
    has_kernel = terms.intercept and terms.size + output_count <= MAX_KERNEL_COLUMNS
    return replace(cost, kernel_share=0.5) if has_kernel else cost


def list_kernel_names(terms: Terms) -> tuple[str, ...]:
    """Return the CPU kernels that would speed up a fit of one target on `terms`."""
    has_kernel = terms.intercept and terms.size < MAX_KERNEL_COLUMNS
    return (registry.POLYNOMIAL.name,) if has_kernel else ()


def find_study_kernel(workload: Workload, terms: Terms, ctx: Context) -> PolynomialKernel | None:
    """Return the kernel that can fit `terms` to the training sets of a study, or None."""
    X = create_placeholder(workload.x_batch, workload.n, terms.feature_count)
    y = create_placeholder(workload.batch, workload.n, 1)
    return find_polynomial_kernel(X, y, terms.degree, terms.intercept, ctx)


def _sum_part(
    kernel: PolynomialKernel,
    term_counts: np.ndarray,
    group_count: int,
    part: Projection,
    settings: SettingIndex,
    points: Array,
    centre: Array,
) -> Array:
    has_constant_noise = isinstance(part.variances, float)
    sums = kernel.compute_sums(
        points,
        cast(PolynomialBasis, part.design.basis).kernel_arrays,
        (part.transform, part.coordinates, part.offset),
        term_counts=term_counts[settings],
        centre=centre,
        group_count=group_count,
        with_variance=has_constant_noise,
        ctx=part.design.ctx,
    )
    if has_constant_noise:
        sums[:, 2] *= part.variances
    return sums


def _check_columns(name: str, value: Any) -> int:
    if isinstance(value, str):
        raise ValueError(
            f"{name}={value!r} must be a number of leading columns; to choose columns by name, "
            "select them from X."
        )
    return whole_number(name, value, 0)
