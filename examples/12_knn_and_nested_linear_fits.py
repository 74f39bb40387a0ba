"""kNN and nested linear fits under two losses, after figure 7.3 of ESL.

There are 80 rows of 20 uniform features. Under squared loss, error is bias² plus variance. Under
0-1 loss a biased estimate costs nothing while it is on the right side of one half, so the two
losses can favour different settings.
"""

import argparse

import matplotlib.pyplot as plt

import knn_xp as kx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", default="numpy", help="numpy or cupy")
parser.add_argument(
    "--out", default="12_knn_and_nested_linear_fits.png", help="where to save the picture"
)
args = parser.parse_args()

features = kx.Uniform(0, 1, p=20)
cases = [
    ("kNN", kx.KNN(k=range(1, 50, 2)), "x₁ > 1/2", lambda X: X[:, 0] > 0.5),
    ("Linear", kx.Linear(columns=range(1, 21)), "x₁ + … + x₁₀ > 5", lambda X: X[:, :10].sum(1) > 5),
]

figure, panels = plt.subplots(2, 2, figsize=(11, 8), sharey="row", layout="constrained")
for column, (name, model, rule, y) in zip(panels.T, cases, strict=True):
    problems = {
        "regression": kx.Problem(y, features),
        "classification": kx.Problem(probabilities=y, features=features),
    }
    for ax, (task, problem) in zip(column, problems.items(), strict=True):
        study = kx.simulate(problem, model, n=80, replicates=1000, backend=args.backend)
        print(f"{name}, {task}: {study.best} has error {study.best.error:.3f}")
        terms = ["error"] if problem.classifies else ["mse", "bias2", "variance"]
        study.plot(ax, terms=terms).set_title(f"{name} {task}: y = 1 if {rule}")
figure.savefig(args.out)
