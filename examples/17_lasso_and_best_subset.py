"""The lasso, the relaxed lasso, forward stepwise and best subset, over the signal-to-noise ratio.

This is the low setting of Hastie, Tibshirani and Tibshirani (2020): 100 rows of 10 correlated
features, of which five matter. Here each method is tuned by cross-validation in every replicate.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np

import knn_xp as kx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", default="numpy", help="numpy or cupy")
parser.add_argument(
    "--out", default="17_lasso_and_best_subset.png", help="where to save the picture"
)
args = parser.parse_args()

alphas = np.geomspace(5, 0.01, 20)
grids = {
    "Lasso": kx.Lasso(alphas),
    "Relaxed lasso": kx.Lasso(alphas, relaxation=[0, 0.5, 1]),
    "Forward stepwise": kx.ForwardStepwise(range(11)),
    "Best subset": kx.BestSubset(range(11)),
}
models = {name: kx.Tuned(grid, cv=5) for name, grid in grids.items()}
factors = {"snr": [0.05, 0.15, 0.4, 1, 2.5, 6]}
design = {"n": 100, "factors": factors, "replicates": 250, "backend": args.backend}
table = kx.sweep(kx.problems.sparse_linear, models, **design).table()
table["relative_error"] = 1 + table["mse"] / table["noise"]
print(table.pivot(index="snr", columns="model", values="relative_error").round(3))

figure, ax = plt.subplots(figsize=(7.5, 5), layout="constrained")
ax.set_prop_cycle(color=["#0072B2", "#009E73", "#E69F00", "#1A1A1A"], marker=list("os^v"))
for name, rows in table.groupby("model", sort=False):
    margin = 2 * rows["mse_se"] / rows["noise"]
    ax.errorbar(rows["snr"], rows["relative_error"], margin, capsize=3, label=name)
ax.set(xscale="log", xlabel="Signal-to-noise ratio", ylabel="Test error / noise variance")
ax.set_xticks(factors["snr"], labels=map(str, factors["snr"]))
ax.minorticks_off()
ax.spines[["top", "right"]].set_visible(False)
ax.legend(title="± 2 standard errors", frameon=False)
figure.savefig(args.out)
