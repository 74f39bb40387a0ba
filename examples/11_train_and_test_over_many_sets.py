"""Training and test error over many training sets, after figure 7.1 of ESL.

Training error falls with every column that is added, in every training set. Test error turns up
again, and varies far more from one training set to the next.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np

import knn_xp as kx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", default="numpy", help="numpy or cupy")
parser.add_argument(
    "--out", default="11_train_and_test_over_many_sets.png", help="where to save the picture"
)
args = parser.parse_args()

n, p = 50, 35
problem = kx.Problem(lambda X: sum(0.8**j * X[:, j] for j in range(p)), kx.Normal(p=p), noise_sd=1)
model = kx.Linear(columns=np.arange(1, p + 1))
study = kx.simulate(problem, model, n, 100, measures=["train_error"], backend=args.backend)
each = study.table(per_replicate=True)
print(f"The expected test error is least with {study.best.value} columns")

figure, ax = plt.subplots(figsize=(7.6, 4.8), layout="constrained")
for name, label, colour, dash in [
    ("test_error", "Test error", "#D55E00", "-"),
    ("train_error", "Training error", "#0072B2", "--"),
]:
    curves = each.pivot(index="value", columns="replicate", values=name)
    ax.plot(curves, color=colour, alpha=0.15, linewidth=0.8)
    ax.plot(curves.mean(axis=1), dash, color=colour, linewidth=3, label=f"{label}, on average")
ax.set(xlabel="Columns in the linear fit", ylabel="Mean squared error", xlim=(1, p), ylim=(0, 5))
ax.set_title(f"{study.replicates} training sets of {n} rows")
figure.legend(loc="outside lower center", ncols=2, frameon=False)
figure.savefig(args.out)
