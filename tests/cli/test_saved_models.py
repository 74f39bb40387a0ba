"""`--save` keeps the winner, and `predict` uses it."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import knn_xp as kx


def draw_rows(row_count, seed):
    rng = np.random.default_rng(seed)
    size = rng.uniform(1, 9, row_count).round(3)
    town = rng.choice(["Bath", "Hull", "York"], row_count)
    price = (2 * size + 4 * (town == "York") + rng.normal(size=row_count)).round(3)
    grade = np.where(price > 14, "10", np.where(price > 8, "9", "2"))
    return pd.DataFrame({"size": size, "town": town, "price": price, "grade": grade})


@pytest.fixture
def new_rows(cli):
    """The rows of new.csv, beside a train.csv."""
    draw_rows(60, seed=0).to_csv("train.csv", index=False)
    frame = draw_rows(9, seed=1)
    frame.loc[2, "size"] = np.nan
    frame.to_csv("new.csv", index=False)
    return frame


@pytest.mark.default_cases(3)
@pytest.mark.parametrize(
    "model", ["knn --k 2:4", "weighted-knn --k 2:4", "linear", "ridge", "lasso", "knn,linear --k 3"]
)
@pytest.mark.parametrize("target", ["price", "grade --loss zero_one"])
def test_a_saved_winner_predicts_as_the_training_file_does(cli, new_rows, model, target):
    options = f"--target {target} --features size,town --model {model} --cv 3"
    report = cli(f"tune train.csv {options} --save model.npz")
    assert "to model.npz. The file holds the 60 training rows." in report
    actual = cli.get_table("predict model.npz new.csv --interval 0.8")
    assert actual.equals(cli.get_table(f"predict train.csv new.csv {options} --interval 0.8"))
    in_python = kx.load("model.npz").predict(new_rows[["town", "size"]])[0]
    np.testing.assert_allclose(actual.prediction, in_python)


def test_a_linear_winner_makes_the_predictions(cli, new_rows):
    options = "--target price --exclude grade --k 1:5 --model knn,linear --cv 3"
    assert "of Linear" in cli(f"predict train.csv new.csv {options} --out out.csv")
    train = pd.read_csv("train.csv")
    rows = pd.concat([train, new_rows.fillna(train[["size"]].median())])
    X = pd.get_dummies(rows[["size", "town"]]).to_numpy(float)
    expected = X[60:] @ np.linalg.lstsq(X[:60], train.price)[0]
    np.testing.assert_allclose(pd.read_csv("out.csv").prediction, expected)


def test_intervals_and_sets_cover_new_rows(cli):
    draw_rows(600, seed=2).to_csv("train.csv", index=False)
    draw_rows(2000, seed=3).to_csv("new.csv", index=False)
    predict = "predict train.csv new.csv --features size,town --interval 0.9"
    table = cli.get_table(predict, "--target", "price", "--k", "9")
    assert list(table.columns[4:]) == ["prediction", "lower", "upper"]
    assert 0.86 < table.price.between(table.lower, table.upper).mean() < 0.95

    options = "--target grade --loss zero_one --model linear --probabilities"
    table = cli.get_table(f"{predict} {options}").astype({"prediction_set": str, "grade": str})
    sets = table.prediction_set.str.split("|")
    assert 0.86 < np.mean([x in labels for x, labels in zip(table.grade, sets, strict=True)]) < 0.95
    probabilities = table[["P(2)", "P(9)", "P(10)"]]
    assert (probabilities >= 0).all(axis=None)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)


def test_intervals_allow_for_the_choice_of_k(cli):
    rng = np.random.default_rng(3)
    frame = pd.DataFrame({"x": rng.normal(size=40), "y": rng.normal(size=40)})
    frame.loc[0, "x"] = np.nan  # so that the command preprocesses, on the default folds
    frame.to_csv("a.csv", index=False)
    cli("tune a.csv --target y --model knn --k 1:9 --save m.npz")
    fit = kx.load("m.npz")
    grid = kx.Preprocessed(kx.KNN(range(1, 10)))
    tuned = kx.Tuned(grid).fit(frame[["x"]], frame.y)
    assert fit.model.values == (tuned.chosen,)
    np.testing.assert_allclose(fit.calibrations[0].scores, tuned.calibrate().calibrations[0].scores)
    alone = fit.model.fit(frame[["x"]], frame.y).calibrate()
    assert not np.allclose(fit.calibrations[0].scores, alone.calibrations[0].scores)
    with pytest.raises(ValueError, match="fit only the chosen one"):
        grid.fit(frame[["x"]], frame.y).calibrate([grid])


def test_too_few_rows_give_infinite_intervals(cli):
    Path("a.csv").write_text("x,y\n0,1.5\n1,2\n3,7\n4,8\n")
    report = cli("predict a.csv a.csv --target y --k 1 --interval 0.9 --out out.csv")
    assert "needs more training rows" in report
    assert pd.read_csv("out.csv").upper.tolist() == [np.inf] * 4


def test_a_saved_model_reads_files_as_its_training_file_was_read(cli):
    rows = ["0,5;5%;Nord;13.01.2020;a", "1200;10%;Süd;14.01.2020;b", "7;5%;Nord;13.01.2020;a"]
    Path("a.txt").write_text("\n".join(rows), "utf-8")
    cli("tune a.txt --no-header --target 5 --k 1 --model knn --save m.npz")
    Path("new.txt").write_text("1,200;5%;NORD;2020-01-13\n1200;10%;süd;2020-01-14\n", "utf-8")
    assert cli.get_table("predict m.npz new.txt").prediction.tolist() == ["a", "b"]
    Path("new.txt").write_text("1;0,05;Nord;13.01.2020\n")
    assert "only one of m.npz and new.txt" in cli.get_error("predict m.npz new.txt --out o.csv")


def test_a_saved_model_keeps_every_row_and_cell(cli, new_rows):
    cli("tune train.csv --target price --exclude grade --model linear --cv 2 --save m.npz")
    Path("new.csv").write_text("Town,zip,size\nyork,09967,1.50\n,,\nEly,1e3,\n")
    cli("predict m.npz new.csv --interval 0.9 --out out.csv")
    rows = [line.split(",") for line in Path("out.csv").read_text().splitlines()]
    assert [row[:3] for row in rows[1:]] == [
        ["york", "09967", "1.50"],
        [""] * 3,
        ["Ely", "1e3", ""],
    ]
    assert [all(row[3:]) for row in rows[1:]] == [True, False, True]


@pytest.mark.parametrize("is_tuned", [False, True])
def test_a_model_that_was_saved_in_python(cli, new_rows, is_tuned):
    train = pd.read_csv("train.csv")
    features = ["size", "town"] if is_tuned else ["price"]
    model = kx.Tuned(kx.Preprocessed(kx.KNN([1, 3])), cv=2) if is_tuned else kx.KNN(3)
    fit = model.fit(train[features], train.grade, loss="zero_one")
    fit.save("m.npz")
    actual = cli.get_table("predict m.npz new.csv").prediction
    assert actual.tolist() == fit.predict(new_rows[features])[0].tolist()


def test_unsuitable_files_and_options_are_refused(cli, new_rows):
    cli("tune train.csv --target price --exclude grade --model linear --cv 2 --save m.npz")
    Path("damaged.npz").write_bytes(Path("m.npz").read_bytes()[:-99])
    Path("short.csv").write_text("size\n1\n")
    kx.cross_validate([0, 1, 2], [0, 1, 2], kx.KNN(1)).save("study.npz")
    kx.KNN([1, 2]).fit(new_rows[["price"]], new_rows.price).save("grid.npz")
    kx.KNN(1).fit([0, 1], [0, 1]).save("unnamed.npz")
    for command, message in [
        ("damaged.npz new.csv", "damaged"),
        ("absent.npz new.csv", "absent.npz"),
        ("study.npz new.csv", "not a model"),
        ("grid.npz new.csv", "several settings"),
        ("unnamed.npz new.csv", "no column names"),
        ("m.npz short.csv", "no column 'town'"),
        ("m.npz new.csv --k 3", "--k is for training"),
        ("m.npz new.csv --target size", "predicts 'price'"),
        ("m.npz new.csv --probabilities", "needs classes"),
        ("m.npz new.csv --interval 90", "between 0 and 1"),
        ("train.csv new.csv", "--target is required"),
        ("train.csv new.csv --target price --save m.pickle", "must end in .npz"),
    ]:
        assert message in cli.get_error(f"predict {command} --out o.csv")
    assert not Path("o.csv").exists()


@pytest.mark.exhaustive
def test_a_new_process_gives_the_same_predictions(cli, new_rows):
    options = "--target price --exclude grade --model weighted-knn --interval 0.9"
    cli(f"predict train.csv new.csv {options} --save m.npz --out expected.csv")
    Path("train.csv").unlink()
    command = ["predict", "m.npz", "new.csv", "--interval", "0.9", "--out", "actual.csv"]
    subprocess.run([sys.executable, "-m", "knn_xp", *command], check=True, capture_output=True)
    pd.testing.assert_frame_equal(pd.read_csv("actual.csv"), pd.read_csv("expected.csv"))
