"""One small public call for each CUDA kernel and library routine, compared with portable NumPy.

These run first on a card, and are small enough for `compute-sanitizer`.
"""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

import knn_xp as kx
from knn_xp.backend import to_host
from knn_xp.kernels.cuda import launch
from knn_xp.search.algorithms import force_algorithm

KS = [1, 2, 7]


def simulate(model, p, xp, engine, n=30, problem=kx.problems.cubic):
    study = kx.simulate(problem(p), model, n, 6, backend=xp.__name__, engine=engine)
    return study.table()[study.about["total"]].to_numpy()


def draw_rows(shape, xp):
    return xp.asarray(np.random.default_rng(0).normal(size=shape))


def search(n, p, xp, engine, metric="euclidean"):
    rows = draw_rows((n + 3, p), xp)
    return kx.neighbors(rows[3:], rows[:3], k=5, metric=metric, engine=engine)[1]


def fit_batch(p, xp, engine, intercept=True):
    rows = draw_rows((3, 40, p + 1), xp)
    return kx.lstsq(rows[..., 1:], rows[..., 0], intercept=intercept, engine=engine).stderr


def resample(xp, engine):
    rows = draw_rows((60, 3), xp)
    result = kx.resample(rows[:, 1:], rows[:, 0], kx.KNN(KS), 6, engine=engine)
    return result.table()["variance"].to_numpy()


def cross_validate(model, xp, engine):
    rows = draw_rows((60, 3), xp)
    result = kx.cross_validate(rows[:, 1:], rows[:, 0], model, engine=engine)
    return result.table()["error"].to_numpy()


WEIGHTED_KNN = kx.KNN(KS, weights="distance")
# name: the job, the kernels that it must launch, and the search route that is forced
JOBS = {
    "scan": (partial(search, 9000, 2), {"scan", "merge"}, "cuda scan"),
    "tree": (partial(search, 2500, 2), {"tree", "split"}, "cuda tree"),
    "screen": (partial(search, 2500, 20), {"screen", "polar"}, "cuda screen"),
    "knn": (partial(simulate, kx.KNN(KS), 3), {"draw", "path"}, None),
    "knn, one feature": (partial(simulate, kx.KNN(KS), 1), {"window"}, None),
    "weighted knn": (partial(simulate, WEIGHTED_KNN, 3), {"weighted_path"}, None),
    "weighted knn, one feature": (partial(simulate, WEIGHTED_KNN, 1), {"weighted_window"}, None),
    "classes": (partial(simulate, kx.KNN(KS), 0, problem=kx.problems.mixture), set(), None),
    "tuned knn": (partial(simulate, kx.Tuned(kx.KNN(KS)), 1), set(), None),
    "polynomial": (
        partial(simulate, kx.Polynomial([0, 2]), 1),
        {"basis", "factorise", "predictions"},
        None,
    ),
    "linear": (partial(simulate, kx.Linear(), 20), set(), None),
    "wide ridge": (partial(simulate, kx.Ridge([0.1, 1]), 40), set(), None),
    "nested linear": (partial(simulate, kx.Linear(columns=range(1, 41)), 40, n=8), set(), None),
    "local linear": (partial(simulate, kx.LocalLinear([0.5, 1]), 1), {"local"}, None),
    "partition": (partial(simulate, kx.Partition([2, 5]), 1), set(), None),
    "spline": (partial(simulate, kx.Spline(penalty=[0.01, 1]), 1), set(), None),
    "thin plate": (partial(simulate, kx.ThinPlate([0.01, 1]), 2), set(), None),
    "lstsq": (partial(fit_batch, 3), {"extent", "residuals"}, None),
    "lstsq, no intercept": (partial(fit_batch, 3, intercept=False), {"factorise"}, None),
    "resample": (resample, {"subsets"}, None),
    "leave-one-out": (partial(cross_validate, [kx.KNN(KS), kx.Linear()]), set(), None),
}


def test_the_jobs_cover_every_kernel():
    sources = Path(launch.__file__).parent.rglob("*.cu")
    covered = set().union(*(kernel_names for _, kernel_names, _ in JOBS.values()))
    assert covered == {source.stem for source in sources}


@pytest.mark.parametrize("name", JOBS)
def test_a_job_launches_its_kernels_and_matches_numpy(cupy, name, monkeypatch):
    job, expected_kernels, route_name = JOBS[name]
    expected = job(np, "portable")
    if route_name:
        job = force_algorithm(route_name)(job)
    job(cupy, "tuned")  # the first-use checks launch kernels too
    launched = set()
    get_variant = launch._get_variant

    def record_launch(kernel_name, macros):
        launched.add(kernel_name)
        return get_variant(kernel_name, macros)

    monkeypatch.setattr(launch, "_get_variant", record_launch)
    np.testing.assert_allclose(to_host(job(cupy, "tuned")), expected, rtol=1e-9)
    assert expected_kernels <= launched
