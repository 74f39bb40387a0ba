"""The training features of smoothers: their names, and their values without rounding noise."""

from dataclasses import replace
from typing import Any, Self

from knn_xp.backend import Context
from knn_xp.backend.inputs import Columns
from knn_xp.backend.pickles import State
from knn_xp.backend.rounding import remove_noise
from knn_xp.models.base import BuiltinModel
from knn_xp.models.training import Training


class ModelWithColumnNames(BuiltinModel):
    """A model whose error messages name the columns of `X`."""

    column_names: Columns = None

    def bind_inputs(self, **source: Any) -> Self:
        column_names = source.get("columns")
        return self._replace(column_names=column_names) if column_names else self

    def _get_state(self) -> State:
        return super()._get_state() | {"column_names": self.column_names}

    def _set_state(self, state: State) -> None:
        super()._set_state(state)
        vars(self)["column_names"] = state.get("column_names")


def denoise_training(data: Training, ctx: Context) -> Training:
    """Return `data` with one value for each level of a feature that rounding noise has split."""
    denoised = remove_noise(data.X, ctx)
    return replace(data, X=denoised.X) if denoised else data
