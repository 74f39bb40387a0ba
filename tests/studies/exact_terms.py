"""The columns of a study's table, by quadrature or in closed form.

Given the distance of neighbour k + 1, the k nearest rows are independent draws from the law within
that distance, and the law's mass there is Beta(k + 1, n − k). That turns kNN into integrals.
"""

import numpy as np
from scipy import special, stats
from scipy.integrate import cumulative_trapezoid


def nodes(count):
    """Gauss-Legendre nodes and weights on (0, 1)."""
    u, w = np.polynomial.legendre.leggauss(count)
    return (u + 1) / 2, w / 2


def masses(n, k):
    u, w = nodes(48)
    return stats.beta.ppf(u, k + 1, n - k), w


def squared_terms(bias2, variance, noise):
    mse = bias2 + variance
    return {"bias2": bias2, "variance": variance, "noise": noise, "mse": mse, "epe": mse + noise}


def main_terms(error, bayes, main):
    return {
        "error": error,
        "bayes_error": bayes,
        "bias": main - bayes,
        "net_variance": error - main,
    }


class KnnOnALine:
    """`law` is a SciPy distribution, with next to no mass outside `ends`."""

    def __init__(self, law, ends, n, k, points=1500):
        self.k, self.grid = k, np.linspace(*ends, 20_001)
        self.density = law.pdf(self.grid)
        self.x = ends[0] + (ends[1] - ends[0]) * (np.arange(points) + 0.5) / points
        self.weights = law.pdf(self.x) / law.pdf(self.x).sum()
        mass, self.mass_weights = masses(n, k)
        low, high = 0.0, np.full((points, len(mass)), float(ends[1] - ends[0]))
        for _ in range(40):
            middle = (low + high) / 2
            short = law.cdf(self.x[:, None] + middle) - law.cdf(self.x[:, None] - middle) < mass
            low, high = np.where(short, middle, low), np.where(short, high, middle)
        self.radius = high

    def within(self, values):
        """The mean of a function, given on `grid`, over each window: `(points, radii)`."""

        def integral(f):
            running = cumulative_trapezoid(f * self.density, self.grid, initial=0)
            ends = (self.x[:, None] + side * self.radius for side in (1, -1))
            return np.subtract(*(np.interp(end, self.grid, running) for end in ends))

        return integral(values) / integral(1)

    def squared(self, truth, variance):
        mean, square = (self.within(truth(self.grid) ** power) for power in (1, 2))
        spread = (square - mean**2 + self.within(variance(self.grid))) / self.k
        expected = mean @ self.mass_weights
        total = (spread + mean**2) @ self.mass_weights - expected**2
        parts = (expected - truth(self.x)) ** 2, total, variance(self.x)
        return squared_terms(*(part @ self.weights for part in parts))

    def votes(self, chance, costs):
        """Two classes; no vote may be tied."""
        (_, false_one), (false_zero, _) = costs
        needed = np.floor(self.k * false_one / (false_one + false_zero))
        ones = stats.binom.sf(needed, self.k, self.within(chance(self.grid))) @ self.mass_weights
        zero, one = false_zero * chance(self.x), false_one * (1 - chance(self.x))
        risks = zero + ones * (one - zero), np.minimum(zero, one), np.where(ones > 0.5, one, zero)
        return main_terms(*(risk @ self.weights for risk in risks))

    def medians(self, truth, noise, levels):
        """An odd k, and a symmetric SciPy distribution of `noise`; `levels` must cover y."""
        below = np.array([self.within(noise.cdf(y - truth(self.grid))) for y in levels])
        half = (self.k + 1) // 2
        cdf = special.betainc(half, half, below.clip(0, 1)) @ self.mass_weights
        other = noise.cdf(levels[:, None] - truth(self.x))
        error = np.trapezoid(cdf * (1 - other) + other * (1 - cdf), levels, axis=0)
        scores = special.ndtri(cdf.clip(1e-15, 1 - 1e-15))  # nearly straight, so it interpolates
        gaps = np.array([np.interp(0, column, levels) for column in scores.T]) - truth(self.x)
        steps = np.linspace(0, np.abs(gaps).max(), 20_001)
        extra = cumulative_trapezoid(2 * noise.cdf(steps) - 1, steps, initial=0)
        bayes, bias = noise.expect(abs), np.interp(np.abs(gaps), steps, extra) @ self.weights
        return main_terms(error @ self.weights, bayes, bayes + bias)


def knn_on_normal_features(n, p, k, noise):
    """For the truth x₁. A normal vector's moments within a ball are noncentral chi-squares."""
    mass, mass_weights = masses(n, k)
    lengths, weights = special.roots_genlaguerre(40, p / 2 - 1)
    length, weights = 2 * lengths[:20, None], weights[:20] / weights.sum()
    edge = stats.ncx2.ppf(mass, p, length)
    first, second = (stats.ncx2.cdf(edge, p + more, length) / mass for more in (2, 4))
    x2 = length / p
    spread = (first + x2 * (second - first**2) + noise) / k
    bias2 = x2[:, 0] * (first @ mass_weights) ** 2
    variance = (spread + x2 * first**2) @ mass_weights - bias2
    return squared_terms(bias2 @ weights, variance @ weights, noise)


def constant_fit(n, spread, noise):
    """`spread` is the variance of the truth over the features."""
    return squared_terms(spread, (spread + noise) / n, noise)


def plane_on_normal_features(n, p, noise):
    """For a linear truth, from the mean of an inverse Wishart matrix."""
    return squared_terms(0.0, noise * (1 / n + (1 + 1 / n) * p / (n - p - 2)), noise)


def polynomial_on_a_line(draw, rule, truth, n, degree, noise, replicates=2_000_000):
    """Quadrature over x and the noise. Only the designs are simulated, and far more often."""
    rng, (x, weights), coefs, inverses = np.random.default_rng(0), rule, [], 0
    for _ in range(replicates // 5000):
        rows = draw(rng, (5000, n))
        basis = np.polynomial.polynomial.polyvander(rows, degree)
        inverse = np.linalg.inv(basis.mT @ basis)
        coefs.append((inverse @ (basis.mT @ truth(rows)[..., None]))[..., 0])
        inverses += inverse.sum(axis=0)
    coefs, basis = np.concatenate(coefs), np.polynomial.polynomial.polyvander(x, degree)
    covariance = np.cov(coefs.T) + noise * inverses / replicates
    bias2, variance = (
        (basis @ coefs.mean(axis=0) - truth(x)) ** 2,
        np.vecdot(basis @ covariance, basis),
    )
    return squared_terms(bias2 @ weights, variance @ weights, noise)
