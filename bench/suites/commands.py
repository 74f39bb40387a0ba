"""Whole processes: the command line beside a pandas and scikit-learn script, and first runs."""

import os
import re
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

import knn_xp as kx
from bench.harness import Check, Row, shown
from knn_xp.backend.threads import run_parallel
from knn_xp.cli.arguments import parse_arguments
from knn_xp.cli.dataset import Dataset
from knn_xp.cli.files import reader
from knn_xp.cli.files.numerals import find_decimal_marks, parse_valid_numbers

# The job of `tune --cv 5 --model knn,linear`: standardise in each fold, and try k from 1 to 30.
SCRIPT = """
import sys, pandas as pd
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
X = pd.read_csv(sys.argv[1])
model = make_pipeline(StandardScaler(), KNeighborsRegressor(algorithm="brute"))
grid = {"kneighborsregressor__n_neighbors": range(1, 31)}
search = GridSearchCV(model, grid, scoring="neg_mean_squared_error", n_jobs=int(sys.argv[2]))
y = X.pop("y")
print("error", -search.fit(X, y).best_score_)
"""
MEASURE = """
import re, sys, time
from bench.suites import commands
start = time.perf_counter()
getattr(commands, sys.argv[1])(sys.argv[2], int(sys.argv[3]))
print(time.perf_counter() - start)
print(re.search(r"VmHWM:(.*)kB", open("/proc/self/status").read())[1])
"""


def python(*arguments, stderr=None, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(command, text=True, stderr=stderr, env=os.environ | environment)


def same_error(ours, theirs):
    """The folds differ, so the best errors are only close."""
    a, b = (float(re.findall(r"error ([\d.]+)", text)[-1]) for text in (ours, theirs))
    return abs(a / b - 1) < 0.2


def cold_and_warm(*arguments):
    times = []
    with tempfile.TemporaryDirectory() as cache:
        for environment in ({"NUMBA_CACHE_DIR": cache}, {}):
            start = time.perf_counter()
            python("-m", "knn_xp", *arguments, **environment)
            times.append(shown(time.perf_counter() - start))
    return True, f"empty cache {times[0]}, warm {times[1]}"


def write_numbers(path, millions):
    """A CSV file of 19 features and y, to six decimals."""
    names, rng = [*(f"x{j}" for j in range(19)), "y"], np.random.default_rng(0)
    with pyarrow.csv.CSVWriter(path, pa.schema(dict.fromkeys(names, "f8"))) as writer:
        for _ in range(millions):
            writer.write(pa.table(list(rng.normal(size=(20, 10**6)).round(6)), names))


def tune_options(path, threads):
    return parse_arguments(["tune", str(path), "--target", "y", "--threads", str(threads)])


def reading(path, threads):
    """From the file to checked columns of numbers, which is as far as pandas goes."""
    pa.set_cpu_count(threads)
    table = reader.read_table(str(path), ["y"], tune_options(path, threads), [])
    marks = find_decimal_marks(table, table.columns)

    def values(column):
        return parse_valid_numbers(table, column, marks.get(column, "."), "")

    return run_parallel(values, table.columns, threads)[-1]


def preparing(path, threads):
    """All that `tune` does before it fits: it also chooses the features and sorts the rows."""
    return Dataset(tune_options(path, threads)).rows.y


def same_values(ours, frame):
    return np.allclose(np.sort(ours), np.sort(frame.y), rtol=1e-15, atol=0)


def growth(job, path, threads):
    """Time and peak memory of a process that reads the file, and then one ten times as long."""
    if not (longer := path.with_stem("longer")).exists():
        write_numbers(longer, 10)
    small, large = (python("-c", MEASURE, job.__name__, x, threads) for x in (path, longer))
    small, large = (np.array(text.split(), float) for text in (small, large))
    seconds, memory = large / small
    figures = f"{seconds:.1f}x the time, {memory:.1f}x the memory ({large[1] / 1e6:.1f} GB)"
    return max(seconds, memory) < 13, figures


def rows(options):
    with tempfile.TemporaryDirectory() as folder:
        write_numbers(path := Path(folder, "numbers.csv"), 1)
        peers = {"pandas.read_csv": partial(pd.read_csv, path)}
        for job, target in [(reading, 0.67), (preparing, None)]:
            ours = partial(job, path, options.threads)
            yield Row(f"CSV of 1,000,000 x 20, {job.__name__}", ours, peers, same_values, target)
            run = partial(growth, job, path, options.threads)
            yield Check(f"CSV of 10,000,000 x 20, {job.__name__}", run)
    yield Check("simulate", partial(cold_and_warm, "simulate"))
    with tempfile.TemporaryDirectory() as folder:
        for n, p in [(200, 5), (10_000, 12)]:
            data, out = Path(folder, f"{n}.csv"), Path(folder, "out.csv")
            header = ",".join([*(f"x{j}" for j in range(p)), "y"])
            table = np.column_stack(kx.problems.friedman1(p).sample(n))
            np.savetxt(data, table, "%.6f", ",", header=header, comments="")
            for command, *more in [("tune",), ("resample",), ("predict", data, "--out", out)]:
                run = partial(cold_and_warm, command, data, *more, "--target", "y")
                yield Check(f"{command}, {n:,} x {p}", run)
            tune = (
                "tune",
                data,
                "--target",
                "y",
                "--cv",
                5,
                "--model",
                "knn,linear",
                "--threads",
                options.threads,
            )
            peers = {
                f"script with n_jobs={jobs}": partial(python, "-c", SCRIPT, data, jobs)
                for jobs in {1, options.threads}
            }
            ours = partial(python, "-m", "knn_xp", *tune)
            yield Row(f"tune --cv 5, {n:,} x {p}", ours, peers, same_error, 1)
