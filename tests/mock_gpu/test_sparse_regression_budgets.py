"""What a batch of sparse regressions may ask of the device."""

import numpy as np
import pytest

import knn_xp as kx
from knn_xp.models.sparse_regression import lasso_path, lasso_splitting
from tests import mock_gpu
from tests.mock_gpu.trace import recording

pytestmark = pytest.mark.parametrize("backend", ["cupy"] * mock_gpu.installed)


def trace_fit(backend, model, *, p=5, copy_count=1, engine="portable"):
    cupy = pytest.importorskip(backend)
    X, y = kx.problems.sparse_linear(p=p).sample(4 * p, replicate=range(2))
    rows = cupy.asarray(np.tile(X, (copy_count, 1, 1)))
    targets = cupy.asarray(np.tile(y, (copy_count, 1)))
    with recording() as trace:
        model.predict(rows, targets, rows, engine=engine)
    return trace


def count_events(trace, kind, *file_names):
    return sum(location.split("/")[-1].startswith(file_names) for location in trace.places(kind))


def count_calls(monkeypatch, owner, name):
    """Return a list that gets the keyword arguments of each call of a function."""
    calls = []
    function = getattr(owner, name)

    def record_call(*arguments, **options):
        calls.append(options)
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, record_call)
    return calls


@pytest.mark.parametrize(
    ("create_model", "max_waits"),
    [
        (lambda count: kx.Lasso(np.geomspace(1, 0.01, count)), 19),
        (lambda count: kx.Lasso(np.geomspace(1, 0.01, count), relaxation=1), 14),
        (lambda count: kx.ForwardStepwise(np.arange(count) % 6), 11),
        (lambda count: kx.BestSubset(np.arange(count) % 6), 14),
    ],
)
def test_launches_do_not_grow_with_the_batch_or_the_settings(backend, create_model, max_waits):
    small = trace_fit(backend, create_model(6))
    large = trace_fit(backend, create_model(30), copy_count=16)
    assert len(large.of("launch")) <= 1.1 * len(small.of("launch"))
    assert len(large.of("wait")) <= max_waits


@pytest.mark.parametrize("p", [5, 40])
def test_an_iteration_of_splitting_takes_seven_launches_and_no_wait(backend, monkeypatch, p):
    rounds = count_calls(monkeypatch, lasso_splitting, "_iterate_correction")
    trace = trace_fit(backend, kx.Lasso([0.1, 0.001]), p=p)
    iteration_count = sum(options["iteration_count"] for options in rounds)
    assert 0 < 5 * len(rounds) <= iteration_count
    max_launches = 7 * iteration_count + 25 * len(rounds) + 50
    assert count_events(trace, "launch", "lasso_splitting.py") <= max_launches
    assert count_events(trace, "wait", "lasso_splitting.py") <= len(rounds) + 3


@pytest.mark.parametrize("p", [5, 14])
def test_steps_of_the_path_take_fixed_launches_and_rarely_wait(backend, monkeypatch, p):
    calls = count_calls(monkeypatch, lasso_path._Homotopy, "_advance_knot")
    trace = trace_fit(backend, kx.Lasso(0.001, relaxation=1), p=p)
    step_count = len(calls)
    assert step_count >= p
    assert count_events(trace, "launch", "lasso_path.py", "indexing.py") <= 135 * step_count
    assert count_events(trace, "wait", "lasso_path.py", "indexing.py") <= step_count // 4


@pytest.mark.parametrize("p", [5, 40])
def test_steps_of_forward_selection_take_fixed_launches_and_never_wait(backend, p):
    short = trace_fit(backend, kx.ForwardStepwise(2), p=p)
    long = trace_fit(backend, kx.ForwardStepwise(5), p=p)
    assert len(long.of("launch")) - len(short.of("launch")) <= 3 * 55
    assert len(long.of("wait")) == len(short.of("wait"))
    assert len(short.of("launch")) <= 2 * 55 + 115


def test_best_subsets_of_a_few_columns_take_fixed_launches_for_each_and_never_wait(backend):
    four_columns = trace_fit(backend, kx.BestSubset(2), p=4)
    nine_columns = trace_fit(backend, kx.BestSubset(2), p=9)
    assert len(nine_columns.of("launch")) - len(four_columns.of("launch")) <= 5 * 75
    assert len(nine_columns.of("wait")) == len(four_columns.of("wait"))
