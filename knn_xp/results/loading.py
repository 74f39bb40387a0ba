"""Opening a saved study or fit."""

import os

from knn_xp.backend.archives import FIT_FORMAT, open_archive
from knn_xp.models.fitted import FittedModel
from knn_xp.models.saving import read_fit
from knn_xp.results.result import Result
from knn_xp.results.sweep import Sweep


def load(path: str | os.PathLike[str]) -> Result | Sweep | FittedModel:
    """Read a saved result, sweep or fit, or a checkpoint, whether finished or not.

    A file holds only data, so loading it runs no code from the file. A fit is loaded on NumPy,
    wherever it was trained. A damaged file, or one from a later release, raises `ValueError`.

    Parameters
    ----------
    path : str or path
        A file that was written by `save` or by `checkpoint=`.

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> from knn_xp import KNN
    >>> with TemporaryDirectory() as directory:
    ...     KNN(k=1).fit([0, 1], [2.0, 4.0]).save(f"{directory}/fit.npz")
    ...     load(f"{directory}/fit.npz").predict([0.9])
    array([[4.]])
    """
    with open_archive(path) as (header, arrays):
        if header["format"] == FIT_FORMAT:
            return read_fit(header, arrays, FittedModel)
        if "cells" in header:
            return Sweep.from_archive(header, arrays)
        return Result.from_archive(header, arrays)
