"""Four families of smoothers on one problem, against effective parameters.

Each method has a knob of its own, but the trace of its smoother matrix puts all on one axis. All
trade bias for variance, and the choice of setting matters more than the choice of family.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np

import knn_xp as kx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", default="numpy", help="numpy or cupy")
parser.add_argument("--out", default="10_smoothers.png", help="where to save the picture")
args = parser.parse_args()

n, bandwidths = 80, np.geomspace(0.008, 0.3, 12).round(3)
problem = kx.Problem(kx.problems.cosine_cubic().truth, np.linspace(0, 1, n), noise_sd=0.5)
families = {
    "Local averaging": [
        kx.KNN(k=[2, 3, 4, 5, 7, 9, 12, 16, 22, 30, 40]),
        kx.Partition(bins=[2, 3, 4, 6, 8, 11, 16, 22, 30, 40]),
        kx.NadarayaWatson(bandwidths),
    ],
    "Local modelling": [kx.LocalLinear(bandwidths), kx.LocalPolynomial(bandwidths, degree=2)],
    "Global fits": [kx.Polynomial(degree=[1, 2, 3, 4, 5, 6, 7, 9, 12, 15, 19, 24, 30])],
    "Penalised fits": [
        kx.Ridge(alpha=10.0 ** np.arange(-12, 1), degree=20),
        kx.Spline(penalty=np.outer(10.0 ** np.arange(-7, 0), [1, 3]).ravel()),
        kx.ThinPlate(penalty=np.outer(10.0 ** np.arange(-3, 1), [1, 2, 5]).ravel()),
    ],
}

figure, panels = plt.subplots(2, 2, figsize=(11, 8), sharex=True, sharey=True, layout="constrained")
for ax, (family, models) in zip(panels.flat, families.items(), strict=True):
    # With a fixed design and normal noise, the error of a linear smoother is exact.
    study = kx.simulate(problem, models, backend=args.backend)
    print(f"{family}: {study.best} has bias² + variance {study.best.error:.4f}")
    study.plot(ax, x="effective_parameters", terms="mse", log=True)
    ax.set(title=family, ylabel="Bias² + variance", ylim=(0.02, 2))
    ax.label_outer()
figure.savefig(args.out)
