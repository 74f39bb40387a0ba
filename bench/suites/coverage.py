"""The coverage of 90% intervals and sets on real tables, in rows that the fit has not seen.

Each table is split into five folds, and up to 1,000 rows are predicted. `--only "plain, panel"`
takes under a minute; learned weights take a few minutes.
"""

from functools import partial
from itertools import product

import numpy as np
from sklearn.model_selection import KFold

import knn_xp as kx
from bench.harness import Check
from bench.suites.tables import KS, MAX_TEST_ROWS, OTHER_TABLES, PANEL, load_table

LEVEL = 0.9
MIN_COVERAGE = 0.88
MAX_COVERAGE = 0.94
MODELS = {
    "plain": [kx.KNN(KS), kx.Ridge([0.1, 1, 10, 100])],
    "learned weights": [kx.KNN(KS, feature_weights="learn")],
}
TABLES = {"panel": PANEL, "other tables": OTHER_TABLES}


def rows(options):
    for (model_name, models), (tables_name, tables) in product(MODELS.items(), TABLES.items()):
        tuned = kx.Tuned([kx.Preprocessed(model) for model in models])
        check = partial(check_coverage, tuned, tables, options.threads)
        yield Check(f"{model_name}, {tables_name}", check)


def check_coverage(model, tables, threads):
    """The target applies to the mean, since one table's coverage has an error of 1 to 3 points."""
    coverages = {table.name: measure_coverage(model, table, threads) for table in tables}
    mean_coverage = np.mean(list(coverages.values()))
    details = "; ".join(f"{name} {coverage:.1%}" for name, coverage in coverages.items())
    figures = f"{mean_coverage:.1%} (target {MIN_COVERAGE:.0%} to {MAX_COVERAGE:.0%})"
    return MIN_COVERAGE <= mean_coverage <= MAX_COVERAGE, f"{figures}\n    {details}"


def measure_coverage(model, table, threads):
    frame, targets = load_table(table)
    has_classes = targets.shape[1] > 1
    y = targets.argmax(axis=1) if has_classes else targets[:, 0]
    loss = "zero_one" if has_classes else "squared"
    is_covered = []
    for train, test in KFold(5, shuffle=True, random_state=0).split(frame):
        fit = model.fit(frame.iloc[train], y[train], loss=loss, threads=threads)
        if has_classes:
            sets = fit.predict_set(frame.iloc[test], level=LEVEL)[0]
            is_covered.extend((sets & (fit.classes == y[test, None])).any(axis=1))
        else:
            lower, upper = fit.predict_interval(frame.iloc[test], level=LEVEL)
            is_covered.extend((lower[0] <= y[test]) & (y[test] <= upper[0]))
        if len(is_covered) >= MAX_TEST_ROWS:
            break
    return np.mean(is_covered)
