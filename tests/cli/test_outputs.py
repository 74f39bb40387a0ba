"""Outputs are checked first, never replace an input, and are never half written."""

import os
from pathlib import Path

import pyarrow.csv
import pytest

TUNE = "tune houses.csv --target price --k 1:3 --model knn,linear"
ENDLESS = "simulate --replicates 1e15"


@pytest.mark.parametrize(
    "command",
    [
        f"{TUNE} --out houses.csv",
        f"{TUNE} --out sub/../houses.csv",
        f"{TUNE} --out soft.csv",
        f"{TUNE} --plot hard.png",
        f"{TUNE} --save soft.npz",
        "predict soft.npz other.csv --out houses.csv",
        f"{TUNE} --test other.csv --out other.csv",
        f"{TUNE} --out o.csv --plot dangling.png",
        "predict other.csv soft.csv --target price --out houses.csv",
        "resample houses.csv --target price --checkpoint soft.csv",
        f"{ENDLESS} --out o.csv --checkpoint o.csv",
    ],
)
def test_nothing_is_overwritten(cli, houses, command):
    before = Path("houses.csv").read_bytes()
    Path("other.csv").write_bytes(before)
    os.mkdir("sub")
    os.symlink("houses.csv", "soft.csv")
    os.symlink("houses.csv", "soft.npz")
    os.symlink("o.csv", "dangling.png")
    os.link("houses.csv", "hard.png")
    assert "would overwrite" in cli.get_error(command)
    assert Path("houses.csv").read_bytes() == Path("other.csv").read_bytes() == before


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("--out nowhere/o.csv", "No such file or directory"),
        ("--checkpoint nowhere/c.npz", "No such file or directory"),
        ("--out o.xlsx", "must end in .csv"),
        ("--plot study", "must end in .png"),
        ("--plot directory.png", "not a plain file"),
        ("--checkpoint houses.csv", "not a knn_xp result"),
    ],
)
def test_a_bad_output_is_refused_before_the_work(cli, houses, command, message):
    os.mkdir("directory.png")
    assert message in cli.get_error(f"{ENDLESS} --engine portable {command}")


def test_a_failed_write_keeps_the_old_file_and_prints_the_result(cli, houses, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    Path("o.csv").write_text("old")
    monkeypatch.setattr(pyarrow.csv, "write_csv", raise_disk_full)
    status, out, err = cli.run(f"{TUNE} --out o.csv")
    assert (status, err) == (1, "knn-xp: error: Cannot write o.csv: No space left on device.\n")
    assert "Chosen: k" in out
    assert Path("o.csv").read_text() == "old"
    assert sorted(os.listdir()) == ["houses.csv", "o.csv"]


@pytest.mark.default_cases(1)
@pytest.mark.parametrize(
    ("command", "name", "start"),
    [
        (TUNE, "a.PNG", b"\x89PNG"),
        ("resample houses.csv --target price --replicates 4 --k 1:3", "a.svg", b"<?xml"),
        ("simulate --replicates 4 --n 10,20 --k 1 --engine portable", "a.pdf", b"%PDF"),
    ],
)
def test_plots(cli, houses, command, name, start):
    cli(command, "--plot", name)
    assert Path(name).read_bytes().startswith(start)
