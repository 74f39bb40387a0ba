"""The report says what was read, and puts the error in proportion."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import balanced_accuracy_score, confusion_matrix, f1_score, recall_score
from sklearn.model_selection import LeaveOneGroupOut, LeaveOneOut, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier

import knn_xp as kx


def get_number_after(command, report):
    return float(re.search(rf"{command} (\d+(\.\d+)?)", report)[1])


def predict_held_out(frame, k, cv=None, **options):
    model, cv = KNeighborsClassifier(k), cv or LeaveOneOut()
    return cross_val_predict(model, frame[["a", "b"]], frame.y, cv=cv, **options)


@pytest.fixture
def points(cli):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(60, 2)), columns=["a", "b"])
    return frame.assign(y=1 + (frame.a + rng.normal(size=60) > 0.3))


def test_a_classifier_that_learns_nothing_is_told_so(cli, points):
    points.assign(y=["Yes"] * 4 + ["No"] * 56).to_csv("a.csv", index=False)
    for command in ["tune a.csv", "predict a.csv a.csv --out o.csv"]:
        report = cli(command, "--target", "y")
        assert (
            "Classifying 'y' (classes 'No', 'Yes') from 60 rows and 2 features: 'a', 'b'" in report
        )
        assert "always predicting 'No', the commonest class, gives error 0.06666667" in report
        assert "does not beat it" in report


def test_the_baseline_under_each_loss(cli):
    Path("a.csv").write_text("x,y\n0,1\n1,1\n2,1\n9,5\n")
    Path("test.csv").write_text("x,y\n0,5\n")
    for command, constant, error in [
        ("", "2, the mean", 3),
        ("--test test.csv", "2, the mean", 9),
        ("--loss absolute", "1, the median", 1),
        ("--loss zero_one", "'1', the commonest class", 0.25),
        ("--loss 0,1;9,0", "'5', the cheapest class", 0.75),
    ]:
        report = cli(f"tune a.csv --target y {command}")
        assert get_number_after(f"predicting {constant}, gives error", report) == error


def test_equal_classes_have_a_fair_baseline(cli, points):
    points.assign(y=np.where(points.a > points.a.median(), "u", "v")).to_csv("a.csv", index=False)
    report = cli("tune a.csv --target y")
    assert get_number_after("gives error", report) == 0.5
    assert "does not beat" not in report


def test_few_whole_values_are_regressed_with_a_hint(cli, points):
    points.assign(y=points.y + (points.b > 0)).to_csv("a.csv", index=False)
    report = cli("predict a.csv a.csv --target y --k 3 --out o.csv")
    assert "Regressing 'y'" in report
    assert "only 3 values; to classify instead, pass --loss zero_one" in report


def test_the_confusion_table_and_the_scores(cli, points):
    points.to_csv("a.csv", index=False)
    command = "tune a.csv --target y --k 5 --no-scale --score f1 --model knn"
    report, actual, predicted = cli(command), cli.get_table(command), predict_held_out(points, 5)
    counts = [line.split()[1:] for line in report.splitlines() if line.startswith("'")]
    assert np.array(counts, int).tolist() == confusion_matrix(points.y, predicted).tolist()
    assert "positive class is '1'" in report
    assert actual.f1[0] == pytest.approx(f1_score(points.y, predicted))
    assert "'roc_auc'" in cli.get_error("tune a.csv --target y --score rocauc")
    assert "measures numbers" in cli.get_error(f"{command} --score r2")


def test_the_default_validation_is_the_librarys_and_is_named(cli, points):
    points.assign(subject=np.arange(60) // 2).to_csv("a.csv", index=False)
    command = "a.csv --target y --features a,b --no-scale"
    assert cli(f"tune {command}").startswith("Leave-one-out")
    assert "on 10 folds of 30 groups" in cli(f"tune {command} --groups subject")
    assert "Cross-validation on 10 folds of 30 groups" in cli(
        f"predict a.csv {command} --groups subject --out o.csv"
    )
    command = f"tune {command} --k 5 --score roc_auc"
    assert cli(command).startswith("Cross-validation on 10 folds")
    expected = kx.cross_validate(points[["a", "b"]], points.y, kx.KNN(5), scores="roc_auc")
    assert cli.get_table(command).roc_auc[0] == pytest.approx(expected.table().roc_auc[0])
    assert "ranks rows" in cli.get_error(command, "--cv", "loo")


@pytest.mark.parametrize("options", ["--score roc_auc", "--groups g", "--groups g --cv 2"])
def test_the_default_grid_fits_the_smallest_fold(cli, points, options):
    points[:14].assign(g=[0] * 7 + [1] * 4 + [2, 3, 4]).to_csv("a.csv", index=False)
    assert "Chosen: k" in cli(f"tune a.csv --target y --features a,b {options}")


@pytest.mark.parametrize("command", ["tune a.csv", "predict a.csv a.csv --out o.csv"])
@pytest.mark.parametrize("slope", [0, 5])
def test_the_corrected_error_is_printed(cli, points, command, slope):
    points["y"] = slope * points.a + np.random.default_rng(1).normal(size=60)
    points.to_csv("a.csv", index=False)
    report = cli(f"{command} --target y --k 1:9 --model knn,linear")
    assert re.search(r"^Chosen: k = \d, error \d", report, re.MULTILINE)
    corrected = float(re.findall(r"corrected_error ([\d.]+) ± ", report)[-1])
    rows, model = points.sort_values("a"), kx.KNN(range(1, 10), scale=True)
    models = [model, kx.Linear()]
    expected = kx.cross_validate(rows[["a", "b"]], rows.y, models).best.corrected_error
    assert corrected == pytest.approx(expected, abs=0.006)
    assert "Corrected" not in cli(f"{command} --target y --k 3 --model knn")


@pytest.mark.default_cases(1)
@pytest.mark.parametrize(
    ("option", "positive"), [("", "healthy"), ("--positive-class Cancer", "cancer")]
)
def test_the_positive_class(cli, points, option, positive):
    points["y"] = points.y.map({1: "healthy", 2: "cancer"})
    points.to_csv("a.csv", index=False)
    command = f"tune a.csv --target y --k 5 --no-scale --score recall {option}"
    expected = recall_score(points.y, predict_held_out(points, 5), pos_label=positive)
    assert cli.get_table(command).recall[0] == pytest.approx(expected)
    assert f"The positive class is '{positive}', for recall." in cli(command)
    assert "give one of 'cancer', 'healthy'" in cli.get_error(command, "--positive-class", "ill")


def test_class_weights_reach_the_vote_and_the_choice(cli, points):
    points["y"] = np.where(points.a + points.b > 1.2, "rare", "usual")
    points.to_csv("a.csv", index=False)
    command = "a.csv --target y --no-scale --class-weight"
    X, model = points[["a", "b"]], kx.KNN(range(1, 31), class_weight="balanced")
    result = kx.cross_validate(X, points.y, model, keep_predictions=True)
    accuracies = [balanced_accuracy_score(points.y, row) for row in result.predictions]
    report = cli(f"tune {command} balanced")
    assert f"Chosen: k = {np.argmax(accuracies) + 1}" in report
    assert get_number_after("gives weighted_error", report) == 0.5
    expected = kx.KNN(9, class_weight={"rare": 7.5}).fit(X, points.y).predict(X)[0]
    actual = cli.get_table(f"predict a.csv {command} rare=7.5 --k 9 --interval 0.9")
    assert actual.prediction.tolist() == expected.tolist()
    assert "class weights balanced" in cli(f"resample {command} balanced --replicates 4")
    assert "not a class" in cli.get_error(f"tune {command} odd=2")
    assert "yes=5,no=1" in cli.get_error(f"tune {command} 5")
    assert "needs classes" in cli.get_error(
        "tune a.csv --target a --features b --loss squared --class-weight balanced"
    )


def test_the_confusion_of_new_classes_and_of_many(cli):
    Path("a.csv").write_text("x,y\n0,b\n9,c\n")
    Path("test.csv").write_text("x,y\n0,a\n9,c\n")
    report = cli("tune a.csv --target y --k 1 --test test.csv")
    assert "       'b'  'c'\n'b'      0    0\n'c'      0    1\nother    1    0\n" in report
    rows = [f"{10 * i + j},c{i}\n" for i in range(13) for j in range(3)]
    Path("a.csv").write_text("".join(["x,y\n", *rows, "-5,c7\n"]))
    assert "listed.\n'c7' taken for 'c0': 1\n\n" in cli("tune a.csv --target y --k 1")


def test_duplicates_are_counted_and_groups_are_held_out_whole(cli, points):
    people = points.assign(subject=[f"p{i // 2}" for i in range(60)])
    people = pd.concat([people, people[:15]])
    people.to_csv("a.csv", index=False)
    command = "a.csv --target y --loss zero_one --k 1 --no-scale"
    assert "Duplicate rows: 15 (20%), such as rows 2 and 62." in cli(
        f"tune {command} --exclude subject"
    )
    expected = np.mean(
        predict_held_out(people, 1, LeaveOneGroupOut(), groups=people.subject) != people.y
    )
    assert cli.get_table(f"tune {command} --groups subject").error[0] == pytest.approx(expected)
    assert "Left out 'subject': the groups" in cli(
        f"predict a.csv {command} --groups subject --out o.csv"
    )
    assert "names the target" in cli.get_error(f"tune {command} --groups y")


@pytest.mark.parametrize("command", ["tune", "tune --cv 3", "resample --replicates 4"])
def test_no_command_learns_a_groups_own_target(cli, command):
    subject = np.repeat(np.arange(8), [2, 2, 2, 2, 4, 4, 4, 9])
    frame = pd.DataFrame({"x": subject, "subject": subject, "y": 10 * subject})
    frame.to_csv("a.csv", index=False)
    frame[::-1].to_csv("b.csv", index=False)
    actual = cli.get_table(command, "a.csv", "--target", "y", "--groups", "subject")
    assert actual.equals(cli.get_table(command, "b.csv", "--target", "y", "--groups", "subject"))
    assert actual.error[0] > 10  # it would be 0 if a group's other rows were trained on
