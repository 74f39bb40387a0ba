"""The cache key of a kernel covers every source that is compiled into it, and no other."""

import ast
import importlib
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest

import knn_xp as kx
from knn_xp.kernels import cache, registry, sources

PACKAGE = Path(kx.__file__).parent
CPU_DIRECTORY = PACKAGE / "kernels/cpu"
PRINT_MISSING_KERNELS = """
import sys
from knn_xp.kernels import cache, registry
print(*(name for name in registry.CPU_KERNELS if not cache.is_stored(name)))
assert "numba" not in sys.modules
"""
PRINT_DRAW = """
import knn_xp as kx
from knn_xp.backend import Context
from knn_xp.problems.draws import Draws, Purpose
{before}
print(kx.Uniform().draw(Draws.single(0, Context.of(engine={engine!r}), Purpose.TRAINING), 1).item())
"""


@pytest.fixture
def checkout(tmp_path):
    """A directory with a copy of the package, and a copy of the full cache in `kernels`."""
    shutil.copytree(PACKAGE, tmp_path / "knn_xp", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(cache.get_directory(), tmp_path / "kernels" / cache.get_directory().name)
    return tmp_path


def run_python(code, checkout):
    environment = {"PYTHONPATH": str(checkout), "NUMBA_CACHE_DIR": str(checkout / "kernels")}
    process = subprocess.run(
        [sys.executable, "-c", code],
        cwd=checkout,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.split()


def append_line(path, line):
    path.write_text(path.read_text(encoding="utf-8") + line + "\n", encoding="utf-8")


def list_kernel_sources():
    entry_files = set(map(cache.get_entry_file, registry.CPU_KERNELS))
    return sorted(set().union(*map(sources.find_dependencies, entry_files)))


def list_imports(path):
    """Each `(module, name)` that `path` imports from the package, according to Python's parser."""
    imports = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import, which the key does not follow"
            if node.module.startswith("knn_xp"):
                imports.extend((node.module, alias.name) for alias in node.names)
    return imports


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("file", "line", "expected"),
    [
        ("kernels/contracts/local_polynomial.py", "MIN_PIVOT = 0.5", {"local_polynomial"}),
        ("kernels/contracts/sparse_search.py", "UNUSED = 1", {"inverted_index"}),
        ("kernels/contracts/partition.py", "UNUSED = 1", {"partition"}),
        (
            "kernels/cpu/weight_functions.py",
            "UNUSED = 1",
            {"knn_means", "knn_rules", "local_polynomial"},
        ),
        ("kernels/registry.py", "UNUSED = 1", set()),
        ("backend/philox.py", "ROUNDS = 8", {"random"}),
        ("kernels/cpu/spline/sweeps.py", "UNUSED = 1", {"spline"}),
        ("kernels/cpu/vectors/simd.py", "UNUSED = 1", set(registry.CPU_KERNELS) - {"shared_ties"}),
        ("backend/context.py", "UNUSED = 1", set()),
    ],
)
def test_an_edit_invalidates_exactly_the_dependent_kernels(checkout, file, line, expected):
    append_line(checkout / "knn_xp" / file, line)
    assert set(run_python(PRINT_MISSING_KERNELS, checkout)) == expected


@pytest.mark.exhaustive
def test_a_constant_that_is_imported_indirectly_is_recompiled(checkout):
    constants = checkout / "knn_xp/backend/constants.py"
    append_line(
        checkout / "knn_xp/backend/philox.py", "from knn_xp.backend.constants import ROUNDS"
    )
    draws = set()
    for round_count in (6, 8):
        constants.write_text(f"ROUNDS = {round_count}" + "\n" * round_count)
        expected = run_python(PRINT_DRAW.format(before="", engine="portable"), checkout)
        assert run_python(PRINT_DRAW.format(before="", engine="tuned"), checkout) == expected
        draws.update(expected)
    assert len(draws) == 2


@pytest.mark.exhaustive
def test_code_imported_before_an_edit_is_not_stored_under_the_new_key(checkout):
    edit = 'with open("knn_xp/backend/philox.py", "a") as file: file.write("ROUNDS = 8")'
    before_edit = run_python(PRINT_DRAW.format(before=edit, engine="tuned"), checkout)
    expected = run_python(PRINT_DRAW.format(before="", engine="portable"), checkout)
    assert expected != before_edit
    assert run_python(PRINT_DRAW.format(before="", engine="tuned"), checkout) == expected


def test_text_matching_finds_every_import_that_the_parser_finds():
    for path in list_kernel_sources():
        expected = set()
        for module_name, name in list_imports(path):
            if f"{module_name}.{name}" in sources.PYTHON_ONLY_NAMES:
                continue
            module = importlib.import_module(module_name)
            expected.add(Path(module.__file__))
            if isinstance(getattr(module, name), types.ModuleType):
                expected.add(Path(getattr(module, name).__file__))
        assert sources.find_imported_files(path) == expected, path


def test_no_compiled_function_calls_a_python_only_name():
    python_only = {name.rpartition(".")[2] for name in sources.PYTHON_ONLY_NAMES}
    function_count = 0
    for path in list_kernel_sources():
        module_name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        module = importlib.import_module(module_name.removesuffix(".__init__"))
        for value in vars(module).values():
            if hasattr(value, "py_func"):
                function_count += 1
                names = set(value.py_func.__code__.co_names) & set(value.py_func.__globals__)
                assert not names & python_only, value
    assert function_count > 100


def test_every_kernel_and_every_cpu_source_has_a_key():
    assert all(cache.get_entry_file(name).is_file() for name in registry.CPU_KERNELS)
    uncovered = set(CPU_DIRECTORY.rglob("*.py")) - set(list_kernel_sources())
    assert {path.name for path in uncovered} <= {"__init__.py", "compilation.py"}
