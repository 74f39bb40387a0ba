"""The result of any study, which can also be drawn, printed and saved."""

import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, Self

import numpy as np

from knn_xp.backend import archives
from knn_xp.backend.pickles import State, Storable
from knn_xp.drawing import reports
from knn_xp.results import plots
from knn_xp.results.clustered import ClusteredAverage
from knn_xp.results.estimates import Estimates
from knn_xp.results.report import build_study_report
from knn_xp.results.settings import Setting
from knn_xp.results.statistics import BatchAverage, PointAverage, RowAverage

# The keys are stored in files.
_STATISTIC_CLASSES = {
    "points": PointAverage,
    "batches": BatchAverage,
    "rows": RowAverage,
    "clusters": ClusteredAverage,
}
_KIND_NAMES = {cls: kind for kind, cls in _STATISTIC_CLASSES.items()}


class Result(Storable, Estimates):
    """The result of a study: estimates for every setting, each with its standard error.

    `simulate`, `cross_validate` and `resample` return it.

    Examples
    --------
    >>> from knn_xp import KNN, cross_validate
    >>> result = cross_validate([0, 1, 3, 7], [0, 2, 4, 10], KNN(k=[1, 2]), scores="r2")
    >>> result.table()[["value", "error"]]
       value  error
    0      1  12.00
    1      2  16.75
    >>> result.best.value, result.find_best([1]).value, result.choose_by("r2").best.value
    (1, 2, 1)
    >>> result.difference(("KNN", 2), result.best).estimate
    4.75
    """

    _pickle_kind = "Result"

    def plot(self, ax: Any = None, *, per_coefficient: bool = False, **options: Any) -> Any:
        """Draw the estimates with error bands, and return the axes.

        Parameters
        ----------
        ax : Matplotlib axes, optional
            The axes to draw on. By default a new figure is created.
        per_coefficient : bool, default False
            Draw with `plots.coefficients` instead of `plots.result`.
        **options
            The keywords of that function.
        """
        draw = plots.coefficients if per_coefficient else plots.result
        return draw(self, ax=ax, **options)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the result to a file that `knn_xp.load` reads.

        Parameters
        ----------
        path : str or path
            The file to write. An existing file is replaced atomically.
        """
        archives.write_archive(path, *self.to_archive())

    def to_archive(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return the header and the arrays that a file holds."""
        kinds = {name: _KIND_NAMES[type(statistic)] for name, statistic in self.statistics.items()}
        header = {
            "about": self.about,
            "settings": [setting.to_dict() for setting in self.settings],
            "statistics": kinds,
        }
        arrays = {f"state.{name}": values for name, values in self.state.items()}
        for name, statistic in self.statistics.items():
            for field_name, values in vars(statistic).items():
                arrays[f"{name}.{field_name}"] = values
        return header, arrays

    @classmethod
    def from_archive(cls, header: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> Self:
        """Rebuild the result from what `to_archive` returned."""
        statistics = {}
        for name, kind in header["statistics"].items():
            statistic_class = _STATISTIC_CLASSES[kind]
            # Keys are matched whole, since a user's measure may have a name such as "mse.log".
            values = {
                field.name: arrays[f"{name}.{field.name}"] for field in fields(statistic_class)
            }
            statistics[name] = statistic_class(**values)
        return cls(
            about=header["about"],
            settings=tuple(Setting(**setting) for setting in header["settings"]),
            statistics=statistics,
            state=archives.select_by_prefix("state", arrays),
        )

    def __repr__(self) -> str:
        return reports.format_text(build_study_report(self))

    def _repr_html_(self) -> str:
        return reports.format_html(build_study_report(self))

    def _get_state(self) -> State:
        header, arrays = self.to_archive()
        return {"header": header, "arrays": arrays}

    def _set_state(self, state: State) -> None:
        vars(self).update(vars(Result.from_archive(state["header"], state["arrays"])))
