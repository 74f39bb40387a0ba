"""The host checks catch the faults that they are for, and the launcher refuses bad arguments."""

import numpy as np
import pytest

from knn_xp.backend import Context
from knn_xp.kernels.cuda import launch
from tests.cuda_host.emulator import KernelFault
from tests.kernels import test_conformance as conformance
from tests.kernels.cuda import test_algorithms as algorithms

pytestmark = pytest.mark.cuda_host


def run_search(be):
    conformance.test_search_matches_the_definition(be, "normal", (), 333, 3, 7)


def run_one_feature_study(be):
    conformance.test_knn_sums_match_a_loop(be, "normal", None, False, 80, 1, (1, 2, 30))


@pytest.mark.default_cases(1)
@pytest.mark.parametrize(
    ("kernel", "barrier", "job"),
    [
        ("window", "__syncthreads();  // this also waits", run_one_feature_study),
        ("scan", "__syncwarp();\n    held = ", run_search),
    ],
    ids=["block", "warp"],
)
def test_a_removed_barrier_is_caught_in_one_order_or_the_other(
    be, emulator, damage, kernel, barrier, job
):
    damage(kernel, barrier, barrier.split(";", 1)[1])
    with pytest.raises((AssertionError, KernelFault), match=rf"[Nn]ot equal|In {kernel}"):
        for order in (False, True):
            emulator.backward = order
            job(be)


def test_a_barrier_that_some_threads_skip_is_caught(be, damage):
    damage("scan", "Scanner scanner;", "Scanner scanner; if (run >= runs) return;")
    with pytest.raises(KernelFault, match="same barrier"):
        run_search(be)


def test_a_filter_with_no_margin_is_caught(be, damage):
    damage("scan", "0x1p-21 * sqrt((double)size)", "0")
    with pytest.raises(AssertionError):
        algorithms.test_the_float32_filter_keeps_rows_that_it_cannot_tell_apart(be, 2, 1, 3e7)


@pytest.mark.default_cases(1)
@pytest.mark.parametrize(
    ("margin", "case"), [("steps * 0x1.1p-23f", (1, 0, 1e-8)), ("4 * length", (1, 300, 1e-5))]
)
def test_an_order_with_no_margin_is_caught(be, damage, monkeypatch, margin, case):
    damage("path", margin, "0" if "length" in margin else "-1")
    with pytest.raises(AssertionError):
        algorithms.test_knn_trusts_a_float32_order_only_where_it_is_proved(
            be, *case, 150, 30, monkeypatch
        )


def test_an_overrun_of_an_array_is_caught(be, damage):
    damage("draw", "2 * pair + 1 < size", "2 * pair < size")
    with pytest.raises(KernelFault, match="outside every array"):
        conformance.test_random_numbers_follow_one_stream(be, False, 7)


def test_an_overrun_of_shared_memory_is_caught(be, damage):
    damage("window", "MOST_ROWS = 256", "MOST_ROWS = 79")
    with pytest.raises(KernelFault, match="outside a shared"):
        run_one_feature_study(be)


@pytest.mark.parametrize(
    ("index", "value", "error", "message"),
    [
        (0, np.zeros(2, np.int32), TypeError, "replicates of kernel draw must be C-contiguous"),
        (1, np.zeros((2, 8))[:, ::2], TypeError, "values of kernel draw must be C-contiguous"),
        (1, [0.0] * 8, TypeError, "must be an array"),
        (2, 2.0, TypeError, "count of kernel draw must be a number of type int64"),
        (4, 2**32, OverflowError, "out of bounds"),
        (slice(9, None), [], TypeError, "takes 10 arguments, not 9"),
    ],
)
def test_the_launcher_checks_arguments(be, index, value, error, message):
    arguments = [np.arange(2), np.empty((2, 4)), 2, 4, 0, 0, 0, False, 0.0, 1.0]
    launch.launch_kernel("draw", 4, *arguments, ctx=Context.of())
    arguments[index] = value
    with pytest.raises(error, match=message):
        launch.launch_kernel("draw", 4, *arguments, ctx=Context.of())
