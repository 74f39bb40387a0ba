"""The default tier keeps every pair of a test's parameter values."""

import itertools

import pytest

from tests.tiers import select_pairwise_cases


@pytest.mark.parametrize("sizes", [(5,), (3, 4), (3, 6, 2), (3, 3, 3, 3)], ids=str)
def test_the_selected_cases_hold_every_pair(sizes):
    cases = list(itertools.product(*map(range, sizes)))
    selected = [cases[index] for index in select_pairwise_cases(cases)]
    for axes in itertools.combinations(range(len(sizes)), min(2, len(sizes))):
        expected = set(itertools.product(*(range(sizes[axis]) for axis in axes)))
        assert {tuple(case[axis] for axis in axes) for case in selected} == expected


def test_few_cases_are_selected_and_the_first_hold_every_value():
    cases = list(itertools.product(range(3), repeat=4))
    selected = [cases[index] for index in select_pairwise_cases(cases)]
    assert len(selected) <= 15
    assert [set(column) for column in zip(*selected[:3], strict=True)] == [{0, 1, 2}] * 4
