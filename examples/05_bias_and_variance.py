"""Noise, bias² and variance against k, for a fixed design and a random one.

With the same X in every training set, the variance is exactly σ²/k. With X redrawn it is larger,
and stops falling. Most of the bias is at the edges, where all neighbours lie to one side.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np

import knn_xp as kx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", default="numpy", help="numpy or cupy")
parser.add_argument("--out", default="05_bias_and_variance.png", help="where to save the picture")
args = parser.parse_args()

n, sd, k = 80, 0.5, np.arange(1, 31)
random = kx.problems.cosine_cubic(noise_sd=sd)
fixed = kx.Problem(random.truth, features=np.linspace(0, 1, n), noise_sd=sd)
points = np.linspace(0.005, 0.995, 100)

figure, (*panels, right) = plt.subplots(1, 3, figsize=(14, 4.4), sharey=True, layout="constrained")
for ax, problem, title in zip(panels, [fixed, random], ["Fixed", "Random"], strict=True):
    study = kx.simulate(problem, kx.KNN(k), n, replicates=1000, at=points, backend=args.backend)
    print(f"{title} design: variance {study.table().variance.iloc[-1]:.4f} at k = 30")
    ax.plot(k, sd**2 / k, color="#E69F00", linewidth=6, alpha=0.5, label="σ² / k")
    study.plot(ax).set_title(f"{title} design, n = {n}")
study.plot(right, x="point", settings=("KNN", 10)).set_title("Random design, point by point")
figure.savefig(args.out)
