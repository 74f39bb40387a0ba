"""Objects that users pickle, and the answers that they must keep giving.

Each release writes its own archives once:

    python -m tests.migrations.corpus tests/data/v3/corpus-0.7.xz
    python -m tests.migrations.corpus tests/data/v3/checkpoints-0.7.xz

The first maps each case's name to its pickle, its queries and its answers. Cases and answers that
the release does not support are left out. So this module uses only documented names.
"""

import dataclasses
import lzma
import pickle
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import knn_xp as kx
from knn_xp import estimators
from tests.migrations import user_code

ROW_COUNT = 24
CHECKPOINT_NAME = "checkpoint.npz"
RESUMED_REPLICATES = 16
_rng = np.random.default_rng(0)
X = _rng.random((ROW_COUNT, 2))
Y = np.sin(3 * X[:, 0]) + X[:, 1] + 0.2 * _rng.normal(size=ROW_COUNT)
LABELS = np.array(["ant", "bee", "cat"])[np.digitize(Y, np.quantile(Y, [0.3, 0.7]))]
WEIGHTS = _rng.uniform(0.5, 2, ROW_COUNT)
QUERIES = _rng.random((4, 2))
_WIDE_X = _rng.random((8, 17))
_TIED_X = np.round(3 * X)
_OFFSETS = _rng.integers(1, 90, ROW_COUNT) + 0.3
_LEVELS = _rng.integers(1, 6, ROW_COUNT) / 10
# Subtraction splits each level into values that differ by rounding noise.
_NOISY_LEVELS = (_OFFSETS + _LEVELS) - _OFFSETS
_NOISY_CONSTANT = (_OFFSETS + 0.1) - _OFFSETS
_FEW_ULPS = np.where(np.arange(ROW_COUNT) % 2, 0.3, 0.1 + 0.2)
_COSTS = [[0, 1, 4], [2, 0, 1], [1, 3, 0]]
PORTABLE = {"engine": "portable"}


def _create_frame(rows):
    return pd.DataFrame(rows, columns=["a", "b"])


def _insert_fill_code(code):
    rows = X.copy()
    rows[:3, :] = code
    return rows


# For each kind of data: X, y, the queries, and the options of `fit`.
DATASETS = {
    "plain": (X, Y, QUERIES, {}),
    "line": (X[:, :1], Y, QUERIES[:, :1], {}),
    "weights": (X, Y, QUERIES, {"sample_weight": WEIGHTS}),
    "targets": (X, np.c_[Y, -Y], QUERIES, {}),
    "batch": (np.stack([X, X**2]), np.stack([Y, -Y]), QUERIES, {}),
    "frame": (_create_frame(X), pd.Series(Y), _create_frame(QUERIES), {}),
    "classes": (X, LABELS, QUERIES, {}),
    "costs": (X, LABELS, QUERIES, {"loss": _COSTS}),
    "absolute": (X, Y, QUERIES, {"loss": "absolute"}),
    "float32": (X.astype("f4"), Y.astype("f4"), QUERIES.astype("f4"), {}),
    "ties": (_TIED_X, Y, np.round(3 * QUERIES), {}),
    "tied classes": (_TIED_X, LABELS, np.round(3 * QUERIES), {}),
    "collinear": (X[:, [0, 1, 0]], Y, QUERIES[:, [0, 1, 0]], {}),
    "wide": (_WIDE_X, Y[:8], _WIDE_X[:3] + 0.1, {}),
    "skewed": (np.exp(14 * X[:, :1]), Y, np.exp(14 * X[:4, :1]), {}),
    "large integers": ((1e3 * X).astype(int) + 2**60, Y, (1e3 * QUERIES).astype(int) + 2**60, {}),
    "sparse": (sparse.csr_array(X * (X > 0.3)), Y, sparse.csr_array(QUERIES), {}),
    "distances": (abs(X[:, :1] - X[:, 0]), Y, abs(QUERIES[:, :1] - X[:, 0]), {}),
    "missing": (np.where(X > 0.9, np.nan, X), Y, QUERIES, {}),
    "degrees": (50 * X, Y, 50 * QUERIES, {}),
    "noisy line": (_NOISY_LEVELS[:, None], Y, QUERIES[:, :1] / 2, {}),
    "noisy constant": (np.c_[X[:, 0], _NOISY_CONSTANT], Y, np.c_[QUERIES[:, 0], [0.1] * 4], {}),
    "few ulps": (np.c_[X[:, 0], _FEW_ULPS], Y, np.c_[QUERIES[:, 0], [0.3] * 4], {}),
    "fill code": (_insert_fill_code(-9999), Y, QUERIES, {}),
    "huge fill code": (_insert_fill_code(1e20), Y, QUERIES, {}),
}

_COMMON = "plain, weights, targets, batch, frame, classes, float32"
_HARD = "noisy constant, few ulps, fill code, huge fill code"
_LINEAR = f"{_COMMON}, collinear, wide, large integers, skewed, noisy line, {_HARD}"

# For each model: its constructor, and the data that it is fitted to.
MODELS = {
    "KNN": (lambda: kx.KNN([1, 3]), f"{_COMMON}, costs, absolute, ties, sparse, large integers"),
    "KNN named": (lambda: kx.KNN(3).named("near"), "plain"),
    "KNN index ties": (lambda: kx.KNN(3, ties="index"), "ties"),
    "KNN shared ties": (lambda: kx.KNN(3, ties="share", weights="distance"), "ties"),
    "KNN random ties": (lambda: kx.KNN(3, ties="random", seed=4), "ties"),
    "KNN random votes": (lambda: kx.KNN(2, vote_ties="random"), "tied classes"),
    "KNN balanced": (lambda: kx.KNN(5, class_weight="balanced"), "classes"),
    "KNN class weights": (lambda: kx.KNN(5, class_weight={"ant": 3.0}), "classes"),
    "KNN kernel": (lambda: kx.KNN(5, weights="gaussian", bandwidth=0.3), "plain"),
    "KNN function weights": (lambda: kx.KNN(5, weights=user_code.compute_weights), "plain"),
    "KNN scale": (lambda: kx.KNN(3, scale=True), f"plain, {_HARD}"),
    "KNN cosine": (lambda: kx.KNN(3, metric="cosine"), "plain, sparse"),
    "KNN minkowski": (lambda: kx.KNN(3, metric="minkowski", p=3, statistic="median"), "plain"),
    "KNN mahalanobis": (lambda: kx.KNN(3, metric="mahalanobis"), "plain"),
    "KNN VI": (lambda: kx.KNN(3, metric="mahalanobis", VI=[[2, 1], [1, 3]]), "plain"),
    "KNN w": (lambda: kx.KNN(3, metric="minkowski", metric_params={"w": [1, 9]}), "frame"),
    "KNN function metric": (lambda: kx.KNN(3, metric=user_code.compute_distance), "plain"),
    "KNN precomputed": (lambda: kx.KNN(3, metric="precomputed"), "distances"),
    "KNN haversine": (lambda: kx.KNN(3, metric="haversine"), "plain, degrees"),
    "KNN nan": (lambda: kx.KNN(3, metric="nan_euclidean"), "missing"),
    "Linear": (lambda: kx.Linear(), _LINEAR),
    "Linear columns": (lambda: kx.Linear(columns=[1, 2], intercept=False), "plain"),
    "Polynomial": (lambda: kx.Polynomial([0, 2]), _LINEAR),
    "Polynomial high": (lambda: kx.Polynomial([3, 8]), "line, skewed"),
    "Ridge": (lambda: kx.Ridge(0.5), _LINEAR),
    "Ridge path": (lambda: kx.Ridge([0, 0.1], degree=2), "plain, wide, collinear, skewed"),
    "Spline": (lambda: kx.Spline([2, 4]), "line, noisy line"),
    "Spline penalty": (lambda: kx.Spline(penalty=[1e-3, 1]), "line, noisy line"),
    "Spline knots": (lambda: kx.Spline(6, penalty=0.01), "line"),
    "ThinPlate": (lambda: kx.ThinPlate([1e-3, 0.1]), f"{_COMMON}, {_HARD}"),
    "Partition": (lambda: kx.Partition([2, 4]), "plain, batch, classes, noisy line, few ulps"),
    "Partition limits": (lambda: kx.Partition(3, limits=(0, 1)), "plain"),
    "NadarayaWatson": (lambda: kx.NadarayaWatson([0.1, 0.4]), "plain, weights, classes, batch"),
    "LocalLinear": (lambda: kx.LocalLinear(0.8, kernel="tricube"), "plain, noisy line, few ulps"),
    "LocalPolynomial": (lambda: kx.LocalPolynomial(0.5, degree=3), "line"),
    "Tuned KNN": (lambda: kx.Tuned(kx.KNN([1, 3, 7])), "plain, batch, classes, frame, sparse"),
    "Tuned balanced": (lambda: kx.Tuned(kx.KNN([1, 5, 9], class_weight="balanced")), "classes"),
    "Tuned 1se": (lambda: kx.Tuned(kx.Polynomial([0, 1, 2]), 4, "1se", seed=2), "plain, batch"),
    "Tuned splitter": (lambda: kx.Tuned(kx.Ridge([0.1, 9]), KFold(3, shuffle=True)), "weights"),
    "Tuned smoother": (lambda: kx.Tuned(kx.NadarayaWatson([0.1, 0.4])), "plain"),
    "Tuned fill code": (lambda: kx.Tuned(kx.ThinPlate([1e-3, 0.1])), "fill code"),
    "Tuned Grid": (lambda: kx.Tuned(_create_tree_grid(), 3), "frame"),
    "Tuned unseeded": (lambda: kx.Tuned(user_code.UnseededRegressor(), 3), "plain"),
    "Tuned user's": (lambda: kx.Tuned(user_code.ShrunkMean((0.5, 1.0)), 3), "plain"),
    "Lasso": (lambda: kx.Lasso([0.01, 0.1], relaxation=0.5), "plain, wide"),
    "ForwardStepwise": (lambda: kx.ForwardStepwise([0, 1]), "plain"),
    "BestSubset": (lambda: kx.BestSubset([1, 2]), "plain"),
    "Preprocessed": (lambda: kx.Preprocessed(kx.KNN(3, feature_weights="learn")), "frame"),
    "Tuned models": (lambda: kx.Tuned([kx.KNN([1, 3]), kx.Ridge(1, scale=True)]), "plain"),
    "Grid": (lambda: _create_tree_grid(), "plain, frame, classes, batch"),
    "Grid classifier": (
        lambda: kx.Grid(DecisionTreeClassifier(), max_depth=[1, 2], min_samples_leaf=[3]),
        "costs",
    ),
    "user's": (lambda: user_code.ShrunkMean((0.5, 1.0)), "plain, batch, classes"),
    "user's named": (lambda: user_code.ShrunkMean().named("mean"), "plain"),
    "user's blend": (lambda: user_code.RandomBlend(), "plain"),
    "user's subclass": (lambda: user_code.ShiftedKNN(3, shift=10.0), "plain"),
}

LEAST_SQUARES = {
    "": ({}, _LINEAR.replace("weights, ", "").replace("classes, ", "")),
    "no intercept": ({"intercept": False}, "plain, few ulps"),
    "weights": ({"weights": WEIGHTS}, "plain, targets"),
    "degree 0": ({"degree": 0}, "plain"),
    "degree 2": ({"degree": 2}, "frame, wide, collinear, batch"),
    "degree 7": ({"degree": 7}, "line, skewed"),
    "HC0": ({"cov": "HC0"}, "targets"),
    "HC1": ({"cov": "HC1", "weights": WEIGHTS}, "plain"),
    "HC2": ({"cov": "HC2", "degree": 2}, "batch"),
    "HC3": ({"cov": "HC3"}, "plain, collinear"),
}

INDEXES = {
    "": ({}, "plain, batch, frame, float32, sparse, large integers"),
    "limits": ({"threads": 1, "memory_mb": 8}, "ties"),
    "cosine": ({"metric": "cosine"}, "plain, sparse"),
    "minkowski": ({"metric": "minkowski", "p": 1.5}, "plain"),
    "mahalanobis": ({"metric": "mahalanobis"}, "plain"),
    "seuclidean": ({"metric": "seuclidean", "metric_params": {"V": [1, 4]}}, "plain"),
    "hamming": ({"metric": "hamming"}, "ties"),
    "canberra": ({"metric": "canberra"}, "plain"),
    "function": ({"metric": user_code.compute_distance}, "plain"),
    "haversine": ({"metric": "haversine"}, "degrees"),
    "nan": ({"metric": "nan_euclidean"}, "missing"),
    "precomputed": ({"metric": "precomputed"}, "distances"),
}

ESTIMATORS = [
    ("NearestNeighbors", {"n_neighbors": 3, "radius": 0.3}, "plain, sparse, frame"),
    ("KNeighborsRegressor", {}, "plain, weights, targets, frame, float32, sparse, large integers"),
    ("KNeighborsRegressor", {"scale": True}, "plain, few ulps, noisy constant"),
    ("KNeighborsClassifier", {}, "classes, tied classes"),
    ("KNeighborsClassifier", {"class_weight": "balanced"}, "classes"),
    ("KNeighborsRegressorCV", {"n_neighbors": [1, 3]}, "plain"),
    ("KNeighborsClassifierCV", {"n_neighbors": [1, 3], "cv": 3}, "classes"),
    ("RadiusNeighborsRegressor", {"radius": 0.5}, "targets, float32"),
    ("RadiusNeighborsClassifier", {"radius": 0.1, "outlier_label": "ant"}, "classes"),
    ("KNeighborsTransformer", {"n_neighbors": 2}, "plain"),
    ("RadiusNeighborsTransformer", {"radius": 0.3}, "plain"),
    ("LocalOutlierFactor", {"n_neighbors": 5, "novelty": True}, "plain, ties"),
    ("LinearRegression", {}, "plain, weights, targets, frame, float32, sparse, collinear, wide"),
    ("LinearRegression", {"fit_intercept": False}, "plain"),
    ("LinearRegression", {"positive": True}, "plain"),
]

PROBLEMS = {
    "cosine_cubic": lambda: kx.problems.cosine_cubic(),
    "bump": lambda: kx.problems.bump(2),
    "cubic": lambda: kx.problems.cubic(),
    "linear": lambda: kx.problems.linear(),
    "step": lambda: kx.problems.step(),
    "friedman1": lambda: kx.problems.friedman1(5),
    "mixture": lambda: kx.problems.mixture(1),
    "balanced mixture": lambda: kx.problems.mixture(balanced=True),
    "borrowed": lambda: kx.Problem(
        features=kx.Ball(2, 2), probabilities=kx.problems.mixture().probabilities
    ),
    "truth": lambda: kx.Problem(kx.problems.bump().truth, kx.Normal()),
    "design": lambda: kx.Problem(user_code.compute_truth, X, 0.5, name="design"),
    "samplers": lambda: kx.Problem(
        user_code.compute_truth, user_code.sample_features, noise=user_code.sample_noise
    ),
    "Uniform": lambda: kx.Uniform([0, 1], [2, 3]),
    "Normal": lambda: kx.Normal(1, cov=[[2, 1], [1, 2]]),
    "Ball": lambda: kx.Ball(2, 3),
    "GaussianMixture": lambda: kx.GaussianMixture([[0, 0], [3, 3], [1, 0]], 0.5, [1, 2, 4]),
}


def _create_tree_grid():
    return kx.Grid(DecisionTreeRegressor(), max_depth=[1, 3])


def _simulate(problem, models=None, **options):
    models = models or [kx.KNN([1, 3], ties="index"), kx.Polynomial(1)]
    return kx.simulate(problem, models, 12, **({"at": QUERIES[:, :1]} | options))


def _cross_validate(y=Y, models=None, replicates=None, **options):
    return kx.cross_validate(X, y, models or kx.KNN([1, 3], ties="index"), **options)


def _resample(y=Y, **options):
    return kx.resample(X, y, kx.KNN([1, 3], ties="index"), **options)


def _sweep(**options):
    models = kx.KNN(2, ties="index")
    return kx.sweep(kx.problems.cubic, models, [8, 12], p=[1], at=4, **options)


_CURVE = kx.problems.cosine_cubic()
STUDIES = {
    "simulate": partial(_simulate, _CURVE),
    "simulate default points": partial(_simulate, _CURVE, at=None),
    "simulate tails": partial(
        _simulate, kx.Problem(user_code.compute_truth, kx.Normal(), 0.5), at=None
    ),
    "simulate absolute": partial(_simulate, _CURVE, loss="absolute"),
    "simulate classes": partial(_simulate, kx.problems.mixture(), at=QUERIES),
    "simulate design": partial(_simulate, kx.Problem(user_code.compute_truth, X[:12, :1], 0.5)),
    "simulate measures": lambda **options: _simulate(
        _CURVE, kx.Tuned(kx.KNN([1, 3]), "loo"), measures=["train_error", "chosen"], **options
    ),
    "simulate coefficients": lambda **options: _simulate(
        _CURVE, [kx.Linear(cov="HC3"), kx.Lasso(0.1)], at=None, measures=["coef"], **options
    ),
    "simulate estimator": partial(_simulate, _CURVE, DecisionTreeRegressor(max_depth=2)),
    "simulate user's": partial(_simulate, _CURVE, user_code.ShrunkMean((0.5, 1.0))),
    "cross_validate": partial(_cross_validate, cv="loo", keep_predictions=True),
    "cross_validate folds": partial(_cross_validate, cv=3, sample_weight=WEIGHTS),
    "cross_validate test": partial(_cross_validate, test=(QUERIES, Y[:4])),
    "cross_validate scores": partial(_cross_validate, LABELS, cv=3, scores=["accuracy"]),
    "cross_validate estimator": partial(
        _cross_validate, LABELS, DecisionTreeClassifier(max_depth=2), cv=3
    ),
    "resample": _resample,
    "resample bootstrap": partial(_resample, LABELS, scheme="bootstrap", test=(X[:4], LABELS[:4])),
    "resample curve": partial(_resample, n=[4, 8]),
    "sweep": _sweep,
    "sweep factors": partial(_sweep, factors={"noise_sd": [0.1, 1.0]}),
}


def run_study(name, replicates=8, **options):
    return STUDIES[name](replicates=replicates, progress=False, **PORTABLE, **options)


def _fit_model(create_model, dataset, engine="portable"):
    rows, y, _, options = DATASETS[dataset]
    return create_model().fit(rows, y, engine=engine, **options)


def _fit_estimator(class_name, parameters, dataset):
    rows, y, _, options = DATASETS[dataset]
    return getattr(estimators, class_name)(**parameters, **PORTABLE).fit(rows, y, **options)


def _fit_pipeline():
    regressor = estimators.KNeighborsRegressor(**PORTABLE)
    return make_pipeline(StandardScaler(), regressor).fit(X, Y)


def _annotate(stored):
    stored.note = "a user's attribute"
    return stored


def list_cases(kernel_engine="portable"):
    """Yield each case's name, a function that creates its object, and its queries."""
    for name, (create_model, datasets) in MODELS.items():
        yield f"model/{name}", create_model, None
        for dataset in datasets.split(", "):
            create_fit = partial(_fit_model, create_model, dataset)
            yield f"fit/{name}/{dataset}", create_fit, DATASETS[dataset][2]
    for name, (options, datasets) in LEAST_SQUARES.items():
        for dataset in datasets.split(", "):
            rows, y, queries, _ = DATASETS[dataset]
            create_fit = partial(kx.lstsq, rows, y, **options, **PORTABLE)
            yield f"lstsq/{name}/{dataset}", create_fit, queries
    for name, (options, datasets) in INDEXES.items():
        for dataset in datasets.split(", "):
            rows, _, queries, _ = DATASETS[dataset]
            yield f"index/{name}/{dataset}", partial(kx.Index, rows, **options, **PORTABLE), queries
    for class_name, parameters, datasets in ESTIMATORS:
        name = " ".join([class_name, *parameters])
        yield f"unfitted/{name}", partial(_create_estimator, class_name, parameters), None
        for dataset in datasets.split(", "):
            create_fit = partial(_fit_estimator, class_name, parameters, dataset)
            yield f"estimator/{name}/{dataset}", create_fit, DATASETS[dataset][2]
    for name, create_problem in PROBLEMS.items():
        yield f"problem/{name}", create_problem, None
    for name in STUDIES:
        yield f"result/{name}", partial(run_study, name), None
    yield from _list_other_cases(kernel_engine)


def _create_estimator(class_name, parameters):
    return getattr(estimators, class_name)(**parameters)


def _list_other_cases(kernel_engine):
    # These fits hold what compiled kernels computed.
    for name, dataset in [("Spline penalty", "line"), ("Polynomial", "plain")]:
        create_fit = partial(_fit_model, MODELS[name][0], dataset, engine=kernel_engine)
        yield f"fit/{name}/kernel", create_fit, DATASETS[dataset][2]
    yield "fit/annotated", lambda: _annotate(kx.Linear().fit(X, Y, **PORTABLE)), QUERIES
    yield "lstsq/annotated", lambda: _annotate(kx.lstsq(X, Y, **PORTABLE)), QUERIES
    yield "estimator/pipeline", _fit_pipeline, QUERIES
    yield "estimator/subclass", lambda: user_code.OffsetRegressor(**PORTABLE).fit(X, Y), QUERIES
    yield "record/best", lambda: run_study("cross_validate").best, None
    yield "record/best_1se", lambda: run_study("simulate").best_1se, None
    yield "record/difference", lambda: run_study("simulate").difference(0, 1), None
    yield "record/interval", lambda: kx.lstsq(X, Y).predict(QUERIES, "prediction"), None
    yield "record/summary", lambda: kx.lstsq(X, Y).summary(), None


_LSTSQ_ATTRIBUTES = (
    "coef intercept stderr intercept_stderr sigma r2 rank df_residual leverage fitted residuals "
    "studentized_internal studentized_external cooks_distance f_statistic f_pvalue df_model "
    "log_likelihood aic bic cov terms note"
)
_ATTRIBUTES = {
    "model": "label signature values",
    "fit": "classes chosen cv_error note",
    "lstsq": _LSTSQ_ATTRIBUTES,
    "estimator": (
        "classes_ coef_ intercept_ rank_ singular_ n_neighbors_ n_features_in_ feature_names_in_ "
        "n_samples_fit_ effective_metric_"
    ),
    "problem": "name",
    "result": "n replicates engine points predictions factors",
    "record": "model value row error error_se estimate se fit lower upper stderr",
}
# Each takes the object and its queries.
_CALLS = {
    "predict": lambda stored, queries: stored.predict(queries),
    "predict_proba": lambda stored, queries: stored.predict_proba(queries),
    "effective_parameters": lambda stored, _: stored.effective_parameters(),
    "interval": lambda stored, queries: stored.predict(queries, "prediction"),
    "table": lambda stored, _: dict(stored.table().items()),
    "query": lambda stored, queries: stored.query(queries, 3),
    "within": lambda stored, queries: stored.within(queries, 0.4),
    "kneighbors": lambda stored, queries: stored.kneighbors(queries),
    "radius_graph": lambda stored, queries: stored.radius_neighbors_graph(queries).toarray(),
    "transform": lambda stored, queries: stored.transform(queries).toarray(),
    "parameters": lambda stored, _: {k: repr(v) for k, v in stored.get_params(False).items()},
    "options": lambda stored, _: repr(dataclasses.replace(stored) == stored),
    "sample": lambda stored, _: stored.sample(ROW_COUNT, seed=1),
    "best": lambda stored, _: (stored.best.row, stored.best_1se.row),
    "difference": lambda stored, _: stored.difference(0, 1).se,
    "cv table": lambda stored, _: dict(stored.result_.table().items()),
    "text": lambda stored, _: stored.upper(),
}
_CALL_NAMES = {
    "model": ["options"],
    "fit": ["predict", "predict_proba", "effective_parameters"],
    "lstsq": ["predict", "interval", "table"],
    "index": ["query", "within"],
    "unfitted": ["parameters"],
    "estimator": [
        "predict",
        "predict_proba",
        "kneighbors",
        "radius_graph",
        "transform",
        "cv table",
    ],
    "problem": ["sample"],
    "result": ["table", "best", "difference"],
    "record": ["text"],
}


def compute_answer(stored, queries, question):
    """Return a call's result or an attribute, as arrays in dicts and lists."""
    with warnings.catch_warnings(action="ignore"):
        if question in _CALLS:
            return convert_to_arrays(_CALLS[question](stored, queries))
        return convert_to_arrays(getattr(stored, question))


def convert_to_arrays(answer):
    if isinstance(answer, dict):
        return {key: convert_to_arrays(value) for key, value in answer.items()}
    if isinstance(answer, tuple | list):
        return [convert_to_arrays(item) for item in answer]
    if callable(answer):
        raise TypeError("A method is no answer.")
    array = np.asarray(answer)
    return array.astype(str) if array.dtype == object else array


def compute_answers(name, stored, queries):
    """Return every answer that this release gives for the case `name`."""
    group = name.partition("/")[0]
    answers = {}
    for question in _CALL_NAMES[group] + _ATTRIBUTES.get(group, "").split():
        try:
            answers[question] = compute_answer(stored, queries, question)
        except (AttributeError, NotImplementedError, TypeError, ValueError):
            continue
    return answers


def write_corpus(path, kernel_engine="tuned"):
    corpus = {}
    for name, create_object, queries in list_cases(kernel_engine):
        try:
            with warnings.catch_warnings(action="ignore"):
                stored = create_object()
            fresh = pickle.dumps(stored)
        except (AttributeError, TypeError, ValueError) as error:
            print(f"Left out {name}: {error}"[:150])
            continue
        answers = compute_answers(name, stored, queries)
        used = pickle.dumps(stored)  # Answering may have filled caches.
        pickles = [fresh] if used == fresh else [fresh, used]
        corpus[name] = {"pickles": pickles, "queries": _store_queries(queries), "answers": answers}
    write_archive(path, corpus)


def write_checkpoints(path):
    """Store each study's checkpoint files, and its table once it has been resumed."""
    checkpoints = {}
    for name in STUDIES:
        with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
            checkpoint = Path(directory, CHECKPOINT_NAME)
            try:
                run_study(name, checkpoint=checkpoint)
            except (AttributeError, TypeError, ValueError) as error:
                print(f"Left out the checkpoint of {name}: {error}"[:150])
                continue
            files = {
                str(file.relative_to(directory)): file.read_bytes()
                for file in Path(directory).rglob("*")
                if file.is_file() and file.suffix != ".lock"
            }
            resumed = run_study(name, RESUMED_REPLICATES, checkpoint=checkpoint)
        checkpoints[name] = {"files": files, "table": compute_answer(resumed, None, "table")}
    write_archive(path, checkpoints)


def write_archive(path, contents):
    with Path(path).open("xb") as file:  # A stored archive is never written again.
        file.write(lzma.compress(pickle.dumps(contents)))


def read_archive(path):
    return pickle.loads(lzma.decompress(path.read_bytes()))


def _store_queries(queries):
    """Return arrays alone, so that a corpus does not depend on the pickles of pandas or SciPy."""
    if isinstance(queries, pd.DataFrame):
        return "frame", queries.to_numpy()
    return ("sparse", queries.toarray()) if sparse.issparse(queries) else ("array", queries)


def read_corpus(path):
    corpus = read_archive(path)
    converters = {"frame": _create_frame, "sparse": sparse.csr_array, "array": lambda rows: rows}
    for case in corpus.values():
        form, rows = case["queries"]
        case["queries"] = converters[form](rows)
    return corpus


if __name__ == "__main__":
    writers = {"corpus": write_corpus, "checkpoints": write_checkpoints}
    writers[Path(sys.argv[1]).name.partition("-")[0]](*sys.argv[1:])
