"""Every variant of every kernel compiles for an H100, within what any card offers."""

import itertools
import math
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from knn_xp.kernels.contracts.polynomial import NO_CONSTANT
from knn_xp.kernels.cuda import launch
from knn_xp.kernels.cuda.local_polynomial import sums as local_polynomial
from knn_xp.kernels.cuda.polynomial import least_squares
from knn_xp.linalg.monomials import build_recurrence_table

pytestmark = pytest.mark.cuda_host

F2, F4, F8 = map(np.dtype, ("f2", "f4", "f8"))
POWERS, SLOTS = (1, 2, math.inf, 3.5), (1, 4)


def make_grid(**choices):
    return [dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())]


def make_screen_variants(**choices):
    types = [{"PRODUCT": F2, "RADIUS": F4}, {"PRODUCT": F8, "RADIUS": F8}]
    return [macros | pair for macros in make_grid(REAL=(F4, F8), **choices) for pair in types]


def make_polynomial_variants(**choices):
    """A constant, the most terms in several features, either basis of one, and no constant."""
    shapes = [
        least_squares.build_basis_macros(
            p, (np.zeros((1, centres)), None, build_recurrence_table(p, degree))
        )
        for p, degree, centres in [(2, 0, 2), (2, 3, 2), (1, 6, 1), (1, 6, 6)]
    ]
    shapes.append(
        least_squares.build_basis_macros(5, (np.zeros((1, 5)), None, np.full((5, 3), NO_CONSTANT)))
    )
    return [macros | shape for macros in make_grid(**choices) for shape in shapes]


def make_rule_variants(**choices):
    """Each kind of weight, with a mean or with few or many classes."""
    cases = [("uniform", 0, 2), ("distance", 0, 0), ("gaussian", 1, 0), ("tricube", 0, 16)]
    named = [dict(zip(("WEIGHTS", "ADAPTIVE", "CLASSES"), case, strict=True)) for case in cases]
    return [macros | rule for macros in make_grid(**choices) for rule in named]


VARIANTS = {
    "basis": [{}],
    "draw": [{}],
    "extent": [{}],
    "factorise": make_polynomial_variants(TARGETS=(1, 2), PENALISED=[0])
    + make_polynomial_variants(TARGETS=[1], PENALISED=[1])[1:3],
    "local": [
        local_polynomial.build_macros(*fit)
        for fit in [(9, 0, 1, "gaussian"), (1, 1, 1, "tricube"), (2, 3, 2, "epanechnikov")]
    ],
    "merge": make_grid(POWER=[2], SLOTS=SLOTS),
    "path": make_grid(POWER=[2], SLOTS=(1, 2, 4), TOTALS=(2, 3))
    + make_grid(POWER=[2], SLOTS=[8], TOTALS=(2, 3), BLOCK=[128]),
    "polar": make_screen_variants(),
    "predictions": make_polynomial_variants(),
    "residuals": make_polynomial_variants(TARGETS=(1, 2), REAL=(F4, F8)),
    "scan": make_grid(POWER=POWERS, SLOTS=SLOTS),
    "screen": make_screen_variants(POWER=[2], SLOTS=SLOTS),
    "split": make_grid(REAL=(F4, F8)),
    "subsets": make_grid(COUNT=map(np.dtype, ("i2", "i4"))),
    "tree": make_grid(POWER=POWERS, SLOTS=SLOTS),
    "weighted_path": make_rule_variants(POWER=[2], SLOTS=[4], BLOCK=[128])
    + make_rule_variants(POWER=[math.inf], SLOTS=[8], BLOCK=[64])[2:],
    "weighted_window": [
        macros | {"RANKS": 64 // max(4, macros["CLASSES"])}
        for macros in make_rule_variants(POWER=[1], BLOCK=[128])
    ],
    "window": make_grid(POWER=[2], TOTALS=(2, 3), BLOCK=[128]),
}


def get_assembler_report(name, macros):
    from cuda.bindings import nvrtc

    text = launch.build_source(name, {"BLOCK": launch.DEFAULT_BLOCK_SIZE} | macros)
    options = [
        *launch.COMPILE_OPTIONS,
        "--ftz=true",
        "--gpu-architecture=sm_90",
        "--ptxas-options=-v",
    ]
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), f"{name}.cu".encode(), 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(program)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    return log.decode()


def test_no_kernel_is_left_out():
    assert {file.stem for file in Path(launch.__file__).parent.rglob("*.cu")} == set(VARIANTS)


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("name", VARIANTS)
def test_compiles_without_warnings_and_within_48_kb_of_shared_memory(name):
    with ThreadPoolExecutor(2) as pool:
        reports = list(pool.map(get_assembler_report, itertools.repeat(name), VARIANTS[name]))
    for report in reports:
        assert f"entry function '{name}'" in report
        assert "warning" not in report
        assert all(int(size) <= 48 * 1024 for size in re.findall(r"(\d+) bytes smem", report))
