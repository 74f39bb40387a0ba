"""Output files: checked before the work, and replaced whole after it."""

import csv
import io
import os
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
lazy import matplotlib.pyplot as plt
lazy import pyarrow as pa
lazy import pyarrow.compute as pc
lazy import pyarrow.csv

from knn_xp.backend.files import replacing
from knn_xp.studies import Result, Sweep

_INPUT_OPTIONS = ("data", "test", "new")
_PLOT_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".eps")
_OUTPUT_SUFFIXES = {"out": (".csv",), "plot": _PLOT_SUFFIXES, "save": (".npz",), "checkpoint": ()}
# A spreadsheet runs a cell that starts like this, unless it is a number or a lone sign.
_FORMULA = r"^(\s*[=+\-@]|[\t\r])"
_SIGNED_NUMBER = r"^ *[+-]([$€£¥₹]?[\d., ]*\d[.,]?([eE][+-]?\d+)? ?[%$€£¥₹]?)? *$"
_NEEDS_QUOTES = r'[,"\r\n]'


def check_paths(args: Namespace) -> None:
    """Refuse an output that cannot be written, or that is an input or another output."""
    names = {option: name for option, name in vars(args).items() if name is not None}
    inputs = [names[option] for option in _INPUT_OPTIONS if option in names]
    used_paths = {f"the input {name}": _resolve_path(name) for name in inputs}
    for option, suffixes in _OUTPUT_SUFFIXES.items():
        if option not in names:
            continue
        label = f"--{option} {names[option]}"
        path = _resolve_path(names[option])
        for role, other in used_paths.items():
            if path == other or (path.exists() and other.exists() and path.samefile(other)):
                raise ValueError(f"{label} would overwrite {role}; give another file name.")
        if suffixes and Path(names[option]).suffix.lower() not in suffixes:
            raise ValueError(f"{label} must end in {' or '.join(suffixes)}.")
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise ValueError(f"{label} is read-only, or not a plain file; give another file name.")
        try:
            tempfile.TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise OSError(f"Cannot write {label} in {path.parent}: {error.strerror}.") from None
        used_paths[label] = path


def write_results(args: Namespace, result: Result | Sweep, lines: Sequence[str]) -> None:
    """Print `lines`, and write the files of `result`. Neither is lost if the other fails."""
    try:
        print(*lines, sep="\n", flush=True)
    finally:
        if args.out is not None:
            write_csv(args.out, list(result.table().items()))
        if args.plot is not None:
            _write_plot(args.plot, result)


def write_csv(name: str, columns: Sequence[tuple[str, Any]]) -> None:
    """UTF-8 with every digit of each number, and with no text that a spreadsheet would run."""
    header = io.StringIO()
    names = _escape_formulas(pa.array([title for title, _ in columns])).to_pylist()
    csv.writer(header, lineterminator="\n").writerow(names)
    arrays = [_escape_formulas(pa.array(cells, from_pandas=True)) for _, cells in columns]
    table = pa.table(arrays, names)
    # Arrow's "needed" quotes every text cell, numbers that were read as text included.
    text_columns = [cells for cells in table.columns if "string" in str(cells.type)]
    needs_quotes = any(
        pc.any(pc.match_substring_regex(x, _NEEDS_QUOTES)).as_py() for x in text_columns
    )
    quoting_style = "needed" if needs_quotes else "none"
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style=quoting_style)
    with _open_output(name) as file:
        file.write(header.getvalue().encode())
        pyarrow.csv.write_csv(table, file, options)


def _escape_formulas(cells: Any) -> Any:
    if "string" not in str(cells.type):
        return cells
    is_formula = pc.and_not(
        pc.match_substring_regex(cells, _FORMULA), pc.match_substring_regex(cells, _SIGNED_NUMBER)
    )
    return pc.if_else(is_formula, pc.utf8_replace_slice(cells, 0, 0, "'"), cells)


def _write_plot(name: str, result: Result | Sweep) -> None:
    plt.switch_backend("agg")
    figure = np.ravel(result.plot())[0].figure
    with _open_output(name) as file:
        figure.savefig(file, format=Path(name).suffix[1:].lower(), dpi=150)
    plt.close(figure)


@contextmanager
def _open_output(name: str) -> Iterator[BinaryIO]:
    try:
        with replacing(name) as file:
            yield file
    except OSError as error:
        raise OSError(f"Cannot write {name}: {error.strerror or error}.") from None


def _resolve_path(name: str) -> Path:
    return Path(name).expanduser().resolve()
