"""`lstsq` and its result, and the sparse and non-negative fits of `LinearRegression`.

`fitting` checks the arguments, `solver` fits the batch, and `result` is what users see.
"""

from knn_xp.least_squares.fitting import CollinearityWarning, lstsq
from knn_xp.least_squares.result import Interval, LeastSquares

__all__ = ["CollinearityWarning", "Interval", "LeastSquares", "lstsq"]
