"""What least squares converges to, and what each column costs.

Even when the truth is curved, the coefficients approach those of the best linear predictor. Each
column that is added lowers the bias and raises the variance by about σ²/n.
"""

import argparse
import importlib

import matplotlib.pyplot as plt
import numpy as np

import knn_xp as kx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", default="numpy", help="numpy or cupy")
parser.add_argument("--out", default="08_least_squares.png", help="where to save the picture")
args = parser.parse_args()
xp = importlib.import_module(args.backend)

plt.style.use("tableau-colorblind10")
plt.rc("axes.spines", top=False, right=False)
figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.4), layout="constrained")
sets = 200


def training_sets(problem, n):
    X, y = problem.sample(sets * n)
    return xp.asarray(X.reshape(sets, n, -1)), xp.asarray(y.reshape(sets, n))


# For (x₁ + 1)³ / 2 on [−1, 1]², E[XX']⁻¹E[XY] is 1 + 1.8 x₁ + 0 x₂.
sizes = [10, 30, 100, 300, 1000, 3000]
fits = [kx.lstsq(*training_sets(kx.problems.cubic(p=2), n)) for n in sizes]
estimates = [xp.concat([fit.intercept[:, None], fit.coef], axis=1) for fit in fits]
estimates = np.from_dlpack(xp.stack(estimates), device="cpu")
low, middle, high = np.quantile(estimates, [0.1, 0.5, 0.9], axis=1)
for j, (name, limit) in enumerate({"Intercept": 1, "x₁": 1.8, "x₂": 0}.items()):
    left.fill_between(sizes, low[:, j], high[:, j], alpha=0.2)
    left.semilogx(sizes, middle[:, j], "os^"[j] + "-", label=f"{name}, with limit {limit}")
    left.axhline(limit, color="black", linestyle=":", linewidth=1)
    print(f"{name}: {middle[-1, j]:.3f} at n = {sizes[-1]}")
left.set(title="A linear fit to (x₁ + 1)³ / 2", xlabel="Training rows, n")
left.set(ylabel=f"Median and middle 80% of {sets} fits", ylim=(-1, 3.6))
left.legend(frameon=False)

# Twenty columns that matter less and less, and fits to the first p of them.
n, p = 200, np.arange(1, 21)
problem = kx.Problem(lambda X: sum(0.3 * 0.8**j * X[:, j] for j in range(20)), kx.Normal(p=20), 1)
study = kx.simulate(problem, kx.Linear(columns=p), n, sets, backend=args.backend)
right.plot(p, (p + 1) / n, color="#E69F00", linewidth=6, alpha=0.5, label="σ² (p + 1) / n")
study.plot(right, terms=["mse", "bias2", "variance"])
right.set(title=f"Adding columns, n = {n}", xlabel="Columns used, p")
figure.savefig(args.out)
