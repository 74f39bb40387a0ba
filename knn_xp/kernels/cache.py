"""The directory of compiled CPU kernels. A file that cannot be read counts as missing.

- `.nbc`: the machine code of one compiled function.
- `.nbi`: an empty marker that all the functions of one kernel are stored.
- `.lost`: the seconds that earlier runs have lost without one kernel.
- `.lock`: locked by the process that is compiling one kernel.

The names of `.nbc` and `.nbi` files contain a checksum of their sources; see `sources`.
"""

import functools
import os
import sys
import zlib
from contextlib import suppress
from pathlib import Path

from knn_xp.backend.files import replacing
from knn_xp.kernels import registry, sources

_PACKAGE_DIRECTORY = Path(__file__).parent


@functools.cache
def get_directory() -> Path:
    """Return the cache directory, under the first parent in which it exists or can be created."""
    parents = [
        os.environ.get("NUMBA_CACHE_DIR"),
        _PACKAGE_DIRECTORY / "__pycache__",
        os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"),
    ]
    for parent in filter(None, parents):
        directory = Path(parent, f"knn_xp-{sys.implementation.cache_tag}").absolute()
        with suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            break
    return directory


def read_file(file_name: str) -> bytes | None:
    """Return the content of a cache file, or None if it is missing or damaged."""
    try:
        compressed = (get_directory() / file_name).read_bytes()
        return zlib.decompress(compressed)  # zlib verifies its own checksum.
    except (OSError, zlib.error):
        return None


def write_file(file_name: str, content: bytes) -> bool:
    """Replace a cache file atomically. Return False if it cannot be written."""
    try:
        with replacing(get_directory() / file_name) as file:
            file.write(zlib.compress(content, 1))
    except OSError:
        return False
    return True


def remove_file(file_name: str) -> None:
    with suppress(OSError):
        (get_directory() / file_name).unlink()


def get_entry_file(kernel_name: str) -> Path:
    """Return the source file of a kernel's CPU module."""
    module = str(registry.CPU_KERNELS[kernel_name].cpu_module)
    return _PACKAGE_DIRECTORY / "cpu" / f"{module.replace('.', '/')}.py"


@functools.cache
def get_marker_name(kernel_name: str) -> str:
    """Return the name of a kernel's `.nbi` file, for the current sources."""
    dependencies = sources.find_dependencies(get_entry_file(kernel_name))
    return f"{kernel_name}-{sources.compute_checksum(dependencies)}.nbi"


def get_lock_path(kernel_name: str) -> Path:
    return get_directory() / f"{kernel_name}.lock"


def is_stored(kernel_name: str) -> bool:
    """Return True if every function of a kernel was stored from the current sources."""
    return os.path.exists(get_directory() / get_marker_name(kernel_name))
