"""A default study of Linear or Ridge on one thread, against an expert's NumPy loop; per replicate.

The truth is linear and the features are standard normal. The expert works on batches, with one
`inv` or `eigh` for all settings, and integrates over the noise and the test points in closed form.
A row agrees only if both sides reach the same mse and the same standard error, so equal times per
replicate are equal times to an error.
"""

import numpy as np
from threadpoolctl import threadpool_limits

import knn_xp as kx
from bench.harness import Row

BATCH_SIZE = 50
ALPHAS = np.geomspace(0.1, 100, 10)
# Each side estimates its standard error to within about 7%.
MAX_SE_RATIO = 1.3

# Model, n, p, replicates and target.
WORKLOADS = [
    (kx.Linear(), 100, 5, 20_000, 3),
    (kx.Linear(), 100, 20, 5_000, 2),
    (kx.Linear(), 500, 100, 400, 1.5),
    (kx.Ridge(ALPHAS), 100, 20, 3_000, 2),
    (kx.Ridge(ALPHAS), 200, 100, 400, 2),
    (kx.Ridge(ALPHAS), 100, 200, 500, 2),
]


def compute_linear_errors(X, means, coef):
    """Return the mse `(batch, 1)` of least squares on the centred rows `X`."""
    inverse = np.linalg.inv(X.mT @ X)
    intercept_variance = 1 / X.shape[1] + np.vecdot(means, np.matvec(inverse, means))
    return (intercept_variance + np.linalg.trace(inverse))[:, None]


def compute_ridge_errors(X, means, coef):
    """Return the mse `(batch, alphas)`, from the eigenvectors of the smaller Gram matrix."""
    _, n, p = X.shape
    if p < n:
        eigenvalues, vectors = np.linalg.eigh(X.mT @ X)
        coef_parts = coef @ vectors
        mean_parts = np.vecmat(means, vectors)
    else:  # Centring leaves n − 1 positive eigenvalues.
        eigenvalues, vectors = np.linalg.eigh(X @ X.mT)
        eigenvalues = eigenvalues[:, 1:]
        vectors = vectors[:, :, 1:] / np.sqrt(eigenvalues)[:, None, :]
        coef_parts = np.vecmat(X @ coef, vectors)
        mean_parts = np.vecmat(np.matvec(X, means), vectors)
    shrinkage = eigenvalues[:, None, :] / (eigenvalues[:, None, :] + ALPHAS[:, None])
    slope_bias2 = coef @ coef - np.matvec(shrinkage * (2 - shrinkage), coef_parts**2)
    intercept_bias = (means @ coef)[:, None] - np.matvec(shrinkage, coef_parts * mean_parts)
    variance = 1 / n + np.matvec(shrinkage**2, (1 + mean_parts**2) / eigenvalues)
    return slope_bias2 + intercept_bias**2 + variance


@threadpool_limits.wrap(limits=1)
def run_expert_loop(compute_errors, n, coef, replicate_count):
    rng = np.random.default_rng(0)
    mean_weights = np.full(n, 1 / n)
    errors = []
    for _ in range(replicate_count // BATCH_SIZE):
        X = rng.standard_normal((BATCH_SIZE, n, len(coef)))
        means = mean_weights @ X
        X -= means[:, None, :]
        errors.append(compute_errors(X, means, coef))
    errors = np.concatenate(errors)
    return errors.mean(axis=0), errors.std(axis=0, ddof=1) / len(errors) ** 0.5


def run_study(problem, model, n, replicate_count):
    mse = kx.simulate(problem, model, n, replicate_count, threads=1).statistics["mse"]
    return mse.value, mse.se


def has_equal_errors(ours, theirs):
    (our_mse, our_se), (their_mse, their_se) = ours, theirs
    is_close = np.abs(our_mse - their_mse) < 4 * np.hypot(our_se, their_se)
    return bool(np.all(is_close & (our_se < MAX_SE_RATIO * their_se)))


def create_row(model, n, p, replicate_count, target):
    coef = np.full(p, p**-0.5)
    problem = kx.Problem(lambda X: X @ coef, kx.Normal(p=p), noise_sd=1)
    is_ridge = isinstance(model, kx.Ridge)
    compute_errors = compute_ridge_errors if is_ridge else compute_linear_errors
    return Row(
        f"{model.label}{', 10 alphas' * is_ridge}, {n} x {p}",
        lambda: run_study(problem, model, n, replicate_count),
        {"NumPy": lambda: run_expert_loop(compute_errors, n, coef, replicate_count)},
        has_equal_errors,
        target=target,
        units=dict.fromkeys(("ours", "NumPy"), replicate_count),
    )


def rows(options):
    for workload in WORKLOADS:
        yield create_row(*workload)
