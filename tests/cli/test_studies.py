"""The commands give the library's, or an oracle's, numbers."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import knn_xp as kx
from tests.oracles import DATA, read, reference

SMALL = "simulate --replicates 20 --engine portable"


def assert_same(table, result):
    expected = result.table()
    assert list(table.columns) == list(expected.columns)
    np.testing.assert_allclose(table.iloc[:, 2:], expected.iloc[:, 2:], rtol=1e-9, atol=1e-14)


def test_simulate_by_default(cli):
    models = [kx.KNN(range(1, 31)), kx.Polynomial([0, 1, 2, 6])]
    expected = kx.simulate(kx.problems.cosine_cubic(), models, 80, 20, engine="portable")
    assert_same(cli.get_table(SMALL), expected)


def test_simulate_with_options(cli):
    table = cli.get_table(
        f"{SMALL} --problem cubic --p 2 --noise-sd 0.3 --k 1:5:2,8 --degree none --n 3e1 --seed 4 "
        "--method sample --at -0.5,0;1 --metric manhattan --weights distance --loss absolute"
    )
    model = kx.KNN([1, 3, 5, 8], metric="manhattan", weights="distance")
    options = {"at": [[-0.5, 0], [1, 1]], "seed": 4, "loss": "absolute", "engine": "portable"}
    assert_same(table, kx.simulate(kx.problems.cubic(2, noise_sd=0.3), model, 30, 20, **options))


def test_simulate_nested_fits_and_random_votes(cli):
    options = "--problem mixture --k 2 --vote-ties random --degree none --columns 0:2"
    models = [kx.KNN(2, vote_ties="random"), kx.Linear(columns=[0, 1, 2])]
    expected = kx.simulate(kx.problems.mixture(), models, 80, 20, engine="portable")
    assert_same(cli.get_table(f"{SMALL} {options}"), expected)


@pytest.mark.parametrize("problem", kx.problems.CATALOGUE)
def test_every_problem_runs_with_few_rows(cli, problem):
    table = cli.get_table(f"{SMALL} --points 5 --n 12 --problem", problem)
    assert table.value[table.parameter == "k"].tolist() == list(range(1, 13))


def test_a_version_1_checkpoint_goes_on_under_its_own_defaults(cli):
    path = Path(shutil.copy(DATA / "v1/command.npz", "old.npz"))
    study, before = f"{SMALL} --k 2 --degree none --n 20", path.read_bytes()
    assert "--points 200 --ties index" in cli.get_error(f"{study} --checkpoint old.npz")
    assert path.read_bytes() == before
    study += " --points 200 --ties index"
    pd.testing.assert_frame_equal(
        cli.get_table(f"{study} --checkpoint old.npz"), cli.get_table(study)
    )


def test_a_checkpoint_with_standardised_indicators_resumes(cli):
    directory = DATA / "v3/resample_categories"
    shutil.copy(directory / "checkpoint.npz", "old.npz")
    command = "resample --target y --categorical site --k 1:3 --engine portable --replicates 16"
    actual = cli.get_table(command, directory / "data.csv", "--checkpoint", "old.npz")
    pd.testing.assert_frame_equal(actual, pd.read_csv(directory / "expected.csv"))


def test_a_checkpoint_of_a_table_with_categories_resumes(cli):
    data = DATA / "v3/resample_categories/data.csv"
    command = "resample --target y --k 1:3 --engine portable --replicates"
    cli(command, 4, data, "--checkpoint", "new.npz")
    resumed = cli.get_table(command, 8, data, "--checkpoint", "new.npz")
    pd.testing.assert_frame_equal(resumed, cli.get_table(command, 8, data))


def test_a_sweep(cli):
    table = cli.get_table(f"{SMALL} --problem bump --p 1,3 --n 10,20 --k 1 --degree none --at 0")
    assert table[["n", "p"]].to_numpy().tolist() == [[10, 1], [20, 1], [10, 3], [20, 3]]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "required"),
        ("simulate --k 5:1", "'5:1' must be"),
        ("simulate --k 1:1e15", "up to 1,000,000"),
        ("simulate --k 90", "k=90"),
        ("simulate --k 30 --n 1e5,20", "k=30"),
        ("simulate --replicates 2.5", "a whole number"),
        ("simulate --p 3", "cosine_cubic takes no --p"),
        ("simulate --problem bump --p 3 --at 0,1", "2 coordinates"),
        ("simulate --at 0 --points 5", "not both"),
        ("simulate --k none --degree none", "no model"),
        ("simulate --loss hinge", "cost matrix"),
        ("tune houses.csv --target price --k 40", "k=40"),
        ("tune houses.csv --target price --loss zero_one", "too many to be classes"),
        ("resample houses.csv --target price --hold-out 2", "between 0 and 1"),
    ],
)
def test_bad_options(cli, houses, command, message):
    assert message in cli.get_error(command)


def test_the_workshop(cli):
    train, test = reference("workshop/train.csv"), reference("workshop/test.csv")
    expected = read("workshop/knn_mse.csv")
    report = cli("tune --target y", train, "--test", test)
    assert "k = 10, error 0.3252452; linear baseline 0.6718264" in report
    table = cli.get_table("tune --target y", train)
    np.testing.assert_allclose(table.error[:30], expected.loo_mse, rtol=1e-10)
    assert table.model.tolist() == ["KNN"] * 30 + ["Linear"]


def test_k_is_chosen_even_if_the_baseline_wins(cli):
    pd.DataFrame({"x": range(9), "y": range(0, 18, 2)}).to_csv("line.csv", index=False)
    report = cli("tune line.csv --target y")
    assert "Best: Linear" in report
    assert "Winner: Linear" in report
    # Only the two ends are not between their neighbours.
    assert "Chosen: k = 1, error 0.8888889" in report


@pytest.mark.parametrize(
    ("command", "largest"),
    [("tune", 11), ("tune --cv 5", 9), ("tune --test few.csv", 12), ("resample --replicates 4", 4)],
)
def test_the_default_grid_fits_the_rows(cli, houses, command, largest):
    houses[:12].to_csv("few.csv", index=False)
    assert cli.get_table(f"{command} few.csv --target price").value.max() == largest


@pytest.mark.parametrize("command", ["tune", "tune --cv 4", "resample --replicates 6"])
@pytest.mark.parametrize("target", ["y", "label"])
def test_row_order_changes_nothing(cli, command, target):
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(rng.integers(0, 3, (60, 3)), columns=["a", "b", "y"])
    frame["label"] = rng.choice(["no", "yes"], 60)
    frame.to_csv("shuffled.csv", index=False)
    frame.sort_values(target).to_csv("sorted.csv", index=False)
    command = f"{command} --target {target} --features a,b --k 1:4 --model knn,linear"
    assert cli.get_table(command, "sorted.csv").equals(cli.get_table(command, "shuffled.csv"))


@pytest.mark.parametrize("scale", [True, False])
def test_tune_options(cli, houses, scale):
    command = (
        "tune houses.csv --target price --k 2,5 --metric minkowski --power 3 --weights distance"
    )
    command += " --model knn,linear"
    model = kx.KNN([2, 5], metric="minkowski", p=3, weights="distance", scale=scale, ties="share")
    expected = kx.cross_validate(houses.iloc[:, :3], houses.price, [model, kx.Linear()])
    assert_same(cli.get_table(command + " --no-scale" * (not scale)), expected)


def test_resample(cli, houses):
    rows = houses.sort_values("größe")
    X, y, models = rows.iloc[:, :3], rows.price, [kx.KNN(3, scale=True, ties="share"), kx.Linear()]
    command = "resample houses.csv --target price --k 3 --replicates 8 --scheme bootstrap --seed 2"
    options = {"scheme": "bootstrap", "seed": 2}
    assert_same(cli.get_table(command), kx.resample(X, y, models, 8, **options))
    expected = kx.resample(X, y, models, 8, test=(X, y), **options)
    assert_same(cli.get_table(command, "--test", "houses.csv"), expected)


def test_numbers_are_classes_when_the_loss_says_so(cli):
    Path("train.csv").write_text("x,y\n0,10\n1,10\n8,9\n9,9\n5,NA\n")
    Path("test.csv").write_text("x,y\n0,10.0\n1,9.0\n9,9.0\n8,9.0\n")
    command = "tune train.csv --test test.csv --target y --k 1 --drop-missing --loss"
    assert cli.get_table(command, "zero_one").error[0] == 1 / 4
    assert cli.get_table(command, "0,7;1,0").error[0] == 7 / 4  # 9 sorts first


def test_predict_matches_columns_by_name(cli, houses):
    houses[:30].to_csv("train.csv", index=False)
    new = houses[30:].iloc[:, 2::-1].rename(columns=str.title).assign(id="007")
    new.to_csv("new.csv", index=False, sep=";", decimal=",")
    actual = cli.get_table("predict train.csv new.csv --target price --k 3")
    X = houses.iloc[:, :3].to_numpy() / houses.iloc[:30, :3].std().to_numpy()
    nearest = np.argsort(((X[30:, None] - X[:30]) ** 2).sum(axis=2))[:, :3]
    np.testing.assert_allclose(actual.prediction, houses.price.to_numpy()[nearest].mean(axis=1))
    written = pd.read_csv("new.csv", sep=";", dtype=str)
    assert pd.read_csv("table.csv", dtype=str).iloc[:, :4].equals(written)
    assert Path("table.csv").read_text().count("007") == 10
    new.iloc[:, 1:].to_csv("new.csv")
    assert "no column 'rooms'" in cli.get_error(
        "predict train.csv new.csv --target price --out o.csv"
    )


def test_predict_chooses_k(cli):
    train, test = reference("workshop/train.csv"), reference("workshop/test.csv")
    actual = cli.get_table("predict --target y", train, test)
    expected = read("workshop/knn_test_pred.csv")
    np.testing.assert_allclose(actual.prediction, expected["k6"], rtol=1e-10)


def test_labels_stay_text_and_cannot_run(cli):
    labels = ["NA", "None", "007", "7", "=1+1", "$x$", "@a", "-2+3", 'say "é", twice']
    pd.DataFrame({"=x": -np.arange(9), "y": labels}).to_csv("a.csv", index=False)
    cli("predict a.csv a.csv --target y --k 1 --probabilities --out o.csv")
    header, *rows = csv.reader(Path("o.csv").read_text("utf-8").splitlines())
    safe = [f"'{label}" if label[0] in "=@-" else label for label in labels]
    assert header == ["'=x", "y", "prediction", *(f"P({label})" for label in sorted(labels))]
    assert [row[:3] for row in rows] == [[str(-i), x, x] for i, x in enumerate(safe)]
    assert rows[0][header.index("P(NA)")] == "1"


def test_padded_codes_are_classes(cli):
    Path("a.csv").write_text("x,y\n0,007\n1,007\n8,120\n9,120\n")
    assert "classes '007', '120'" in cli("tune a.csv --target y")


def test_a_dropped_row_gets_an_empty_prediction(cli):
    Path("train.csv").write_text("x,y\n0,1\n10,2\n")
    Path("new.csv").write_text("prediction,x\na,\nb,9\nc,NA\nd,1\n")
    actual = cli.get_table("predict train.csv new.csv --target y --drop-missing")
    assert actual.prediction_new.tolist() == ["", "2", "", "1"]
