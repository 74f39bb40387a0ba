"""Every global that an old pickle can name resolves, and today's code relies on none of them."""

import ast
import dataclasses
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

import knn_xp as kx
from knn_xp.migrations import old_names
from knn_xp.migrations.importer import Placeholder

PACKAGE_DIRECTORY = Path(kx.__file__).parent
REPOSITORY = Path(__file__).parents[2]
# Old pickles call these with the arguments of their time, which a class of today might refuse.
CALLED_CLASSES = ["knn_xp.linalg.design.Design"]

IMPORT_PATTERN = re.compile(r"^ *(from knn_xp[\w.]* import (?:\([^)]*\)|.*))", re.MULTILINE)
RESOLVE_ALL = """
import pickle, sys
import knn_xp
from knn_xp.migrations.old_names import GLOBALS

assert not {"sklearn", "scipy", "pandas", "numba"} & set(sys.modules)
knn_xp._restore("LinearRegression")
for module, names in GLOBALS.items():
    for name in names.split():
        pickle.loads(f"c{module}\\n{name}\\n.".encode())
assert all(callable(getattr(knn_xp.studies, name)) for name in ("simulate", "sweep", "resample"))
"""


def load_global(module, name):
    return pickle.loads(f"c{module}\n{name}\n.".encode())


@pytest.mark.exhaustive
def test_every_old_global_resolves_in_a_new_process():
    subprocess.run([sys.executable, "-c", RESOLVE_ALL], check=True, cwd=PACKAGE_DIRECTORY.parent)


def test_an_internal_class_that_keeps_its_old_name_can_hold_the_old_attributes():
    converted_names = {*old_names.DOCUMENTED, *old_names.CLASS_KINDS, *old_names.SUBSTITUTES}
    for module, names in old_names.GLOBALS.items():
        for name in set(names.split()) - converted_names:
            cls = load_global(module, name)
            if isinstance(cls, type) and not issubclass(cls, tuple):
                instance = cls.__new__(cls)
                assert hasattr(instance, "__dict__"), name
                assert not hasattr(instance, "__setstate__"), name


@pytest.mark.parametrize("qualified_name", CALLED_CLASSES)
def test_a_class_that_old_pickles_call_is_a_placeholder(qualified_name):
    cls = load_global(*qualified_name.rsplit(".", 1))
    assert isinstance(cls(1, 2), Placeholder)


def test_no_code_imports_a_name_that_only_old_pickles_should():
    """The import would succeed, and mypy ignores missing modules, so nothing else would show it."""
    stale_imports = []
    directories = [PACKAGE_DIRECTORY, *(REPOSITORY / x for x in ("tests", "bench", "examples"))]
    for path in (path for directory in directories for path in directory.rglob("*.py")):
        for source in IMPORT_PATTERN.findall(path.read_text(encoding="utf-8")):
            (statement,) = ast.parse(source).body
            if statement.module in old_names.GLOBALS:
                imported = {alias.name for alias in statement.names}
                for name in imported & set(old_names.GLOBALS[statement.module].split()):
                    load_global(statement.module, name)
                    if name not in vars(sys.modules[statement.module]):
                        stale_imports.append(f"{path}: {statement.module}.{name}")
    assert not stale_imports


def test_an_unknown_name_is_still_an_error():
    with pytest.raises(AttributeError, match="no attribute 'Other'"):
        load_global("knn_xp.search.space", "Other")
    with pytest.raises(ModuleNotFoundError):
        load_global("knn_xp.search.other", "Space")


def test_a_kind_from_a_later_release_is_refused():
    with pytest.raises(ValueError, match="'Forest', which is newer than this release"):
        kx._restore("Forest")


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_every_pickle_protocol_works(protocol):
    model = kx.Tuned(kx.KNN([1, 2])).named("tuned")
    fit = pickle.loads(pickle.dumps(model.fit([0, 1, 3, 7], [0.0, 2.0, 4.0, 10.0]), protocol))
    assert (fit.model, fit.model.label, fit.chosen) == (model, "tuned", 1)
    assert fit.predict([2.5]).item() == 4
    assert dataclasses.replace(fit.model, rule="1se").rule == "1se"


def test_the_directory_of_a_removed_package_does_not_hide_its_old_names(tmp_path):
    (tmp_path / "routes" / "__pycache__").mkdir(parents=True)
    code = (
        f"import knn_xp.search; knn_xp.search.__path__.append({str(tmp_path)!r}); "
        "import importlib; print(importlib.import_module('knn_xp.search.routes').Router.__name__)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "Router"
