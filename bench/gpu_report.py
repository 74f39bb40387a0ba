"""Test and time the GPU path and write a report: `python -m bench.gpu_report`.

Each step is a process of its own, so that a failure, a crash or a hang costs only that step.
"""

import argparse
import datetime
import importlib.util
import os
import platform
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
CARD = """
import cupy, numpy
from knn_xp.backend import Context
device = Context.named("cupy").device
card, runtime = cupy.cuda.runtime.getDeviceProperties(device.id), cupy.cuda.runtime
print(f"{card['name'].decode()}, {device.mem_info[1] / 2**30:.0f} GiB")
print("CUDA", runtime.driverGetVersion(), "CuPy", cupy.__version__, "NumPy", numpy.__version__)
"""
# Under xdist, an installed pytest-benchmark warns, and warnings are errors here.
PYTEST = ["-m", "pytest", "-q", "-m", "gpu", "--tb=line", "-p", "no:cacheprovider"]
PYTEST += ["-p", "no:benchmark"]
KERNEL_TESTS = "tests/kernels/cuda/test_smoke.py"
# The command's own code needs Python 3.15, and the emulator's tests need no card.
ALL_TESTS = ["tests", "--ignore=tests/cli", "--ignore=tests/cuda_host"]
ALL_TESTS += ["--continue-on-collection-errors"]
BENCH = ["-m", "bench", "--backend", "cupy", "--repeats", "2"]


class Step(NamedTuple):
    """The `arguments` of a Python process, whose timeout is in proportion to its `weight`."""

    title: str
    arguments: list[str]
    weight: float


def list_steps():
    """The most informative steps come first, in case the card is not available for long."""
    worker_count = min(8, os.cpu_count() or 1)
    workers = ["-n", str(worker_count)] if importlib.util.find_spec("xdist") else []
    return [
        Step("Card", ["-c", CARD], 1),
        Step("Each kernel", [*PYTEST, KERNEL_TESTS, *workers], 3),
        Step("Headline studies", [*BENCH, "gpu_studies"], 3),
        Step("Headline searches", [*BENCH, "gpu_search", "--only", "n=1,000,000"], 2),
        Step("Each model", [*BENCH, "gpu_models"], 8),
        Step("Tables", [*BENCH, "gpu_tables"], 3),
        Step("All tests", [*PYTEST, *ALL_TESTS, *workers], 10),
        Step("Other searches", [*BENCH, "gpu_search", "--only", "n=200,000"], 4),
    ]


def run_step(step, timeout, report_file):
    """Run `step`, which appends its output to `report_file` as it comes. Returns how it ended."""
    command = [sys.executable, "-u", *step.arguments]
    try:
        status = subprocess.call(
            command, cwd=ROOT, stdout=report_file, stderr=report_file, timeout=timeout
        )
    except subprocess.TimeoutExpired:
        return f"STOPPED after {timeout:.0f} s"
    return f"FAILED with status {status}" if status else "finished"


def write_report(path, steps, seconds):
    """Run `steps` within `seconds`. Returns whether all of them finished."""
    deadline = time.monotonic() + seconds
    outcomes = []
    with path.open("w", encoding="utf-8", buffering=1) as report_file:
        report_file.write("# knn_xp on a GPU\n\n")
        report_file.write(f"{datetime.date.today()}, Python {platform.python_version()}\n")
        for index, step in enumerate(steps):
            # What a step leaves of its time goes to the later ones.
            remaining_weight = sum(later.weight for later in steps[index:])
            timeout = (deadline - time.monotonic()) * step.weight / remaining_weight
            report_file.write(f"\n## {step.title}\n\n````\n")
            outcome = run_step(step, timeout, report_file)
            report_file.write(f"\n````\n\n{step.title}: {outcome}\n")
            print(f"{step.title}: {outcome}", flush=True)
            outcomes.append(outcome)
            if index == 0 and outcome != "finished":  # there is no card to try
                break
    return set(outcomes) == {"finished"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_report", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--minutes", type=float, default=20)
    options = parser.parse_args()
    print(f"Writing to {options.out}", flush=True)
    sys.exit(not write_report(options.out, list_steps(), 60 * options.minutes))
