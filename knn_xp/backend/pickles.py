"""Pickles that hold versioned plain state, and name no class of this package.

A pickle calls `knn_xp._restore(kind)` for an empty object, and passes it the state

    {"knn_xp_version": 3, "knn_xp_state": {...}, **attributes}

`knn_xp_state` holds dicts, lists, arrays, strings, users' objects and other `Storable` objects.
`attributes` are those that a user or a subclass added. Kinds and the keys of `knn_xp_state` are the
stored format, so they never change; modules, classes and attributes are free to. The states of
earlier versions go through `knn_xp.migrations` first.
"""

import functools
import importlib
import inspect
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self, SupportsIndex

from knn_xp import migrations

type State = dict[str, Any]

VERSION = 3
_VERSION_KEY = "knn_xp_version"
_STATE_KEY = "knn_xp_state"

_objects_by_kind: dict[str, Any] = {}
_function_kinds: dict[int, str] = {}


def _find_registered(kind: str) -> Any:
    if kind not in _objects_by_kind:
        importlib.import_module("knn_xp.estimators")  # `import knn_xp` leaves these out.
    return _objects_by_kind.get(kind)


def _restore(kind: str, *items: Any) -> Any:
    """Return an empty instance of the class `kind`, a named tuple of `items`, or a function."""
    registered = _find_registered(kind)
    if registered is None:
        raise ValueError(
            f"This pickle holds a {kind!r}, which is newer than this release; upgrade knn_xp to "
            "load it."
        )
    if not isinstance(registered, type):
        return registered
    if issubclass(registered, tuple):
        return tuple.__new__(registered, items)
    return object.__new__(registered)


# Pickles find the function in the top package, whatever this module is called.
_restore.__module__ = "knn_xp"


def register_kind[T](kind: str) -> Callable[[T], T]:
    """Decorate a named tuple or a function, so that `_restore` knows it as `kind`."""

    def register(target: T) -> T:
        _objects_by_kind[kind] = target
        if not isinstance(target, type):
            _function_kinds[id(target)] = kind
        return target

    return register


def reduce_to_state(kind: str, state: State) -> tuple[Any, ...]:
    """Return what `__reduce__` must, for an object that is to load as `kind` with this `state`."""
    return _restore, (kind,), {_VERSION_KEY: VERSION, _STATE_KEY: state}


def reduce_to_items(kind: str, items: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return what `__reduce__` must, for the registered named tuple `kind`."""
    return _restore, (kind, *items)


def get_kind_and_state(value: Any) -> tuple[str, State] | None:
    """Return the kind and the state that `value` pickles as, or None if it has no such form."""
    if not is_library_class(type(value)):
        return None
    function, arguments, *state = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    return (arguments[0], state[0]) if function is _restore and state else None


def create_empty_storable(kind: str) -> "Storable":
    """Return an instance of the class `kind`, whose `__setstate__` takes the state of a pickle."""
    registered = _find_registered(kind)
    if not (isinstance(registered, type) and issubclass(registered, Storable)):
        raise ValueError(f"this release has no class of kind {kind!r}; a later one may")
    return object.__new__(registered)


def is_library_class(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "knn_xp"


def copy_attributes[T](original: T) -> T:
    """Return a shallow copy, without the cost of converting to a state and back."""
    duplicate = object.__new__(type(original))
    vars(duplicate).update(vars(original))
    return duplicate


class Storable:
    """A class that pickles as plain state. It has `_pickle_kind`, `_get_state` and `_set_state`.

    Declare each attribute in the class body, by a default or an annotation: any other is taken
    for the user's, and pickled under its own name. A user's subclass is pickled under its name.
    """

    _pickle_kind: ClassVar[str] = ""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if is_library_class(cls) and "_pickle_kind" in vars(cls):
            _objects_by_kind[cls._pickle_kind] = cls

    def _get_state(self) -> State:
        raise NotImplementedError

    def _set_state(self, state: State) -> None:
        """Initialise from what `_get_state` returned. Users' attributes are already set."""
        raise NotImplementedError

    @classmethod
    def _get_library_class(cls) -> Any:
        """Return this class or, for a user's subclass, its nearest base in this package."""
        return next(
            base for base in cls.__mro__ if issubclass(base, Storable) and is_library_class(base)
        )

    def _get_user_attributes(self) -> dict[str, Any]:
        declared_names = _list_declared_names(self._get_library_class())
        return {name: value for name, value in vars(self).items() if name not in declared_names}

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if not is_library_class(type(self)):
            return super().__reduce_ex__(protocol)
        if _objects_by_kind.get(self._pickle_kind) is not type(self):
            raise TypeError(f"{type(self).__name__} sets no _pickle_kind, so it cannot be pickled.")
        return _restore, (self._pickle_kind,), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        return self._get_user_attributes() | {_VERSION_KEY: VERSION, _STATE_KEY: self._get_state()}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        attributes = dict(stored)
        version = attributes.pop(_VERSION_KEY, 1)
        if version > VERSION:
            raise ValueError(
                f"This pickle has version {version}, newer than this release's {VERSION}; upgrade "
                "knn_xp to load it."
            )
        if version < VERSION:
            state, attributes = migrations.convert_state(self._pickle_kind, attributes)
        else:
            state = attributes.pop(_STATE_KEY)
        vars(self).update(attributes)
        self._set_state(state)

    def __copy__(self) -> Self:
        return copy_attributes(self)


@functools.cache
def _list_declared_names(cls: type) -> frozenset[str]:
    names = set(dir(cls))
    for base in cls.__mro__:
        names.update(inspect.get_annotations(base))
    return frozenset(names)


@dataclass(frozen=True)
class _Call:
    """Pickles as the result of `function(*arguments)`."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


def store_function(function: Any) -> Any:
    """Return what a state holds for a registered `function` or its partial; others as they are."""
    if id(function) in _function_kinds:
        return _Call(_restore, (_function_kinds[id(function)],))
    is_partial = isinstance(function, functools.partial) and not function.keywords
    if is_partial and id(function.func) in _function_kinds:
        return _Call(functools.partial, (store_function(function.func), *function.args))
    return function
