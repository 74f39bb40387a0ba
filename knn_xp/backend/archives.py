"""The file format: a NumPy `.npz` archive with a JSON header and no pickles."""

import json
import math
import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from knn_xp.backend.context import Context
from knn_xp.backend.files import replacing

RESULT_FORMAT = "knn_xp result"
FIT_FORMAT = "knn_xp fit"
_VERSIONS = {RESULT_FORMAT: 2, FIT_FORMAT: 1}

# The limit of the Deflate algorithm. Archives are written uncompressed, but a user may repack one.
_MAX_COMPRESSION_RATIO = 1032


class NewerFormatError(ValueError):
    """A file was written by a later release."""


def write_archive(
    path: str | os.PathLike[str],
    header: dict[str, Any],
    arrays: dict[str, Any],
    *,
    file_format: str = RESULT_FORMAT,
) -> None:
    """Replace `path` atomically: after a crash or a full disk, the old file is still whole."""
    version = _VERSIONS[file_format]
    format_header = {"format": file_format, "version": version, "arrays": list(arrays)}
    text = json.dumps(format_header | header, default=str)
    with replacing(path) as file:
        np.savez(file, allow_pickle=False, header=np.array(text), **arrays)


def select_by_prefix(name: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the arrays whose keys are `name.FIELD`, by field."""
    prefix = f"{name}."
    return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}


@contextmanager
def open_archive(path: str | os.PathLike[str]) -> Iterator[tuple[Any, Mapping[str, np.ndarray]]]:
    """Yield a file's header and arrays. An error while they are read is reported as damage."""
    with Path(path).expanduser().open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                _check_member_sizes(archive, os.fstat(file.fileno()).st_size)
                header = json.loads(_read_array(archive, "header").item())
                _check_format(header, path)
                arrays = {name: _read_array(archive, name) for name in header["arrays"]}
            yield header, arrays
        except (NewerFormatError, MemoryError):
            raise
        except Exception as error:
            raise ValueError(
                f"{path} is damaged, or is not a knn_xp result or fit "
                f"({type(error).__name__}: {error})."
            ) from error


def _check_format(header: dict[str, Any], path: str | os.PathLike[str]) -> None:
    if header["format"] not in _VERSIONS:
        raise ValueError(f"its format is {header['format']!r}")
    latest_version = _VERSIONS[header["format"]]
    if header["version"] > latest_version:
        raise NewerFormatError(
            f"{path} has format version {header['version']}, newer than this release's "
            f"{latest_version}; upgrade knn_xp to read it."
        )


def _check_member_sizes(archive: zipfile.ZipFile, file_size: int) -> None:
    """Raise an error if the members declare more bytes than the file or the memory can hold."""
    members = archive.infolist()
    is_compressed = any(member.compress_type != zipfile.ZIP_STORED for member in members)
    max_size = file_size * (_MAX_COMPRESSION_RATIO if is_compressed else 1)
    declared_size = sum(member.file_size for member in members)
    if declared_size > max_size:
        raise ValueError(f"its members declare {declared_size:,} bytes in a file of {file_size:,}")
    Context.of().require_room(declared_size, "The file's arrays", "load it on a larger machine")


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """Read a member to its end, where `zipfile` verifies its checksum."""
    member = archive.getinfo(f"{name}.npy")
    with archive.open(member) as stream:
        if np.lib.format.read_magic(stream) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
        # NumPy allocates the declared shape before it reads any value.
        stored_size = member.file_size - stream.tell()
        if math.prod(shape) * dtype.itemsize != stored_size:
            raise ValueError(f"{name} declares {dtype} of shape {shape} in {stored_size:,} bytes")
        stream.seek(0)
        return np.lib.format.read_array(stream, allow_pickle=False)
