# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The bias-variance trade-off
#
# A flexible model follows the noise in its training data, and a rigid one misses the signal. In
# this tutorial you see both effects in one fit, and then measure them over many training sets. You
# need basic Python, and to know what a mean and a variance are.
#
# To run it yourself, download {nb-download}`bias-variance.ipynb`.
#
# ## Draw a training set
#
# A *problem* is a source of data whose true function is known. In this one, x is uniform on
# [0, 1], and y is cos(10x) + 4x³ − 5x plus normal noise with standard deviation 0.5.

# %%
import matplotlib.pyplot as plt

import knn_xp as kx

problem = kx.problems.cosine_cubic()
X, y = problem.sample(80)
X.shape, y.shape

# %% [markdown]
# `X` has 80 rows and one feature, and `y` has a target for each row.
#
# ## Fit one model
#
# k-nearest neighbours (kNN) predicts the mean y of the k training rows that are closest to a query.
# A model in knn_xp holds several *settings*, here three values of k, and fits them all at once.

# %%
knn = kx.KNN(k=[1, 8, 40])
fit = knn.fit(X, y)
fit.predict([0.3])

# %% [markdown]
# There is one row for each setting, and one column for the query x = 0.3, where the true value is
# −2.38. To see which setting does best overall, draw the whole curves.

# %%
kx.plots.fits(X, y, knn, truth=problem)
plt.show()

# %% [markdown]
# - With k = 1 the fit passes through every row, noise included. It *overfits*.
# - With k = 40 each prediction averages half of the data, and the waves are lost. It *underfits*.
# - With k = 8 the fit stays near the truth.
#
# ## Repeat with other training sets
#
# Another sample would give other curves. In a simulation you can draw as many samples as you like.
# Each thin line below is the fit to one of 20 training sets, and the thick blue line is their mean.

# %%
figure, panels = plt.subplots(1, 3, figsize=(11, 3.6), sharey=True, layout="constrained")
for k, ax in zip([1, 8, 40], panels, strict=True):
    kx.plots.training_sets(problem, kx.KNN(k=k), 80, ax)
    ax.set(title=f"k = {k}", ylim=(-4, 2.5))
plt.show()

# %% [markdown]
# The picture shows two kinds of error:
#
# - **Variance** is the spread of the thin lines around their mean. It is largest at k = 1.
# - **Bias** is the difference between their mean and the truth. It is largest at k = 40.
#
# A new y also has **noise**, which no model can predict. The expected squared error of a prediction
# is the sum of the three:
#
# > prediction error = noise + bias² + variance
#
# ## Measure bias and variance
#
# `simulate` draws many training sets, called *replicates*, fits every setting to each of them, and
# averages each term over x.

# %%
study = kx.simulate(problem, kx.KNN(k=[1, 2, 4, 8, 16, 40]), n=80, replicates=1000)
study

# %% [markdown]
# | Column | Meaning |
# |---|---|
# | `noise` | The variance of the noise, 0.5² = 0.25 for every model |
# | `mse` | The mean squared distance from the true function: `bias2` + `variance` |
# | `epe` | The expected prediction error for a new y: `noise` + `mse` |
#
# At k = 1 nearly all of `mse` is variance, and at k = 40 nearly all of it is bias. The highlighted
# row has the least sum, although it has neither the least bias nor the least variance.
#
# The number after ± is the Monte Carlo standard error. An estimate is within two standard errors of
# the exact value about 95% of the time, and four times the replicates halve the standard error.
#
# A finer grid of k shows the trade-off as curves.

# %%
study = kx.simulate(problem, kx.KNN(k=range(1, 31)), n=80, replicates=1000)
study.plot()
plt.show()

# %% [markdown]
# The prediction error is U-shaped. Its minimum is flat, so any k from about 6 to 10 does almost
# equally well.
#
# ## Add data
#
# The best k depends on the number of training rows, n.

# %%
for n in [20, 80, 320]:
    best = kx.simulate(problem, kx.KNN(k=range(1, 1 + n // 4)), n=n, replicates=200).best
    print(f"n = {n:3}: best k = {best.value:2}, mse = {best.error:.3f}")

# %% [markdown]
# With more rows, the neighbours of a query are closer to it. kNN can then average more of them
# before bias matters, so the best k grows and the error falls.
#
# ## Compare two methods
#
# Polynomial regression has the same trade-off, with the degree in place of k. The two methods share
# an axis of *effective parameters*, which is n/k for kNN and the degree plus one for a polynomial.

# %%
models = [kx.KNN(k=range(4, 41)), kx.Polynomial(degree=range(10))]
comparison = kx.simulate(problem, models, n=80, replicates=1000)
comparison.plot()
plt.show()

# %% [markdown]
# For both methods, bias dominates on the left and variance on the right. The best polynomial beats
# the best kNN here, because this truth is smooth and a few terms approximate it well. That is a
# fact about this problem, and another truth can reverse it.
#
# ## Exercises
#
# 1. Use `kx.problems.cosine_cubic(noise_sd=1.5)`. Predict how the best k changes, then check.
# 2. Call `study.plot(x="point")`. Where on the x axis is kNN's bias largest, and why?
# 3. Run `kx.plots.explore(problem, kx.KNN(k=range(1, 31)))`, and move its
#    [sliders](../plots.md#sliders).
#
# With real data the truth is unknown, and cross-validation takes the place of simulation. That is
# the subject of the [next tutorial](real-table.nb.py).

# %% tags=["remove-cell"]
# These fail the manual's build if the results stop supporting the text.
assert 6 <= study.best.value <= 10
assert best.value > study.best.value
assert best.error < study.best.error
assert comparison.best.model == "Polynomial"
