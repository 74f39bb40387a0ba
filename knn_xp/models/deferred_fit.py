"""What a built-in fit becomes when it is loaded, since it stores only its model and data."""

from typing import Any, cast

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.pickles import State, Storable
from knn_xp.models.fixed_basis import CoefficientFit
from knn_xp.models.protocol import Estimate, Fit
from knn_xp.models.training import Training


class DeferredFit(Storable, Fit):
    """A built-in fit that was loaded from a pickle. It is trained again on first use."""

    _pickle_kind = "Fit"

    model: Any
    data: Training
    _trained: Fit | None = None

    def estimate(self, queries: Array, ctx: Context) -> Estimate:
        return self._get_trained_fit(ctx).estimate(queries, ctx)

    def estimate_selected(self, queries: Array, setting_indices: Array, ctx: Context) -> Estimate:
        return self._get_trained_fit(ctx).estimate_selected(queries, setting_indices, ctx)

    def effective_parameters(self, ctx: Context) -> np.ndarray:
        return self._get_trained_fit(ctx).effective_parameters(ctx)

    def compute_coefficients(self, ctx: Context) -> Array:
        """The model must have a fixed basis."""
        return cast(CoefficientFit, self._get_trained_fit(ctx)).compute_coefficients(ctx)

    def _get_trained_fit(self, ctx: Context) -> Fit:
        """Threads that race here train equal fits, so it needs no lock."""
        if self._trained is None:
            # If a user's subclass overrides `train`, that has already transformed `data`.
            self._trained = self.model._get_library_class().train(self.model, self.data, ctx)
        return self._trained

    def _get_state(self) -> State:
        return {"model": self.model, "data": self.data}

    def _set_state(self, state: State) -> None:
        self.model = state["model"]
        self.data = state["data"]
