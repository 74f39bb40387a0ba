"""`Preprocessed` on tables of mixed types, against scikit-learn's ColumnTransformer pipeline."""

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import knn_xp as kx
from bench.harness import Row

NUMBER_COLUMNS = [f"number_{index}" for index in range(8)]
CATEGORY_COUNTS = {"region": 12, "plan": 4, "channel": 3}
QUERY_COUNT = 1000
TARGET_RATIO = 2


def rows(options):
    for n in (1000, 500_000):
        yield compare_predictions(n, kx.KNN(10), KNeighborsRegressor(10), options.threads)
        yield compare_predictions(n, kx.Ridge(1), Ridge(1), options.threads)
    ks = list(range(1, 31, 3))
    alphas = [0.1, 10, 1000]
    for n in (1000, 5000):
        yield compare_tuning(n, kx.KNN(ks), KNeighborsRegressor(), "n_neighbors", options.threads)
    for n in (1000, 500_000):
        yield compare_tuning(n, kx.Ridge(alphas), Ridge(), "alpha", options.threads)


def make_table(n, seed=0):
    """Return numbers of unlike scales, of which half lack 5% of their values, text and a flag."""
    rng = np.random.default_rng(seed)
    numbers = rng.normal(size=(n, len(NUMBER_COLUMNS)))
    y = numbers[:, 0] + np.sin(2 * numbers[:, 1]) + rng.normal(size=n)
    numbers[:, ::2][rng.random((n, len(NUMBER_COLUMNS) // 2)) < 0.05] = np.nan
    table = pd.DataFrame(numbers * 3.0 ** np.arange(len(NUMBER_COLUMNS)), columns=NUMBER_COLUMNS)
    for name, count in CATEGORY_COUNTS.items():
        codes = rng.integers(count, size=n)
        table[name] = pd.array([f"{name} {code}" for code in range(count)], dtype="str")[codes]
        y += codes % 2
    table["is_member"] = rng.random(n) < 0.3
    return table, y


def make_peer(estimator):
    """Return the pipeline that gives the same predictions."""
    transformer = make_column_transformer(
        (make_pipeline(SimpleImputer(strategy="median"), StandardScaler()), NUMBER_COLUMNS),
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), list(CATEGORY_COUNTS)),
        remainder="passthrough",
    )
    return Pipeline([("transformer", transformer), ("model", estimator)])


def compare_predictions(n, model, estimator, threads):
    table, y = make_table(n)
    queries, _ = make_table(QUERY_COUNT, seed=1)

    def run_ours():
        return kx.Preprocessed(model).fit(table, y, threads=threads).predict(queries)[0]

    def run_pipeline():
        return make_peer(estimator).fit(table, y).predict(queries)

    name = f"{model.label}: fit and {QUERY_COUNT} predictions, n={n}"
    return Row(name, run_ours, {"Pipeline": run_pipeline}, np.allclose, TARGET_RATIO)


def compare_tuning(n, model, estimator, parameter, threads):
    table, y = make_table(n)
    cv = KFold(3 if n > 100_000 else 5, shuffle=True, random_state=0)

    def run_ours():
        return kx.Tuned(kx.Preprocessed(model), cv=cv).fit(table, y, threads=threads).cv_error

    def run_search():
        grid = {f"model__{parameter}": model.values}
        search = GridSearchCV(
            make_peer(estimator), grid, cv=cv, scoring="neg_mean_squared_error", n_jobs=threads
        )
        return -search.fit(table, y).best_score_

    name = f"{model.label}: {len(model.values)} settings by {cv.n_splits} folds, n={n}"
    return Row(name, run_ours, {"GridSearchCV": run_search}, np.allclose, TARGET_RATIO)
