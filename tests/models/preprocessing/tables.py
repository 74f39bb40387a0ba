"""A table of mixed types, and scikit-learn's equivalent of the default preprocessing."""

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler


def make_table(n=48, seed=0):
    """Rows 0 and 1 each have a town of their own, which a fold's training rows will lack."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "area": rng.normal(100, 30, n),
            "town": rng.choice(["Bath", "Hull", "York"], n),
            "age": rng.exponential(0.01, n),
            "has_garden": np.arange(n) % 3 == 0,
        }
    )
    y = table.area / 30 + (table.town == "York") - table.has_garden + rng.normal(0, 0.5, n)
    table.loc[:1, "town"] = [f"Ely {seed}", f"Rye {seed}"]
    table.loc[3::7, "area"] = np.nan
    table.loc[4::9, "town"] = None
    return table, y.to_numpy()


def make_number_transformer():
    return make_pipeline(SimpleImputer(strategy="median"), StandardScaler())


def make_transformer():
    """Its columns are in the table's order, as those of the default are."""
    return make_column_transformer(
        (make_number_transformer(), ["area"]),
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), ["town"]),
        (make_number_transformer(), ["age"]),
        ("passthrough", ["has_garden"]),
    )


def predict_by_pipeline(estimator, table, y, queries, transformer=None):
    transformer = make_transformer() if transformer is None else transformer
    return clone(make_pipeline(transformer, estimator)).fit(table, y).predict(queries)


def predict_held_out(estimator, table, y, splits, transformer=None):
    """Predict each held-out row by a pipeline that is fitted to its split's training rows."""
    predictions = np.empty(len(y))
    for train, test in splits:
        predictions[test] = predict_by_pipeline(
            estimator, table.iloc[train], y[train], table.iloc[test], transformer
        )
    return predictions
