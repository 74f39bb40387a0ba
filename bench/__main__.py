"""Run the benchmark suites.

A suite is a module of `bench.suites` with `rows(options)`, which yields `harness.Row`s. Those
whose names start with "gpu" belong to `--backend cupy`.

Each suite runs as a user's program does: in a new process, with the kernels stored on disk but not
loaded.
"""

import argparse
import compileall
import os
import pkgutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import knn_xp as kx
from bench import harness, processor, suites
from knn_xp.backend.machine import available_threads


def main() -> int:
    names = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__.split("\n")[0])
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(names)} (default: all)")
    parser.add_argument("--backend", choices=["numpy", "cupy"], default="numpy")
    parser.add_argument("--only", default="", metavar="TEXT", help="rows whose name holds TEXT")
    parser.add_argument("--threads", type=int, default=available_threads())
    parser.add_argument("--repeats", type=int, default=3, help="timed turns for each job")
    parser.add_argument(
        "--intelex",
        default=os.environ.get("INTELEX_PYTHON"),
        metavar="PYTHON",
        help="an interpreter that has scikit-learn-intelex, to time that too (or INTELEX_PYTHON)",
    )
    parser.add_argument(
        "--embeddings", metavar="FILE", help="a .npy table to search in place of simulated ones"
    )
    options = parser.parse_args()
    if unknown := set(options.suites) - set(names):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    on_gpu = options.backend == "cupy"
    failures = 0
    if not on_gpu:
        print(f"{processor.description()}; {options.threads} threads")
        subprocess.run([sys.executable, "-c", "import knn_xp; knn_xp.warm_up()"], check=True)
        compileall.compile_dir(kx.__path__[0], quiet=2)  # as pip has done for the peers
    for name in options.suites or [name for name in names if name.startswith("gpu") == on_gpu]:
        start = time.perf_counter()
        with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as executor:
            failures += executor.submit(harness.run_suite, name, options).result()
        print(f"({name} took {time.perf_counter() - start:.0f} s)", flush=True)
    if failures:
        print(f"\n{failures} rows failed, or no peer confirmed their answer.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
