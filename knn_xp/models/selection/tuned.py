"""A model that selects its own setting by cross-validation, on each training set."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from operator import attrgetter
from typing import Any, Self

import numpy as np

from knn_xp.backend import Context, to_host
from knn_xp.backend.pickles import State
from knn_xp.backend.scalars import one_of
from knn_xp.backend.tiles import tiles
from knn_xp.models.base import BuiltinModel, Model
from knn_xp.models.external.estimator import as_model, as_models
from knn_xp.models.external.grid import Grid, to_value_array
from knn_xp.models.fitted import FittedModel
from knn_xp.models.fixed_basis import Terms, list_basis_terms, merge_terms
from knn_xp.models.formatting import format_option, strip_addresses
from knn_xp.models.losses import Loss
from knn_xp.models.plan import Footprint, Plan, Workload, create_default_plan
from knn_xp.models.scoring.scorers import Score, parse_score
from knn_xp.models.selection.selector import SettingSelector
from knn_xp.models.selection.tuned_fit import TunedFit
from knn_xp.models.tags import ModelTags, combine_tags, unwrap_model
from knn_xp.models.training import Training
from knn_xp.models.validation.splits import is_leave_one_out
from knn_xp.models.validation.validator import CrossValidator


@dataclass(frozen=True)
class Tuned(BuiltinModel):
    """A model that selects its setting by cross-validation on each training set.

    It selects as `cross_validate(X, y, model, cv=cv, seed=seed)` would, and then fits that setting
    to all the rows. It counts as one setting, so predictions are `(..., 1, m)`.

    Parameters
    ----------
    model : model, list of models, or dict of models by name
        The candidates. All their settings are compared on the same splits. A scikit-learn style
        estimator also counts as a model.
    cv : "loo", int, splitter or list of (train, test) row indices, optional
        By default leave-one-out, if every model has a shortcut for it, there are no groups and
        `score` is not a ranking score, such as "roc_auc". Otherwise up to 10 folds.
    rule : "best" or "1se", default "best"
        Select the best setting, or the simplest setting of the same model that is within one
        standard error of it.
    score : str or scikit-learn scorer, optional
        Maximise this score, computed as in `cross_validate(scores=)`, instead of minimising the
        loss. A classification score makes the default loss "zero_one".
    positive_class : label, optional
        For a score such as "recall". By default the class 1, or else the second of two classes.
    seed : int, default 0
        The seed of the folds, and of a splitter whose `random_state` is unset.

    Examples
    --------
    >>> from knn_xp import KNN, Linear
    >>> fit = Tuned(KNN(k=[1, 2])).fit([0, 1, 3, 7], [0.0, 2.0, 4.0, 10.0])
    >>> fit.chosen, fit.cv_error, fit.predict([2.5])
    (1, 12.0, array([[4.]]))
    >>> tuned = Tuned([KNN(k=[1, 2]), Linear()], score="neg_mean_absolute_error")
    >>> fit = tuned.fit([0, 1, 3, 7], [0.0, 2.0, 4.0, 10.0])
    >>> fit.chosen_model, round(fit.cv_score, 2)
    ('Linear', -0.55)
    """

    model: Any
    cv: Any = None
    rule: str = "best"
    _: KW_ONLY
    score: Any = None
    positive_class: Any = None
    seed: int = 0
    validator: CrossValidator = field(init=False, repr=False, compare=False)
    _parsed_score: Score | None = field(init=False, repr=False, compare=False)

    # Pickles and checkpoints of version 1 tune as they did: they ignore `class_weight`, treat the
    # losses as independent and order a grid by training error alone.
    version = 2

    # The library reads only `tags`. These documented flags are for users' code.
    takes_weights = property(attrgetter("tags.takes_weights"))
    takes_sparse = property(attrgetter("tags.takes_sparse"))
    takes_nan = property(attrgetter("tags.takes_nan"))
    ignores_origin = property(attrgetter("tags.ignores_origin"))

    _pickle_kind = "Tuned"

    def __post_init__(self) -> None:
        one_of("rule", self.rule, ("best", "1se"))
        score = None if self.score is None else parse_score(self.score, "score is")
        validator = CrossValidator(
            self.cv, self.seed, needs_folds=score is not None and score.is_ranking
        )
        vars(self).update(
            model=_parse_models(self.model),
            cv=validator.cv,
            validator=validator,
            _parsed_score=score,
        )

    def fit(self, X: Any, y: Any, **options: Any) -> "FittedTunedModel":
        """Select a setting, train it, and return a `FittedTunedModel`.

        Parameters
        ----------
        X, y : (..., n, p) and (..., n)
            The training data, as in `Model.fit`.
        **options
            The keywords of `Model.fit`, such as `loss` and `groups`.
        """
        return FittedTunedModel(self, X, y, **options)

    def train(self, data: Training, ctx: Context) -> TunedFit:
        return TunedFit(self, data, ctx)

    @property
    def models(self) -> tuple[Model, ...]:
        """The models that are compared."""
        return self.model if isinstance(self.model, tuple) else (self.model,)

    @property
    def choices(self) -> tuple[Any, ...]:
        """The value of each setting or, among several models, text that names the model too."""
        if len(self.models) == 1:
            return self.model.values
        return tuple(
            _describe_setting(model, value) for model in self.models for value in model.values
        )

    @property
    def selector(self) -> SettingSelector:
        return SettingSelector(
            models=self.models,
            validator=self.validator,
            rule=self.rule,
            score=self._parsed_score,
            positive_class=self.positive_class,
            version=self.version,
        )

    @property
    def parameter(self) -> str:  # type: ignore[override]
        parameters = {model.parameter for model in self.models}
        return parameters.pop() if len(parameters) == 1 else ""

    @property
    def values(self) -> tuple[float]:
        return (np.nan,)

    @property
    def tags(self) -> ModelTags:
        # Not cached: `inner_validator` would make a reference cycle.
        tags = combine_tags([model.tags for model in self.models])
        score = self._parsed_score
        has_class_score = score is not None and score.target_kind == "classes"
        return replace(
            tags,
            inner_validator=self,
            has_leave_one_out_shortcut=False,
            needs_classes=tags.needs_classes or has_class_score or self.positive_class is not None,
        )

    @property
    def signature(self) -> str:
        signatures = ", ".join(model.signature for model in self.models)
        parts = [f"Tuned({signatures}) {self.validator} {self.rule} {self.seed}"]
        if self.version > 1:
            parts.append(f"version {self.version}")
        return " ".join(parts + self._format_score_options())

    def check(self, n: int, p: int, loss: Loss, *, others: bool = False) -> None:
        self.selector.check_loss(loss)
        row_count = n - 1 if others else n
        for model in self.models:
            self.validator.check_fold_size(model, row_count, p, loss)

    def list_terms(self, p: int) -> list[Terms] | None:
        all_terms = []
        for model in self.models:
            terms_list = list_basis_terms(model, p)
            if terms_list is None:
                return None
            all_terms += terms_list
        return [merge_terms(all_terms)]

    def footprint(self, n: int, p: int, width: int) -> Footprint:
        """Count only the memory that the fit retains, since it tiles its own work."""
        costs = [model.footprint(n, p, width) for model in self.models]
        return Footprint(
            fixed=max(cost.fixed for cost in costs) + 16 * n * (p + width),
            per_query=8 * p + 32 * width,
            fixed_seconds=sum(
                2 * cost.fixed_seconds + n * cost.seconds_per_query for cost in costs
            ),
            seconds_per_query=max(cost.seconds_per_query for cost in costs),
            kernel_share=max(cost.kernel_share for cost in costs),
        )

    def select_plan(self, workload: Workload, ctx: Context) -> Plan:
        """Name the inner models' kernels, for the training rows and then for the queries."""
        host_ctx = ctx.on_host()
        kernel_names: tuple[str, ...] = ()
        for query_count in (workload.n, workload.query_count):
            inner_workload = replace(
                workload, operation="predict", x_batch=workload.batch, query_count=query_count
            )
            for model in self.models:
                kernel_names += model.select_plan(inner_workload, host_ctx).kernel_names
        return create_default_plan(self, workload, kernel_names=kernel_names)

    def bind_inputs(self, **source: Any) -> Self:
        models = tuple(model.bind_inputs(**source) for model in self.models)
        return self._replace(model=models if len(models) > 1 else models[0])

    def to_version_1(self) -> Self:
        """Return the model that the same arguments gave in version 1, whose default was "loo"."""
        validator = CrossValidator("loo" if self.cv is None else self.cv, self.seed)
        model = self.model.to_version_1() if isinstance(self.model, Tuned) else self.model
        return self._replace(model=model, cv=validator.cv, validator=validator, version=1)

    def _format_label(self, **defaults: Any) -> str:
        labels = ", ".join(model.label for model in self.models)
        arguments = [labels if len(self.models) == 1 else f"[{labels}]"]
        if self.cv is not None and not is_leave_one_out(self.cv):
            arguments.append(f"cv={self.validator}")
        if self.rule != "best":
            arguments.append(f"rule={self.rule!r}")
        arguments += self._format_score_options()
        if self.seed != 0:
            arguments.append(f"seed={self.seed}")
        return f"Tuned({', '.join(arguments)})"

    def _format_score_options(self) -> list[str]:
        options = []
        score = self._parsed_score
        if score is not None:
            options.append(f"score={strip_addresses(repr(score.standard_name or score.scorer))}")
        if self.positive_class is not None:
            options.append(f"positive_class={format_option(self.positive_class)}")
        return options

    def _get_state(self) -> State:
        return super()._get_state() | {"tuning_version": self.version}

    def _set_state(self, state: State) -> None:
        super()._set_state(state)
        vars(self)["version"] = state["tuning_version"]


class FittedTunedModel(FittedModel):
    """What `Tuned.fit` returns: a `FittedModel` that also reports the selected setting.

    For a batch of training sets, each attribute is an array with the batch's shape.

    Examples
    --------
    >>> from knn_xp import KNN, Tuned
    >>> fit = Tuned({"nearest": KNN(k=[1, 2])}).fit([0, 1, 3, 7], [0.0, 2.0, 4.0, 10.0])
    >>> fit.chosen_model, fit.chosen, fit.cv
    ('nearest', 1, 'loo')
    """

    model: Tuned

    _pickle_kind = "FittedTunedModel"

    @property
    def chosen_model(self) -> Any:
        """The label of the model that was chosen, which is its name if the models were a dict."""
        labels = [model.label for model in self.model.models for _ in model.values]
        return self._select_chosen(labels)

    @property
    def chosen(self) -> Any:
        """The value that was chosen, as given. It is a tuple for a `Grid` of several parameters."""
        values: list[Any] = []
        for model in map(unwrap_model, self.model.models):
            values += model.given_values if isinstance(model, Grid) else model.values
        return self._select_chosen(values)

    @property
    def cv(self) -> Any:
        """The `cv` that was used. The default resolves to "loo" or to a number of folds."""
        validator = self.model.validator
        models = self.model.models
        if validator.cv is not None:
            return validator.cv
        if not validator.needs_refits(models, self.data):
            return "loo"
        fold_counts = np.zeros(self.data.batch, int)
        for batch_slice, _ in validator.iterate_splits(models[0], self.data):
            fold_counts[batch_slice] += 1
        return self._to_batch_shape(fold_counts)

    @property
    def cv_error(self) -> Any:
        """The cross-validated error of `chosen`. Selection biases it downward."""
        return self._to_batch_shape(self._collect_attribute("cv_error"))

    @property
    def cv_score(self) -> Any:
        """The cross-validated `score` of `chosen`, or None. Selection biases it upward."""
        if self.model.score is None:
            return None
        return self._to_batch_shape(self._collect_attribute("cv_score"))

    def _list_choice_lines(self) -> list[str]:
        settings = [(model, value) for model in self.model.models for value in model.values]
        if self.batch_shape:
            return [f"Each training set chooses among {len(settings):,} settings"]
        model, value = settings[self._collect_attribute("chosen").item()]
        if isinstance(value, float) and not np.isnan(value):
            value = f"{value:.6g}"
        estimates = f"cv_error {self.cv_error:.5g}"
        if self.cv_score is not None:
            estimates += f", cv_score {self.cv_score:.5g}"
        return [
            f"Chosen: {_describe_setting(model, value)}",
            f"Cross-validated among {len(settings):,} settings: {estimates}",
        ]

    def _select_chosen(self, values: list[Any]) -> Any:
        """Select each member's entry from `values`, which has one for each setting."""
        return self._to_batch_shape(to_value_array(values)[self._collect_attribute("chosen")])

    def _collect_attribute(self, name: str) -> np.ndarray:
        """Return the attribute `name` of `TunedFit` for every member, as `(batch,)` on the host."""

        def read_attribute(batch_slice: slice, ctx: Context) -> np.ndarray:
            return to_host(getattr(self.get_fit(self.data, batch_slice, ctx), name))

        _, n, p = self.data.X.shape
        cost = self.model.footprint(n, p, self.data.width)
        batch_slices = tiles(self.data.batch, self.ctx.memory // (4 * cost.fixed))
        ctx = self.ctx.divided(2)
        return np.concatenate([ctx.run(partial(read_attribute, tile)) for tile in batch_slices])

    def _to_batch_shape(self, values: np.ndarray) -> Any:
        """Reshape `(batch,)` to the user's leading axes, or to a scalar if there are none."""
        return values.reshape(self.batch_shape) if self.batch_shape else values.item()


def _parse_models(argument: Any) -> Model | tuple[Model, ...]:
    """Convert `Tuned.model` to one model, or to a tuple of two or more."""
    if hasattr(argument, "fit") or not isinstance(argument, Iterable):
        return as_model(argument)
    # A tuple of models may come from a pickle, and must keep the inputs to which it was bound.
    is_parsed = isinstance(argument, tuple) and all(isinstance(item, Model) for item in argument)
    models = tuple(argument) if is_parsed and argument else as_models(argument)
    if len({model.tags.has_feature_columns for model in models}) > 1:
        raise ValueError(
            f"Of the models {[model.label for model in models]}, some take precomputed distances "
            "and others take features, so no X suits them all; tune them separately."
        )
    return models if len(models) > 1 else models[0]


def _describe_setting(model: Model, value: Any) -> str:
    is_nan = isinstance(value, float) and np.isnan(value)
    is_grid = isinstance(unwrap_model(model), Grid)
    if is_nan or not model.parameter or (value is None and not is_grid):
        return model.label
    return f"{model.label} {model.parameter}={value}"
