# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # A small simulation paper
#
# A simulation paper asks when one method beats another, and answers with data whose truth is known.
# In this tutorial you design such a study, run it, and make its figure and table. It builds on
# [the bias-variance trade-off](bias-variance.nb.py).
#
# To run it yourself, download {nb-download}`simulation-paper.ipynb`.
#
# ## State the question
#
# Linear regression has little variance, but is biased if the truth is not linear. kNN can fit any
# shape, but needs more data. **How many rows does kNN need to beat a linear model that is wrong?**
#
# ## Design the study
#
# The data have three independent standard normal features, and
#
# > y = x₁ + x₂ + nonlinearity · |x₃| + noise.
#
# Write the problem as a function of the *factors*, which are the conditions that the study varies.

# %%
import matplotlib.pyplot as plt
import pandas as pd

import knn_xp as kx


def make_problem(nonlinearity, noise_sd):
    def compute_truth(X):
        return X[:, 0] + X[:, 1] + nonlinearity * abs(X[:, 2])

    return kx.Problem(compute_truth, kx.Normal(p=3), noise_sd=noise_sd)


factors = {"nonlinearity": [0, 1.5], "noise_sd": [0.5, 2]}
sizes = [25, 100, 400]

# %% [markdown]
# Next, define the methods. Picking kNN's best k with hindsight would be unfair, since an analyst
# does not know the truth. `Tuned` chooses k by cross-validation within each training set, so the
# cost of that choice counts in kNN's error.

# %%
methods = {"kNN": kx.Tuned(kx.KNN(k=range(1, 25))), "linear": kx.Linear()}

# %% [markdown]
# ## Run it
#
# `sweep` runs a simulation in every *cell* of the design: 3 sizes × 2 truths × 2 noise levels. The
# seed fixes every training set, so a reader can reproduce the numbers.

# %%
sweep = kx.sweep(make_problem, methods, n=sizes, factors=factors, replicates=200, seed=0)
sweep

# %% [markdown]
# The better method of each cell is highlighted. The measure of performance is `mse`, the mean
# squared distance between a fit and the true function.
#
# ## Check against theory
#
# Before you trust a simulation, check a case whose answer is known. If the truth is linear, least
# squares with p normal features and an intercept has
#
# > mse = σ² · (1/n + (1 + 1/n) · p / (n − p − 2)).

# %%
n, p, sigma = 100, 3, 2
exact = sigma**2 * (1 / n + (1 + 1 / n) * p / (n - p - 2))
simulated = sweep.results[n, 0, sigma].table().set_index("model").loc["linear"]
print(f"theory {exact:.4f}, simulation {simulated.mse:.4f} ± {simulated.mse_se:.4f}")

# %% [markdown]
# They agree to within the Monte Carlo error.
#
# ## Draw the figure
#
# Two of the factors become the rows and columns of a grid of panels, with n along each axis.

# %%
panels = sweep.plot(x="n", row="nonlinearity", col="noise_sd", terms="mse")
panels[0, 0].figure.savefig("figure.pdf")
plt.show()

# %% [markdown]
# In the top row the linear model is right, and wins at every n. In the bottom row its error levels
# off near 0.82, which is its squared bias: more data cannot remove that. kNN's error keeps falling,
# so the curves cross. They cross later when there is more noise.
#
# ## Compare the methods
#
# Near a crossing, the highlighted winner may be chance. Both methods were fitted to the same
# training sets, so their errors are correlated, and the standard error of their difference does not
# follow from the two in the table. `difference` computes it from the paired results.

# %%
rows = []
for (n, nonlinearity, noise_sd), result in sweep.results.items():
    if nonlinearity > 0:
        difference = result.difference("kNN", "linear")
        rows.append([noise_sd, n, difference.estimate, difference.se])
differences = pd.DataFrame(rows, columns=["noise_sd", "n", "kNN − linear", "se"])
differences["significant"] = differences["kNN − linear"].abs() > 2 * differences["se"]
differences.round(3)

# %% [markdown]
# A negative difference favours kNN. One that is within two standard errors of zero is undecided: to
# resolve it, run more replicates.
#
# Cells are paired too, because they share their random numbers. This is what the extra noise costs
# each method at n = 100. A cell is given as `(n, nonlinearity, noise_sd)`.

# %%
high_noise, low_noise = (100, 1.5, 2), (100, 1.5, 0.5)
costs = {name: sweep.difference(high_noise, low_noise, setting=name) for name in methods}
for name, cost in costs.items():
    print(f"{name}: mse rises by {cost.estimate:.3f} ± {cost.se:.3f}")

# %% [markdown]
# Noise costs kNN more than three times as much. It averages a few neighbours, while the linear
# model estimates only four coefficients from all the rows.
#
# ## Report
#
# Save the whole sweep, so that you can change a figure without running it again, and export its
# table.

# %%
sweep.save("sweep.npz")
kx.load("sweep.npz").table().to_csv("results.csv", index=False)

# %% [markdown]
# The paper's results section could read:
#
# > We compared least squares with kNN, tuned by leave-one-out cross-validation, on 200 training
# > sets in each of 12 conditions. With a linear truth, least squares always had the lower mean
# > squared error. With a nonlinear truth, kNN was ahead by n = 100 under low noise, but under high
# > noise only at n = 400. The study used three normal features and one form of nonlinearity, and
# > its conclusions may not extend to others.
#
# ## Exercises
#
# 1. Add `kx.Polynomial(degree=2)` to the methods. Where does it win, and where does it level off?
# 2. Make the number of features a factor, with the same truth. How do the irrelevant features
#    move the crossing?
# 3. Find the n at which the curves cross under high noise, to within 20 rows.
#
# For larger designs, see [sweeps](../sweeps.md) and [long studies](../long-studies.md).

# %% tags=["remove-cell"]
# These fail the manual's build if the results stop supporting the text.
assert abs(simulated.mse - exact) < 3 * simulated.mse_se
assert costs["kNN"].estimate > 3 * costs["linear"].estimate
assert all(sweep.results[n, 0, sd].best.model == "linear" for n in sizes for sd in [0.5, 2])
is_knn_ahead = differences["significant"] & (differences["kNN − linear"] < 0)
assert is_knn_ahead.tolist() == [False, True, True, False, False, True]
