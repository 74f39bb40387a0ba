"""A digest of the user's code behind a model, for estimators whose predictions never repeat.

It covers the bytecode of every function and class that the model refers to, directly or not, and
the global, closure and class constants that they read. Comments, docstrings, file names and
installed libraries are left out.
"""

import dis
import functools
import hashlib
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from knn_xp.models import Model

_CONSTANT_TYPES = (bool, int, float, complex, str, bytes, type(None))
_CONTAINER_TYPES = (list, tuple, set, frozenset, dict)
_MAX_CONTAINER_SIZE = 1000  # A larger container holds data, not code.


def digest_user_code(root: Model | Callable[..., Any]) -> bytes:
    """The digest is the same in every process of one Python version."""
    collector = _CodeCollector()
    collector.visit_objects(root)
    # A name that the code assigns to holds state, such as a call counter, and not a constant.
    constants = [pair for pair in collector.constants if pair[0] not in collector.assigned_names]
    description = (sorted(collector.function_descriptions), sorted(constants))
    return hashlib.sha256(ascii(description).encode()).digest()


class _CodeCollector:
    def __init__(self) -> None:
        self.function_descriptions: set[str] = set()
        self.constants: set[tuple[str, str]] = set()
        self.assigned_names: set[str] = set()

    def visit_objects(self, root: Any) -> None:
        visited: dict[int, Any] = {}  # It keeps each object alive, so that no id is reused.
        pending = [root]
        while pending:
            value = pending.pop()
            if id(value) not in visited and not isinstance(value, _CONSTANT_TYPES):
                visited[id(value)] = value
                pending.extend(self._visit_object(value))

    def _visit_object(self, value: Any) -> Iterable[Any]:
        """Record `value` if it is the user's code, and return the objects that it refers to."""
        if isinstance(value, _CONTAINER_TYPES):
            items = value.values() if isinstance(value, dict) else value
            return items if len(value) <= _MAX_CONTAINER_SIZE else ()
        if isinstance(value, types.FunctionType):
            if _is_user_module(value.__globals__.get("__name__")):
                return self._visit_function(value)
            return [getattr(value, "__wrapped__", None)]
        if isinstance(value, type):
            if not _is_user_module(value.__module__):
                return ()
            return [*value.__bases__, *self._visit_namespace(vars(value))]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, property):
            return [value.fget]
        is_estimator = isinstance(value, Model) or hasattr(type(value), "get_params")
        if is_estimator or _is_user_module(type(value).__module__):
            return [type(value), getattr(value, "__dict__", None)]
        return ()

    def _visit_function(self, function: types.FunctionType) -> list[Any]:
        code = function.__code__
        instructions = []
        for nested_code in _list_code_objects(code):
            nested_instructions = list(dis.get_instructions(nested_code))
            self.function_descriptions.add(
                repr(list(map(_describe_instruction, nested_instructions)))
            )
            instructions.extend(nested_instructions)
        assigned_names = _find_names(instructions, "STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
        self.assigned_names.update(assigned_names - set(code.co_cellvars))
        variables = _select_names(function.__globals__, _find_names(instructions, "LOAD_GLOBAL"))
        for name, module in list(variables.items()):
            if inspect.ismodule(module) and _is_user_module(module.__name__):
                members = _select_names(vars(module), _find_names(instructions, "LOAD_ATTR"))
                variables |= {f"{name}.{member}": value for member, value in members.items()}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty.
                variables[name] = cell.cell_contents
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        variables |= {f"default {index}": value for index, value in enumerate(defaults)}
        return self._visit_namespace(variables)

    def _visit_namespace(self, variables: Any) -> list[Any]:
        """Record the constants among `variables`, and return the other values."""
        others = []
        for name, value in list(variables.items()):
            if not _is_constant(value):
                others.append(value)
            elif not name.startswith("__"):  # such as __doc__ and __firstlineno__
                self.constants.add((name.rpartition(".")[2], repr(value)))
        return others


def _find_names(instructions: list[Any], *operations: str) -> set[str]:
    """The names that the `instructions` with one of these `operations` act on."""
    return {instruction.argval for instruction in instructions if instruction.opname in operations}


def _select_names(namespace: dict[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: namespace[name] for name in names if name in namespace}


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, _CONSTANT_TYPES)


def _list_code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _list_code_objects(constant)


def _describe_instruction(instruction: Any) -> tuple[str, Any]:
    argument = instruction.argval
    if isinstance(argument, types.CodeType):  # Its repr holds an address.
        argument = None
    elif isinstance(argument, frozenset):  # Its order differs between processes.
        argument = sorted(map(repr, argument))
    return instruction.opname, argument


@functools.cache
def _is_user_module(name: str | None) -> bool:
    """Return False for this package, the standard library and installed libraries."""
    package = str(name).partition(".")[0]
    if package == "knn_xp" or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return not any(directory in file for directory in ("site-packages", "dist-packages"))
