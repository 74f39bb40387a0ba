"""Studies of coefficients, against hand-written loops; times are for one replicate."""

from functools import partial

import numpy as np
import statsmodels.api as sm
from scipy.special import stdtrit

import knn_xp as kx
from bench.harness import Row

CORRELATION = 0.35
NOISE_SD = 2.0
NONZERO_COUNT = 5
BATCH_SIZE = 50
# n, p, cov, our replicates, and those of a loop.
WORKLOADS = [
    (100, 5, None, 20_000, 2_000),
    (100, 5, "HC3", 20_000, 2_000),
    (100, 20, None, 5_000, 1_000),
    (100, 20, "HC3", 5_000, 1_000),
    (500, 50, "HC3", 1_000, 200),
]


def create_true_coefficients(p):
    return np.array([0] + NONZERO_COUNT * [1] + (p - NONZERO_COUNT) * [0], float)


def iterate_samples(n, p, replicates, batch_shape=()):
    """Yield design matrices, which start with a column of ones, and their responses."""
    rng = np.random.default_rng(0)
    indices = np.arange(p)
    factor = np.linalg.cholesky(CORRELATION ** np.abs(indices[:, None] - indices))
    true = create_true_coefficients(p)
    for _ in range(replicates // int(np.prod(batch_shape))):
        X = np.ones((*batch_shape, n, p + 1))
        X[..., 1:] = rng.standard_normal((*batch_shape, n, p)) @ factor.T
        yield X, X @ true + NOISE_SD * rng.standard_normal((*batch_shape, n))


def fit_with_numpy(X, y, cov):
    """Return the coefficients and their standard errors, of one training set or a batch."""
    n, term_count = X.shape[-2:]
    inverse = np.linalg.inv(X.mT @ X)
    coef = np.matvec(inverse, np.vecmat(y, X))
    residuals = y - np.matvec(X, coef)
    if cov is None:
        variance = np.vecdot(residuals, residuals)[..., None] / (n - term_count)
        return coef, np.sqrt(variance * np.linalg.diagonal(inverse))
    influences = X @ inverse
    scaled_residuals = residuals / (1 - np.vecdot(influences, X))
    return coef, np.sqrt(np.vecmat(scaled_residuals**2, influences**2))


def fit_with_statsmodels(X, y, cov):
    fit = sm.OLS(y, X).fit(cov_type=cov or "nonrobust")
    return fit.params, fit.bse


def run_loop(fit, n, p, cov, replicates, batch_shape=()):
    """Return the coverage of each coefficient, and its standard error."""
    fits = [fit(X, y, cov) for X, y in iterate_samples(n, p, replicates, batch_shape)]
    coef, errors = (np.reshape(values, (-1, p + 1)) for values in zip(*fits, strict=True))
    is_covered = abs(coef - create_true_coefficients(p)) <= stdtrit(n - p - 1, 0.975) * errors
    return is_covered.mean(axis=0), np.sqrt(0.95 * 0.05 / len(coef))


def run_study(n, p, cov, replicates, threads):
    problem = kx.problems.sparse_linear(p, NONZERO_COUNT, CORRELATION, noise_sd=NOISE_SD)
    model = kx.Linear(cov=cov)
    study = kx.simulate(problem, model, n, replicates, measures=["coef"], threads=threads)
    table = study.table(per_coefficient=True)
    return table.coverage.to_numpy(), table.coverage_se.to_numpy()


def is_same_coverage(ours, theirs):
    return bool(np.all(abs(ours[0] - theirs[0]) < 5 * np.hypot(ours[1], theirs[1])))


def rows(options):
    for n, p, cov, replicates, loop_replicates in WORKLOADS:
        numpy_loop = partial(run_loop, fit_with_numpy, n, p, cov, loop_replicates)
        statsmodels_replicates = loop_replicates // 4
        yield Row(
            f"Coverage of {cov or 'classical'} intervals, {n} x {p}",
            partial(run_study, n, p, cov, replicates, options.threads),
            {
                "NumPy loop": numpy_loop,
                "NumPy batches": partial(numpy_loop, batch_shape=(BATCH_SIZE,)),
                "statsmodels": partial(
                    run_loop, fit_with_statsmodels, n, p, cov, statsmodels_replicates
                ),
            },
            is_same_coverage,
            target=2,
            units={
                "ours": replicates,
                "NumPy loop": loop_replicates,
                "NumPy batches": loop_replicates,
                "statsmodels": statsmodels_replicates,
            },
        )
