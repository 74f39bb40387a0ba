"""Polynomials of degree 0, 1, 2 and 6.

Low degrees miss the curve in the same way in every data set: that is bias. The fits differ from
one data set to the next: that is variance. At a single point, neither need be monotone in degree.
"""

import argparse
import importlib

import matplotlib.pyplot as plt

import knn_xp as kx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", default="numpy", help="numpy or cupy")
parser.add_argument("--out", default="06_polynomials.png", help="where to save the picture")
args = parser.parse_args()
xp = importlib.import_module(args.backend)

problem, models = kx.problems.cosine_cubic(), kx.Polynomial(degree=[0, 1, 2, 6])
figure, (top, bottom) = plt.subplots(2, 2, figsize=(11, 8), layout="constrained")

X, y = map(xp.asarray, problem.sample(80))
kx.plots.fits(X, y, models, top[0], truth=problem).set_title("One data set of 80 rows")

study = kx.simulate(problem, models, 80, 350, at=[0.3], keep_predictions=True, backend=args.backend)
print(study)
kx.plots.predictions(study, top[1])

for ax, degree in zip(bottom, [0, 6], strict=True):
    kx.plots.training_sets(problem, kx.Polynomial(degree), 80, ax, replicates=4)
figure.savefig(args.out)
