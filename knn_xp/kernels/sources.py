"""Which source files are compiled into a CPU kernel, and their checksum: its cache key.

A file depends on every file of this package that it imports, directly or not. The import statements
are matched as text, because importing a kernel loads Numba and parsing is ten times slower.
"""

import functools
import re
import time
import zlib
from pathlib import Path

_PACKAGE_PARENT = Path(__file__).parents[2]
_IMPORT_TIME = time.time()
_IMPORT_STATEMENT = re.compile(r"\n *(?:from ([\w.]+) )?import (\([^)]*\)|.+)")
# Only annotations and Python wrappers use these names, so imports of them are not followed. They
# would make every kernel depend on most of `backend`.
PYTHON_ONLY_NAMES = frozenset(
    {
        "knn_xp.backend.Array",
        "knn_xp.backend.Context",
        "knn_xp.backend.arrays.Array",
        "knn_xp.backend.arrays.members",
        "knn_xp.backend.context.Context",
        "knn_xp.backend.threads.run_parallel",
        "knn_xp.backend.tiles.fill_tiles",
        "knn_xp.backend.tiles.tiles",
        "knn_xp.kernels.cache",
        "knn_xp.kernels.sources",
    }
)


@functools.cache
def find_dependencies(path: Path) -> frozenset[Path]:
    """Return `path`, and the transitive closure of the package's files that it imports."""
    dependencies = {path}
    pending = [path]
    while pending:
        imported = find_imported_files(pending.pop())
        pending.extend(imported - dependencies)
        dependencies.update(imported)
    return frozenset(dependencies)


@functools.cache
def find_imported_files(path: Path) -> frozenset[Path]:
    """Return the package's files that the absolute import statements of `path` name."""
    files: set[Path] = set()
    source = b"\n" + _read_source(path)
    for module, names in _IMPORT_STATEMENT.findall(source.decode()):
        for name in re.findall(r"[\w.]+", names):
            qualified_name = f"{module}.{name}" if module else name
            if qualified_name.startswith("knn_xp.") and qualified_name not in PYTHON_ONLY_NAMES:
                files.update(_find_module_files(module, name))
    return frozenset(files)


def compute_checksum(paths: frozenset[Path]) -> str:
    """Return a checksum of the contents of `paths`, whatever directory they are installed in."""
    checksum = 0
    for source in sorted(map(_read_source, paths)):
        checksum = zlib.crc32(source, checksum)
    return f"{checksum:08x}"


def match_imported_code(paths: frozenset[Path]) -> bool:
    """Return False if a file of `paths` is missing, or was modified after `import knn_xp`.

    The code in memory may then differ from the code that the checksum describes.
    """
    try:
        modification_times = [path.stat().st_mtime for path in paths]
    except OSError:
        return False
    now = time.time()  # A later modification time is clock skew, not an edit.
    return not any(_IMPORT_TIME < modified <= now for modified in modification_times)


def _find_module_files(module: str, name: str) -> list[Path]:
    """Return the file of `module`, and that of `name` if it is a module too."""
    module_file = _locate_module(module) if module else None
    if module_file is not None and module_file.name != "__init__.py":
        return [module_file]
    submodule_file = _locate_module(f"{module}.{name}" if module else name)
    return [file for file in (module_file, submodule_file) if file is not None]


@functools.cache
def _locate_module(module: str) -> Path | None:
    relative_path = module.replace(".", "/")
    for suffix in (".py", "/__init__.py"):
        candidate = _PACKAGE_PARENT / (relative_path + suffix)
        if candidate.is_file():
            return candidate
    return None


@functools.cache
def _read_source(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:  # A frozen application has no sources; see `match_imported_code`.
        return b""
