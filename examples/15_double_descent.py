"""Double descent: the error of least squares peaks where it first interpolates, then falls."""

import importlib
from argparse import ArgumentParser

import matplotlib.pyplot as plt
import numpy as np

import knn_xp as kx

parser = ArgumentParser(description=__doc__)
parser.add_argument("--backend", default="numpy", help="numpy or cupy")
parser.add_argument("--out", default="15_double_descent.png", help="where to save the picture")
args = parser.parse_args()

# Feature j has the coefficient 1 / √j, and a fit uses the first p features.
n, noise_sd = 30, 0.5
p = np.arange(1, 91)
coefficients = importlib.import_module(args.backend).asarray(p**-0.5)
problem = kx.Problem(lambda X: X @ coefficients, kx.Normal(p=len(p)), noise_sd)
columns = [1, 3, 6, 10, 14, 18, 21, 23, 37, 40, 45, 52, 62, 75, 90]
model = kx.Linear(columns=columns, intercept=False)
table = kx.simulate(problem, model, n, replicates=300, backend=args.backend).table()

signal_variance = np.cumsum(1 / p)
omitted_variance = signal_variance[-1] - signal_variance
exact = kx.theory.compute_ridgeless_mse(n, p, noise_sd**2, signal_variance, omitted_variance)
for row in table[table.value.isin([6, 90])].itertuples():
    simulated = f"{row.mse:.3f} ± {row.mse_se:.3f}"
    print(f"p = {row.value}: simulated {simulated}, closed form {exact[row.value - 1]:.3f}")

figure, ax = plt.subplots(figsize=(7.6, 4.6), layout="constrained")
ax.plot(p, exact, color="#E69F00", linewidth=4, alpha=0.7, label="Closed form")
ax.errorbar(columns, table.mse, 2 * table.mse_se, fmt="o", color="#1A1A1A", label="Simulated")
ax.plot(columns, table.bias2, "s", color="#D55E00", markersize=4, label="Simulated bias²")
ax.plot(columns, table.variance, "^", color="#0072B2", markersize=5, label="Simulated variance")
ax.axvline(n, color="#767676", linestyle=":", label="p = n")
ax.set(title=f"Minimum-norm least squares, n = {n}", xlabel="Columns used, p", ylim=(0, 9))
ax.set(ylabel="Bias² + variance (± 2 standard errors)")
ax.spines[["top", "right"]].set_visible(False)
ax.legend(frameon=False)
figure.savefig(args.out)
