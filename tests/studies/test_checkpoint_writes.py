"""Writing checkpoints: files that another program holds open, and very short intervals."""

import itertools
import os
import time
from pathlib import Path

import pytest

import knn_xp as kx
from knn_xp.backend import files
from knn_xp.studies.execution import checkpoint_writer
from knn_xp.studies.execution.chunk_sizer import ChunkSizer
from tests.studies.helpers import assert_same

PROBLEM = kx.problems.cosine_cubic()
STUDY = {"problem": PROBLEM, "models": kx.KNN([1, 4]), "n": 20, "replicates": 200}


@pytest.fixture
def deny_replace(monkeypatch):
    """Make `os.replace` fail as on Windows, in the calls whose index is in `failing_calls`."""

    def install(failing_calls):
        real_replace, call_indices = os.replace, itertools.count()

        def replace(source, target):
            if next(call_indices) in failing_calls:
                raise PermissionError(13, "Access is denied")
            real_replace(source, target)

        monkeypatch.setattr(os, "replace", replace)
        monkeypatch.setattr(files, "_RETRY_DELAYS_SECONDS", (0.001,) * 8)

    return install


@pytest.mark.parametrize("failing_calls", [[0], [1], range(5), range(0, 1000, 2)])
def test_a_study_retries_a_file_that_is_briefly_held_open(deny_replace, failing_calls, tmp_path):
    deny_replace(failing_calls)
    result = kx.simulate(**STUDY, checkpoint=tmp_path / "study.npz")
    assert_same(kx.load(tmp_path / "study.npz"), result)
    assert [path.name for path in tmp_path.iterdir()] == ["study.npz"]


def test_a_file_that_stays_open_does_not_lose_the_result(deny_replace, tmp_path):
    deny_replace(range(1, 1000))
    with pytest.warns(RuntimeWarning, match="was not updated"):
        result = kx.simulate(**STUDY, checkpoint=tmp_path / "study.npz")
    assert_same(result, kx.simulate(**STUDY))
    assert kx.load(tmp_path / "study.npz").replicates < result.replicates


def test_a_file_that_is_never_writable_is_an_error_with_a_remedy(deny_replace, tmp_path):
    result = kx.simulate(**STUDY)
    deny_replace(range(1000))
    with pytest.raises(PermissionError, match=r"open in another program; close it.*result\.npz"):
        result.save(tmp_path / "result.npz")
    with pytest.raises(PermissionError, match="open in another program"):
        kx.simulate(**STUDY, checkpoint=tmp_path / "study.npz")
    assert not list(tmp_path.iterdir())


def test_a_leftover_that_is_held_open_does_not_stop_a_resume(monkeypatch, tmp_path):
    def deny_unlink(path, missing_ok=False):
        raise PermissionError(13, "Access is denied")

    kx.simulate(**STUDY | {"replicates": 8}, checkpoint=tmp_path / "study.npz")
    (tmp_path / ".study.npz.0123abcd.partial").touch()
    monkeypatch.setattr(Path, "unlink", deny_unlink)
    assert kx.simulate(**STUDY, checkpoint=tmp_path / "study.npz").replicates == 200


def simulate_chunk_durations(target_seconds, fixed_seconds, unit_seconds, unit_count):
    """The duration of each chunk, for work with these costs."""
    sizer, remaining, durations = ChunkSizer(target_seconds), range(unit_count), []
    while remaining:
        chunk = sizer.choose_chunk(remaining)
        durations.append(fixed_seconds + unit_seconds * len(chunk))
        sizer.record_duration(chunk, durations[-1])
        remaining = remaining[len(chunk) :]
    return durations


@pytest.mark.parametrize("target_seconds", [0.02, 0.5])
@pytest.mark.parametrize("fixed_seconds", [0.001, 0.019, 0.03, 0.45, 1.0])
def test_the_fixed_cost_of_chunks_stays_a_small_fraction(target_seconds, fixed_seconds):
    durations = simulate_chunk_durations(
        target_seconds, fixed_seconds, unit_seconds=1e-4, unit_count=600_000
    )
    assert sum(durations) < 1.3 * 60


def test_slow_units_still_reach_the_checkpoint_one_by_one():
    assert (
        max(simulate_chunk_durations(0.5, fixed_seconds=0, unit_seconds=60, unit_count=50)[1:])
        == 60
    )


def test_slow_writes_lengthen_the_interval(monkeypatch, tmp_path):
    result, clock = kx.simulate(**STUDY), [0.0]

    def build_slowly():
        clock[0] += 0.1
        return result

    monkeypatch.setattr(checkpoint_writer.time, "perf_counter", lambda: clock[0])
    writer = checkpoint_writer.CheckpointWriter(tmp_path / "study.npz", requested_seconds=0.02)
    write_count = 0
    for _ in range(100):
        clock[0] += 0.05
        if writer.is_due():
            writer.write(build_slowly)
            write_count += 1
    assert 5 <= write_count <= 7


@pytest.mark.exhaustive
@pytest.mark.parametrize("checkpoint_seconds", [0, 0.02])
def test_a_short_interval_at_most_doubles_the_time(checkpoint_seconds, tmp_path):
    def measure_cpu_seconds(**options):
        start = time.process_time()
        kx.simulate(PROBLEM, kx.KNN(range(1, 101)), 200, 4000, threads=1, **options)
        return time.process_time() - start

    options = {"checkpoint": tmp_path / "study.npz", "checkpoint_seconds": checkpoint_seconds}
    assert measure_cpu_seconds(**options) < 2 * measure_cpu_seconds()
