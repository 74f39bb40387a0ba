"""Closed forms: the curse of dimensionality, the rates of kNN, Cover-Hart and double descent.

Arguments are numbers or arrays that broadcast together. Results are float64, on their back end.
"""

import math
from typing import Any

import numpy as np

from knn_xp.backend import Array, Context, namespace, to_host
from knn_xp.backend.arrays import float64
from knn_xp.backend.inputs import as_numbers
from knn_xp.backend.libraries import for_any_library

__all__ = [
    "best_k",
    "compute_ridgeless_mse",
    "cover_hart",
    "cube_edge",
    "effective_parameters",
    "error_rate",
    "median_nearest_distance",
    "sample_size",
]

_SHARE = (lambda x: (x >= 0) & (x <= 1), "a share from 0 to 1")
_COUNT = (lambda x: x >= 1, "a finite number of at least 1")
_VARIANCE = (lambda x: x >= 0, "a finite number of at least 0")
_RULES = {
    "fraction": _SHARE,
    "bayes_error": _SHARE,
    "n": _COUNT,
    "p": _COUNT,
    "k": _COUNT,
    "noise_variance": _VARIANCE,
    "signal_variance": _VARIANCE,
    "omitted_variance": _VARIANCE,
    "eps": (lambda x: x > 0, "a finite number above 0"),
    "classes": (lambda x: (x >= 2) & (x == namespace(x).floor(x)), "a whole number of at least 2"),
}


@for_any_library
def cube_edge(fraction: Any, p: Any) -> Array:
    """The edge length of a sub-cube that contains a fraction of the unit cube: fraction^(1/p).

    Parameters
    ----------
    fraction : float or array
        The fraction of the volume, from 0 to 1.
    p : float or array
        The number of features.

    Examples
    --------
    >>> cube_edge([0.01, 0.1], p=10).round(2)
    array([0.63, 0.79])
    """
    fraction, p = _checked(fraction=fraction, p=p)
    return fraction ** (1 / p)


@for_any_library
def median_nearest_distance(n: Any, p: Any) -> Array:
    """The median distance from the centre of the unit ball to the nearest of n uniform points.

    It is (1 − 2^(−1/n))^(1/p).

    Parameters
    ----------
    n : float or array
        The number of training rows.
    p : float or array
        The number of features.

    Examples
    --------
    >>> print(median_nearest_distance(n=500, p=10).round(2))
    0.52
    """
    n, p = _checked(n=n, p=p)
    return (-namespace(n).expm1(-math.log(2) / n)) ** (1 / p)


@for_any_library
def best_k(n: Any, p: Any) -> Array:
    """The growth rate of the best k for a Lipschitz truth: n^(2/(2+p)), up to a constant factor.

    Parameters
    ----------
    n : float or array
        The number of training rows.
    p : float or array
        The number of features.

    Examples
    --------
    >>> best_k([100, 10_000], p=2)
    array([ 10., 100.])
    """
    n, p = _checked(n=n, p=p)
    return n ** (2 / (2 + p))


@for_any_library
def error_rate(n: Any, p: Any) -> Array:
    """The rate of kNN's bias² + variance at `best_k`: n^(−2/(2+p)), up to a constant factor.

    Parameters
    ----------
    n : float or array
        The number of training rows.
    p : float or array
        The number of features.

    Examples
    --------
    >>> error_rate([100, 10_000], p=2)
    array([0.1 , 0.01])
    """
    return 1 / best_k(n, p)


@for_any_library
def sample_size(eps: Any, p: Any) -> Array:
    """The number of rows at which `error_rate` equals `eps`: eps^(−(2+p)/2).

    The result is infinite if it overflows float64.

    Parameters
    ----------
    eps : float or array
        The target error, above 0.
    p : float or array
        The number of features.

    Examples
    --------
    >>> sample_size(0.1, p=[2, 10]).round()
    array([1.e+02, 1.e+06])
    """
    eps, p = _checked(eps=eps, p=p)
    with np.errstate(over="ignore"):
        return eps ** (-(2 + p) / 2)


@for_any_library
def effective_parameters(n: Any, k: Any) -> Array:
    """The effective number of parameters of kNN, n/k, which is the trace of its smoother matrix.

    For other models, use `model.effective_parameters(X)`.

    Parameters
    ----------
    n : float or array
        The number of training rows.
    k : float or array
        The number of neighbours, from 1 to `n`.

    Examples
    --------
    >>> effective_parameters(80, k=[1, 10, 80])
    array([80.,  8.,  1.])
    """
    n, k = _checked(n=n, k=k)
    _require(k <= n, "k", k, "at most n, the number of training rows")
    return n / k


@for_any_library
def cover_hart(bayes_error: Any, classes: Any = 2) -> Array:
    """The Cover-Hart upper bound on the error rate of 1-NN as n → ∞.

    For a Bayes error R and c classes it is R (2 − R c / (c − 1)), which is at most 2R.

    Parameters
    ----------
    bayes_error : float or array
        The error rate of the Bayes classifier, from 0 to 1 − 1/c.
    classes : int or array, default 2
        The number of classes.

    Examples
    --------
    >>> cover_hart([0.0, 0.1, 0.5])
    array([0.  , 0.18, 0.5 ])
    """
    error, classes = _checked(bayes_error=bayes_error, classes=classes)
    guessing = (classes - 1) / classes
    _require(
        error <= guessing + 1e-12, "bayes_error", error, "at most 1 − 1/classes, as a guess attains"
    )
    return error * (2 - error / guessing)


@for_any_library
def compute_ridgeless_mse(
    n: Any, p: Any, noise_variance: Any = 1, signal_variance: Any = 0, omitted_variance: Any = 0
) -> Array:
    """The exact bias² + variance of minimum-norm least squares on p features, with no intercept.

    The features are independent and standard normal, and the truth is linear. With v the sum of
    `noise_variance` and `omitted_variance`, the result is `omitted_variance` plus

    - v p / (n − p − 1), if p < n − 1;
    - `signal_variance` (1 − n/p) + v n / (p − n − 1), if p > n + 1;
    - infinity in between, unless v is 0.

    Parameters
    ----------
    n : float or array
        The number of training rows.
    p : float or array
        The number of features in the fit.
    noise_variance : float or array, default 1
        The variance of the noise in y.
    signal_variance : float or array, default 0
        The sum of the squared true coefficients of the p fitted features.
    omitted_variance : float or array, default 0
        The same sum over any features that the fit leaves out.

    Examples
    --------
    >>> compute_ridgeless_mse(n=21, p=[10, 21, 42], signal_variance=4)
    array([1.  ,  inf, 3.05])
    """
    n, p, noise_variance, signal_variance, omitted_variance = _checked(
        n=n,
        p=p,
        noise_variance=noise_variance,
        signal_variance=signal_variance,
        omitted_variance=omitted_variance,
    )
    xp = namespace(n)
    rank = xp.minimum(n, p)
    residual_variance = noise_variance + omitted_variance
    # The mean trace of an inverse Wishart matrix is its rank over this.
    divisor = xp.abs(n - p) - 1
    noise_error = residual_variance * rank / xp.where(divisor > 0, divisor, 1.0)
    noise_error = xp.where((divisor <= 0) & (residual_variance > 0), xp.inf, noise_error)
    return omitted_variance + signal_variance * (1 - rank / p) + noise_error


def _checked(**given: Any) -> list[Array]:
    """The arguments as float64 arrays of one shape, each within its rule."""
    ctx = Context.of(*given.values())
    arrays = {name: float64(as_numbers(x, name, ctx)) for name, x in given.items()}
    for name, x in arrays.items():
        holds, rule = _RULES[name]
        _require(ctx.xp.isfinite(x) & holds(x), name, x, rule)
    try:
        return list(ctx.xp.broadcast_arrays(*arrays.values()))
    except ValueError:
        shapes = " and ".join(f"{name} {x.shape}" for name, x in arrays.items())
        raise ValueError(
            f"The shapes of {shapes} do not broadcast; for every pair, make one a column."
        ) from None


def _require(holds: Array, name: str, x: Array, rule: str) -> None:
    if len(wrong := to_host(x)[~to_host(holds)]):
        raise ValueError(f"{name}={wrong[0]:g} must be {rule}.")
