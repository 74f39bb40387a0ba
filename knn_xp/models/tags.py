"""The capabilities of a model: which inputs it takes, and what callers may assume about it."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from knn_xp.backend.sparse import is_sparse


@dataclass(frozen=True, kw_only=True)
class ModelTags:
    """What `Model.tags` returns.

    The first four fields and `has_leave_one_out_shortcut` default to the model's own flags.
    """

    takes_weights: bool = False
    """Whether `train` honours `Training.weights`."""
    takes_sparse: bool = False
    """Whether `Training.X`, and then the queries, may be a `SparseArray`."""
    takes_nan: bool = False
    """Whether a feature may be NaN, for a missing value."""
    ignores_origin: bool = False
    """Whether adding a constant to a feature, in rows and queries, changes no estimate."""
    takes_categories: bool = False
    """Whether a feature may be categorical, because its values need no numeric scale."""
    takes_tables: bool = False
    """Whether the user's `X` may have text, categories and times. The caller converts it to the
    matrix of a `TableSchema`, and passes that to `bind_inputs` as `schema`."""
    needs_tables: bool = False
    """Whether a model that `takes_tables` needs the user's table itself. The caller passes it to
    `bind_inputs` in `tables`, and `X` holds row indices."""
    takes_row_indices: bool = False
    """Whether `X` is one column of indices into data that the model itself holds."""
    has_feature_columns: bool = True
    """Whether columns are features, to be matched by name. Precomputed distances are not."""
    has_leave_one_out_shortcut: bool = False
    """Whether the fit overrides `leave_one_out`, so that cross-validation uses it by default."""
    is_external: bool = False
    """Whether another library's estimator does the fitting, on the host."""
    needs_seeds: bool = False
    """Whether a fit draws random numbers, from `Training.seeds`."""
    needs_classes: bool = False
    """Whether the model only classifies, so that the default loss is 0-1 whatever y holds."""
    inner_validator: Any = None
    """The object that holds out rows inside a fit, and so must get no duplicate rows; or None."""

    @property
    def takes_graph(self) -> bool:
        """Whether a sparse `X` is a graph of precomputed distances."""
        return self.takes_sparse and not self.has_feature_columns


def is_tuned(model: Any) -> bool:
    """Return True for a `Tuned`, which has `models` and a `validator`."""
    return model.tags.inner_validator is model


def combine_tags(model_tags: Sequence[ModelTags]) -> ModelTags:
    """Return the tags of a model that may act as any of several.

    It has a capability only if all have it, and a `needs_` flag if any has it.
    """
    if len(model_tags) == 1:
        return model_tags[0]
    flags = {}
    for field in fields(ModelTags):
        if isinstance(field.default, bool):
            reduce = any if field.name.startswith("needs_") else all
            flags[field.name] = reduce(getattr(tags, field.name) for tags in model_tags)
    return replace(model_tags[0], **flags)


def unwrap_model(model: Any) -> Any:
    """Return the model inside a `Preprocessed`, which has the same settings; or else `model`."""
    return getattr(model, "wrapped_model", model)


def check_storage(model: Any, X: Any) -> None:
    """Raise `TypeError` if `X` is sparse and `model` needs dense rows."""
    if not is_sparse(X) or model.tags.takes_sparse:
        return
    if model.tags.has_feature_columns:
        raise TypeError(
            f"X is sparse, and {model.label} needs dense rows; pass X.toarray(), or use KNN or "
            "one of scikit-learn's estimators."
        )
    raise TypeError(
        f"{model.label} got sparse precomputed values, which it takes only in "
        "cross_validate and resample; pass the value of every pair in a dense matrix, or "
        "use KNN(metric='precomputed')."
    )
