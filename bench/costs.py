"""Measure what each search algorithm and each kernel costs: `python -m bench.costs`.

It times every algorithm on seeded searches of many shapes, fits the seconds per unit of each term
of the cost model, and writes them to the package's `costs.csv`. On shapes that the fit has not
seen, it then reports how much slower the chosen algorithm is than the fastest. It takes about ten
minutes, on an idle machine with AVX2 or AVX-512, from which other processors' costs are scaled.
"""

import argparse
import csv
import math
import os
import subprocess
import sys
import tempfile
import time

import numpy as np
from scipy.optimize import nnls

from knn_xp.backend import Context
from knn_xp.kernels import loading, registry
from knn_xp.search.algorithms import ALGORITHMS, SearchShape, costs, estimate_costs
from knn_xp.search.algorithms.registry import load_entry_point

MAX_SECONDS_PER_SHAPE = 0.15
MAX_REPEATS = 9
TERMS = list(costs.count_operations(SearchShape(batch=1, n=1, p=1, m=1, k=1, power=2)))
MANHATTAN_ALGORITHMS = ("scipy pairs", "levels, then scipy", "cpu levels")
TIME_LOADING_SCRIPT = """
import sys, time
from knn_xp.kernels import loading
for name in sys.argv[1:]:
    start = time.perf_counter()
    assert loading.load_kernels([name])
    print(time.perf_counter() - start)
"""

# Each algorithm's model has only the terms that its code can explain. Any other would fit noise,
# and extrapolate badly.
ROW_TERMS = {"call", "set", "n", "np"}
QUERY_TERMS = {"call", "set", "m", "mp", "mk", "mkp", "mk log k", "mk log n/k"}
TREE_TERMS = QUERY_TERMS | {"m near", "m far", "m far p"}
BATCH_TERMS = ROW_TERMS | QUERY_TERMS | {"lanes kk"}
SCAN_TERMS = BATCH_TERMS | {"mn", "mnp", "lanes np", "m sqrt nk"}
SORT_TERMS = ROW_TERMS | {"n log n"}
CPU_TREE_TERMS = (ROW_TERMS | {"n levels"}, TREE_TERMS | {"m leaf", "read"})
# name: the terms of building, and the terms of a query
TERMS_BY_ALGORITHM = {
    "direct": (set(), SCAN_TERMS),
    "window": (SORT_TERMS, QUERY_TERMS),
    "scipy pairs": (ROW_TERMS, SCAN_TERMS),
    "scipy tree": (SORT_TERMS, TREE_TERMS),
    "levels, then scipy": (ROW_TERMS, SCAN_TERMS),
    "product": (ROW_TERMS, SCAN_TERMS),
    "screen": (ROW_TERMS, SCAN_TERMS),
    "cpu scan": (set(), BATCH_TERMS | {"mn", "vectors np", "m sqrt nk"}),
    "cpu tree": CPU_TREE_TERMS,
    "cpu screen": CPU_TREE_TERMS,
    "cpu levels": (ROW_TERMS, SCAN_TERMS),
    "cpu line": (set(), BATCH_TERMS | {"n log n"}),
    "cpu sorted": (SORT_TERMS, QUERY_TERMS),
    "cpu slabs": (set(), BATCH_TERMS | {"m slab"}),
    "cpu lanes": (set(), SCAN_TERMS),
    "cuda scan": (set(), SCAN_TERMS),
    "cuda tree": (SORT_TERMS, TREE_TERMS),
    "cuda screen": (ROW_TERMS, SCAN_TERMS),
}


def draw_shape(rng, ctx):
    """Return a Euclidean search of log-uniform sizes. Those for a GPU are ten times larger."""
    scale = 10 if ctx.on_gpu else 1

    def draw_size(low, high):
        return int(math.exp(rng.uniform(math.log(low), math.log(high + 1))))

    while True:
        n = draw_size(20, 1e6 * scale)
        p = draw_size(1, 8 if rng.random() < 0.5 else 800)
        m = draw_size(1, 1e5 * scale)
        k = min(n, draw_size(1, 1000 if rng.random() < 0.3 else 50))
        batch = draw_size(1, 64) if rng.random() < 0.3 else 1
        total_query_count = draw_size(m, 1e6) if rng.random() < 0.3 else 0
        if batch * max(n * p, m * p, m * k) <= 1e7 * scale:
            return SearchShape(batch, n, p, m, k, power=2, total_query_count=total_query_count)


def read_clock(ctx):
    if ctx.on_gpu:
        ctx.device.synchronize()
    return time.perf_counter()


def time_search(algorithm, shape, X, queries, ctx):
    """Return the seconds to build and to query, or None if the algorithm declines."""
    entry = load_entry_point(algorithm)
    start = read_clock(ctx)
    if not algorithm.builds_index:
        result = entry(X, queries, shape.k, shape.power, ctx)
        return None if result is None else (0, read_clock(ctx) - start)

    searchers = []
    for rows in X:
        searchers.append(entry(rows, shape.power, shape.leaf_size, ctx))
        if ctx.on_gpu:  # there the first query builds the tree
            searchers[-1].query(rows[:1], 1, ctx)
    built = read_clock(ctx)
    results = [
        searcher.query(query_set, shape.k, ctx)
        for searcher, query_set in zip(searchers, queries, strict=True)
    ]
    finished = read_clock(ctx)
    if any(result is None for result in results):
        return None
    return built - start, finished - built


def measure_algorithm(algorithm, shape, ctx):
    """Return the minimum of `time_search` over several runs, or None if the algorithm declines."""
    rng = ctx.xp.random.default_rng(0)
    X = rng.standard_normal((shape.batch, shape.n, shape.p))
    queries = rng.standard_normal((shape.batch, shape.m, shape.p))
    timings = []
    while len(timings) < MAX_REPEATS:
        timing = time_search(algorithm, shape, X, queries, ctx)
        if timing is None:
            return None
        timings.append(timing)
        # A first run may include loading, so it is repeated even if it was somewhat long.
        max_seconds = MAX_SECONDS_PER_SHAPE * (2 if len(timings) == 1 else 1)
        if np.sum(timings) >= max_seconds:
            break
    return np.min(timings, axis=0)


def is_affordable(algorithm, shape):
    """Whether `algorithm` supports `shape`, and the current model predicts a short run."""
    return any(
        estimate.algorithm is algorithm and estimate.total_seconds < MAX_SECONDS_PER_SHAPE
        for estimate in estimate_costs(shape, algorithm.family)
    )


def collect_timings(algorithm, shape_count, ctx):
    """Return the operation counts `(shapes, terms)` and the seconds `(shapes, phases)`."""
    rng = np.random.default_rng(1)
    operation_counts = []
    timings = []
    while len(timings) < shape_count:
        shape = draw_shape(rng, ctx)
        if algorithm.name in MANHATTAN_ALGORITHMS:
            shape = shape._replace(power=1)
        if not algorithm.supports(shape):
            shape = shape._replace(p=1)
        if not is_affordable(algorithm, shape):
            continue
        timing = measure_algorithm(algorithm, shape, ctx)
        if timing is not None:
            operation_counts.append(list(costs.count_operations(shape).values()))
            timings.append(timing)
    return np.array(operation_counts), np.array(timings)


def fit_coefficients(algorithm, shape_count, ctx):
    """Return each phase's seconds per operation, by least squares on the relative error."""
    operation_counts, timings = collect_timings(algorithm, shape_count, ctx)
    total_seconds = timings.sum(axis=1)
    coefficients = []
    for seconds, terms in zip(timings.T, TERMS_BY_ALGORITHM[algorithm.name], strict=True):
        is_used = [term in terms for term in TERMS]
        # An error is relative to the geometric mean of its phase's time and the total time.
        weights = 1 / np.sqrt((seconds + 1e-6) * total_seconds)
        design = operation_counts * is_used * weights[:, None]
        column_norms = np.linalg.norm(design, axis=0) + 1e-300
        solution, _ = nnls(design / column_norms, seconds * weights)
        is_significant = solution > 0.01 * solution.max()
        coefficients.append(np.where(is_significant, solution / column_norms, 0))
    log_errors = np.abs(np.log(operation_counts @ sum(coefficients) / total_seconds))
    error_factor = np.exp(np.quantile(log_errors, 0.9))
    print(f"{algorithm.name}: 90% of shapes within {error_factor:.2f}x", flush=True)
    return coefficients


def save_coefficients(algorithm, coefficients):
    """Replace the rows of `algorithm` in `costs.csv`."""
    _, *rows = csv.reader(costs.COSTS_PATH.read_text("utf-8").splitlines())
    rows = [row for row in rows if row[0] != algorithm.name]
    for phase, seconds in zip(costs.PHASES, coefficients, strict=True):
        if seconds.any():
            cells = [f"{value:.2g}" if value else "" for value in seconds]
            rows.append([algorithm.name, phase, *cells])
    with costs.COSTS_PATH.open("w", encoding="utf-8", newline="") as file:
        header = ["algorithm", "phase", *TERMS]
        csv.writer(file, lineterminator="\n").writerows([header, *sorted(rows)])
    costs.estimate_costs.cache_clear()
    costs.load_coefficients.cache_clear()


def report_choices(family, shape_count, ctx):
    """Print how the chosen algorithm compares with the fastest, and each one's best speed-up."""
    rng = np.random.default_rng(2)
    slowdowns = []
    best_speedups = {}
    while len(slowdowns) < shape_count:
        shape = draw_shape(rng, ctx)._replace(total_query_count=0)
        estimates = [
            estimate
            for estimate in estimate_costs(shape, family)
            if estimate.total_seconds < 3 * MAX_SECONDS_PER_SHAPE
        ]
        if len(estimates) < 2 or not 1e-3 < estimates[0].total_seconds < MAX_SECONDS_PER_SHAPE:
            continue
        seconds = {}
        for estimate in estimates:
            timing = measure_algorithm(estimate.algorithm, shape, ctx)
            if timing is not None:
                seconds[estimate.algorithm.name] = sum(timing)
        chosen = next(iter(seconds))
        fastest, second_fastest = sorted(seconds, key=seconds.get)[:2]
        speedup = seconds[second_fastest] / seconds[fastest]
        best_speedups[fastest] = max(best_speedups.get(fastest, 1), speedup)
        slowdowns.append(seconds[chosen] / seconds[fastest])
    print(
        f"{family or 'portable'}: the choice takes {np.mean(slowdowns):.2f}x the fastest; "
        f"worst {max(slowdowns):.2f}x"
    )
    speedups = ", ".join(f"{name} {speedup:.1f}x" for name, speedup in best_speedups.items())
    print(f"    greatest gains: {speedups}")


def time_kernel_loading(cache_directory, names):
    """Return the seconds that a new process takes to load each of the kernels `names`."""
    environment = os.environ | {"NUMBA_CACHE_DIR": cache_directory}
    command = [sys.executable, "-c", TIME_LOADING_SCRIPT, *names]
    return [float(line) for line in subprocess.check_output(command, env=environment).split()]


def report_kernels():
    """Print the time to compile each CPU kernel, and to load a compiled one."""
    names = list(registry.CPU_KERNELS)
    for name in names:
        with tempfile.TemporaryDirectory() as empty_directory:
            (seconds,) = time_kernel_loading(empty_directory, [name])
        print(f"{name}: {seconds:.1f} s to compile", flush=True)
    loading.warm_up()
    first, *rest = time_kernel_loading(os.environ.get("NUMBA_CACHE_DIR", ""), names)
    print(f"Loading: {first:.2f} s for the first kernel, and {np.mean(rest):.3f} s for another")


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.costs", description=__doc__)
    parser.add_argument("names", nargs="*", help="names of algorithms, or kernels (default: all)")
    parser.add_argument("--backend", choices=["numpy", "cupy"], default="numpy")
    parser.add_argument("--jobs", type=int, default=200, help="shapes timed for each algorithm")
    options = parser.parse_args()
    ctx = Context.named(options.backend, threads=1, engine="tuned")
    families = ["cuda"] if ctx.on_gpu else [None, "cpu"]
    if not ctx.on_gpu and options.names in ([], ["kernels"]):
        report_kernels()
    for algorithm in ALGORITHMS:
        is_selected = not options.names or algorithm.name in options.names
        if is_selected and algorithm.family in families:
            save_coefficients(algorithm, fit_coefficients(algorithm, options.jobs, ctx))
    if not options.names:
        for family in families:
            report_choices(family, options.jobs // 2, ctx)


if __name__ == "__main__":
    main()
