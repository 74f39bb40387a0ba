"""Make the globals that old pickles name importable, wherever today's code is.

A module that no longer exists is supplied by a finder. One that still exists
gets a `__getattr__` for the old names that it lacks.

An internal class that still has its old name and module cannot be intercepted. It acts as its own
placeholder: pickle fills its `__dict__` with the old attributes, and `states` reads only that.
"""

import functools
import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, Self

from knn_xp.migrations import old_names
from knn_xp.migrations.objects import restore_kind


class Placeholder:
    """An internal object of an earlier release. It holds its attributes, and has no behaviour."""

    slopes = None
    """Version 1 pickles of wide fits look up this method of their basis, and never call it."""

    def __init__(self, *arguments: Any) -> None:
        """Some pickles call a class. No converter needs those `arguments`."""


class TuplePlaceholder(tuple[Any, ...]):
    """An internal named tuple of an earlier release. It holds its items."""

    def __new__(cls, *items: Any) -> Self:
        return super().__new__(cls, items)


class _OldModuleFinder:
    """A finder and loader of empty modules, for those of earlier releases."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _list_old_modules():
            return None
        # A removed package whose `__pycache__` remains has a spec too, but with no origin.
        current_spec = PathFinder.find_spec(name, path)
        if current_spec is not None and current_spec.origin is not None:
            return None
        return ModuleSpec(name, _OldModuleFinder, is_package=True)  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        _add_old_names(module)


def install_old_names() -> None:
    """Supply the old modules, and add old names to the loaded ones. It may be called again."""
    if _OldModuleFinder not in sys.meta_path:
        sys.meta_path.insert(0, _OldModuleFinder)
    for name in old_names.GLOBALS:
        if name in sys.modules:
            _add_old_names(sys.modules[name])


@functools.cache
def _list_old_modules() -> frozenset[str]:
    """The modules of `old_names.GLOBALS`, and the packages above them."""
    modules = set()
    for name in old_names.GLOBALS:
        while name != "knn_xp":
            modules.add(name)
            name = name.rpartition(".")[0]
    return frozenset(modules)


def _add_old_names(module: ModuleType) -> None:
    names = old_names.GLOBALS.get(module.__name__, "").split()
    if any(name not in vars(module) for name in names):
        vars(module).setdefault("__getattr__", functools.partial(_resolve_global, module.__name__))


def _resolve_global(module_name: str, name: str) -> Any:
    if name not in old_names.GLOBALS[module_name].split():
        raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
    if name in old_names.DOCUMENTED:
        return getattr(importlib.import_module(old_names.DOCUMENTED[name]), name)
    if name in old_names.CLASS_KINDS:
        return type(restore_kind(old_names.CLASS_KINDS[name]))
    if name in old_names.FUNCTION_KINDS:
        return restore_kind(old_names.FUNCTION_KINDS[name])
    return old_names.SUBSTITUTES.get(name) or _create_placeholder_class(module_name, name)


@functools.cache
def _create_placeholder_class(module_name: str, name: str) -> type:
    base = TuplePlaceholder if name in old_names.NAMED_TUPLES else Placeholder
    return type(name, (base,), {"__module__": module_name})
