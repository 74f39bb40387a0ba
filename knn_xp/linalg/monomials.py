"""The monomials up to a total degree: their order, names and index tables.

Monomials are in scikit-learn's order, lowest total degree first. Index 0 is the constant.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np

type Monomial = tuple[tuple[int, int], ...]
"""(feature, power) pairs in increasing order of feature. The constant has none."""


def list_term_names(feature_names: Sequence[object] | None, p: int, degree: int) -> list[str]:
    """Return "intercept", and names such as `a^2*b` for the monomials in the first `p` features.

    Features without names are `x0`, `x1` and so on.
    """

    def format_factor(feature: int, power: int) -> str:
        name = str(feature_names[feature]) if feature_names else f"x{feature}"
        return name if power == 1 else f"{name}^{power}"

    names = [
        "*".join(format_factor(feature, power) for feature, power in monomial)
        for monomial in list_monomials(p, degree)[1:]
    ]
    return ["intercept", *names]


@functools.lru_cache(maxsize=8)
def list_monomials(p: int, degree: int) -> list[Monomial]:
    return [
        tuple(Counter(features).items())
        for total_degree in range(degree + 1)
        for features in itertools.combinations_with_replacement(range(p), total_degree)
    ]


@functools.lru_cache(maxsize=8)
def list_quotients(p: int, degree: int) -> list[dict[int, int]]:
    """For each monomial, map each of its features to the index of monomial / feature."""
    monomials = list_monomials(p, degree)
    indices = {monomial: index for index, monomial in enumerate(monomials)}

    def find_quotient(monomial: Monomial, feature: int) -> int:
        powers = Counter(dict(monomial)) - Counter([feature])
        return indices[tuple(powers.items())]

    return [
        {feature: find_quotient(monomial, feature) for feature, _ in monomial}
        for monomial in monomials
    ]


@functools.lru_cache(maxsize=8)
def build_recurrence_table(p: int, degree: int) -> np.ndarray:
    """Return the indices (a, b, c) of the earlier terms that make each Chebyshev term.

    The term is 2ab − c, or ab if c is −1. The table is `(terms, 3)`, and its rows for the constant
    and the linear terms are unused.
    """
    monomials = list_monomials(p, degree)
    indices = {monomial: index for index, monomial in enumerate(monomials)}
    table = np.full((len(monomials), 3), -1)
    for index in range(1 + p, len(monomials)):
        monomial = monomials[index]
        if len(monomial) > 1:
            table[index, 0] = indices[monomial[:-1]]
            table[index, 1] = indices[monomial[-1:]]
        else:
            feature, power = monomial[0]
            table[index, 0] = 1 + feature
            table[index, 1] = indices[((feature, power - 1),)]
            table[index, 2] = indices.get(((feature, power - 2),), 0)
    return table


@functools.lru_cache(maxsize=8)
def build_factor_indices(p: int, degree: int) -> np.ndarray:
    """Return the indices of each monomial's factors in a power table, `(max factors, terms)`.

    A *power table* holds the constant, then the p features to the power 1, then to the power 2,
    and so on. A monomial with fewer factors is padded with index 0, the constant.
    """
    indices = [
        [1 + (power - 1) * p + feature for feature, power in monomial]
        for monomial in list_monomials(p, degree)
    ]
    return np.array(list(itertools.zip_longest(*indices, fillvalue=0)))
