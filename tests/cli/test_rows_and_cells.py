"""No row or cell of a file is lost or altered."""

import csv
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

TUNE = "tune --target price --k 1:5 --model knn --cv 2"
PREDICT = "predict train.csv --target y --k 1 --out out.csv"


def read_rows(name, delimiter=","):
    with open(name, encoding="utf-8", newline="") as file:
        return list(csv.reader(file, delimiter=delimiter))


def save_workbook(name, rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(name)


def replace_in_sheet(name, old, new):
    with zipfile.ZipFile(name) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    assert old in members["xl/worksheets/sheet1.xml"]
    members["xl/worksheets/sheet1.xml"] = members["xl/worksheets/sheet1.xml"].replace(old, new)
    with zipfile.ZipFile(name, "w") as archive:
        for member, content in members.items():
            archive.writestr(member, content)


@pytest.fixture
def train(cli):
    Path("train.csv").write_text("x,z,y\n0,0,10\n9,9,20\n")


@pytest.mark.parametrize("flag", ["", "--drop-missing"])
@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("x,z\n0,0\n,\n9,9\n", ["10", "", "20"]),
        ("x;z\r\n;\r\n0;0\r\n ; \r\n9;9\r\n;", ["", "10", "", "20", ""]),
        ("x\tz\n0\t0\n\t\n9\t9\n", ["10", "", "20"]),
        ("x,z\n0,0\n,,,\n9,9\n", ["10", "", "20"]),
        ('x,z,"a\nb"\n0,0,"c\n\nd"\n\n,,\n9,9,"e\nf"\n\n', ["10", "", "20"]),
        ("x,z\n\n0,0\n\n  \n9,9\n\n", ["10", "20"]),
        ("x,z\r\r\n0,0\r\r\n9,9\r\r\n", ["10", "20"]),
    ],
)
def test_predict_keeps_rows_of_empty_cells(cli, train, content, expected, flag):
    Path("new.csv").write_bytes(content.encode())
    report = cli(f"{PREDICT} new.csv {flag}")
    assert [row[-1] for row in read_rows("out.csv")[1:]] == expected
    assert (f"Empty rows in new.csv: {expected.count('')}," in report) == ("" in expected)


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "dta", "csv"])
@pytest.mark.parametrize("features", [["x"], ["x", "z"]])
def test_predict_keeps_empty_rows_of_each_format(cli, train, suffix, features):
    frame = pd.DataFrame({name: [0, np.nan, 9] for name in features})
    if suffix == "dta":
        frame.to_stata("new.dta", write_index=False)
    else:
        getattr(frame, f"to_{suffix.replace('xlsx', 'excel')}")(f"new.{suffix}", index=False)
    cli(f"{PREDICT} new.{suffix} --features", ",".join(features))
    assert [row[-1] for row in read_rows("out.csv")[1:]] == ["10", "", "20"]


def test_a_blank_line_in_one_column_is_an_empty_cell(cli, train):
    Path("new.csv").write_text("x\n0\n\n9\n\n")
    cli(f"{PREDICT} new.csv --features x")
    assert read_rows("out.csv")[1:] == [["0", "10"], ["", ""], ["9", "20"]]


def test_empty_training_rows_are_counted(cli):
    Path("a.csv").write_text("x,y\n1,2\n,\n2,5\n\n,\n4,1\n")
    assert "Empty rows in a.csv: 2, such as row 3." in cli("tune a.csv --target y")


@pytest.mark.parametrize("delimiter", [",", ";"])
def test_predict_copies_cells_as_written(cli, train, delimiter):
    cells = ["09967", "1700000000000000001", "1.50", "1e3", "+5", " -7 ", "-$5", "TRUE", "NA", ""]
    rows = [["x", "z", "note"], *([cell, "1.0", f" {cell}a "[2:]] for cell in cells)]
    with open("new.csv", "w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    cli(f"{PREDICT} new.csv --drop-missing")
    rows[6][2] = "'" + rows[6][2]  # "-7 a" would run as a formula
    assert [row[:3] for row in read_rows("out.csv")] == rows
    assert '"' not in Path("out.csv").read_text()


def test_predict_copies_stored_numbers_with_every_digit(cli, train):
    pd.DataFrame({"x": [1700000000000000001], "z": np.float32([0.1])}).to_parquet("new.parquet")
    cli(f"{PREDICT} new.parquet")
    assert read_rows("out.csv")[1][:2] == ["1700000000000000001", "0.1"]
    save_workbook("new.xlsx", [["x", "z", "phone"], ["09967", 0.25, 491701234567890]])
    cli(f"{PREDICT} new.xlsx")
    assert read_rows("out.csv")[1][:3] == ["09967", "0.25", "491701234567890"]


@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize("column_index", [0, 2, 4])
@pytest.mark.parametrize(
    "notes",
    [
        {3: '"tall', 38: '6 ft 2"'},
        {3: '"tall', 4: '6 ft 2"'},
        {3: '"', 9: '"'},
        {3: '"tall', 20: '"short"'},
        {3: '"tall'},
    ],
)
def test_stray_quotes_name_their_row(cli, houses, notes, column_index, delimiter):
    houses.insert(column_index, "note", [notes.get(i, "none") for i in range(40)])
    rows = [houses.columns, *houses.astype(str).to_numpy()]
    Path("a.csv").write_text("".join(delimiter.join(row) + "\n" for row in rows))
    message = cli.get_error(TUNE, "a.csv", "--exclude", "note")
    assert "a.csv, row 5: " in message
    assert "quote opens" in message


@pytest.mark.default_cases(3)
@pytest.mark.parametrize("column_index", [0, 2, 4])
@pytest.mark.parametrize(
    "note",
    ["12 High St\nLeeds, LS1", "a, b, c, d, e\nf, g, h, i, j", '6 ft 2"', "one\r\n\r\ntwo\n"],
)
def test_properly_quoted_cells_are_kept(cli, houses, note, column_index):
    expected = cli.get_table(TUNE, "houses.csv")
    houses.insert(column_index, "note", ["none", note] * 20)
    houses.to_csv("a.csv", index=False)
    assert cli.get_table(TUNE, "a.csv", "--exclude", "note").equals(expected)
    cli("predict houses.csv a.csv --target price --k 1 --out out.csv")
    assert [row[:-1] for row in read_rows("out.csv")] == read_rows("a.csv")


@pytest.mark.parametrize("placeholder", [None, b"<v>0</v>"])
@pytest.mark.parametrize("command", ["tune a.xlsx", "tune a.xlsx --features x,z", PREDICT])
def test_formulas_without_stored_values_are_refused(cli, train, command, placeholder):
    rows = [[i, f"=A{i + 2}*2", i % 3] for i in range(12)]
    save_workbook("a.xlsx", [["x", "z", "y"], *rows])
    if placeholder:
        replace_in_sheet("a.xlsx", b"<v />", placeholder)
    message = cli.get_error(command, *(["a.xlsx"] if command == PREDICT else ["--target", "y"]))
    assert "column 'z': the formula in B2 has no stored value; open the file in Excel" in message


def test_stored_or_unused_formulas_are_accepted(cli):
    save_workbook("a.xlsx", [["x", "z", "y"], *([i * i, "=1+1", i % 3] for i in range(12))])
    assert "1 feature: 'x'" in cli("tune a.xlsx --target y --exclude z")
    assert "formula in B2" in cli.get_error("tune a.xlsx --target z")
    replace_in_sheet("a.xlsx", b"<v />", b"<v>2</v>")
    assert "2 features" in cli("tune a.xlsx --target y")


@pytest.mark.parametrize(
    "header",
    [
        "@attribute\tx\tnumeric\n@attribute\t'größe'\tREAL\n@attribute\ty\t{a,'b c'}",
        "@attribute x numeric % in {cm}\n@attribute größe real%\n@attribute y {a, b c} % it's",
        '  @ATTRIBUTE \'x\'  integer [0,9]\n@attribute "größe" real\n@attribute y{"a","b c"}',
    ],
)
def test_arff_headers(cli, header):
    body = "1,2,a\r\n2, 1.5, 'b c' % a comment\r\n7,3,\"b c\"\r\n{1 4}\r\n"
    Path("a.arff").write_bytes(f"@relation\tr\n{header}\n@DATA % rows\n{body}".encode())
    Path("a.csv").write_text("x,größe,y\n1,2,a\n2,1.5,b c\n7,3,b c\n0,4,a\n")
    assert cli("tune a.arff --target y") == cli("tune a.csv --target y")


def test_stata(cli, houses):
    frame = houses.set_axis(["size", "area", "rooms", "price"], axis=1)
    frame["soil"] = pd.Categorical(np.resize(["clay", "sand", "loam"], 40))
    frame.to_csv("a.csv", index=False)
    frame.to_stata("a.DTA")
    assert cli.get_table(TUNE, "a.DTA").equals(
        cli.get_table(TUNE, "a.csv", "--categorical", "soil")
    )
    frame.to_stata("a.dta", value_labels={"rooms": {5: "refused"}})
    assert "column 'rooms': 'refused' is not a number" in cli.get_error(TUNE, "a.dta")


@pytest.mark.parametrize(
    ("name", "format_name"),
    [("a.rda", "RData"), ("a.RData", "RData"), ("a.rds", "RDS"), ("a.sav", "SPSS")],
)
def test_unsupported_formats_are_named(cli, name, format_name):
    Path(name).write_bytes(b"\x1f\x8b\x08\x00")
    message = cli.get_error(TUNE, name)
    assert format_name in message
    assert "--encoding" not in message


def test_an_unknown_delimiter_names_the_option(cli):
    Path("a.csv").write_text("x:y\n1:2\n3:4\n")
    assert "--delimiter" in cli.get_error("tune a.csv --target y")
