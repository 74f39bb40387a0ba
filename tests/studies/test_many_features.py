"""A simulation with thousands of features stays within `memory_mb`."""

import shutil
import tracemalloc

import numpy as np
import pytest

import knn_xp as kx
from tests.oracles import DATA
from tests.studies.helpers import assert_same

MB = 2**20


def get_first_feature(X):
    return X[:, 0]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("features", "memory_mb", "options"),
    [
        (kx.Normal(p=8000), 64, {}),
        (kx.Uniform(p=8000), 64, {"threads": 8}),
        (kx.Ball(p=3000), 32, {"engine": "portable"}),
        (kx.GaussianMixture(np.eye(3, 3000)), 32, {"loss": "absolute"}),
        (lambda rng, n: rng.random((n, 3000)), 32, {}),
        (kx.Normal(p=500), 16, {"replicates": 100}),
    ],
    ids=["normal", "uniform", "ball", "mixture", "sampler", "replicates"],
)
def test_peak_memory_is_within_the_budget(features, memory_mb, options):
    problem = kx.Problem(get_first_feature, features, noise_sd=1)
    tracemalloc.start()
    try:
        kx.simulate(problem, kx.KNN(3), 50, memory_mb=memory_mb, **{"replicates": 10} | options)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes <= memory_mb * MB


@pytest.mark.default_cases(2)
@pytest.mark.parametrize(
    "features", [kx.Normal(p=40), kx.Ball(p=40), kx.GaussianMixture(np.eye(3, 40))]
)
def test_tiles_of_points_do_not_change_the_study(be, features):
    study = (kx.Problem(get_first_feature, features, noise_sd=1), kx.KNN(3), 10, 6)
    assert_same(kx.simulate(*study, memory_mb=0.25, **be.study), kx.simulate(*study))


def test_a_stored_checkpoint_with_a_longer_probe_resumes(tmp_path):
    path = shutil.copy(DATA / "v2" / "many_features_checkpoint.npz", tmp_path)
    problem = kx.Problem(get_first_feature, kx.Normal(p=260), noise_sd=1)
    with pytest.raises(ValueError, match="another study"):
        kx.simulate(kx.Problem(get_first_feature, problem.law, 2), kx.KNN(3), 4, checkpoint=path)
    resumed = kx.simulate(problem, kx.KNN(3), 4, 8, checkpoint=path)
    assert_same(resumed, kx.simulate(problem, kx.KNN(3), 4, 8))
