"""Splits the tests into a default tier and an `exhaustive` tier, which `.ci/run` adds.

A test with several parametrisations has a case for each combination of their values. The default
tier keeps a subset in which every pair of values still occurs together. A slow test keeps fewer: it
is marked `default_cases(count)`, or `exhaustive` to keep none.
"""

import itertools
from collections import defaultdict


def select_pairwise_cases(cases):
    """The indices of a few `cases` that hold every pair of values that occurs in any case.

    A case is a tuple with one value for each parametrisation. The choice is greedy and prefers new
    values, so the first few indices are already diverse.
    """
    values = [set(enumerate(case)) for case in cases]
    pairs = [set(itertools.combinations(enumerate(case), 2)) for case in cases]
    uncovered_values = set().union(*values)
    uncovered_pairs = set().union(*pairs)

    def count_gains(index):
        return len(values[index] & uncovered_values), len(pairs[index] & uncovered_pairs)

    selected = []
    while uncovered_values or uncovered_pairs:
        best = max(range(len(cases)), key=count_gains)
        selected.append(best)
        uncovered_values -= values[best]
        uncovered_pairs -= pairs[best]
    return selected


def get_case(item):
    """One id for each `parametrize` marker and parametrised fixture of a test."""
    return tuple(item.callspec._idlist)


def mark_exhaustive_cases(items):
    items_by_test = defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and not item.get_closest_marker("exhaustive"):
            # The GPU's cases are covered apart, so that the CPU's are the same on every machine.
            is_on_gpu = item.get_closest_marker("gpu") is not None
            items_by_test[item.parent.nodeid, item.originalname, is_on_gpu].append(item)
    for test_items in items_by_test.values():
        selected = select_pairwise_cases([get_case(item) for item in test_items])
        for limit in test_items[0].iter_markers("default_cases"):
            selected = selected[: limit.args[0]]
        for index, item in enumerate(test_items):
            if index not in selected:
                item.add_marker("exhaustive")
