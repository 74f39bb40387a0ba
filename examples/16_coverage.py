"""Under unequal noise, classical 95% intervals miss too often at any n; HC3 intervals do not."""

from argparse import ArgumentParser

import matplotlib.pyplot as plt

import knn_xp as kx

parser = ArgumentParser(description=__doc__)
parser.add_argument("--backend", default="numpy", help="numpy or cupy")
parser.add_argument("--out", default="16_coverage.png", help="where to save the picture")
args = parser.parse_args()

# The noise grows with |x0|, and does not depend on x1.
problem = kx.Problem(
    lambda X: 1 + 2 * X[:, 0] - X[:, 1], kx.Normal(p=2), noise_sd=lambda X: 0.2 + abs(X[:, 0])
)
models = {"classical": kx.Linear(), "HC0": kx.Linear(cov="HC0"), "HC3": kx.Linear(cov="HC3")}
sizes = [10, 20, 40, 80, 160, 320]
swept = kx.sweep(problem, models, n=sizes, replicates=2000, measures=["coef"], backend=args.backend)
table = swept.table(per_coefficient=True)
slope = table[table.term == "x0"]
largest = slope[slope.n == sizes[-1]].itertuples()
print(f"n = {sizes[-1]}:", ", ".join(f"{row.model} {row.coverage:.3f}" for row in largest))

plt.rc("axes.spines", top=False, right=False)
figure, panels = plt.subplots(1, 3, figsize=(12, 4.4), layout="constrained", width_ratios=[1, 1, 2])
swept.results[40, 2].plot(panels[:2], per_coefficient=True)
panels[0].set(title="n = 40")
panels[1].set(title="n = 40")
for name, marker, color in zip(models, "os^", ["#0072B2", "#D55E00", "#009E73"], strict=True):
    rows = slope[slope.model == name]
    panels[2].errorbar(sizes, rows.coverage, 2 * rows.coverage_se, marker=marker, color=color)
panels[2].axhline(0.95, color="#767676", linewidth=1)
panels[2].set(title="The coefficient of x0", xlabel="Training rows, n", xscale="log")
panels[2].set(ylabel="Coverage (± 2 standard errors)")
panels[2].set_xticks(sizes, map(str, sizes))
panels[2].minorticks_off()
figure.savefig(args.out)
