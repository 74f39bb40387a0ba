"""A small simulation paper: self-tuned kNN and ridge, and a tree, over noise × correlation × n."""

from argparse import ArgumentParser

from sklearn.tree import DecisionTreeRegressor

import knn_xp as kx

parser = ArgumentParser(description=__doc__)
parser.add_argument("--backend", default="numpy", help="numpy or cupy")
parser.add_argument("--out", default="14_a_small_paper.png", help="where to save the picture")
args = parser.parse_args()


def problem(noise, rho):
    features = kx.Normal(cov=[[rho ** abs(i - j) for i in range(5)] for j in range(5)])
    return kx.Problem(lambda X: X[:, 0] + X[:, 1] + abs(2 * X[:, 2]), features, noise)


knn, ridge = kx.Tuned(kx.KNN(range(1, 21))), kx.Tuned(kx.Ridge([0.1, 1, 3, 10, 30, 100]))
models = {"kNN-CV": knn, "ridge-CV": ridge, "tree": DecisionTreeRegressor(min_samples_leaf=5)}
design = {"n": [25, 50, 100, 200], "factors": {"noise": [0.5, 2], "rho": [0, 0.8]}}
grid = kx.sweep(problem, models, **design, replicates=100, backend=args.backend)
figure = grid.plot(x="n", row="noise", col="rho")[0, 0].figure
figure.savefig(args.out)
