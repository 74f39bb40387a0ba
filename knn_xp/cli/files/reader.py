"""Opening a data file, compressed or not, and choosing its parser by its suffix."""

import bz2
import gzip
import lzma
import re
import zipfile
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import chardet

from knn_xp.cli.files.arff import parse_arff
from knn_xp.cli.files.delimited import parse_delimited
from knn_xp.cli.files.table import Table, quote_list
from knn_xp.cli.files.typed import parse_parquet, parse_stata
from knn_xp.cli.files.workbooks import get_unpacked_size, parse_workbook

MAX_BYTE_COUNT = 2**33
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
# Read as Windows-1252, other scripts become runs of accented letters, which Western words lack,
# and some Central European letters become symbols inside a word.
_GARBLED_WORD = re.compile(
    r"[¡-ÿ]{4,20}|[À-ÿ]{3}|\b[À-ÿ]{2}\b|[A-Za-z][£¥¯³¹¼¾¿][a-zà-ÿ]|\b(?<![0-9])[³¹¾][a-z]"
)
_UNSUPPORTED_FORMATS = {
    ".rda": "an RData",
    ".rdata": "an RData",
    ".rds": "an R RDS",
    ".sav": "an SPSS",
    ".sas7bdat": "a SAS",
    ".xpt": "a SAS",
    ".mat": "a MATLAB",
    ".npy": "a NumPy",
    ".npz": "a NumPy",
    ".pkl": "a pickle",
    ".feather": "a Feather",
    ".h5": "an HDF5",
    ".json": "a JSON",
    ".numbers": "an Apple Numbers",
}


def read_table(
    source: str, required_columns: Sequence[str], args: Namespace, notes: list[str]
) -> Table:
    """The table whose header has the `required_columns`. Lines for the report go in `notes`."""
    try:
        suffix, data, file_size = _read_bytes(source)
        if suffix in _UNSUPPORTED_FORMATS:
            raise ValueError(
                f"{source} is {_UNSUPPORTED_FORMATS[suffix]} file, a format that knn-xp does not "
                "read; export the table as CSV or Parquet."
            )
        if suffix in (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"):
            _check_byte_count(source, get_unpacked_size(data), file_size)
            return parse_workbook(source, data, required_columns, args, notes)
        if suffix in (".parquet", ".pq"):
            return parse_parquet(source, data)
        if suffix == ".dta":
            return parse_stata(source, data)
        text = _decode_text(source, data, args.encoding, notes)
        if suffix == ".arff":
            return parse_arff(source, text)
        data = text.encode()
        del text  # a second copy of the file
        return parse_delimited(source, data, required_columns, args, notes)
    except Exception as error:  # each library has errors of its own for a damaged file
        if str(error).startswith(source):
            raise
        reason = str(getattr(error, "strerror", None) or error).rstrip(".") or repr(error)
        raise OSError(f"Cannot read {source}: {reason}.") from error


def _read_bytes(source: str) -> tuple[str, bytes, int]:
    """The suffix and content of the decompressed file, and its size on disk."""
    path = Path(source).expanduser()
    file_size = path.stat().st_size
    _check_byte_count(source, file_size, file_size)
    openers: Any = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zip": _open_zip_member}
    chunks, byte_count = [], 0
    with openers.get(path.suffix.lower(), open)(path, "rb") as file:
        name = re.sub(r"\.(gz|bz2|xz)$", "", file.name.lower())
        while chunk := file.read(max(file_size, 2**20)):
            chunks.append(chunk)
            byte_count += len(chunk)
            _check_byte_count(source, byte_count, file_size)
    return Path(name).suffix, b"".join(chunks), file_size


def _open_zip_member(path: Path, _: str) -> Any:
    with zipfile.ZipFile(path) as archive:
        # macOS adds hidden files to each archive.
        names = [name for name in archive.namelist() if not re.search(r"/$|/\.", name)]
        if len(names) != 1:
            raise ValueError(f"it holds {quote_list(names) or 'nothing'}; unpack the one to read")
        return archive.open(names[0])


def _check_byte_count(source: str, byte_count: int, file_size: int) -> None:
    """Tables seldom compress to under a fiftieth of their size. A pipe's `file_size` is 0."""
    limit = min(MAX_BYTE_COUNT, 2**28 + 200 * file_size) if file_size else MAX_BYTE_COUNT
    if byte_count > limit:
        raise ValueError(f"{source} holds more than the limit of {limit >> 20:,} MiB for its size.")


def _decode_text(source: str, data: bytes, given_encoding: str | None, notes: list[str]) -> str:
    if given_encoding is None and data.isascii() and b"\0" not in data:
        return data.decode()
    detection: dict[str, Any] = {"max_bytes": len(data), "include_encodings": _ENCODINGS}
    encoding = given_encoding or chardet.detect(data, **detection)["encoding"] or "utf-8"
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        row = len(data[: error.start + 1].splitlines())
        raise ValueError(
            f"{source} is not text in {encoding}: row {row} has the byte {data[error.start]:#04x}. "
            "Save it as CSV UTF-8, or pass its --encoding."
        ) from None
    if "\0" in text:
        row = len(text[: text.index("\0") + 1].splitlines())
        raise ValueError(f"{source}, row {row} has zero bytes: it is damaged, or is not text.")
    if given_encoding is None and "1252" in encoding:
        garbled = _GARBLED_WORD.search(text)
        if garbled:
            raise ValueError(
                f"{source} has {garbled[0]!r} if read as Windows-1252; pass its --encoding, such "
                "as cp1250 for Central European text or cp1251 for Cyrillic."
            )
        notes.append(f"Read {source} as Windows-1252; --encoding can name another.")
    return text
