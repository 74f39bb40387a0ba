"""Fits that users save, and the answers that their files must keep giving.

Each release writes its own archive once:

    python -m tests.migrations.saved_fits tests/data/v3/fits-0.6.xz

It maps each case's name to the bytes of its file and to its answers. Stored answers belong to the
queries here, so a case may be added but never changed.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.model_selection import KFold

import knn_xp as kx
from knn_xp.estimators import KNNImputer
from tests.migrations import corpus

METADATA = {"target": "price", "options": {"separator": ";", "skipped_rows": (0, 3)}}


def _create_table(row_numbers):
    """Return a frame of every kind of column, by a formula that no release can change."""
    i = np.asarray(row_numbers)
    return pd.DataFrame(
        {
            "area": np.where(i % 7 == 3, np.nan, i * 37 % 101 / 10),
            "rooms": i * 5 % 11,
            "noise": i * 53 % 97 / 97,
            "garden": i % 3 == 0,
            "town": np.array(["Ayr", "Bath", None, "Åre"], object)[i % 4],
            "band": pd.Categorical(i % 5 // 2),
            "built": pd.to_datetime(i * 41 % 89 * 100, unit="D"),
        }
    )


_TABLE = _create_table(range(60))
_NEW_TABLE = _create_table(range(60, 66)).assign(town=["Ayr", "York", None, "Åre", "Bath", "Ayr"])
_PRICES = _TABLE["area"].fillna(5) + 3 * (_TABLE["town"] == "Bath") + np.arange(60) * 29 % 13 / 13
_GRADES = pd.cut(_PRICES, [-1, 4, 8, 20], labels=["low", "middle", "high"])
_NUMBERS = ["area", "rooms", "noise"]
_X = _TABLE[_NUMBERS].fillna(5).to_numpy()
_Y = _PRICES.to_numpy()
_QUERIES = _NEW_TABLE[_NUMBERS].fillna(5).to_numpy()

# For each kind of data: X, y, the queries, and the options of `fit`.
DATASETS = {
    "plain": (_X, _Y, _QUERIES, {}),
    "line": (_X[:, :1], _Y, _QUERIES[:, :1], {}),
    "weights": (_X, _Y, _QUERIES, {"sample_weight": 1 + np.arange(60) % 3}),
    "groups": (_X, _Y, _QUERIES, {"groups": np.arange(60) % 6}),
    "targets": (_X, np.c_[_Y, -_Y], _QUERIES, {}),
    "batch": (np.stack([_X, _X**2]), np.stack([_Y, -_Y]), _QUERIES, {}),
    "float32": (_X.astype("f4"), _Y.astype("f4"), _QUERIES.astype("f4"), {}),
    "sparse": (sparse.csr_array(_X * (_X > 2)), _Y, sparse.csr_array(_QUERIES), {}),
    "large integers": ((10 * _X).astype(int) + 2**60, _Y, (10 * _QUERIES).astype(int) + 2**60, {}),
    "classes": (_X, _GRADES, _QUERIES, {}),
    "costs": (_X, _GRADES, _QUERIES, {"loss": [[0, 1, 4], [2, 0, 1], [1, 3, 0]]}),
    "incomplete": (_TABLE[_NUMBERS], _PRICES, _NEW_TABLE[_NUMBERS], {}),
    "table": (_TABLE, _PRICES, _NEW_TABLE, {}),
    "table classes": (_TABLE, _GRADES, _NEW_TABLE, {}),
}

_LEARNED = kx.KNN([3, 7], feature_weights="learn")
_CANDIDATES = [kx.Preprocessed(_LEARNED), kx.Preprocessed(kx.Ridge([0.1, 10]))]

# For each model: the model, and the data that it is fitted to.
MODELS = {
    "KNN": (kx.KNN([1, 5]), "plain, weights, targets, float32, sparse, large integers, costs"),
    "KNN options": (kx.KNN(4, weights="distance", scale=True, metric="manhattan"), "classes"),
    "KNN learned": (_LEARNED, "plain, classes"),
    "Linear": (kx.Linear(), "plain, weights, batch, classes"),
    "Polynomial": (kx.Polynomial([1, 2]), "plain"),
    "Ridge": (kx.Ridge([0.1, 10]), "targets"),
    "Lasso": (kx.Lasso([0.01, 0.3], relaxation=[0, 1]), "plain"),
    "ForwardStepwise": (kx.ForwardStepwise([1, 2]), "plain"),
    "BestSubset": (kx.BestSubset([1, 2]), "plain"),
    "Spline": (kx.Spline(penalty=[0.01, 1]), "line"),
    "ThinPlate": (kx.ThinPlate(0.1), "line"),
    "Partition": (kx.Partition(2), "plain"),
    "NadarayaWatson": (kx.NadarayaWatson(2.0), "plain"),
    "LocalLinear": (kx.LocalLinear(2.0), "line"),
    "LocalPolynomial": (kx.LocalPolynomial(3.0, degree=2), "line"),
    "Tuned": (kx.Tuned(kx.KNN([1, 3, 9])), "plain, groups, sparse, classes"),
    "Tuned splitter": (kx.Tuned(kx.Lasso([0.01, 0.3]), KFold(3), "1se"), "plain"),
    "Tuned score": (kx.Tuned([kx.KNN([3, 9]), kx.Linear()], 3, score="f1_macro"), "classes"),
    "Preprocessed": (kx.Preprocessed(kx.KNN([1, 5])), "plain, table, table classes"),
    "Preprocessed linear": (kx.Preprocessed(kx.Ridge(1.0)), "table"),
    "Preprocessed learned": (kx.Preprocessed(_LEARNED), "table"),
    "Preprocessed imputer": (kx.Preprocessed(kx.KNN(3), KNNImputer()), "incomplete"),
    "Tuned tables": (kx.Tuned(_CANDIDATES, 3), "table, table classes"),
}
# These are saved after `calibrate`, so their intervals and sets are part of the file.
CALIBRATED_CASES = {
    "KNN/targets",
    "Linear/batch",
    "Linear/classes",
    "Tuned/plain",
    "Tuned/sparse",
    "Tuned/classes",
    "Preprocessed/table",
    "Preprocessed/table classes",
}
CASE_NAMES = [
    f"{name}/{dataset}"
    for name, (_, datasets) in MODELS.items()
    for dataset in datasets.split(", ")
]

_ATTRIBUTES = ("classes", "chosen", "chosen_model", "cv_error", "coef", "intercept", "coef_names")


def create_fit(case_name):
    model_name, dataset = case_name.split("/")
    X, y, _, options = DATASETS[dataset]
    fit = MODELS[model_name][0].fit(X, y, **options, **corpus.PORTABLE)
    return fit.calibrate() if case_name in CALIBRATED_CASES else fit


def compute_answers(case_name, fit):
    queries = DATASETS[case_name.split("/")[1]][2]
    answers = {"label": fit.model.label, "predict": fit.predict(queries)}
    if fit.classes is not None:
        answers["predict_proba"] = fit.predict_proba(queries)
    if case_name in CALIBRATED_CASES:
        predict = fit.predict_interval if fit.classes is None else fit.predict_set
        answers["conformal"] = predict(queries, level=0.8)
    if fit.feature_weights is not None:
        answers["feature_weights"] = [list(fit.feature_weights.index), fit.feature_weights]
    if fit.preprocessing is not None:
        answers["categories"] = [summary.categories for summary in fit.preprocessing]
    answers |= {name: getattr(fit, name) for name in _ATTRIBUTES if hasattr(fit, name)}
    return corpus.convert_to_arrays(answers)


def write_fits(archive_path):
    cases = {}
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.npz")
        for name in CASE_NAMES:
            fit = create_fit(name)
            fit.save(path, metadata=METADATA)
            cases[name] = {"file": path.read_bytes(), "answers": compute_answers(name, fit)}
    corpus.write_archive(archive_path, cases)


if __name__ == "__main__":
    write_fits(sys.argv[1])
