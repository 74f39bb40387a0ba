"""Files as people save them give the clean file's result, or a message that names the cause."""

import bz2
import csv
import gzip
import lzma
import uuid
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from knn_xp.cli.arguments import parse_arguments
from knn_xp.cli.files import reader, table
from knn_xp.cli.files.numerals import find_decimal_marks, parse_valid_numbers

TUNE = "tune --target price --k 1:5 --model knn,linear"


def format_csv(frame, **options):
    return frame.to_csv(**{"index": False, "lineterminator": "\n"} | options)


def group_thousands(frame):
    return frame.assign(**{"plot area": frame["plot area"].map("{:,.2f}".format)})


def format_german_csv(frame):
    return format_csv(frame, sep=";").translate(str.maketrans(",.", ".,"))


TEXTS = {
    "decimal commas": format_german_csv,
    "quoted decimal commas": lambda f: format_csv(f, decimal=","),
    "thousands commas": lambda f: format_csv(group_thousands(f)),
    "thousands points": lambda f: format_german_csv(group_thousands(f)),
    "thousands spaces": lambda f: format_german_csv(group_thousands(f)).replace(".", "\u00a0"),
    "minus signs": lambda f: format_csv(f).replace("-", "−"),
    "tabs": lambda f: format_csv(f, sep="\t"),
    "bars": lambda f: format_csv(f, sep="|"),
    "crlf": lambda f: format_csv(f, lineterminator="\r\n"),
    "cr": lambda f: format_csv(f, lineterminator="\r"),
    "quotes": lambda f: format_csv(f, quoting=csv.QUOTE_ALL),
    "spaces after commas": lambda f: format_csv(f).replace(",", ", "),
    "spaces before quotes": lambda f: format_csv(f, quoting=csv.QUOTE_ALL).replace(",", ", "),
    "title": lambda f: "House prices, 2024\n\n" + format_german_csv(f),
    "title that is the target": lambda f: "Price,,,\nSource,price\n,,,\n" + format_csv(f),
    "empty rows": lambda f: format_csv(f).replace("\n", "\n\n  \n,,,\n", 3) + "\n\n",
    "separators after rows": lambda f: format_csv(f).replace("\n", ",\n").replace(",\n", "\n", 1),
    "separator after the header": lambda f: format_csv(f).replace("\n", ",\n", 1),
    "names": lambda f: format_csv(f.rename(columns=lambda name: f" {name.upper()} ")),
    "pandas index": lambda f: format_csv(f, index=True),
    "index read back": lambda f: format_csv(f, index=True, index_label="Unnamed: 0"),
    "write.table": lambda f: format_csv(
        f.rename(index=str), sep=" ", index=True, index_label=False, quoting=csv.QUOTE_NONNUMERIC
    ),
    "write.table with tabs": lambda f: format_csv(f, sep="\t", index=True, index_label=False),
    "write.table with commas": lambda f: format_csv(
        f.set_axis(range(1, 41)), index=True, index_label=False
    ),
    "aligned": lambda f: f.rename(columns={"plot area": '"plot area"'}).to_string(index=False),
    "aligned with tabs": lambda f: (
        format_csv(f, sep=" ").replace("1 ", "1\t\t").replace("\n", " \n\t")
    ),
    "dollars": lambda f: format_csv(f.assign(price=f.price.map("${:,.2f}".format))),
    "euros": lambda f: format_german_csv(f.assign(price=f.price.map("{:,.2f} €".format))),
    "lone title that is the target": lambda f: "Price\n" + format_csv(f),
    "remarks": lambda f: format_csv(f.assign(remarks="checked", empty="")),
    "a long cell": lambda f: format_csv(
        f.assign(remarks=["a, b " * 28_000, *map(chr, range(200, 239))])
    ),
    "the target's name in a cell": lambda f: format_csv(f.assign(remarks="down 10 in price")),
    "other order": lambda f: format_csv(f.iloc[::-1, ::-1]),
}


@pytest.mark.default_cases(9)
@pytest.mark.parametrize("form", TEXTS)
def test_forms_of_text(cli, houses, form):
    Path("other.CSV").write_bytes(TEXTS[form](houses).encode())
    assert cli.get_table(TUNE, "other.CSV").equals(cli.get_table(TUNE, "houses.csv"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16", "utf-16-le"])
def test_encodings(cli, houses, encoding):
    Path("other.csv").write_bytes(format_csv(houses).encode(encoding))
    expected = cli(TUNE, "houses.csv")
    assert cli(TUNE, "other.csv", "--encoding", encoding) == expected
    note = "Read other.csv as Windows-1252; --encoding can name another.\n"
    actual = cli(TUNE, "other.csv")
    assert actual.replace(note, "") == expected
    assert (note in actual) == (encoding == "cp1252")


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [("cp1251", "да нет"), ("cp1253", "ναι όχι"), ("euc_kr", "붓꽃 가"), ("cp1250", "Łeba Płock")],
)
def test_other_scripts_are_not_garbled(cli, encoding, labels):
    Path("a.csv").write_bytes("x,y\n1,{}\n2,{}\n".format(*labels.split()).encode(encoding))
    assert "--encoding" in cli.get_error("tune a.csv --target y")
    assert labels.split()[1] in cli("tune a.csv --target y --encoding", encoding)


@pytest.mark.parametrize("rows", [3, 3000])
def test_zero_bytes_never_join_rows(cli, rows):
    Path("a.csv").write_bytes(b"x,y\n" + b"1,2.5\n" * rows + b"3,22" + bytes(12) + b"01.25\n4,5\n")
    assert f"row {rows + 2} has zero bytes" in cli.get_error("tune a.csv --target y")


def test_line_breaks_inside_quotes_are_reported(cli):
    Path("a.csv").write_text('x,size,y\n1,"5\nor 7",3\n3,8,4\n4,9,5\n')
    assert "line breaks inside quotes" in cli("tune a.csv --target y --features x")


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "ZIP"])
@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_compressed_files(cli, houses, suffix, kind):
    houses.to_parquet("houses.parquet")
    if suffix == "ZIP":
        with zipfile.ZipFile(name := "a.ZIP", "w") as archive:
            archive.write(f"houses.{kind}")
            archive.writestr("__MACOSX/._houses", "")
    else:
        compress = {"gz": gzip, "bz2": bz2, "xz": lzma}[suffix].compress
        Path(name := f"a.{kind}.{suffix}").write_bytes(
            compress(Path(f"houses.{kind}").read_bytes())
        )
    assert cli(TUNE, name) == cli(TUNE, "houses.csv")
    Path(name).write_bytes(Path(name).read_bytes()[:-30])
    assert f"Cannot read {name}" in cli.get_error(TUNE, name)


def test_an_archive_of_several_files_is_not_guessed_at(cli, houses):
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write("houses.csv", "test.csv")
        archive.write("houses.csv", "train.csv")
    assert "'test.csv', 'train.csv'" in cli.get_error(TUNE, "a.zip")


def test_arff(cli):
    Path("a.arff").write_text(
        "% A comment\n@RELATION r\n@attribute 'leaf size' INTEGER\n"
        "@attribute soil {clay, 'wet, sandy'}\n@attribute note date 'yyyy MM'\n"
        "@attribute y {2,10}\n\n"
        "@data\n1.5, clay, 'a b', 2\n2,'wet, sandy',c,2\n?,clay,?,10\n% More\n"
        "{0 8, 1 clay, 2 d, 3 10}\n9,'wet, sandy',e,10\n"
    )
    Path("a.csv").write_text(
        'leaf size,soil,y\n1.5,clay,2\n2,"wet, sandy",2\n8,clay,10\n9,"wet, sandy",10\n'
    )
    predict = "predict --target y --k 3 --weights distance --probabilities"
    actual = cli.get_table(predict, "a.arff", "a.csv", "--exclude", "note", "--drop-missing")
    assert actual.equals(cli.get_table(predict, "a.csv", "a.csv", "--categorical", "soil,y"))
    assert "median: 'leaf size' (1)." in cli("tune a.arff --target y --exclude note")
    Path("a.arff").write_text(Path("a.arff").read_text() + "1,clay,f,2,3\n")
    assert "line 15" in cli.get_error("tune a.arff --target y")


FLOWERS = "5.1,3.5,setosa\n4.9,3,setosa\n7,3,versicolor\n6.4,3.2,versicolor\n6.3,3.3,setosa\n"


@pytest.mark.parametrize("delimiter", [",", ", ", "\t", "   ", ";"])
def test_no_header(cli, delimiter):
    Path("a.csv").write_text("1,2,3\n" + FLOWERS)
    content = FLOWERS.replace(",", delimiter)
    Path("a.data").write_text(content.replace(".", ",") if delimiter == ";" else content)
    assert cli("tune a.data --no-header --target 3") == cli("tune a.csv --header --target 3")
    for target in ["setosa", "versicolor", "3", "species"]:
        assert "--no-header" in cli.get_error("tune a.data --target", target)


def test_quotes_in_the_first_row_alone(cli):
    Path("a.data").write_text('1,"a, b"\n2,c\n')
    assert "classes 'a, b', 'c'" in cli("tune a.data --no-header --target 2")


def test_a_file_of_categories_with_no_header(cli):
    Path("a.data").write_text("low,big,good\nlow,small,bad\nhigh,big,good\nhigh,small,bad\n")
    assert "--no-header" in cli.get_error("tune a.data --target good")
    assert "4 rows" in cli("tune a.data --no-header --target 3 --categorical 1,2")


@pytest.mark.parametrize(("names", "target"), [("0,1,2", "2"), ("900.5,902.1,kind", "kind")])
def test_numbers_may_be_names(cli, names, target):
    Path("a.csv").write_text(f"{names}\n{FLOWERS}")
    assert "from 5 rows" in cli("tune a.csv --target", target)


def test_aligned_columns_with_a_tab_before_quoted_names(cli):
    cars = [(18.0, 8, "130.0"), (25.0, 4, "?"), (31.5, 4, "65.00"), (20.0, 6, "95.00")]
    lines = [f'{mpg}   {size}   {power:<9}  1\t"car  {mpg}"\n' for mpg, size, power in cars]
    Path("cars.data").write_text("".join(lines))
    command = "predict cars.data cars.data --no-header --target 1 --exclude 5 --drop-missing --k 1"
    actual = cli.get_table(command)
    assert actual.prediction.tolist() == ["18", "", "31.5", "20"]
    assert actual["5"][0] == "car  18.0"


@pytest.mark.parametrize("end", ["\n", ",\n"])
def test_a_new_file_with_no_header_may_lack_the_target(cli, end):
    Path("a.data").write_text(f"10,0,0{end}20,5,0{end}30,0,5{end}")
    predict = "predict a.data new.data --no-header --target 1 --k 1"
    for content in ["0,5\n5,0\n", "?,0,5\n,5,0\n", "1,0,5,\n1,5,0,\n"]:
        Path("new.data").write_text(content)
        assert cli.get_table(predict).prediction.tolist() == [30, 20]
    Path("new.data").write_text("1,2,0,5\n")
    assert "has 4 columns" in cli.get_error(predict, "--out", "o.csv")


def test_the_training_file_settles_a_new_files_decimal_mark(cli):
    Path("a.csv").write_text("x;z;y\n0,5;0;1\n1200;0;2\n")
    Path("new.csv").write_text("x;z\n1,234;0\n")
    assert cli.get_table("predict a.csv new.csv --target y --k 1").prediction[0] == 1


def test_true_and_false(cli, houses):
    houses.assign(big=(houses.rooms > 2) * 1).to_csv("clean.csv", index=False)
    flags = houses.assign(big=houses.rooms > 2)
    flags.to_csv("a.csv", index=False)
    flags.to_excel("a.xlsx", index=False)
    flags.to_parquet("a.parquet")
    for source in ["a.csv", "a.xlsx", "a.parquet"]:
        assert cli.get_table(TUNE, source).equals(cli.get_table(TUNE, "clean.csv"))
        assert (
            cli.get_table("tune a.csv --target big --k 1 --model knn --test", source).error[0] == 0
        )
    cli("predict a.csv a.csv --target price --k 1 --out o.csv")
    assert pd.read_csv("o.csv").big.equals(flags.big)


def test_options_override_detection(cli):
    Path("a.txt").write_bytes("x:вид\n1:да\n2:да\n8:нет\n".encode("cp1251"))
    assert "'да', 'нет'" in cli("tune a.txt --target вид --encoding cp1251 --delimiter :")
    assert "--encoding" in cli.get_error("tune a.txt --target вид --encoding utf-8")


def test_workbooks_and_parquet(cli, houses):
    with pd.ExcelWriter("a.xlsx") as book:
        pd.DataFrame({"Notes": ["none"]}).to_excel(book, sheet_name="notes")
        houses.to_excel(book, sheet_name="data", startrow=2, startcol=1)
        houses.astype(str).to_excel(book, sheet_name="text", index=False)
    houses.sample(frac=1, random_state=0).to_parquet("a.parquet")
    for source in (["a.xlsx"], ["a.xlsx", "--sheet", "text"], ["a.parquet"]):
        assert cli.get_table(TUNE, *source).equals(cli.get_table(TUNE, "houses.csv"))
    assert "'notes', 'data', 'text'" in cli.get_error(TUNE, "a.xlsx", "--sheet", "nope")


def test_hidden_and_huge_sheets_are_passed_over(cli, houses):
    with pd.ExcelWriter("a.xlsx") as book:
        houses[:9].to_excel(book, sheet_name="old", index=False)
        book.book.create_sheet("huge").append(["a"])
        book.sheets["huge"]["XFD1000000"] = 1
        houses.to_excel(book, sheet_name="new", index=False)
        book.sheets["old"].sheet_state = "hidden"
    assert "Read a.xlsx, sheet 'new'." in cli(TUNE, "a.xlsx")
    assert cli.get_table(TUNE, "a.xlsx").equals(cli.get_table(TUNE, "houses.csv"))
    assert "from 9 rows" in cli(TUNE, "a.xlsx", "--sheet", "old")
    assert "sheet 'huge'" in cli.get_error(TUNE, "a.xlsx", "--sheet", "huge")


def test_what_parquet_declares(cli, houses):
    frame = houses.assign(kind=pd.Categorical(houses.rooms % 3))
    frame.to_csv("a.csv", index=False)
    keys = [uuid.UUID(int=3**70 * (i + 1)) for i in range(40)]
    stored = pa.table(frame.set_axis(pd.Index(np.geomspace(1, 9, 40), name="when")))
    stored = stored.append_column("key", pa.array([x.bytes for x in keys], pa.uuid()))
    pyarrow.parquet.write_table(stored, "a.parquet")
    command = "tune --target kind --model knn"
    assert cli.get_table(command, "a.parquet").equals(
        cli.get_table(command, "a.csv", "--loss", "zero_one")
    )
    actual = cli.get_table("predict a.parquet a.parquet --target kind --k 1")
    assert actual.key.tolist() == list(map(str, keys))


def test_a_workbooks_numbers_are_never_ambiguous_and_its_errors_are_named(cli):
    book = openpyxl.Workbook()
    for row in [["x"], [1.234], ["2,5"]]:
        book.active.append(row)
    book.save("a.xlsx")
    assert read_numbers("a.xlsx").tolist() == [1.234, 2.5]
    book.active.append(["#DIV/0!"])
    book.save("a.xlsx")
    with pytest.raises(ValueError, match="row 4, column 'x': '#DIV/0!' is not a number"):
        read_numbers("a.xlsx")


def read_numbers(source, mark=None):
    read = reader.read_table(source, ["x"], parse_arguments(["tune", source, "--target", "x"]), [])
    column = read.get_column("x")
    mark = mark or find_decimal_marks(read, read.columns).get(column, ".")
    return parse_valid_numbers(read, column, mark, "correct it")


@pytest.mark.parametrize("mark", ".,")
def test_numbers_parse_to_the_nearest_double(cli, mark):
    rng = np.random.default_rng(0)
    cells = [f"{x:.20g}" for x in rng.normal(size=3000) * 10.0 ** rng.integers(-300, 300, 3000)]
    cells += [
        "9007199254740993",
        "4.9e-324",
        "1.00000000000000011102230246251565404236316680908204",
    ]
    Path("a.csv").write_text("x;y\n" + "".join(f"{x.replace('.', mark)};0\n" for x in cells))
    assert read_numbers("a.csv").tolist() == [float(cell) for cell in cells]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("x,y\n1.234,1\n2,1", [1.234, 2]),
        ("x\n1.234\n2", [1.234, 2]),
        ("x\n0,5\n1,25", [0.5, 1.25]),
        ("x;y\n1,234;1\n0,125;1", [1.234, 0.125]),
        ("x;y\n1,234;0,5\n2;1", [1.234, 2]),
        ("x;y\n1.234;0.5\n2;1", [1.234, 2]),
        ("x;y\n1.234;1.000,5\n2;1", [1234, 2]),
        ("x;y\n1.234;1\n1.234.567;1", [1234, 1234567]),
        ("x;y\n1.234;1\n2,5;1\n1.000,5;1", [1234, 2.5, 1000.5]),
        ('x,y\n"1,234",1\n"1,000.5",1', [1234, 1000.5]),
        ('x,y\n"$1,234",1\n-$5,1\n$-2,1\n7,1', [1234, -5, -2, 7]),
        ("x,y\n$3.459,1\n$2.999,1", [3.459, 2.999]),
    ],
)
def test_the_file_settles_the_decimal_mark(cli, content, expected):
    Path("a.csv").write_text(content)
    assert read_numbers("a.csv").tolist() == expected


@pytest.mark.parametrize(
    ("content", "cell", "thousands"),
    [
        ("x;y\n7;1\n1,234;2", "1,234", "."),
        ("x\ty\n7\t1\n1.234\t2", "1.234", ","),
        ("x;y\n7;0,5\n1.234;2", "1.234", ","),
        ('x,y\n7,1\n"1,234",2', "1,234", "."),
        ('x,y\n0.5,1\n"1,234",2', "1,234", "."),
    ],
)
def test_an_ambiguous_number_stops(cli, content, cell, thousands):
    Path("a.csv").write_text(content)
    message = cli.get_error("tune a.csv --target y")
    assert f"row 3, column 'x': '{cell}' is ambiguous; pass --decimal" in message
    assert read_numbers("a.csv", thousands)[1] == 1234


def test_the_decimal_option(cli):
    Path("a.csv").write_text("x;y\n1;1,000\n2;3,000\n")
    assert cli.get_table("tune a.csv --target y --decimal comma").error[0] == 4
    assert cli.get_table("tune a.csv --target y --decimal point").error[0] == 4e6


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("about 3,1", "row 6, column 'x': 'about 3' is not a number"),
        ("3,high", "row 6, column 'y': 'high' is not a number"),
        ("inf,1", "row 6, column 'x': 'inf' is not a number"),
        ('"3,5",1', "row 6, column 'x': '3,5' is not a number with '.' as its decimal mark"),
        ('"12,34,5",1', "row 6, column 'x': '12,34,5' is not a number"),
        ("3,1,4", "row 6: '3,1,4' has 3 fields"),
        ('3,"1', "row 6: a quote opens"),
    ],
)
def test_a_fault_is_named_by_its_row_in_the_file(cli, row, message):
    Path("a.csv").write_text(f"Title\nx,y\n0.5,1\n \n1.5,2\n{row}\n2.5,3\n3.5,4\n4.5,5\n")
    assert message in cli.get_error("tune a.csv --target y")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"", "is empty"),
        ("a.csv", b"x,y\n", "no rows of data"),
        ("a.csv", b"x,y", "no rows of data"),
        ("a.csv", "x,y\n1,a b\n2,a\u00a0b\n".encode(), "'y' is 'a b' in every row"),
        ("a.csv", b"y\n1\n2\n", "no column to predict 'y' from"),
        ("a.csv", b"x,y\n1,NA\n2,NA\n", "Every row of a.csv lacks a value in one of 'y'"),
        ("a.csv", b"x,x,y\n1,2,3\n", "2 columns named 'x'"),
        ("a.csv", b"x,,y\n1,2,3\n", "has no name"),
        ("a.csv", b"Title\nx,yy\n1,2\n", "no column 'y'. Its columns are 'x', 'yy'; did you mean"),
        ("a.csv", b"x,y\n1,1.5 kg\n" + b"".join(b"1,%d kg\n" % i for i in range(20)), "'1.5 kg'"),
        ("a.csv", bytes(range(256)), "is not text"),
        ("a.csv", "x,y\n$1,1\n€2,2\n".encode(), "'€2' is not a number in the column's first"),
        ("a.csv", b",x,y\na,1,2\nb,2,4\nTotal,3,6\n", "row 4, column '': 'Total' marks a row of"),
        ("a.xlsx", b"x,y\n1,2\n", "Cannot read a.xlsx"),
        ("a.parquet", b"x,y\n1,2\n", "Cannot read a.parquet"),
        ("a.csv", None, "Cannot read a.csv: No such file"),
    ],
)
def test_unusable_files(cli, name, content, message):
    if content is not None:
        Path(name).write_bytes(content)
    assert message in cli.get_error("tune --target y", name)


def test_size_limits(cli, houses, monkeypatch):
    houses.to_parquet("a.parquet")
    monkeypatch.setattr(table, "MAX_CELL_COUNT", 100)
    assert "limit of 100 cells" in cli.get_error(TUNE, "a.parquet")
    monkeypatch.setattr(reader, "MAX_BYTE_COUNT", 100)
    assert "more than the limit" in cli.get_error(TUNE, "houses.csv")


@pytest.mark.exhaustive
def test_a_decompression_bomb_is_refused(cli):
    Path("a.csv.bz2").write_bytes(bz2.compress(b"1" * 2**20) * 10_000)
    assert "more than the limit" in cli.get_error(TUNE, "a.csv.bz2")


def test_a_category_for_each_row_is_refused(cli):
    pd.DataFrame({"x": range(200), "y": range(200)}).to_csv("a.csv", index=False)
    assert "200 categories in 200 rows" in cli.get_error("tune a.csv --target y --categorical x")


def test_dropping_missing_values(cli, houses):
    holes = houses.astype(object)
    holes.iloc[0, 0], holes.iloc[1, 3], holes.iloc[2, 1] = "", "NA", "n/a"
    holes.assign(unused="").to_csv("holes.csv", index=False)
    houses[3:].to_csv("rest.csv", index=False)
    command = f"{TUNE} holes.csv --drop-missing --exclude unused"
    assert "Dropped 3 of the 40 rows of holes.csv" in cli(command)
    assert cli.get_table(command).equals(cli.get_table(TUNE, "rest.csv"))


def test_choosing_features(cli, houses):
    houses.assign(site=np.resize(["north", "south"], 40)).to_csv("sites.csv", index=False)
    options = ["--features", "rooms,plot_area", "--features", "größe"]
    assert cli.get_table(TUNE, "sites.csv", *options).equals(cli.get_table(TUNE, "houses.csv"))
    assert "the target" in cli.get_error(TUNE, "sites.csv", "--features", "rooms,price")
    assert "not a feature" in cli.get_error(TUNE, "sites.csv", *options, "--categorical", "site")


@pytest.mark.parametrize("word", ["NA", "?"])
def test_a_missing_category(cli, houses, word):
    people = houses.assign(sex=[word, *np.resize(["+", "-"], 39)])
    people.to_csv("a.csv", index=False)
    people[1:].to_csv("rest.csv", index=False)
    command = f"{TUNE} --categorical sex"
    assert cli.get_table(command, "a.csv", "--drop-missing").equals(
        cli.get_table(command, "rest.csv")
    )
    assert f"'sex' has '{word}' among its labels; if that marks a missing" in cli(command, "a.csv")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("Id", range(1, 41)),
        ("PassengerId", range(892, 932)),
        ("row.names", [*range(1, 20), *range(21, 42)]),
        ("rownames", [f"car {i}" for i in range(40)]),
        ("instant", range(40)),
        ("rank", np.random.default_rng(0).permutation(40) + 1),
        ("ticket", [f"PC {i}" if i % 2 else str(7000 + i) for i in range(40)]),
        ("patient", [f"P{i:03}" for i in range(40)]),
        ("comment", [f"seen by clerk {i % 30}, no remarks" for i in range(40)]),
    ],
)
def test_what_only_tells_rows_apart_is_left_out(cli, houses, name, values):
    houses.sort_values("price").assign(**{name: values}).to_csv("a.csv", index=False)
    assert f"Left out '{name}': " in cli(TUNE, "a.csv")
    assert cli.get_table(TUNE, "a.csv").equals(cli.get_table(TUNE, "houses.csv"))


def test_what_only_looks_like_an_identifier_is_kept(cli, houses):
    more = {"acid": range(5, 45), "index": houses.price / 7, "shop_id": np.arange(40) % 3}
    houses.assign(Id=range(40), **more).to_csv("a.csv", index=False)
    assert "6 features" in cli(TUNE, "a.csv")
    assert "2 features: 'rooms', 'Id'" in cli(TUNE, "a.csv", "--features", "id,rooms")
    houses.assign(x=range(40))[["x", "price"]].to_csv("curve.csv", index=False)
    assert "1 feature: 'x'" in cli(TUNE, "curve.csv")


def test_a_label_may_be_the_targets_name(cli):
    Path("a.csv").write_text(",x,spam\n0,1,spam\n1,2,spam\n2,8,ham\n3,9,ham\n")
    assert "n = 4" in cli("tune a.csv --target spam")


def test_columns_that_start_as_plain_numbers_may_hold_anything_later(cli):
    def write_file(last):
        rows = [f"{i % 50}.5,{i % 7},{i % 2},{i % 3}" for i in range(300)]
        Path("a.csv").write_text("\n".join(["x,z,code,y", *rows, last]))

    tune = "tune a.csv --target y --k 3 --categorical code --model knn --cv 2"
    write_file("1.5,1,1,1")
    clean = cli(tune)
    for last in ("$1.5,True,1,1", '"1.5", 1 ,1,1', "+15e-1,1.0,1,1"):
        write_file(last)
        assert cli(tune) == clean
    write_file("1.5,1,01,1")
    assert "'code' (3)" in cli(tune)
    for cell in ("", "NA"):
        write_file(f"{cell},1,1,1")
        assert "median: 'x' (1)." in cli(tune)
    write_file("5 kg,1,1,1")
    assert "row 302, column 'x': '5 kg' is not a number" in cli.get_error(tune)
