"""Each public way to train on `X`, as a function of the data and the metric's options."""

import numpy as np

import knn_xp as kx
from knn_xp import estimators


def get_errors(result):
    return result.table().error.to_numpy()


def convert_options(options):
    """The options of `neighbors` as an estimator takes them."""
    options = dict(options)
    if "VI" in options:
        options["metric_params"] = {"VI": options.pop("VI")}
    return options


def search_radius(X, y, **options):
    return kx.within(X, radius=np.inf, **options)[0]


def search_index(X, y, **options):
    return kx.Index(X, **options).query(X, 3)[0]


def predict_tuned(X, y, **options):
    return kx.Tuned(kx.KNN([2, 5], **options)).fit(X, y).predict(X)


def simulate_fixed_design(X, y, **options):
    problem = kx.Problem(lambda rows: rows[..., 0], features=X, noise_sd=1.0)
    return kx.simulate(problem, kx.KNN(3, **options), replicates=8).table().mse.to_numpy()


def create_estimator_call(name, **settings):
    def call_estimator(X, y, **options):
        estimator = getattr(estimators, name)(**settings, **convert_options(options))
        estimator.fit(X, y > 0 if "Classifier" in name else y)
        if hasattr(estimator, "predict"):
            return getattr(estimator, "predict_proba", estimator.predict)(X)
        return estimator.kneighbors(X)[0]

    return call_estimator


def build_graph(X, y, **options):
    return estimators.kneighbors_graph(X, 3, mode="distance", **convert_options(options)).toarray()


NEIGHBOR_CALLS = {
    "neighbors": lambda X, y, **options: kx.neighbors(X, k=3, **options)[0],
    "within": search_radius,
    "Index": search_index,
    "KNN": lambda X, y, **options: kx.KNN(3, **options).predict(X, y, X),
    "Tuned": predict_tuned,
    "cross_validate": lambda X, y, **options: get_errors(
        kx.cross_validate(X, y, kx.KNN(3, **options))
    ),
    "cross_validate Tuned": lambda X, y, **options: get_errors(
        kx.cross_validate(X, y, kx.Tuned(kx.KNN([2, 5], **options)), test=(X, y))
    ),
    "resample": lambda X, y, **options: get_errors(kx.resample(X, y, kx.KNN(3, **options), 4)),
    "kneighbors_graph": build_graph,
    "NearestNeighbors": create_estimator_call("NearestNeighbors"),
    "KNeighborsRegressor": create_estimator_call("KNeighborsRegressor"),
    "KNeighborsClassifier": create_estimator_call("KNeighborsClassifier"),
    "KNeighborsRegressorCV": create_estimator_call("KNeighborsRegressorCV"),
    "RadiusNeighborsRegressor": create_estimator_call("RadiusNeighborsRegressor", radius=1.5),
}
LINEAR_CALLS = {
    "lstsq": lambda X, y: kx.lstsq(X, y).coef,
    "Polynomial": lambda X, y: kx.Polynomial(2).predict(X, y, X),
    "NadarayaWatson": lambda X, y: kx.NadarayaWatson(1).predict(X, y, X),
    "cross_validate Linear": lambda X, y: get_errors(kx.cross_validate(X, y, kx.Linear())),
    "LinearRegression": create_estimator_call("LinearRegression"),
    "LinearRegression positive": create_estimator_call("LinearRegression", positive=True),
}
ALL_CALLS = NEIGHBOR_CALLS | LINEAR_CALLS | {"simulate": simulate_fixed_design}
