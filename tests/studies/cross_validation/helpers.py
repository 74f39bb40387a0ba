"""Helpers for the tests that cross-validate on each back end."""

import knn_xp as kx


def run_cross_validation(be, X, y, models, **options):
    """Call `cross_validate` with the arrays and the engine of the back end `be`."""
    return kx.cross_validate(be.array(X), be.array(y), models, engine=be.engine, **options)
