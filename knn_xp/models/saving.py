"""A fitted model as an archive: its objects' states in the header, and their arrays as members."""

import json
import os
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from knn_xp.backend.archives import FIT_FORMAT, write_archive
from knn_xp.backend.pickles import copy_attributes
from knn_xp.backend.serialization import StateDecoder, StateEncoder, UnsupportedValueError
from knn_xp.backend.value_types import get_type_name
from knn_xp.models.training import Training

# The entries of the header that its checksum covers, along with every array.
_CHECKED_KEYS = ("model", "holds_training_rows", "fit", "objects")


def write_fit(fit: Any, path: str | os.PathLike[str], metadata: Mapping[Any, Any] | None) -> None:
    """Write the `FittedModel` `fit`. Raise `TypeError`, and write nothing, unless all is data."""
    if metadata is not None:
        fit = copy_attributes(fit)
        fit.metadata = _parse_metadata(metadata)
    encoder = StateEncoder()
    try:
        reference = encoder.encode(fit)
    except UnsupportedValueError as error:
        raise TypeError(
            f"Cannot save this fit of {fit.model.label}: it holds {_describe_value(error.value)}, "
            "and a saved file holds no code and no other library's estimator. Pickle the fit "
            "instead, with pickle.dump(fit, file)."
        ) from None
    header = {
        "model": fit.model.label,
        "holds_training_rows": fit.holds_training_rows,
        "fit": reference,
        "objects": encoder.records,
    }
    header["checksum"] = compute_checksum(header, encoder.arrays)
    write_archive(path, header, encoder.arrays, file_format=FIT_FORMAT)


def read_fit[T](header: dict[str, Any], arrays: Mapping[str, np.ndarray], fit_class: type[T]) -> T:
    """Rebuild the instance of `fit_class` that `write_fit` wrote."""
    if header["checksum"] != compute_checksum(header, arrays):
        raise ValueError("its header and arrays do not match their checksum")
    decoder = StateDecoder(header["objects"], arrays)
    for storable in decoder.objects:
        if isinstance(storable, Training):
            _check_training_data(storable)
        elif isinstance(storable, fit_class):
            # Predictions would import this module, which the machine may also lack.
            vars(storable)["library"] = None
    fit = decoder.decode(header["fit"])
    if not isinstance(fit, fit_class):
        raise ValueError(f"it holds a {type(fit).__name__}, not a fitted model")
    return fit


def compute_checksum(header: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> int:
    """Return a CRC-32 of all members together. The archive's own cannot detect a replaced one."""
    layouts = [(name, array.dtype.str, array.shape) for name, array in arrays.items()]
    text = json.dumps([layouts, *(header[key] for key in _CHECKED_KEYS)])
    checksum = zlib.crc32(text.encode())
    for array in arrays.values():
        checksum = zlib.crc32(array.ravel().view(np.uint8).data, checksum)
    return checksum


def _parse_metadata(metadata: Any) -> dict[Any, Any]:
    if not isinstance(metadata, Mapping):
        raise TypeError(
            f"metadata has type {type(metadata).__name__}, but must be a mapping, as in "
            "metadata={'target': 'price'}."
        )
    try:
        StateEncoder().encode(metadata)
    except UnsupportedValueError as error:
        raise TypeError(
            f"metadata holds {_describe_value(error.value)}; use only numbers, strings, dates, "
            "arrays, and lists and dicts of them."
        ) from None
    return dict(metadata)


def _describe_value(value: Any) -> str:
    if callable(value) and hasattr(value, "__qualname__"):
        return f"the {'class' if isinstance(value, type) else 'function'} {value.__qualname__}"
    return f"an instance of {get_type_name(type(value))}"


def _check_training_data(data: Training) -> None:
    """Raise `ValueError` if a kernel, which checks no bounds, would read beyond an array."""
    _, row_count, _ = data.X.shape
    for name, array in (("y", data.y), ("sample_weight", data.weights)):
        if array is not None and array.shape[1] != row_count:
            raise ValueError(f"X has {row_count} rows, but {name} has {array.shape[1]}")
    if data.classes is not None and np.any((data.y < 0) | (data.y >= len(data.classes))):
        raise ValueError(f"y has an index beyond its {len(data.classes)} classes")
