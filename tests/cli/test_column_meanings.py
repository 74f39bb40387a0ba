"""Totals, counters, spellings, percentages and suspect columns, beside ordinary tables."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets

TUNE = "tune a.csv --target y --k 1:5 --model knn,linear"


def save_csv(frame, name="a.csv", **options):
    frame.to_csv(name, index=False, **options)


@pytest.fixture
def frame(cli):
    rng = np.random.default_rng(0)
    columns = {"a": rng.uniform(0, 5, 60).round(2), "b": rng.normal(size=60).round(2)}
    noise = rng.normal(scale=0.5, size=60)
    return pd.DataFrame(columns | {"y": (3 + columns["a"] + noise).round(2)})


@pytest.mark.parametrize("label", ["Gesamt", "Total (n=60)", "合计", ""])
@pytest.mark.parametrize("index", [0, 30, 60])
def test_a_row_of_sums_is_refused(cli, frame, label, index):
    total = frame.sum().to_frame().T.assign(name=label)
    frame["name"] = [f"plot {chr(65 + i)}x" for i in range(60)]
    save_csv(pd.concat([frame[:index], total, frame[index:]]))
    assert f"row {index + 2} is a row of totals" in cli.get_error(TUNE, "--exclude", "name")
    assert "from 61 rows" in cli(TUNE, "--exclude", "name", "--keep-sums")


def test_other_forms_of_sums_are_refused(cli, frame):
    sums, means = (statistic.to_frame().T for statistic in (frame.sum(), frame.mean()))
    subtotals = [part.sum().to_frame().T for part in (frame[:30], frame[30:])]
    for parts, row in [
        ([frame, sums, means], 62),
        ([frame, sums.assign(a=means.a, b=np.nan)], 62),
        ([frame, sums.assign(a="Summe")], 62),
        ([frame[:5], frame[:5].sum().to_frame().T], 7),
        ([frame[:30], subtotals[0], frame[30:], subtotals[1], sums], 64),
    ]:
        save_csv(pd.concat(parts))
        assert f"row {row} is a row of totals" in cli.get_error(TUNE)
    save_csv(pd.concat([frame, sums]), float_format="%.0f")
    assert "row 62 is a row of totals" in cli.get_error(TUNE)
    save_csv(frame, "train.csv")
    assert "a.csv, row 62" in cli.get_error("tune train.csv --test a.csv --target y")


def test_a_label_alone_is_no_total(cli, frame):
    save_csv(frame.assign(brand=["Shell", "Esso"] * 29 + ["Esso", "Total"]))
    assert "from 60 rows" in cli(TUNE, "--categorical", "brand")


@pytest.mark.parametrize(
    "columns",
    [
        {"x": [1, 2, 3], "y": [2, 4, 6]},
        {"x": [100, 200, 300], "z": [10, 20, 30], "y": [1000, 2000, 3000]},
        {"x": 2 ** np.arange(20), "y": np.arange(20) % 7},
        {"x": [1, *2 ** np.arange(20)], "y": np.arange(21) % 7},
        {"x": [-2, -1, 1, 2, 0], "y": [-4, -2, 2, 4, 0]},
        {"x": [0] * 20 + [1, 1], "y": [0] * 20 + [5, 5]},
        {"x": [*range(2, 30), 5000], "y": [*range(28), 9000]},
    ],
)
def test_ordinary_rows_are_no_totals(cli, columns):
    save_csv(pd.DataFrame(columns))
    assert f"from {len(columns['y'])} rows" in cli("tune a.csv --target y --k 1")


@pytest.mark.parametrize("name", ["iris", "wine", "diabetes", "breast_cancer", "digits"])
def test_public_data_raise_no_suspicion(cli, name):
    save_csv(getattr(datasets, f"load_{name}")(as_frame=True).frame[:600])
    report = cli("tune a.csv --target target --k 3 --model knn")
    assert "missing value" not in report
    assert "linear function" not in report


@pytest.mark.parametrize("shape", ["trend", "season", "masked", "classes"])
def test_a_counter_that_predicts_the_target_needs_a_decision(cli, frame, shape):
    day = np.arange(1, 61)
    targets = {
        "trend": frame.y + day / 2,
        "season": frame.y + 9 * np.cos(day / 4),
        "masked": frame.y + 100 * frame.b + day / 10,
        "classes": np.where(day > 30, "late", "early"),
    }
    save_csv(frame.assign(day=day, y=targets[shape]).sample(frac=1, random_state=0))
    message = cli.get_error(TUNE)
    assert all(part in message for part in ("'day' counts the rows", "--features", "--exclude"))
    assert "3 features" in cli(TUNE, "--features", "a,b,day")
    assert "2 features" in cli(TUNE, "--exclude", "day")


@pytest.mark.parametrize("name", ["No.", "Sr No", "#", "obs"])
def test_named_row_numbers_are_left_out_of_a_sorted_file(cli, frame, name):
    save_csv(frame.sort_values("y").assign(**{name: range(1, 61)}))
    assert f"Left out '{name}': row numbers" in cli(TUNE)


@pytest.mark.default_cases(3)
@pytest.mark.parametrize(
    ("spelling", "variants"),
    [
        ("Female", ["female", "FEMALE", " FeMale"]),
        ("No", ["no", "NO", "Ｎｏ"]),
        ("New York", ["new  york"]),
        ("Größe A", ["GRÖSSE a"]),
    ],
)
@pytest.mark.parametrize("options", ["--target y", "--target kind"])
def test_spellings_are_one_category(cli, frame, spelling, variants, options):
    options += " --model knn --k 1:5"
    frame["kind"] = ["other", spelling] * 30
    save_csv(frame, "clean.csv")
    frame.loc[1 : 2 * len(variants) : 2, "kind"] = variants
    save_csv(frame)
    assert cli.get_table("tune a.csv " + options).equals(cli.get_table("tune clean.csv " + options))
    assert f"as {spelling!r}." in cli("tune a.csv " + options)
    assert "Merged spellings in 'kind' of a.csv" in cli(f"tune clean.csv --test a.csv {options}")


@pytest.mark.parametrize(
    "codes",
    [
        ["AA", "Aa", "aa"],
        ["AABB", "Aabb", "aabb"],
        ["CO", "Co"],
        ["type AA", "type Aa"],
        ["B", "b"],
    ],
)
def test_short_codes_stay_distinct(cli, frame, codes):
    save_csv(frame.assign(y=np.resize(codes, 60)))
    assert f"(classes {', '.join(map(repr, codes))})" in cli(TUNE)


@pytest.mark.parametrize("command", ["tune", "resample --replicates 2"])
@pytest.mark.parametrize("labels", [["low.", "high."], ["lo", "hi"], ["low.", "high"]])
def test_unknown_test_labels_show_both_spellings(cli, frame, command, labels):
    save_csv(frame.assign(y=["low", "high"] * 30))
    save_csv(frame.assign(y=labels * 30), "test.csv")
    message = cli.get_error(f"{command} a.csv --target y --test test.csv")
    assert repr(labels[0]) in message
    assert "'low'" in message


@pytest.mark.parametrize("options", ["--target y --categorical kind", "--target kind"])
def test_a_label_with_stray_punctuation_is_refused(cli, frame, options):
    save_csv(frame.assign(kind=["low", "high", "Low."] * 20))
    message = cli.get_error("tune a.csv " + options)
    assert "row 4, column 'kind': 'Low.' differs from the label 'low'" in message


@pytest.mark.parametrize("template", ["{}%", "{} %", "{}.0%", "{},0 %"])
def test_percentages_are_numbers(cli, frame, template):
    frame["y"] = 5 * frame.a.round().astype(int)
    save_csv(frame, "clean.csv")
    save_csv(frame.assign(y=frame.y.map(template.format)))
    assert cli.get_table(TUNE).equals(cli.get_table(TUNE.replace("a.csv", "clean.csv")))
    assert "'y' is in percent" in cli(TUNE)
    assert "% signs in only one" in cli.get_error(TUNE, "--test", "clean.csv")


def test_a_fraction_among_percentages_is_ambiguous(cli):
    Path("a.csv").write_text("x,y\n1,5%\n2,0.1\n4,20%\n")
    assert "row 3, column 'y': '0.1' is ambiguous" in cli.get_error(TUNE)


def test_numbers_with_a_unit_are_not_classified_unasked(cli, frame):
    save_csv(frame.assign(y=[f"{5 * (i % 6)} mg" for i in range(60)]))
    assert "'0 mg' is not a number; correct it, or pass --loss zero_one" in cli.get_error(TUNE)
    assert "Classifying" in cli(TUNE, "--loss", "zero_one")
    for labels in (["36 months", "60 months"], ["1st", "2nd", "3rd", "4th"]):
        save_csv(frame.assign(y=np.resize(labels, 60)))
        assert "Classifying" in cli(TUNE)


@pytest.mark.parametrize(
    ("name", "code", "count"), [("y", -200, 12), ("a", 9999, 1), ("a", -9, 4), ("b", -999, 40)]
)
def test_fill_codes_are_reported(cli, frame, name, code, count):
    frame.loc[: count - 1, name] = code
    save_csv(frame)
    assert f"'{name}' is {code} in {count} of 60 rows" in cli(TUNE)


def test_a_huge_target_causes_no_overflow(cli, frame):
    save_csv(frame.assign(y=frame.y * 1e170))
    assert "linear function" not in cli("predict a.csv a.csv --target y --k 1 --out o.csv")


def test_common_extremes_are_no_fill_codes(cli, frame):
    save_csv(
        frame.assign(rain=frame.b.clip(lower=0), flag=100 * (frame.b > 0), top=frame.a.clip(0, 3))
    )
    assert "missing value" not in cli(TUNE)


@pytest.mark.parametrize("decimals", [1, 12])
def test_a_target_that_is_a_sum_of_features_is_reported(cli, frame, decimals):
    frame["c"] = np.random.default_rng(1).uniform(0, 20, 60)
    save_csv(frame.assign(y=frame.a + frame.c).round(decimals))
    assert "'y' is a sum or other exact linear function of 'a', 'c'." in cli(TUNE)
    save_csv(frame.assign(y=frame.y + 100 * frame.c).round(decimals))
    assert "linear function" not in cli(TUNE)
