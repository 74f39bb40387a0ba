"""The levels of a design's factors, as tables, titles and files name them."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from knn_xp.backend.scalars import grid
from knn_xp.models.formatting import strip_addresses

type Level = bool | int | float | str | None
type Cell = tuple[Level, ...]


def parse_levels(name: str, argument: Any) -> dict[Level, Any]:
    """Return the values of the factor `name` by level, from one value, several, or a dict."""
    keys = grid(name, argument, lambda _, value: value)
    levels = [_to_level(key) for key in keys]
    level_counts = Counter(levels)
    for index, key in enumerate(keys):
        if level_counts[levels[index]] == 1:
            continue
        if _is_json_scalar(key):
            raise ValueError(f"The factor {name} has the level {key!r} twice; give it once.")
        levels[index] = f"{levels[index]} {index + 1}"  # Two lambdas have the same name.
    values = argument.values() if isinstance(argument, Mapping) else keys
    return dict(zip(levels, values, strict=True))


def is_numeric(levels: Sequence[Any]) -> bool:
    """Return True if every level is a finite number, and so can lie on a numeric axis."""
    return all(type(level) in (int, float) and math.isfinite(level) for level in levels)


def format_level(level: Level) -> str:
    return f"{level:.6g}" if isinstance(level, float) else str(level)


def describe_cell(factors: Sequence[str], cell: Sequence[Level]) -> str:
    """Return text such as "n = 50, noise = 0.5"."""
    pairs = zip(factors, cell, strict=True)
    return ", ".join(f"{name} = {format_level(level)}" for name, level in pairs)


def _to_level(value: Any) -> Level:
    """Return `value` if JSON preserves it, and otherwise a name for it."""
    if _is_json_scalar(value):
        return value.item() if isinstance(value, np.generic) else value
    name = getattr(value, "__name__", None) or getattr(value, "name", None)
    if not (name and isinstance(name, str)):
        name = strip_addresses(str(value))
    return " ".join(name.split())


def _is_json_scalar(value: Any) -> bool:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return not math.isnan(value)
    return value is None or isinstance(value, int | str)
