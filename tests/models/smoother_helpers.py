"""Data and predictions that the tests of the smoothers share."""

import numpy as np

from knn_xp.models import Training


def draw_sample(n, p=1, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.random((n, p))
    return X, np.sin(6 * X[:, 0]) + rng.normal(0, 0.3, n), rng.uniform(0.1, 0.9, (9, p))


def predict(be, model, *arrays, **options):
    return be.host(model.predict(*map(be.array, arrays), engine=be.engine, **options))


def predict_by_refits(model, X, y, rows=None, weights=None):
    """`(rows, settings)`, from a batch of data sets that each lack one row."""
    rows = np.arange(len(y)) if rows is None else rows
    remaining = np.array([np.delete(np.arange(len(y)), row) for row in rows])
    weights = None if weights is None else weights[remaining]
    return model.predict(X[remaining], y[remaining], X[rows, None], sample_weight=weights)[..., 0]


def predict_held_out(be, model, X, y, weights=None):
    """`(batch, n, settings)` for `X` `(batch, n, p)`, computed in two tiles."""
    ctx, weights = be.context(), None if weights is None else be.array(weights)
    fit = model.train(Training(be.array(X), be.array(y[..., None]), weights=weights), ctx)
    parts = (fit.leave_one_out(tile, ctx)[0] for tile in (slice(0, 1), slice(1, X.shape[1])))
    return np.concat([be.host(part.values)[..., 0] for part in parts], axis=1)
