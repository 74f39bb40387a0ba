"""The results of a design, one for each cell, as one table, one figure and one file."""

__lazy_modules__ = ["pandas"]

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from knn_xp.backend import archives
from knn_xp.backend.pickles import State, Storable
from knn_xp.backend.scalars import one_of
from knn_xp.drawing import reports
from knn_xp.results import plots
from knn_xp.results.levels import Cell, describe_cell
from knn_xp.results.result import Result
from knn_xp.results.settings import Difference
from knn_xp.results.statistics import PointAverage
from knn_xp.results.sweep_report import build_sweep_report


@dataclass(frozen=True, repr=False)
class Sweep(Storable):
    """The results of a design: one study for each combination of n and the factors' levels.

    `sweep` returns it, and so does `resample(n=...)`.

    Examples
    --------
    >>> import knn_xp as kx
    >>> def create_problem(noise_sd):
    ...     return kx.Problem(lambda X: X[:, 0], features=[0.0, 1.0], noise_sd=noise_sd)
    >>> swept = kx.sweep(create_problem, kx.KNN(k=2), factors={"noise_sd": [1, 2]})
    >>> swept.table()[["n", "noise_sd", "variance"]]
       n  noise_sd  variance
    0  2         1       0.5
    1  2         2       2.0
    >>> swept.difference((2, 2), (2, 1), of="variance").estimate
    1.5
    """

    results: dict[Cell, Result]
    """A dict of each cell's `Result`, keyed by a tuple with its level of each of `factors`."""
    factors: tuple[str, ...] = ("n", "p")
    """The names of the factors, starting with "n"."""

    _pickle_kind = "Sweep"

    @property
    def cautions(self) -> list[str]:
        """The cautions of all cells, each prefixed with its cell's levels."""
        return [
            f"{describe_cell(self.factors, cell)}: {sentence}"
            for cell, result in self.results.items()
            for sentence in result.cautions
        ]

    def table(self, per_point: bool = False, **options: Any) -> pd.DataFrame:
        """Return the cells' tables as one data frame, with a column for each factor after `value`.

        An estimate with the same name as a factor gets the suffix `_term`, as in `noise_term`.

        Parameters
        ----------
        per_point : bool, default False
            As in `Result.table`.
        **options
            The other keywords of `Result.table`.
        """
        tables = [result.table(per_point, **options) for result in self.results.values()]
        table = pd.concat(tables, ignore_index=True)
        for name in {factor.removesuffix("_se") for factor in self.factors}:
            if name in self.factors or f"{name}_se" in table:
                table = table.rename(
                    columns={name: f"{name}_term", f"{name}_se": f"{name}_term_se"}
                )
        first_position = table.columns.get_loc("value") + 1
        row_counts = [len(cell_table) for cell_table in tables]
        for index, name in enumerate(self.factors):
            levels = pd.Series([cell[index] for cell in self.results])
            table.insert(first_position + index, name, levels.array.repeat(row_counts))
        return table

    def difference(self, a: Cell, b: Cell, setting: Any = 0, of: str | None = None) -> Difference:
        """Return a setting's estimate in cell `a` minus that in cell `b`, as a `Difference`.

        The standard error is paired. If the cells' replicates cannot be paired, it is the sum of
        their standard errors, which is an upper bound.

        Parameters
        ----------
        a, b : tuple
            Keys of `results`: a level of each of `factors`.
        setting : int, (model, value), str or Choice, default 0
            The setting, as in `Result.difference`.
        of : str, optional
            The column to compare. By default the error.
        """
        for cell in (a, b):
            if not isinstance(cell, tuple) or cell not in self.results:
                raise ValueError(
                    f"{cell!r} is no cell of this sweep; give its levels of "
                    f"{', '.join(self.factors)}, such as {next(iter(self.results))}."
                )
        result_a = self.results[a]
        result_b = self.results[b]
        name = one_of("of", of or result_a.about["total"], result_a.get_averages())
        row_a = result_a._find_row(setting)
        row_b = result_b._find_row(setting)
        statistic_a = result_a.statistics[name]
        statistic_b = result_b.statistics[name]
        estimate = statistic_a.value[row_a] - statistic_b.value[row_b]
        if (
            isinstance(statistic_a, PointAverage)
            and isinstance(statistic_b, PointAverage)
            and _can_pair(result_a, result_b, name)
        ):
            se = _compute_paired_se(statistic_a, row_a, statistic_b, row_b)
        else:
            se = statistic_a.se[row_a] + statistic_b.se[row_b]
        return Difference(float(estimate), float(se))

    def plot(self, ax: Any = None, **options: Any) -> Any:
        """Draw the error against a factor, in one panel or a grid of them, and return the axes.

        Parameters
        ----------
        ax : Matplotlib axes, or an array of them with one for each panel, optional
            By default a new figure is created.
        **options
            The keywords of `plots.sweep`.
        """
        return plots.sweep(self, ax=ax, **options)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write every cell to one file that `knn_xp.load` reads.

        Parameters
        ----------
        path : str or path
            The file to write. An existing file is replaced atomically.
        """
        cell_headers = []
        arrays = {}
        for index, (cell, result) in enumerate(self.results.items()):
            cell_header, cell_arrays = result.to_archive()
            cell_headers.append({"levels": cell} | cell_header)
            for name, values in cell_arrays.items():
                arrays[f"{index}.{name}"] = values
        archives.write_archive(path, {"factors": self.factors, "cells": cell_headers}, arrays)

    @classmethod
    def from_archive(cls, header: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> Self:
        """Rebuild the sweep that `save` wrote."""
        arrays_by_cell: list[dict[str, np.ndarray]] = [{} for _ in header["cells"]]
        for key, values in arrays.items():
            index, _, name = key.partition(".")
            arrays_by_cell[int(index)][name] = values
        results = {}
        for cell_header, cell_arrays in zip(header["cells"], arrays_by_cell, strict=True):
            results[tuple(cell_header["levels"])] = Result.from_archive(cell_header, cell_arrays)
        return cls(results, tuple(header["factors"]))

    def __repr__(self) -> str:
        return reports.format_text(build_sweep_report(self.results, self.factors, self.cautions))

    def _repr_html_(self) -> str:
        return reports.format_html(build_sweep_report(self.results, self.factors, self.cautions))

    def _get_state(self) -> State:
        return {"results": self.results, "factors": self.factors}

    def _set_state(self, state: State) -> None:
        vars(self).update(results=state["results"], factors=state["factors"])


def _can_pair(result_a: Result, result_b: Result, name: str) -> bool:
    """Return True if both split the same replicates into the same subsets, at as many points."""
    layout_a = _get_layout(result_a, name)
    layout_b = _get_layout(result_b, name)
    return len(layout_a) == len(layout_b) and np.allclose(layout_a, layout_b, rtol=1e-9, atol=0)


def _get_layout(result: Result, name: str) -> list[Any]:
    """Return the sizes and batch weights behind the statistic `name`."""
    statistic = result.statistics[name]
    assert isinstance(statistic, PointAverage)
    subset_count = len(statistic.deviations)
    point_count = statistic.points.shape[1]
    layout: list[Any] = [result.replicates, subset_count, point_count, statistic.drawn]
    batch_weights = result.state.get("batches.0.weight")
    if batch_weights is not None:
        layout += batch_weights[:, 0].tolist()
    return layout


def _compute_paired_se(a: PointAverage, row_a: int, b: PointAverage, row_b: int) -> float:
    """Treat the two rows as two settings of one study, and return the error of their difference."""
    pair = replace(
        a,
        points=np.array([a.points[row_a], b.points[row_b]]),
        deviations=np.column_stack([a.deviations[:, row_a], b.deviations[:, row_b]]),
        half_gap=np.array([a.half_gap[row_a], b.half_gap[row_b]]),
    )
    return pair.compute_difference_se(0, 1)
