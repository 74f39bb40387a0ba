"""The decomposition around the mode, for observed labels of too many classes to count each."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64
from knn_xp.backend.tiles import tiles
from knn_xp.models.knn.aggregation.votes import index_present_classes
from knn_xp.studies.decompositions.base import Decomposition, Resamples
from knn_xp.studies.decompositions.main_prediction import Classes, get_max_kept_fits

MAX_COUNTED_CLASSES = 64
"""Up to this many classes, `Classes` counts each one."""
# This many kept fits take no more memory than the counts of a class would.
_FITS_PER_CLASS = 16
_TILE_VALUES = 2**15


@dataclass(frozen=True)
class ManyClasses(Classes):
    """Sums each prediction's risk. The mode comes from the first fits, kept.

    Channel 0 counts class 0, as in `Classes`, so both give a checkpoint the same probe.
    """

    channels: ClassVar[int] = 2

    def count_kept_fits(self, cell_count: int) -> int:
        return max(get_max_kept_fits(cell_count), _FITS_PER_CLASS * self.risks.shape[-1])

    def compute_sums(
        self, predictions: Array, variance: Array, points: slice, settings: slice, ctx: Context
    ) -> Array:
        channels = (float64(predictions == 0), self.compute_risk(predictions, points))
        return ctx.xp.stack([ctx.xp.sum(channel, axis=1) for channel in channels], axis=1)

    def compute_terms(self, resamples: Resamples) -> dict[str, np.ndarray]:
        modes = _find_modes(resamples, class_count=self.risks.shape[-1])
        return self._build_terms(resamples, self.compute_risk(modes, resamples.points))

    def restore_state(self, state: dict[str, np.ndarray]) -> Decomposition:
        """A checkpoint that counted every class continues to do so."""
        counts_every_class = state["sums"].shape[1] > self.channels
        return Classes(self.risks, self.is_observed) if counts_every_class else self

    def _compute_mean_risk(self, means: Array, points: slice) -> Array:
        return means[:, 1, ...]


def _find_modes(resamples: Resamples, class_count: int) -> np.ndarray:
    """Return the first of the most frequent kept predictions `(subsets, points, settings)`.

    Only the classes that some fit predicts at a point are counted there.
    """
    fit_count, setting_count, point_count = resamples.predictions.shape
    subset_count, group_count = resamples.group_masks.shape
    predictions = resamples.predictions.reshape(fit_count, -1)
    host_ctx = Context.of()

    modes = np.empty((setting_count * point_count, subset_count), int)
    for cells in tiles(len(modes), _TILE_VALUES // fit_count):
        labels = predictions[:, cells].T.astype(int, order="C")[None]
        # `classes` `(cells, present)` lists each cell's classes, and `codes` index its rows.
        (codes,), (classes,) = index_present_classes(labels, class_count, host_ctx)
        cell_offsets = classes.shape[1] * np.arange(len(classes))[:, None]
        bins = codes + cell_offsets + classes.size * resamples.fit_groups
        counts = np.bincount(bins.ravel(), minlength=group_count * classes.size)
        subset_counts = resamples.group_masks @ counts.reshape(group_count, -1)
        mode_codes = subset_counts.reshape(subset_count, *classes.shape).argmax(axis=2)
        modes[cells] = np.take_along_axis(classes, mode_codes.T, axis=1)
    return modes.reshape(setting_count, point_count, subset_count).T
