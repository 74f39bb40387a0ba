"""Small calls in a loop, in a new process: how soon `engine="auto"` reaches the tuned speed."""

from functools import partial

from bench.harness import Check, shown
from bench.suites.commands import python

TIMEOUT_SECONDS = 4
# A call counts as tuned once it takes at most this many times as long as after `warm_up()`.
TUNED_FACTOR = 1.5

SCRIPT = """
import sys, time, numpy as np, knn_xp as kx
rng = np.random.default_rng(0)
exec(sys.argv[1])
call = eval("lambda: " + sys.argv[2])

def time_calls(seconds):
    start = previous = time.perf_counter()
    while previous < start + seconds:
        call()
        now = time.perf_counter()
        yield previous - start, now - previous
        previous = now

starts, durations = np.array(list(time_calls(float(sys.argv[3])))).T
kx.warm_up()
tuned_seconds = np.median([duration for _, duration in time_calls(0.5)])
is_tuned = durations <= float(sys.argv[4]) * tuned_seconds
print(np.median(durations[:9]), tuned_seconds, min(starts[is_tuned], default=np.inf))
"""
TABLE = "X = rng.normal(size=({}, {})); y = X[:, 0] + rng.normal(size=len(X))"
INDEX = TABLE + "; index = kx.Index(X)"
ESTIMATOR = TABLE + "; import knn_xp.estimators as e; model = e.KNeighborsRegressor().fit(X, y)"
STUDY = "kx.simulate(kx.problems.cosine_cubic(), kx.KNN(range(1, 31)), 80, 200)"
# Name, set-up and call.
CALLS = [
    ("one query on an Index, 240,000 x 2", INDEX.format(240_000, 2), "index.query(X[:1], 5)"),
    ("one query on an Index, 20,000 x 64", INDEX.format(20_000, 64), "index.query(X[:1], 5)"),
    ("one radius query, 50,000 x 3", INDEX.format(50_000, 3), "index.within(X[:1], 0.2)"),
    ("predicting one row, 20,000 x 6", ESTIMATOR.format(20_000, 6), "model.predict(X[:1])"),
    ("neighbors, 150,000 x 1, k=7", TABLE.format(150_000, 1), "kx.neighbors(X, y[:, None], 7)"),
    ("cross_validate, 500 x 3", TABLE.format(500, 3), "kx.cross_validate(X, y, kx.KNN([1, 9]))"),
    ("a study of 200 replicates", "", STUDY),
]


def measure_loop(setup, call):
    output = python("-c", SCRIPT, setup, call, TIMEOUT_SECONDS, TUNED_FACTOR)
    first_seconds, tuned_seconds, delay_seconds = map(float, output.split())
    figures = f"from {shown(first_seconds)} to {shown(tuned_seconds)}, after {delay_seconds:.2f} s"
    return delay_seconds <= 1, f"{figures} (target 1 s)"


def rows(options):
    for name, setup, call in CALLS:
        yield Check(name, partial(measure_loop, setup, call))
