"""What cross-validation estimates, after figure 7.14 of ESL.

On average, cross-validation follows the test error. But it does not tell whether the
training set in hand gave a better or a worse fit than usual: it estimates the expected error.
"""

import argparse

import matplotlib.pyplot as plt

import knn_xp as kx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", default="numpy", help="numpy or cupy")
parser.add_argument(
    "--out", default="13_what_cross_validation_estimates.png", help="where to save the picture"
)
args = parser.parse_args()

problem = kx.Problem(lambda X: 1.0 * (X[:, :10].sum(axis=1) > 5), kx.Uniform(p=20))
model, curves = kx.Linear(columns=range(1, 21)), {}
for name, cv in [("10-fold", 10), ("Leave-one-out", "loo")]:  # one seed gives the same 100 sets
    study = kx.simulate(problem, model, 80, 100, measures="cv_error", cv=cv, backend=args.backend)
    each = study.table(per_replicate=True).pivot(index="value", columns="replicate")
    test, curves[name] = each["test_error"], each["cv_error"]
correlation = curves["Leave-one-out"].loc[10].corr(test.loc[10])
print(f"With 10 columns, leave-one-out and test error have a correlation of {correlation:.2f}")

figure, panels = plt.subplots(2, 2, figsize=(11, 8), sharex=True, layout="constrained")
*first, last = panels.flat
expected, colours = test.mean(axis=1), ["#D55E00", "#0072B2", "#009E73"]
for ax, (name, errors), colour in zip(
    first, ({"Test": test} | curves).items(), colours, strict=True
):
    ax.plot(errors, color=colour, alpha=0.15, linewidth=0.8)
    ax.plot(errors.mean(axis=1), color=colour, linewidth=3, label="Mean over training sets")
    if name != "Test":
        marker = "s" if name == "10-fold" else "o"
        ax.plot(expected, "k--", label="Expected test error")
        for target, words, dash in [(test, "its own test", "-"), (expected, "the expected", "--")]:
            gaps = errors.sub(target, axis=0).abs().mean(axis=1)
            last.plot(gaps, dash, marker=marker, color=colour, label=f"{name} from {words} error")
    ax.set(title=f"{name} error", ylabel="Mean squared error", ylim=(0.05, 0.36))
    ax.legend(loc="upper right")
last.set(title="How far off is cross-validation?", ylabel="Mean absolute difference", ylim=0)
last.legend(loc="lower left")
last.set_xticks([1, 5, 10, 15, 20])
figure.supxlabel("Columns in the linear fit", fontsize="medium")
figure.savefig(args.out)
