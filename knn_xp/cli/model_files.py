"""Saved models, with the schema by which their training file was read."""

from contextlib import suppress

import numpy as np

from knn_xp.cli.dataset import Dataset
from knn_xp.cli.dates import ISO_FORMAT
from knn_xp.cli.files.categories import Categories
from knn_xp.cli.schema import Schema
from knn_xp.models import Preprocessed, Tuned
from knn_xp.models.fitted import FittedModel
from knn_xp.results.settings import list_settings
from knn_xp.studies import load

_SCHEMA_KEY = "command_line_schema"


def save_model(path: str, fit: FittedModel, dataset: Dataset) -> str:
    """Save `fit`, and return a line for the report."""
    # Intervals then need no cross-validation later. If the rows are too few for one, predictions
    # still work, and --interval gives the reason.
    with suppress(ValueError):
        fit.calibrate()
    fit.save(path, metadata={_SCHEMA_KEY: dataset.schema.to_dict()})
    line = f"Saved {describe_model(fit)} to {path}."
    if fit.holds_training_rows:
        return f"{line} The file holds the {len(dataset.rows.y):,} training rows."
    return f"{line} The file holds no training rows."


def load_model(path: str) -> tuple[FittedModel, Schema]:
    """Load a model that a command or `fit.save` wrote."""
    fit = load(path)
    if not isinstance(fit, FittedModel):
        raise ValueError(f"{path} holds a study's results, not a model; run tune with --save.")
    if _SCHEMA_KEY in fit.metadata:
        return fit, Schema.from_dict(path, fit.metadata[_SCHEMA_KEY])
    return fit, _infer_schema(path, fit)


def describe_model(fit: FittedModel) -> str:
    """Name the model with its one setting, as a result's table does."""
    (setting,) = list_settings([fit.model], [np.zeros(1)])
    return str(setting)


def _infer_schema(path: str, fit: FittedModel) -> Schema:
    """Infer the schema of a model that was fitted to a frame in Python."""
    if len(fit.model.values) > 1 or fit.batch_shape or fit.data.y.shape[2] > 1:
        raise ValueError(
            f"{path} has several settings, targets or training sets, and predict writes one "
            "prediction for each row; save a fit of one of each, or of Tuned(model)."
        )
    if fit.columns is None or not all(isinstance(name, str) for name in fit.columns):
        raise ValueError(
            f"{path} has no column names to match; fit it to a frame whose columns have names."
        )
    schema = Schema(path, features=list(fit.columns))
    model = fit.model.models[0] if isinstance(fit.model, Tuned) else fit.model
    if not isinstance(model, Preprocessed) or model.schema is None:
        return schema
    for name, kind, labels in zip(
        schema.features, model.schema.kinds, model.schema.labels, strict=True
    ):
        if labels is not None:
            schema.categories[name] = Categories(labels)
        elif kind == "time":
            schema.date_formats[name] = ISO_FORMAT
    return schema
