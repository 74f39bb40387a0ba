"""An oracle for polynomial least squares, in rational arithmetic."""

import itertools
import math
from fractions import Fraction

import numpy as np

to_fractions = np.vectorize(Fraction, otypes=[object])


def fit_in_fractions(X, y, degree, queries, intercept=True, weights=None, alpha=0):
    """Return the predictions, the rank, and the coefficients with zero for each collinear term."""
    monomials = [
        list(features)
        for total_degree in range(0 if intercept else 1, degree + 1)
        for features in itertools.combinations_with_replacement(range(X.shape[1]), total_degree)
    ]
    term_count = len(monomials)

    def evaluate_monomials(rows):
        return np.array([to_fractions(rows)[:, features].prod(axis=1) for features in monomials])

    columns = evaluate_monomials(X)
    weighted_columns = columns if weights is None else columns * to_fractions(weights)
    # The normal equations, with the right side as the last column.
    system = weighted_columns @ np.vstack([columns, to_fractions(y)]).T
    system[range(1, term_count), range(1, term_count)] += Fraction(alpha)

    # Bareiss's elimination stays in integers.
    denominator = math.lcm(*(Fraction(entry).denominator for entry in system.flat))
    system = np.vectorize(int, otypes=[object])(system * denominator)
    independent_terms = []
    determinant = 1
    for j in range(term_count):
        pivot = system[j, j]
        if pivot:
            below = system[j + 1 :, j:]
            below[...] = (pivot * below - np.outer(below[:, 0], system[j, j:])) // determinant
            independent_terms.append(j)
            determinant = pivot

    numerators = np.zeros(term_count, object)
    for j in reversed(independent_terms):
        numerators[j] = (determinant * system[j, -1] - system[j, :-1] @ numerators) // system[j, j]
    predictions = numerators @ evaluate_monomials(queries) / determinant
    coef = numerators / determinant
    return predictions.astype(float), len(independent_terms), coef.astype(float)
