# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # From a real table to a saved model
#
# In this tutorial you compare several models on a medical data set, let cross-validation choose
# one, add prediction intervals, and save the result.
#
# To run it yourself, download {nb-download}`real-table.ipynb`.
#
# ## Load the table
#
# The table describes 442 diabetes patients by age, sex, body mass index (`bmi`), blood pressure
# (`bp`) and six blood measurements (`s1` to `s6`). The target measures how far the disease had
# progressed one year later. The data come from Efron, Hastie, Johnstone and Tibshirani, "Least
# Angle Regression", *Annals of Statistics* (2004), and ship with scikit-learn.

# %%
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

import knn_xp as kx

patients, progression = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
patients["sex"] = patients["sex"].astype(int).astype("category")
patients.head()

# %% [markdown]
# `sex` is coded as 1 or 2. Those are labels and not quantities, so the column becomes a category.
#
# Before you fit anything, set 100 patients aside. They take no part in choosing the model, so they
# can test it at the end.

# %%
X_train, X_test, y_train, y_test = train_test_split(
    patients, progression, test_size=100, random_state=0
)

# %% [markdown]
# ## Preprocess the columns
#
# kNN compares rows by distance. On the raw table, `s1` would dominate that distance only because
# its numbers vary by tens, while those of `s5` vary by tenths. `Preprocessed` standardises each
# numeric column, turns each category into a 0/1 indicator, and fills missing values.

# %%
k_values = [3, 5, 10, 20, 40, 80]
knn = kx.Preprocessed(kx.KNN(k=k_values))
knn.fit(X_train, y_train)

# %% [markdown]
# The fit lists what it did to each column. This table has no missing values. If a later row has
# one, it gets the fill value, which is the median of the training rows.
#
# ## Learn which columns matter
#
# After standardising, all columns count equally, whether or not they say anything about the target.
# With `feature_weights="learn"`, kNN gives each column a weight from 0 to 1 in the distance.

# %%
weighted_knn = kx.Preprocessed(kx.KNN(k=k_values, feature_weights="learn"))
weighted_fit = weighted_knn.fit(X_train, y_train)
kx.plots.feature_weights(weighted_fit)
plt.show()

# %% [markdown]
# `bmi` and `s5` have the largest weights, so a patient's neighbours are mainly those who are
# similar in these two. A weight says that a column helps to predict. It does not show a cause.
#
# ## Compare models
#
# Cross-validation splits the training rows into ten *folds*, and predicts each fold from a fit to
# the other nine. The scales and weights are learned again each time, so no row helps to predict
# itself. Ridge regression, a linear model with a penalty `alpha` on its coefficients, is a third
# candidate.

# %%
ridge = kx.Preprocessed(kx.Ridge(alpha=[0.1, 10, 100, 1000]))
models = {"kNN": knn, "weighted kNN": weighted_knn, "ridge": ridge}
cv = kx.cross_validate(X_train, y_train, models)
cv

# %% [markdown]
# `error` is the mean squared error on held-out rows. Always predicting the mean would give about
# 6,200, so the better settings explain about half of the target's variance.
#
# - `train_error` is least at the smallest k, where the held-out error is poor. Never choose by it.
# - The learned weights lower kNN's error at every k.
# - The least of many noisy estimates is too low. `corrected_error` allows for that.
#
# Is ridge really better than weighted kNN? Both were tested on the same rows, so compare them by
# their paired difference.

# %%
difference = cv.difference(("weighted kNN", 20), ("ridge", 10))
print(f"weighted kNN minus ridge: {difference.estimate:.0f} ± {difference.se:.0f}")

# %% [markdown]
# The difference is less than two standard errors, so these rows cannot tell the two apart.
#
# ## Choose a model and fit it
#
# `Tuned` runs the same cross-validation, takes the best setting of the best model, and fits it to
# all the training rows.

# %%
fit = kx.Tuned(models).fit(X_train, y_train)
fit

# %% [markdown]
# It chose ridge, so the fit also shows coefficients, in the columns' own units. With the other
# columns fixed, one more unit of `bmi` raises the prediction by about 6.
#
# Now use the test rows. `predict` returns a row for each setting, and a tuned fit has only one.

# %%
(predictions,) = fit.predict(X_test)
test_error = np.mean((predictions - y_test) ** 2)
print(f"Test error {test_error:.0f}, or {np.sqrt(test_error):.0f} in the target's units")

# %% [markdown]
# That agrees with the cross-validated error. A mean over only 100 rows is uncertain by several
# hundred.
#
# ## Add prediction intervals
#
# With errors of that size, a single number would mislead. `predict_interval` gives a range that
# should contain the target for 90% of new patients. It is a *conformal* interval: its width comes
# from the held-out residuals, with no assumption that they are normal.

# %%
(lower,), (upper,) = fit.predict_interval(X_test, level=0.9)
is_covered = (lower <= y_test) & (y_test <= upper)
print(f"{is_covered.sum()} of {len(y_test)} test patients are inside their intervals")

figure, ax = plt.subplots(figsize=(7.6, 4.4), layout="constrained")
ax.vlines(predictions, lower, upper, color="lightsteelblue", label="90% interval")
ax.plot(predictions[is_covered], y_test[is_covered], "k.", label="Inside")
ax.plot(predictions[~is_covered], y_test[~is_covered], "rx", label="Outside")
ax.set(xlabel="Predicted progression", ylabel="Observed progression")
ax.legend()
plt.show()

# %% [markdown]
# About nine in ten are covered, as requested. The intervals are wide, because these ten columns
# leave much of the outcome unexplained.
#
# ## Save and load
#
# One file holds the preprocessing, the chosen model and the calibration of its intervals. The
# loaded fit matches columns by name, and accepts missing values.

# %%
fit.save("diabetes.npz")

loaded = kx.load("diabetes.npz")
new_patient = X_test.head(1).assign(bp=np.nan)
prediction = loaded.predict(new_patient).item()
low, high = loaded.predict_interval(new_patient, level=0.9)
print(f"Prediction {prediction:.0f}, 90% interval {low.item():.0f} to {high.item():.0f}")

# %% [markdown]
# The interval does not allow for the missing blood pressure, since no training row lacked one. The
# 90% holds for new rows that resemble the training rows.
#
# ## Exercises
#
# 1. Add 20 columns of random numbers to `patients`. Which of the three models suffers most?
# 2. Add `kx.Preprocessed(kx.Lasso(alpha=[0.1, 1, 10]))` to `models`. Which columns does it drop?
# 3. Ask for `level=0.5`. How do the width and the coverage change?
#
# For your own data, see [tables](../tables.md), [cross-validation](../real-data.md),
# [intervals](../intervals.md) and [saving](../saving.md).

# %% tags=["remove-cell"]
# These fail the manual's build if the results stop supporting the text.
errors = cv.table().groupby("model")["error"].apply(np.array)
assert all(errors["weighted kNN"] < errors["kNN"])
assert set(weighted_fit.feature_weights.nlargest(2).index) == {"bmi", "s5"}
assert abs(difference.estimate) < 2 * difference.se
assert fit.chosen_model == "ridge"
assert round(fit.coef[0, fit.coef_names.index("bmi")]) == 6
assert abs(test_error - cv.best.error) < 600
assert 0.85 <= is_covered.mean() <= 0.95
