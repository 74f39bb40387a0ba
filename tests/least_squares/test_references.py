"""Least squares against R's values and NIST's certified ones."""

import json

import numpy as np
import pytest

import knn_xp as kx
from tests.oracles import read, reference

NIST = ["Norris", "NoInt1", "NoInt2", "Filip", "Longley", "Pontius"]
NIST += [f"Wampler{i}" for i in range(1, 6)]


def count_correct_digits(actual, certified):
    certified = np.asarray(certified)
    return -np.log10(np.max(np.abs(actual - certified) / np.abs(certified)) + 1e-16)


def prepend_intercept(be, constant, others):
    return np.r_[be.host(constant), be.host(others)]


@pytest.mark.parametrize("degree", [0, 1, 2, 6])
def test_workshop(be, degree):
    train, grid, rows = (read(f"workshop/{x}.csv") for x in ("train", "poly_grid", "poly_train"))
    r_values = json.loads(reference("workshop/expected.json").read_text())["poly"][f"d{degree}"]
    fit = kx.lstsq(be.array(train.x), be.array(train.y), degree, engine=be.engine)
    interval = fit.predict(be.array(grid.x), "confidence")
    for actual, expected in [
        (prepend_intercept(be, fit.intercept, fit.coef), r_values["coef_raw"]),
        (prepend_intercept(be, fit.intercept_stderr, fit.stderr), r_values["se_raw"]),
        (be.host(fit.sigma), r_values["sigma"]),
        (be.host(fit.r2), r_values["r2"]),
        (be.host(fit.df_residual), r_values["df_residual"]),
        (be.host(fit.fitted), rows[f"fitted_d{degree}"]),
        (be.host(fit.residuals), train.y - rows[f"fitted_d{degree}"]),
        (be.host(fit.leverage), rows[f"hat_d{degree}"]),
        (be.host(interval.fit), grid[f"fit_d{degree}"]),
        (be.host(interval.stderr), grid[f"se_d{degree}"]),
    ]:
        np.testing.assert_allclose(actual, expected, rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize("name", NIST)
def test_nist(be, name):
    data = read(f"nist/{name}.csv")
    certified = json.loads(reference("nist/certified.json").read_text())[name]
    r_digits = read("nist/peer_digits.csv").set_index("dataset").r_lm[name]
    X, y = be.array(data.iloc[:, 1:]), be.array(data.y)
    fit = kx.lstsq(X, y, certified["degree"] or 1, certified["intercept"], engine=be.engine)
    first_term = 0 if certified["intercept"] else 1
    coef = prepend_intercept(be, fit.intercept, fit.coef)[first_term:]
    assert count_correct_digits(coef, certified["coef"]) >= (
        10 if name == "Filip" else r_digits - 1
    )
    assert be.host(fit.r2) == pytest.approx(certified["r2"], rel=1e-11)
    if certified["residual_sd"]:
        stderr = prepend_intercept(be, fit.intercept_stderr, fit.stderr)[first_term:]
        assert count_correct_digits(stderr, certified["se"]) >= 10


def test_filip_as_ten_raw_columns(be):
    data = read("nist/Filip.csv")
    certified = json.loads(reference("nist/certified.json").read_text())["Filip"]
    fit = kx.lstsq(be.array(data.x.to_numpy()[:, None] ** np.arange(1, 11)), be.array(data.y))
    # Rounding the powers to float64 leaves 7.6 digits.
    assert (
        count_correct_digits(prepend_intercept(be, fit.intercept, fit.coef), certified["coef"])
        >= 6.2
    )
