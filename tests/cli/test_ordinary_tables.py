"""A table with categories, dates and missing values needs no flag but --target."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import knn_xp as kx
from knn_xp.cli import comparison

QUICK = "--target y --model knn --k 1:3 --cv 2"


@pytest.fixture
def sales(cli):
    """The target depends on `size` and `town`, and on neither `noise` nor `sold`."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "noise": rng.normal(size=80).round(3),
            "size": rng.uniform(0, 6, 80).round(3),
            "sold": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.permutation(80) * 9, "D"),
            "town": rng.choice(["Bath", "Hull", "York"], 80),
        }
    )
    frame["y"] = (np.sin(2 * frame["size"]) + 2 * (frame.town == "York")).round(3)
    frame.to_csv("sales.csv", index=False)
    return frame


def test_the_default_comparison(cli, sales):
    sales.loc[[3, 4, 5], "noise"] = np.nan
    sales.loc[[6], "town"] = None
    sales.loc[[7, 8], "y"] = np.nan
    sales.assign(buyer=[f"Mx {i}" for i in range(80)]).to_csv("a.csv", index=False, na_rep="NA")
    report = cli("tune a.csv --target y --k 1:6 --out table.csv")
    for line in [
        "Regressing 'y' from 78 rows and 4 features: 'noise', 'size', 'sold', 'town'.",
        "Left out 'buyer': text with too many different values to be categories.",
        "Set aside 2 of the 80 rows of a.csv for a missing value in 'y', such as row 9.",
        "Encoded categories as indicators: 'town' (3).",
        "Encoded dates as days: 'sold'.",
        "Filled missing values in a.csv with the training rows' median: 'noise' (3).",
        "Took missing values in a.csv as a category of their own: 'town' (1).",
    ]:
        assert line in report.splitlines()
    assert re.search("^Learned feature weights: '(size|town)' 1, '(size|town)'", report, re.M)
    assert "\nWinner: WeightedKNN k=" in report

    table = pd.read_csv("table.csv")
    assert table.model.tolist() == ["KNN"] * 6 + ["WeightedKNN"] * 6 + ["Linear"]
    best = table.loc[table.error.idxmin()]
    assert report.endswith(
        f"Chosen: k = {best.value}, error {best.error:.7g}; linear baseline {table.error[12]:.7g}\n"
    )
    rows = sales.dropna(subset="y")
    models = [kx.Preprocessed(kx.KNN(range(1, 7))), kx.Preprocessed(kx.Linear())]
    expected = kx.cross_validate(rows.drop(columns="y"), rows.y, models).table()
    np.testing.assert_allclose(table.error[table.model != "WeightedKNN"], expected.error)


def test_preprocessing_against_a_naive_oracle(cli, sales):
    sales.loc[[3, 4, 65], "size"] = np.nan
    sales.loc[70, "town"] = "Ely"
    train, new = sales[:60], sales[60:]
    train.to_csv("train.csv", index=False)
    new.to_csv("new.csv", index=False)
    report = cli("predict train.csv new.csv --target y --k 3 --out out.csv")
    assert "that training lacked: 'Ely', in 1 of its rows, such as row 12." in report

    numbers = sales[["noise", "size"]].assign(sold=(sales.sold - sales.sold[0]).dt.days)
    numbers = numbers.fillna(numbers[:60].median())
    indicators = pd.get_dummies(sales.town)[["Bath", "Hull", "York"]]
    X = np.hstack([numbers / numbers[:60].std(ddof=0), indicators]).astype(float)
    nearest = np.argsort(((X[60:, None] - X[:60]) ** 2).sum(axis=2))[:, :3]
    expected = train.y.to_numpy()[nearest].mean(axis=1)
    np.testing.assert_allclose(pd.read_csv("out.csv").prediction, expected)


@pytest.mark.default_cases(2)
@pytest.mark.parametrize("command", ["tune --cv 3", "resample --replicates 4", "tune"])
def test_row_and_column_order_change_nothing(cli, sales, command):
    sales.loc[:30, "noise"] = np.nan
    sales.loc[20:40, "town"] = None
    sales.to_csv("a.csv", index=False)
    sales.iloc[::-1, ::-1].to_csv("b.csv", index=False)
    command += " --target y --k 1:3 --model knn,linear"
    assert cli.get_table(command, "a.csv").equals(cli.get_table(command, "b.csv"))


def test_errors_are_also_in_the_targets_units(cli, houses):
    command = "tune houses.csv --target price --model linear"
    error = cli.get_table(command).error[0]
    pattern = r"In the units of 'price': root mean squared error ([\d.]+) ± .*, against ([\d.]+) "
    actual = map(float, re.search(pattern, cli(command)).groups())
    assert list(actual) == pytest.approx([error**0.5, houses.price.std(ddof=0)], rel=0.02)
    assert "'price': mean absolute error" in cli(command, "--loss", "absolute")


@pytest.mark.parametrize(
    ("labels", "options", "task"),
    [
        ([0, 1], "", "Classifying 'y' (classes '0', '1')"),
        ([-1, 1, 1, "NA"], "", "Classifying 'y' (classes '-1', '1')"),
        ([0, 1], "--loss squared", "Regressing"),
        ([0, 1], "--score r2", "Regressing"),
        ([0.5, 1.5], "", "Regressing"),
        ([1, 2, 3], "", "Regressing"),
        (["no", "yes"] * 4 + ["NA"], "", "(classes 'no', 'yes') from 72 rows"),
        (["no", "yes"] * 4 + ["NA"], "--categorical y", "(classes 'NA', 'no', 'yes') from 80"),
        (["AS", "EU"] * 4 + ["NA"], "", "(classes 'AS', 'EU', 'NA') from 80"),
        (["low", "high", "?"], "", "(classes '?', 'high', 'low') from 80"),
    ],
)
def test_the_kind_of_target(cli, sales, labels, options, task):
    sales[["size"]].assign(y=np.resize(np.array(labels, object), 80)).to_csv("a.csv", index=False)
    assert task in cli(f"tune a.csv {QUICK} {options}")


@pytest.mark.parametrize(
    "cells",
    [
        ["0", "1", "2", "3+"],
        ["5 mg", "10 mg", "20 mg", "40 mg"],
        ["true", "false", "maybe", "true"],
        ["A1", "B2", "7", "NA", "C3"],
        ["EU", "AS", "AF", "NA"],
    ],
)
def test_labels_that_resemble_numbers_or_markers_are_categories(cli, sales, cells):
    sales[["size", "y"]].assign(code=np.resize(cells, 80)).to_csv("a.csv", index=False)
    assert f"'code' ({min(4, len(set(cells)))})" in cli(f"tune a.csv {QUICK}")


@pytest.mark.parametrize(
    ("name", "rows", "cell", "problem"),
    [
        ("size", [5], "n.k.", "is not a number"),
        ("size", range(5, 60), "unknown", "is not a number"),
        ("size", [5], "<0.1", "is not a number"),
        ("sold", [5], "today", "is not a date"),
        ("sold", [5], "2020-02-30", "is not a date"),
    ],
)
def test_a_stray_word_is_an_error(cli, sales, name, rows, cell, problem):
    sales = sales.astype(str)
    sales.loc[list(rows), name] = cell
    sales.to_csv("a.csv", index=False)
    assert f"row 7, column '{name}': '{cell}' {problem}" in cli.get_error("tune a.csv --target y")


def test_numbers_with_a_unit_are_an_error(cli, sales):
    sales.assign(size=sales["size"].map("{} m²".format)).to_csv("a.csv", index=False)
    assert "row 2, column 'size'" in cli.get_error("tune a.csv --target y")


@pytest.mark.default_cases(3)
@pytest.mark.parametrize(
    "date_format",
    ["%d/%m/%Y", "%m/%d/%y %H:%M", "%Y-%m-%dT%H:%M:%S+02:00", "%d.%m.%Y", "%d %b %Y", "%B %d, %Y"],
)
def test_date_formats(cli, sales, date_format):
    sales.to_csv("a.csv", index=False, date_format=date_format)
    actual = cli.get_table(f"tune a.csv {QUICK}")
    np.testing.assert_allclose(actual.error, cli.get_table(f"tune sales.csv {QUICK}").error)


def test_ambiguous_dates_are_never_guessed(cli):
    rows = [f"01/{month:02}/2020,{month % 2},{month * 1.5}\n" for month in range(1, 13)]
    Path("a.csv").write_text("".join(["when,x,y\n", *rows]))
    assert "Left out 'when': dates that may have the day or" in cli(f"tune a.csv {QUICK}")
    assert "--date-format '%d/%m/%Y'" in cli.get_error(f"tune a.csv {QUICK} --features when")
    predict = "predict a.csv new.csv --target y --features when --k 1 --date-format %d/%m/%Y"
    for cell in ["02/03/2020", "2020-03-02", "2 Mar 2020"]:
        Path("new.csv").write_text(f"when\n{cell}\n")
        assert cli.get_table(predict).prediction[0] == 4.5


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "csv"])
def test_codes_match_as_numbers_and_as_text(cli, suffix):
    def write_table(name, frame):
        getattr(frame, f"to_{suffix.replace('xlsx', 'excel')}")(f"{name}.{suffix}", index=False)

    Path("text.csv").write_text("code,y\n007,1\n12,2\n1.50,3\nA1,4\nB2,5\nC3,6\n")
    write_table("numbers", pd.DataFrame({"code": [12.0, 7.0, 1.5], "y": [2, 1, 3]}))
    options = "--target y --k 1 --categorical code"
    assert cli.get_table(f"predict text.csv numbers.{suffix} {options}").prediction.tolist() == [
        2,
        1,
        3,
    ]
    predictions = cli.get_table(f"predict numbers.{suffix} text.csv {options}").prediction
    assert predictions.tolist() == [1, 2, 3, 2, 2, 2]


def test_a_missing_group_is_an_error(cli, sales):
    sales.loc[4, "town"] = None
    sales.to_csv("a.csv", index=False)
    command = f"tune a.csv {QUICK} --groups town"
    assert "row 6, column 'town': the group is missing" in cli.get_error(command)
    assert "Dropped 1 of the 80 rows" in cli(command, "--drop-missing")


def test_the_first_score_chooses(cli):
    rng = np.random.default_rng(0)
    x = rng.normal(size=200)
    pd.DataFrame({"x": x, "y": (x + rng.normal(size=200) > 1.5) * 1}).to_csv("a.csv", index=False)
    command = "tune a.csv --target y --model knn --k 1,25 --cv 4 --score"
    table = cli.get_table(command, "recall,roc_auc")
    assert table.recall.idxmax() != table.error.idxmin() == table.roc_auc.idxmax()
    assert "Chosen: k = 1," in cli(command, "recall,roc_auc")
    assert "Chosen: k = 25," in cli(command, "roc_auc,recall")
    predict = "predict a.csv a.csv --target y --model knn --k 1,25 --cv 4 --score recall"
    predictions = cli.get_table(predict)
    assert predictions.prediction.equals(predictions.y)


def test_ridge_joins_least_squares_on_a_wide_table(cli):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(28, 24)) + rng.normal(size=(28, 1))
    frame = pd.DataFrame(X).add_prefix("x").assign(y=X.sum(axis=1) + 5 * rng.normal(size=28))
    frame.to_csv("a.csv", index=False)
    errors = cli.get_table("tune a.csv --target y --k 3").groupby("model").error.min()
    assert errors["Ridge"] < errors["Linear"] / 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--model forest", "one or more of knn, weighted-knn, linear, ridge"),
        ("--model linear --k 3", "--k applies only to kNN"),
        ("--model weighted-knn --metric cosine", "use --model knn"),
    ],
)
def test_unsuitable_models_are_refused(cli, sales, options, message):
    assert message in cli.get_error(f"tune sales.csv --target y {options}")


def test_leave_one_out_skips_the_learned_weights(cli, houses):
    report = cli("tune houses.csv --target price --cv loo")
    assert report.startswith("Leave-one-out")
    assert "Skipped weighted kNN" in report


def test_a_large_table_is_compared_on_a_sample(cli, monkeypatch):
    monkeypatch.setattr(comparison, "MAX_DEFAULT_ROW_COUNT", 40)
    pd.DataFrame({"x": range(80), "y": np.arange(80) ** 2}).to_csv("a.csv", index=False)
    options = "--target y --model knn --k 1,30"
    assert "n = 80" in cli(f"tune a.csv {options} --cv loo")
    report = cli(f"predict a.csv a.csv {options} --out out.csv")
    assert "n = 40" in report
    assert "on a random 40 of the 80 rows" in report
    # One neighbour reproduces only the rows that it was fitted to.
    assert pd.read_csv("out.csv").eval("prediction == y").all()


@pytest.mark.exhaustive
def test_the_corrected_error_of_pure_noise_is_not_below_the_truth(cli):
    errors = []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        frame = (
            pd.DataFrame(rng.normal(size=(60, 5))).add_prefix("x").mask(rng.random((60, 5)) < 0.1)
        )
        frame["kind"] = rng.choice(list("abcdef"), 60)
        frame["y"] = rng.permutation(np.arange(60) % 2)
        frame.to_csv("a.csv", index=False)
        errors.append(float(re.search(r"corrected_error (\S+)", cli("tune a.csv --target y"))[1]))
    assert np.mean(errors) > 0.5 - 2 * np.std(errors) / np.sqrt(len(errors))
