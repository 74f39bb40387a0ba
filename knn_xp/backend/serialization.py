"""`Storable` objects as JSON and NumPy arrays, from the same states that their pickles hold.

None, Booleans, integers, finite floats, strings and lists are JSON's own. Any other value is a JSON
object with one key, its tag:

    {"object": 3}                   the record at this index of the list of objects
    {"array": "array.0"}            the array of this name; a "scalar" is one with no axes
    {"dict": {"name": ...}}         string keys; "items" has [key, value] pairs for other keys
    {"dtype": "<f8"}
    {"strings": ...}                NumPy's variable-width strings, as an array of objects
    {"builtins.tuple": [...]}       the fields of one of `VALUE_TYPES`

A record is `{"kind": ..., "state": ...}`, and refers only to earlier records. Decoding looks kinds
and tags up in fixed tables, so a file cannot name code to import or to run.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from knn_xp.backend.arrays import is_device_array, to_host
from knn_xp.backend.context import Context
from knn_xp.backend.pickles import create_empty_storable, get_kind_and_state
from knn_xp.backend.value_types import VALUE_TYPES, get_type_name


class UnsupportedValueError(TypeError):
    """A value has no form as JSON and arrays."""

    def __init__(self, value: Any) -> None:
        super().__init__(f"Cannot encode a value of type {get_type_name(type(value))}.")
        self.value = value


class StateEncoder:
    """Collects `records` and `arrays`, with one copy of each object or array that is shared."""

    def __init__(self) -> None:
        self.records: list[dict[str, Any]] = []
        self.objects: list[Any] = []
        """The object behind each of `records`."""
        self.arrays: dict[str, np.ndarray] = {}
        # Each entry retains its value, so that no temporary value can reuse the id.
        self._references_by_id: dict[int, tuple[Any, Any]] = {}

    def encode(self, value: Any) -> Any:
        """Return `value` as JSON data, or raise `UnsupportedValueError`."""
        # Exact types: a subclass, such as a user's enumeration, would load as its base.
        value_type = type(value)
        if value is None or value_type in (bool, int, str):
            return value
        if value_type is float and math.isfinite(value):
            return value
        if value_type is list:
            return [self.encode(item) for item in value]
        if isinstance(value, Mapping):
            return self._encode_mapping(value)
        if isinstance(value, np.dtype) and value.kind not in "TV":
            return {"dtype": value.str}
        if isinstance(value, np.generic):
            return {"scalar": self._add_array(np.asarray(value))}
        if id(value) not in self._references_by_id:
            self._references_by_id[id(value)] = (value, self._encode_shared(value))
        return self._references_by_id[id(value)][1]

    def _encode_mapping(self, mapping: Mapping[Any, Any]) -> dict[str, Any]:
        if all(type(key) is str for key in mapping):
            return {"dict": {key: self.encode(value) for key, value in mapping.items()}}
        return {"items": [self.encode(list(pair)) for pair in mapping.items()]}

    def _encode_shared(self, value: Any) -> dict[str, Any]:
        if isinstance(value, np.ndarray) or is_device_array(value):
            value = to_host(value)
            if value.dtype.kind == "T":
                return {"strings": self.encode(value.astype(object))}
            if not value.dtype.hasobject:
                return {"array": self._add_array(value)}
        type_name = get_type_name(type(value))
        if type_name in VALUE_TYPES:
            return {type_name: self.encode(list(VALUE_TYPES[type_name].get_fields(value)))}
        return {"object": self._add_record(value)}

    def _add_array(self, array: np.ndarray) -> str:
        name = f"array.{len(self.arrays)}"
        self.arrays[name] = array
        return name

    def _add_record(self, value: Any) -> int:
        if isinstance(value, Context):  # Its arrays are stored on the host.
            value = replace(value, xp=np, device="cpu")
        kind_and_state = get_kind_and_state(value)
        if kind_and_state is None:
            raise UnsupportedValueError(value)
        kind, state = kind_and_state
        record = {"kind": kind, "state": self.encode(state)}
        self.records.append(record)
        self.objects.append(value)
        return len(self.records) - 1


class StateDecoder:
    """Rebuilds the `objects` of a `StateEncoder`. Malformed input may raise any exception."""

    def __init__(self, records: list[dict[str, Any]], arrays: Mapping[str, np.ndarray]) -> None:
        self._arrays = arrays
        self.objects: list[Any] = []
        for record in records:
            storable = create_empty_storable(record["kind"])
            storable.__setstate__(self.decode(record["state"]))
            self.objects.append(storable)

    def decode(self, node: Any) -> Any:
        """Return the value that `StateEncoder.encode` converted to `node`."""
        if isinstance(node, list):
            return [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((tag, content),) = node.items()
        match tag:
            case "object":
                return self.objects[content]
            case "array":
                return self._arrays[content]
            case "scalar":
                return self._arrays[content][()]
            case "dict":
                return {key: self.decode(value) for key, value in content.items()}
            case "items":
                return dict(self.decode(content))
            case "dtype":
                return np.dtype(content)
            case "strings":
                return self.decode(content).astype(np.dtypes.StringDType())
        return VALUE_TYPES[tag].create_value(*self.decode(content))
