"""Over many seeds, stated standard errors must match the real spread."""

import numpy as np
import pandas as pd
import pytest

import knn_xp as kx

SEEDS = range(200)
CURVE, MIXTURE = kx.problems.cosine_cubic(), kx.problems.mixture(1)
MODEL = kx.KNN([6, 14])


def assert_honest(tables, names):
    rows = pd.concat(tables).groupby(level=0)
    for name in names:
        ratio = np.sqrt(rows[f"{name}_se"].agg(lambda se: np.mean(se**2))) / rows[name].std()
        assert np.all(np.abs(ratio - 1) < 0.25), (name, ratio.tolist())


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("method", ["auto", "sample"])
@pytest.mark.parametrize("at", [np.linspace(0, 1, 12), 40], ids=["given", "drawn"])
def test_squared_loss(at, method):
    results = [kx.simulate(CURVE, MODEL, 30, 75, at=at, method=method, seed=s) for s in SEEDS]
    assert_honest([r.table() for r in results], ["bias2", "variance", "mse", "epe"])
    assert_honest(
        [
            pd.DataFrame([vars(r.difference(0, 1))]).rename(columns={"se": "estimate_se"})
            for r in results
        ],
        ["estimate"],
    )
    if not np.isscalar(at):
        assert_honest([r.table(per_point=True) for r in results], ["bias", "variance", "mse"])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("problem", "loss", "at"),
    [
        (CURVE, "absolute", np.linspace(0, 1, 12)),
        (CURVE, "absolute", 40),
        (MIXTURE, "zero_one", MIXTURE.sample(400)[0]),
        (MIXTURE, "zero_one", 100),
    ],
    ids=["absolute given", "absolute drawn", "classes given", "classes drawn"],
)
def test_other_losses(problem, loss, at):
    tables = [kx.simulate(problem, MODEL, 30, 75, at=at, loss=loss, seed=s).table() for s in SEEDS]
    assert_honest(tables, ["error", "bias", "net_variance"])


@pytest.mark.exhaustive
@pytest.mark.parametrize("flipped", [0, 0.1])
def test_bias_is_covered_where_the_probabilities_jump(flipped):
    """By symmetry the mode of the fits is the Bayes rule, so the bias is zero."""
    step = kx.Problem(
        probabilities=lambda X: abs((X[:, 0] > 0.5) - flipped), features=kx.Uniform(p=8)
    )
    tables = pd.concat(kx.simulate(step, kx.KNN([1, 9]), 30, seed=s).table() for s in range(15))
    assert np.mean(abs(tables.bias) <= 2 * tables.bias_se) >= 0.9
    assert tables.bias_se.mean() < 3 * tables.bias.mean()


@pytest.mark.exhaustive
def test_resample_includes_the_draw_of_the_test_rows():
    X, y = CURVE.sample(80)
    tables = [
        kx.resample(X, y, MODEL, 40, test=CURVE.sample(100, seed=s + 1), seed=s).table()
        for s in SEEDS
    ]
    assert_honest(tables, ["bias2_plus_noise", "variance", "error"])
