"""A model trained on a user's data: it checks the inputs, and has the methods that users call."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.column_types import convert_times_to_ticks
from knn_xp.backend.inputs import (
    Columns,
    column_names,
    private_copy,
    training_rows,
)
from knn_xp.backend.libraries import aligned, library_of
from knn_xp.backend.origins import Origin
from knn_xp.backend.pickles import State, Storable
from knn_xp.backend.tiles import tiles
from knn_xp.drawing import reports
from knn_xp.models.column_summary import ColumnSummary, find_column_summaries
from knn_xp.models.conformal import prediction as conformal
from knn_xp.models.conformal.calibration import Calibration
from knn_xp.models.fit_report import build_fit_report
from knn_xp.models.fitted_coefficients import (
    NamedCoefficients,
    compute_intercept_and_coef,
    find_named_coefficients,
    list_coefficient_names,
)
from knn_xp.models.fitted_queries import TileFunction, estimate_tile, evaluate_queries, predict_tile
from knn_xp.models.labels import encode_groups
from knn_xp.models.learned_weights import collect_feature_weights
from knn_xp.models.protocol import Fit
from knn_xp.models.saving import write_fit
from knn_xp.models.table_features import TableReader, read_training_table, suggest_preprocessing
from knn_xp.models.tags import ModelTags, check_storage
from knn_xp.models.training import Training, checked_training
from knn_xp.search.storage.graph import convert_to_graph


class FittedModel(Storable):
    """What `Model.fit` returns: every setting of a model, trained on the same data.

    Attributes
    ----------
    model : Model
        The model that was trained.
    classes : (classes,) or None
        The sorted class labels, if the loss classifies.

    Examples
    --------
    >>> from knn_xp import KNN
    >>> fit = KNN(k=[1, 3]).fit([0, 1, 3], ["a", "a", "b"])
    >>> fit.classes.tolist(), fit.predict([2.5]).tolist()
    (['a', 'b'], [['b'], ['a']])
    >>> fit.predict_proba([2.5]).shape, fit.effective_parameters()
    ((2, 1, 2), array([3., 1.]))
    """

    _pickle_kind = "FittedModel"

    model: Any
    data: Training
    ctx: Context
    trained: Fit | None
    """None for a batch, which is trained a tile at a time once its queries are known."""
    batch_shape: tuple[int, ...]
    """The leading axes of the user's data, which `data` has flattened into one."""
    classes: np.ndarray | None
    columns: Columns
    origin: Origin
    library: str | None
    metadata: Mapping[Any, Any] = MappingProxyType({})
    """The `metadata` that was passed to `save`, if this fit was loaded from a file."""
    holds_training_rows = True
    """Whether this fit, and so its file or pickle, contains the rows that it was trained on."""
    calibrations: list[Calibration] | None = None
    """For each member of the batch, once `calibrate` has run."""
    _table_reader: TableReader | None = None
    _reads_times_as_ticks = False
    """True if version 0.4 pickled it, which may have read times as numbers."""

    def __init__(
        self,
        model: Any,
        X: Any,
        y: Any,
        *,
        loss: Any = None,
        sample_weight: Any = None,
        groups: Any = None,
        copy: bool = True,
        queries: Array = None,
        memory_mb: float | None = None,
        threads: int | None = None,
        engine: str = "auto",
    ) -> None:
        """`queries` only selects the device, if neither `X` nor `y` is on one."""
        tags: ModelTags = model.tags
        if loss is None and tags.needs_classes:
            loss = "zero_one"
        self.library = library_of(X, y)
        X, y, groups, sample_weight = aligned(X=X, y=y, groups=groups, sample_weight=sample_weight)
        ctx = Context.of(X, y, queries, memory_mb=memory_mb, threads=threads, engine=engine)
        if sample_weight is not None and not tags.takes_weights:
            raise ValueError(f"{model.label} takes no sample_weight.")
        check_storage(model, X)
        if tags.takes_graph:
            X = convert_to_graph(X, "X", is_training=True)

        features, self._table_reader = read_training_table(X, tags)
        inputs = {"columns": column_names(X) if tags.has_feature_columns else None, "frame": X}
        if self._table_reader is not None:
            inputs = self._table_reader.model_inputs

        with ctx.active():
            with suggest_preprocessing(X, [model]):
                rows, max_abs, self.origin = training_rows(
                    features,
                    ctx,
                    movable=tags.ignores_origin and self._table_reader is None,
                    sparse=True,
                    allow_nan=tags.takes_nan,
                    allow_categories=tags.takes_categories,
                )
            data, self.batch_shape = checked_training(rows, max_abs, y, loss, sample_weight, ctx)
            model.check(rows.shape[-2], rows.shape[-1], data.loss)
            if groups is not None:
                group_indices = encode_groups(groups, rows.shape[-2])
                data = replace(data, groups=ctx.asarray(group_indices[None]))
            if copy:
                data = _copy_arrays(data, ctx, owns_X=self._table_reader is not None)
            self.columns = inputs["columns"]
            self.model = model.bind_inputs(**inputs)
            self.data = data
            self.ctx = ctx
            self.classes = data.classes
            self.trained = None
            if data.batch == 1:
                self.trained = ctx.divided(2).run(partial(self.model.train, data))

    @classmethod
    def from_fit(cls, model: Any, data: Training, fit: Fit, ctx: Context) -> Self:
        """Wrap the `fit` of `model` to a study's batch `data`, for a user's function to read."""
        fitted = object.__new__(cls)
        fitted.model = model
        fitted.data = data
        fitted.ctx = ctx
        fitted.trained = fit
        fitted.batch_shape = (data.batch,)
        fitted.classes = data.classes
        fitted.columns = None
        fitted.origin = None
        fitted.library = None
        return fitted

    def predict(self, queries: Any) -> Array:
        """Return the predictions `(..., settings, m)`. Several targets add a last axis.

        Parameters
        ----------
        queries : (..., m, p)
            The rows to predict. The columns of a data frame are matched by name.
        """
        return self.map_queries(queries, predict_tile)

    def predict_proba(self, queries: Any) -> Array:
        """Return the class probabilities `(..., settings, m, classes)`, in the order of `classes`.

        Parameters
        ----------
        queries : (..., m, p)
            The rows to predict. The columns of a data frame are matched by name.
        """
        if self.classes is None:
            raise ValueError("Probabilities need classes; fit with loss='zero_one'.")
        return self.map_queries(queries, estimate_tile, by_class=True)

    def predict_interval(self, queries: Any, level: float = 0.9) -> tuple[Array, Array]:
        """Return conformal prediction intervals `(lower, upper)`, each shaped like `predict`.

        An interval is wider where the held-out residuals were larger. It is infinite if there are
        fewer than level / (1 − level) training rows.

        Parameters
        ----------
        queries : (..., m, p)
            The rows to predict. The columns of a data frame are matched by name.
        level : float, default 0.9
            The fraction of new rows whose target should lie in its interval.

        Examples
        --------
        >>> from knn_xp import KNN, problems
        >>> fit = KNN(k=10).fit(*problems.cosine_cubic().sample(200))
        >>> lower, upper = fit.predict_interval([0.3], level=0.9)
        >>> lower.round(1), upper.round(1)
        (array([[-3.4]]), array([[-1.5]]))
        """
        return conformal.predict_interval(self, queries, level)

    def predict_set(self, queries: Any, level: float = 0.9, *, allow_empty: bool = True) -> Array:
        """Return conformal sets of classes, as Booleans `(..., settings, m, classes)`.

        Parameters
        ----------
        queries : (..., m, p)
            The rows to predict. The columns of a data frame are matched by name.
        level : float, default 0.9
            The fraction of new rows whose class should be in its set.
        allow_empty : bool, default True
            If the fit's accuracy exceeds `level`, the least certain sets are empty. With False
            they contain the predicted class instead, and the coverage exceeds `level`.

        Examples
        --------
        >>> from knn_xp import KNN
        >>> fit = KNN(k=6).fit(list(range(40)), ["a"] * 12 + ["a", "b"] * 8 + ["b"] * 12)
        >>> fit.predict_set([2, 20]).tolist()
        [[[True, False], [True, True]]]
        """
        return conformal.predict_set(self, queries, level, allow_empty)

    def calibrate(self, candidates: Sequence[Any] = ()) -> Self:
        """Run the cross-validation for `predict_interval` and `predict_set`, and return this fit.

        Otherwise their first call runs it. Pickles and saved files keep the result.

        Parameters
        ----------
        candidates : sequence of models, optional
            If this fit's only setting was selected on the same rows, as by `cross_validate`, the
            models that were compared. The calibration then allows for that selection.
        """
        if candidates and len(self.model.values) > 1:
            raise ValueError(
                f"candidates= allows for the choice of one setting, but {self.model.label} has "
                f"{len(self.model.values)}; fit only the chosen one."
            )
        if candidates or self.calibrations is None:
            reader = self._table_reader
            inputs = {"columns": self.columns} if reader is None else reader.model_inputs
            bound_candidates = [model.bind_inputs(**inputs) for model in candidates]
            with self.ctx.active():
                calibrate_members = partial(conformal.calibrate_members, self, bound_candidates)
                self.calibrations = self.ctx.divided(2).run(calibrate_members)
        return self

    def effective_parameters(self) -> np.ndarray:
        """Return the trace of each setting's smoother matrix, `(settings,)`; NaN if unknown."""

        def compute_trace(ctx: Context) -> np.ndarray:
            return self.get_fit(self.data, slice(0, 1), ctx).effective_parameters(ctx)

        return self.ctx.run(compute_trace)

    def save(
        self, path: str | os.PathLike[str], *, metadata: Mapping[Any, Any] | None = None
    ) -> None:
        """Write the fit, with its training rows, to a file that `knn_xp.load` reads.

        The file holds no pickles, so a fit that contains a user's function or class, or another
        library's estimator, raises `TypeError`.

        Parameters
        ----------
        path : str or path
            The file to write. An existing file is replaced atomically.
        metadata : mapping, optional
            Plain values, such as numbers and text, which become the loaded fit's `metadata`.
        """
        write_fit(self, path, metadata)

    @property
    def feature_weights(self) -> Any:
        """The weights of `KNN(feature_weights="learn")`, or None for a fit that learned none.

        They are a pandas Series by column name, or by index if the columns have no names. For a
        batch of training sets they are an array `(..., columns)`.
        """

        def collect_weights(ctx: Context) -> Any:
            member_slices = tiles(self.data.batch, 1)
            fits = (self.get_fit(self.data, member, ctx) for member in member_slices)
            return collect_feature_weights(fits, self.batch_shape, self.columns)

        return self.ctx.divided(2).run(collect_weights)

    @property
    def coef(self) -> Array:
        """A linear model's coefficients `(..., settings, terms)`, in the features' own units.

        The terms are the features or, above degree 1, the monomials in the order of `lstsq`. One
        that a setting leaves out has an exact 0. Several targets, or classes, add a last axis.

        Examples
        --------
        >>> from knn_xp import Polynomial
        >>> fit = Polynomial(degree=[1, 2]).fit([1, 2, 4], [3.0, 7.0, 21.0])
        >>> fit.coef.round(4), fit.intercept.round(4)
        (array([[6.1429, 0.    ],
               [1.    , 1.    ]]), array([-4.,  1.]))
        """
        return self._intercept_and_coef[1]

    @property
    def intercept(self) -> Array:
        """A linear model's intercepts `(..., settings)`, with the same last axis as `coef`."""
        return self._intercept_and_coef[0]

    @property
    def coef_names(self) -> list[str]:
        """The name of each term of `coef`, such as "age", "age^2" or "town=York"."""
        return list_coefficient_names(self, self._named_coefficients)

    @cached_property
    def _named_coefficients(self) -> NamedCoefficients | None:
        if self.data.batch > 1:
            return None
        return self.ctx.divided(2).run(partial(find_named_coefficients, self.trained))

    @cached_property
    def _intercept_and_coef(self) -> tuple[Array, Array]:
        return compute_intercept_and_coef(self, self._named_coefficients)

    @property
    def preprocessing(self) -> tuple[ColumnSummary, ...] | None:
        """A `ColumnSummary` of each column under `Preprocessed`'s default; otherwise None.

        It is also None for a batch of training sets.
        """
        return None if self.batch_shape else find_column_summaries(self.trained)

    def get_fit(self, data: Training, batch_slice: slice, ctx: Context) -> Fit:
        """Return the stored fit or, for a batch, a new fit to these members of `data`."""
        is_whole = data is self.data and batch_slice == slice(0, data.batch)
        if self.trained and (is_whole or data.batch == 1):
            return self.trained
        return self.model.train(data.members(batch_slice), ctx)

    def map_queries(
        self,
        queries: Any,
        function: TileFunction,
        *,
        by_class: bool = False,
        width: int | None = None,
        member_arguments: Sequence[Any] | None = None,
    ) -> Array:
        """Apply `function` to tiles of the `queries`, and return `(..., settings, m[, width])`.

        With `by_class`, the last axis runs over the classes. Otherwise it runs over the targets,
        unless it has another `width`, and class indices are returned as their labels. If there
        are `member_arguments`, one for each member, `function` also gets those of its tile.
        """
        ctx = self.ctx
        if self._reads_times_as_ticks:
            queries = convert_times_to_ticks(queries)
        if not self.model.tags.has_feature_columns:
            # Densifying would put absent pairs at distance 0.
            check_storage(self.model, queries)
            queries = convert_to_graph(queries, "queries")
        library = library_of(queries) or self.library
        if self._table_reader is not None:
            queries, ctx = self._table_reader.convert_queries(queries, ctx)
        return evaluate_queries(
            self,
            queries,
            function,
            ctx,
            library=library,
            by_class=by_class,
            width=width,
            member_arguments=member_arguments,
        )

    def __repr__(self) -> str:
        return reports.format_text(build_fit_report(self, self._list_choice_lines()))

    def _repr_html_(self) -> str:
        return reports.format_html(build_fit_report(self, self._list_choice_lines()))

    def _list_choice_lines(self) -> list[str]:
        """Describe the setting that tuning selected, if any."""
        return []

    def _get_state(self) -> State:
        return {
            "model": self.model,
            "data": self.data,
            "context": self.ctx,
            "fit": self.trained,
            "batch_shape": self.batch_shape,
            "columns": self.columns,
            "origin": self.origin,
            "library": self.library,
            "table_reader": self._table_reader,
            "calibrations": self.calibrations,
            "metadata": dict(self.metadata),
            "reads_times_as_ticks": self._reads_times_as_ticks,
        }

    def _set_state(self, state: State) -> None:
        self.model = state["model"]
        self.data = state["data"]
        self.ctx = state["context"]
        self.trained = state["fit"]
        self.classes = self.data.classes
        self.columns = state["columns"]
        self.origin = state["origin"]
        self.library = state["library"]
        self._table_reader = state.get("table_reader")
        self.calibrations = state.get("calibrations")
        self.metadata = state.get("metadata", {})
        self.batch_shape = state["batch_shape"]
        self._reads_times_as_ticks = state["reads_times_as_ticks"]


def _copy_arrays(data: Training, ctx: Context, *, owns_X: bool) -> Training:
    """Return `data` with arrays that the user cannot change."""
    X = data.X if owns_X else private_copy(data.X, ctx)
    weights = None if data.weights is None else ctx.xp.asarray(data.weights, copy=True)
    return data.replace_fields(X=X, y=private_copy(data.y, ctx), weights=weights)
