"""The studies behind tests/data/v2/held_out, which use only arguments of that release."""

import numpy as np
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

import knn_xp as kx

CURVE, MIXTURE = kx.problems.cosine_cubic(), kx.problems.mixture()
X, CLASSES = MIXTURE.sample(24)
RARE_CLASSES = np.where(X[:, 0] > np.quantile(X[:, 0], 0.8), CLASSES, 0) | (np.arange(24) < 2)
BALANCED_KNN = kx.KNN([1, 3, 5, 9], class_weight="balanced")
DISTANCE_GRID = kx.Grid(KNeighborsRegressor(weights="distance"), n_neighbors=[2, 4, 8])

VALIDATIONS = {
    "ranks": {"y": CLASSES, "models": KNeighborsClassifier(5), "scores": "roc_auc"},
    "groups": {"y": X[:, 0] ** 2, "models": kx.KNN([1, 3]), "groups": np.arange(24) // 2},
    "class_weight": {
        "y": RARE_CLASSES,
        "models": [BALANCED_KNN, kx.Tuned(BALANCED_KNN)],
        "loss": "zero_one",
    },
}


def run_validation(name, **options):
    return kx.cross_validate(X, **VALIDATIONS[name], **options)


def run_simulation(replicates, **options):
    models = [kx.Tuned(DISTANCE_GRID, rule="1se"), kx.Tuned(kx.KNN([1, 2, 4, 8]), rule="1se")]
    return kx.simulate(CURVE, models, 12, replicates, at=5, **options)


def run_resampling(replicates, **options):
    model = kx.Tuned(BALANCED_KNN)
    return kx.resample(*MIXTURE.sample(60), model, replicates, loss="zero_one", **options)
