"""Checks of options: numbers, names and grids of settings."""

import math
import numbers
from collections.abc import Callable, Collection, Iterable
from itertools import islice
from typing import Any

MAX_SETTINGS = 1_000_000


def whole_number(name: str, value: Any, least: int) -> int:
    """`value` as an int of at least `least`. A float such as 1e6 is accepted."""
    if not (_is_finite(value) and value == int(value) and value >= least):
        raise ValueError(f"{name}={_shown(value)} must be a whole number of at least {least}.")
    return int(value)


def real_number(name: str, value: Any, *, positive: bool = False) -> float:
    """`value` as a finite float that is not negative, nor zero if `positive`."""
    if not (_is_finite(value) and (value > 0 if positive else value >= 0)):
        rule = "above 0" if positive else "of at least 0"
        raise ValueError(f"{name}={_shown(value)} must be a finite number {rule}.")
    return float(value)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not (isinstance(value, str) and value in choices):
        raise ValueError(f"{name}={value!r} must be one of {', '.join(map(repr, choices))}.")
    return value


def grid[T](name: str, values: Any, check: Callable[[str, Any], T]) -> tuple[T, ...]:
    """One setting or several, each passed through `check`, as a tuple in the order given."""
    values = values.tolist() if hasattr(values, "tolist") else values
    several = isinstance(values, Iterable) and not isinstance(values, str)
    listed = list(islice(values, MAX_SETTINGS + 1)) if several else [values]
    if not 1 <= len(listed) <= MAX_SETTINGS:
        raise ValueError(f"{name} must hold between 1 and {MAX_SETTINGS:,} values.")
    return tuple(check(name, value) for value in listed)


def _is_finite(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def _shown(value: Any) -> str:
    return str(value) if isinstance(value, numbers.Real) else repr(value)
