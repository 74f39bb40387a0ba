"""What only a real GPU can show: sizes that take each route unaided, streams, and waits."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import knn_xp as kx
from knn_xp.cli import doctor
from knn_xp.studies.monte_carlo.groups import GroupSums
from tests import mock_gpu
from tests.backends import has_gpu
from tests.oracles import KINDS, awkward_rows, naive_neighbors


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("p", "k", "memory_mb"), [(3, 10, None), (40, 10, None), (40, 200, 256)])
def test_large_searches_on_another_stream(cupy, kind, p, k, memory_mb):
    rng = np.random.default_rng(p)
    n, m = (3001, 9) if mock_gpu.installed else (50_001, 30_000)  # the emulator is slow
    X, queries = awkward_rows(kind, rng, n, p), awkward_rows(kind, rng, m, p)
    with cupy.cuda.Stream(non_blocking=True):
        neighbors = kx.neighbors(cupy.asarray(X), cupy.asarray(queries), k, memory_mb=memory_mb)
        distances, indices = (array[::1500].get() for array in neighbors)
    sums, expected = naive_neighbors(X, queries[::1500], k)
    assert_array_equal(indices, expected)
    assert_array_equal(distances, np.sqrt(sums))


@pytest.mark.parametrize("p", [1, 5])
@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_a_block_of_a_knn_study_never_waits_for_the_device(cupy, p, weights, monkeypatch):
    from cupy._core.syncdetect import _thread_local as detector

    def add_block(*arguments, add=GroupSums._add_block, **options):
        with monkeypatch.context() as patch:
            patch.setattr(detector, "allowed", False, raising=False)
            add(*arguments, **options)

    study = (kx.problems.cubic(p), kx.KNN([1, 9], weights=weights, ties="index"), 50, 40)
    first = kx.simulate(*study, at=9, backend="cupy").table()  # a first-use check does wait
    monkeypatch.setattr(GroupSums, "_add_block", add_block)
    assert_array_equal(kx.simulate(*study, at=9, backend="cupy").table()["mse"], first["mse"])


def test_the_doctor_finds_everything_working(capsys):
    assert doctor.run(None) == 0
    assert ("CUDA kernels on" in capsys.readouterr().out) == has_gpu()


def test_the_doctor_reports_a_failure_and_a_wrong_answer(capsys, monkeypatch):
    jobs = {"broken": lambda ctx: 1 / 0, "wrong": lambda ctx: np.array(len(ctx.engine))}
    monkeypatch.setattr(doctor, "_JOBS", jobs)
    assert doctor.run(None) == 1
    printed = capsys.readouterr().out
    assert "FAILED (ZeroDivisionError" in printed
    assert "WRONG ANSWER" in printed
