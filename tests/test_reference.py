"""docs/reference lists every public name, and each documents its parameters and has an example."""

import functools
import inspect
import pkgutil
import re
from pathlib import Path

import knn_xp as kx
from knn_xp import estimators

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "docs" / "reference"
# The path, a signature that replaces the real one, and the members to show.
DIRECTIVE = re.compile(r"^\.\. auto\w+:: ([\w.]+)(\(.*\))?\n(?: +:members: (.*))?", re.MULTILINE)
PARAMETERS_SECTION = re.compile(
    r"^Parameters\n-+\n(.*?)(?=^\w+\n-+\n|\Z)", re.MULTILINE | re.DOTALL
)
# The names that start an entry, and its indented description.
PARAMETER_ENTRY = re.compile(r"^([*\w][*\w, ]*?)(?: : .*)?\n {4}\S", re.MULTILINE)


@functools.cache
def list_reference_entries():
    """Return each directive's path, object, methods, and whether users call the object itself."""
    entries = []
    for page in sorted(REFERENCE_DIRECTORY.glob("*.md")):
        for path, signature, members in DIRECTIVE.findall(page.read_text(encoding="utf-8")):
            value = pkgutil.resolve_name(path)
            attributes = {name: getattr(value, name, None) for name in re.findall(r"\w+", members)}
            methods = {name: member for name, member in attributes.items() if callable(member)}
            entries.append((path, value, methods, signature != "()"))
    return entries


def find_parameter_mismatches(function, docstring):
    """Return the names that are in only one of the signature and the Parameters section."""
    parameters = inspect.signature(function).parameters.values()
    expected = {parameter.name for parameter in parameters} - {"self"}
    section = PARAMETERS_SECTION.search(inspect.cleandoc(docstring or ""))
    entries = PARAMETER_ENTRY.findall(section[1]) if section else []
    documented = set(re.findall(r"\w+", " ".join(entries)))
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return expected - documented  # The section may list the keywords too.
    return expected ^ documented


def test_a_missing_stale_or_undescribed_parameter_is_a_mismatch():
    docstring = """Summary.

    Parameters
    ----------
    a, stale : int
        Described.
    undescribed : int

    Returns
    -------
    missing : int
        Described.
    """
    mismatches = find_parameter_mismatches(lambda a, undescribed, missing: 0, docstring)
    assert mismatches == {"stale", "undescribed", "missing"}


def test_the_reference_lists_every_public_name():
    listed = [value for _, value, _, _ in list_reference_entries()]
    missing = []
    for module in (kx, kx.problems, kx.theory, kx.plots, estimators):
        for name in module.__all__:
            value = getattr(module, name)
            if callable(value) and value not in listed:
                missing.append(f"{module.__name__}.{name}")
    assert missing == []


def test_every_parameter_is_documented():
    mismatches = {}
    for path, value, methods, is_called in list_reference_entries():
        function = value.__init__ if inspect.isclass(value) else value
        if is_called and inspect.isfunction(function):  # An exception's `__init__` is built in.
            mismatches[path] = find_parameter_mismatches(function, value.__doc__)
        for name, method in methods.items():
            mismatches[f"{path}.{name}"] = find_parameter_mismatches(method, method.__doc__)
    assert {path: names for path, names in mismatches.items() if names} == {}


def test_every_function_and_class_has_an_example():
    """A class's example serves its methods. A record that is only returned needs none."""
    missing = [
        path
        for path, value, methods, is_called in list_reference_entries()
        if (is_called or methods) and ">>>" not in value.__doc__
    ]
    assert set(missing) <= {"knn_xp.warm_up"}  # Its example would compile every kernel.
