"""Writing a file so that a crash leaves the old one whole, and arrays too large for memory."""

import errno
import glob
import math
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

# About 2.5 s in all, which outlasts a virus scanner, an indexer or a reader of the old file.
_RETRY_DELAYS_SECONDS = tuple(0.01 * 2**attempt for attempt in range(8))


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """An open file that takes the place of `path`, and its permissions, once it is complete."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        _replace_with_retries(partial, target)
    finally:
        _remove_partial_file(partial)


def _replace_with_retries(source: Path, target: Path) -> None:
    """Windows raises `PermissionError` for as long as any process has either file open."""
    for delay in _RETRY_DELAYS_SECONDS:
        try:
            os.replace(source, target)
            return
        except PermissionError:
            time.sleep(delay)
    try:
        os.replace(source, target)
    except PermissionError as error:
        reason = "The file is read-only or open in another program; close it, or give another path"
        raise PermissionError(errno.EACCES, reason, str(target)) from error


def _remove_partial_file(path: Path) -> None:
    """One that is held open stays, for a later `remove_leftovers`."""
    with suppress(PermissionError):
        path.unlink(missing_ok=True)


def remove_leftovers(path: Path) -> None:
    """Delete the partial files that writers of `path` left when they were killed."""
    target = path.resolve()
    for leftover in target.parent.glob(f".{glob.escape(target.name)}.????????.partial"):
        _remove_partial_file(leftover)


def scratch_array(shape: tuple[int, ...], most: int) -> np.ndarray:
    """Float64 zeros. Beyond `most` bytes they live in a temporary file, which goes with them."""
    if (size := 8 * math.prod(shape)) <= most:
        return np.zeros(shape)
    # A mapped file that outgrew its disk would kill the process.
    folder = tempfile.gettempdir()
    if size > (free := shutil.disk_usage(folder).free):
        raise OSError(
            f"{size / 1e9:,.1f} GB of predictions exceed memory_mb and the {free / 1e9:,.1f} GB "
            f"free in {folder}; raise memory_mb, point TMPDIR elsewhere, or use fewer settings."
        )
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, float, "w+", shape=shape))
