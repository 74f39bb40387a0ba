"""`Preprocessed` as a model: its options, and what follows from them and from the inner model."""

__lazy_modules__ = ["sklearn"]

import dataclasses
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import Any, Self

import numpy as np
import sklearn

from knn_xp.backend import Context
from knn_xp.backend.global_random import GlobalRandomGuard
from knn_xp.backend.inputs import Columns, column_names
from knn_xp.backend.pickles import State
from knn_xp.backend.table_schema import TableSchema, convert_table
from knn_xp.models.base import BuiltinModel
from knn_xp.models.estimator_conventions import find_inner_validator, is_seeded_by_parameters
from knn_xp.models.external.estimator import as_model, describe_estimator, describe_parameters
from knn_xp.models.fixed_basis import Terms, list_basis_terms
from knn_xp.models.input_tables import InputTables
from knn_xp.models.losses import Loss
from knn_xp.models.plan import Footprint, Plan, Workload, create_default_plan
from knn_xp.models.preprocessing.categories import MAX_FREQUENT_COUNT
from knn_xp.models.preprocessing.fit import PreprocessedFit
from knn_xp.models.selection.tuned import Tuned
from knn_xp.models.tags import ModelTags, unwrap_model
from knn_xp.models.training import Training


@dataclass(frozen=True)
class Preprocessed(BuiltinModel):
    """A model for tables with numbers, Booleans, text, categories, times and missing values.

    By default, numbers and times are imputed with their median and standardised, a Boolean is 0
    or 1, and each category has a 0/1 indicator. Constant columns are ignored. The preprocessing is
    fitted to each training set, so no held-out row affects the fit that predicts it.

    Parameters
    ----------
    model : model or scikit-learn style estimator
        The model to fit to the preprocessed rows. The result has its settings. For `Tuned(m)`, the
        result is `Tuned(Preprocessed(m))`, so that each tuning fold is preprocessed separately.
    transformer : scikit-learn transformer, optional
        Replaces the default preprocessing. A clone is fitted to each training set, which it
        receives with the column names and dtypes of `X`.
    scale : bool, default True
        If False, the default preprocessing keeps the units of numbers, and constant numeric
        columns.

    Examples
    --------
    >>> from knn_xp import KNN
    >>> homes = {"area": [50, 80, None, 120], "town": ["Bath", "York", "Bath", "York"]}
    >>> fit = Preprocessed(KNN(k=[1, 2])).fit(homes, [200.0, 220.0, 220.0, 300.0])
    >>> fit.predict({"town": ["Bath", "Hull"], "area": [52, 110]})
    array([[200., 300.],
           [210., 260.]])
    >>> fit.preprocessing[0].fill_value, fit.preprocessing[1].categories
    (80.0, ('Bath', 'York'))
    """

    model: Any
    transformer: Any = None
    _: KW_ONLY
    scale: bool = True

    # `bind_inputs` sets these.
    columns: Columns = field(default=None, init=False, repr=False, compare=False)
    schema: TableSchema | None = field(default=None, init=False, repr=False, compare=False)
    """The meaning of each column of `Training.X`. If it is None, all are numbers."""
    tables: InputTables | None = field(default=None, init=False, repr=False, compare=False)
    """If set, training rows and queries have one column, which holds row indices into these."""
    sklearn_config: Any = field(default_factory=dict, init=False, repr=False, compare=False)
    """scikit-learn's configuration is thread-local, so it is carried to threads and workers."""

    # The library reads only `tags`. These documented flags are for users' code.
    takes_weights = property(attrgetter("tags.takes_weights"))
    takes_sparse = property(attrgetter("tags.takes_sparse"))
    takes_nan = property(attrgetter("tags.takes_nan"))
    ignores_origin = property(attrgetter("tags.ignores_origin"))

    _pickle_kind = "Preprocessed"

    def __new__(cls, model: Any = None, *arguments: Any, **options: Any) -> Any:
        if not isinstance(model, Tuned):
            return super().__new__(cls)
        is_several = isinstance(model.model, tuple)
        candidates = [
            cls(candidate, *arguments, **options).named(candidate._name)
            for candidate in (model.model if is_several else [model.model])
        ]
        wrapped = tuple(candidates) if is_several else candidates[0]
        return dataclasses.replace(model, model=wrapped).named(model._name)

    def __post_init__(self) -> None:
        if isinstance(self.model, list | tuple | dict):
            raise TypeError(
                f"Preprocessed takes one model, not a {type(self.model).__name__} of them; wrap "
                "each, as in [Preprocessed(KNN()), Preprocessed(Ridge())]."
            )
        model = as_model(self.model)
        object.__setattr__(self, "model", model)
        if not model.tags.has_feature_columns:
            raise ValueError(
                f"{model.label} takes precomputed distances, and Preprocessed makes features; "
                "use the model without it."
            )
        if not isinstance(self.scale, bool | np.bool_):
            raise ValueError(f"scale={self.scale!r} must be True or False.")
        if self.transformer is not None:
            self._check_transformer()

    def _check_transformer(self) -> None:
        transformer = self.transformer
        if isinstance(transformer, type):
            name = transformer.__name__
            raise TypeError(f"transformer is the class {name}; call it: {name}().")
        if not (hasattr(transformer, "fit") and hasattr(transformer, "transform")):
            raise TypeError(
                f"transformer={transformer!r} must have the methods fit and transform, as "
                "scikit-learn's StandardScaler() has."
            )
        if not self.scale:
            raise ValueError(
                "scale=False is an option of the default preprocessing, which transformer= "
                "replaces; give only one of them."
            )

    def train(self, data: Training, ctx: Context) -> PreprocessedFit:
        return PreprocessedFit(self, data, ctx)

    @property
    def wrapped_model(self) -> Any:
        """The model that the settings belong to; see `unwrap_model`."""
        return unwrap_model(self.model)

    @property
    def parameter(self) -> str:  # type: ignore[override]
        return self.model.parameter

    @property
    def values(self) -> tuple[Any, ...]:
        return self.model.values

    @cached_property
    def tags(self) -> ModelTags:
        inner_tags = self.model.tags
        has_transformer = self.transformer is not None
        return replace(
            inner_tags,
            takes_tables=True,
            needs_tables=has_transformer,
            takes_row_indices=self.tables is not None,
            takes_nan=True,
            takes_sparse=has_transformer,
            takes_categories=False,
            ignores_origin=self.scale and not has_transformer,
            # The inner model's shortcut would use what was learned with the held-out row.
            has_leave_one_out_shortcut=False,
            needs_seeds=inner_tags.needs_seeds or has_transformer,
            inner_validator=inner_tags.inner_validator or find_inner_validator([self.transformer]),
        )

    @property
    def signature(self) -> str:
        parts = [self.model.signature, *self._format_options()]
        if self.transformer is not None:
            parts.append(describe_parameters(self.transformer))
        return f"Preprocessed({', '.join(parts)})"

    @cached_property
    def random_guards(self) -> dict[str, GlobalRandomGuard]:
        """The transformer's guards, for "fit" and "transform"."""
        uses_generators = False if is_seeded_by_parameters(self.transformer) else None
        return {step: GlobalRandomGuard(uses_generators) for step in ("fit", "transform")}

    def is_linear(self, loss: Loss) -> bool:
        """A transformer may use y, and the default does not."""
        return self.transformer is None and self.model.is_linear(loss)

    def list_terms(self, p: int) -> list[Terms] | None:
        """Standardising keeps a polynomial in all columns within its span; encoding does not."""
        has_only_numbers = self.schema is None or self.schema.keeps_numbers
        if self.transformer is not None or self.tables is not None or not has_only_numbers:
            return None
        terms_list = list_basis_terms(self.model, p)
        if terms_list is None:
            return None
        # Which columns are the first few depends on those that are constant in a training set.
        if any(terms.degree > 0 and terms.feature_count < p for terms in terms_list):
            return None
        return [Terms(p, terms.degree, terms.intercept or self.scale) for terms in terms_list]

    def footprint(self, n: int, p: int, width: int) -> Footprint:
        encoded_width = self._bound_encoded_width(n, p)
        return self._add_encoding_cost(self.model.footprint(n, encoded_width, width), n, p)

    def select_plan(self, workload: Workload, ctx: Context) -> Plan:
        """Train and estimate, with the kernels that the inner model would use for that."""
        inner_workload = replace(
            workload,
            operation="predict",
            p=self._bound_encoded_width(workload.n, workload.p),
            x_batch=workload.batch if workload.operation == "resample" else workload.x_batch,
        )
        inner_plan = self.model.select_plan(inner_workload, ctx)
        plan = create_default_plan(self, workload, kernel_names=inner_plan.kernel_names)
        return replace(plan, cost=self._add_encoding_cost(inner_plan.cost, workload.n, workload.p))

    def select_settings(self, indices: list[int]) -> Self | None:
        model = self.model.select_settings(indices)
        return None if model is None else self._replace(model=model)

    def bind_inputs(self, **source: Any) -> Self:
        """Take the `columns`, and what `X` holds: indices into `tables`, or a `schema`'s matrix.

        Without either, `X` holds numbers. The `frame` that they came from tells which are Booleans.
        """
        tables = source.get("tables")
        schema = source.get("schema")
        if self.transformer is None and schema is None:
            schema = _infer_schema(tables, source.get("frame"))
        return self._replace(
            model=self.model.bind_inputs(is_standardised=self.scale),
            columns=source.get("columns"),
            schema=schema,
            tables=tables,
            sklearn_config={} if self.transformer is None else sklearn.get_config(),
        )

    def _bound_encoded_width(self, n: int, p: int) -> int:
        """Bound the number of encoded columns. For a transformer, it is only a guess."""
        if self.schema is None or self.transformer is not None:
            return p if self.tables is None else self.tables.values_per_row
        return sum(
            1 if labels is None else min(len(labels) + 1, MAX_FREQUENT_COUNT + 1, n)
            for labels in self.schema.labels
        )

    def _add_encoding_cost(self, cost: Footprint, n: int, p: int) -> Footprint:
        encoded_width = self._bound_encoded_width(n, p)
        fixed_bytes = 8 * n * (encoded_width + 4 * p)
        if self.schema is not None:  # Categories are counted in an array for all labels.
            label_counts = [len(labels) for labels in self.schema.labels if labels is not None]
            fixed_bytes += 32 * sum(label_counts)
        return replace(
            cost,
            fixed=cost.fixed + fixed_bytes,
            per_query=cost.per_query + 16 * encoded_width,
            kernel_share=1.0,
        )

    def _format_label(self, **defaults: Any) -> str:
        return f"Preprocessed({', '.join([self.model.label, *self._format_options()])})"

    def _format_options(self) -> list[str]:
        if self.transformer is not None:
            return [f"transformer={describe_estimator(self.transformer)}"]
        return [] if self.scale else ["scale=False"]

    def _get_state(self) -> State:
        tables = self.tables
        return super()._get_state() | {
            "columns": self.columns,
            "schema": self.schema,
            "tables": tables and (tables.X, tables.y, tables.groups, tables.X_test),
            "sklearn_config": self.sklearn_config,
        }

    def _set_state(self, state: State) -> None:
        super()._set_state(state)
        vars(self).update(
            columns=state["columns"],
            schema=state["schema"],
            tables=None if state["tables"] is None else InputTables(*state["tables"]),
            sklearn_config=state["sklearn_config"],
        )


def _infer_schema(tables: InputTables | None, frame: Any) -> TableSchema | None:
    """Infer the schema where other models share `X`, so that the caller has made none."""
    if tables is not None:
        schema, _ = convert_table(tables.X)
        return schema
    if column_names(frame) is None:
        return None
    schema, _ = convert_table(frame)
    return replace(schema, origins=(0,) * len(schema.origins))  # The caller chose the origin.
