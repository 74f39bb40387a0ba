"""Text for labels and checkpoint signatures, which must be the same in every process."""

import re
from typing import Any


def strip_addresses(text: str) -> str:
    """Remove the memory addresses from a repr."""
    return re.sub(r" at 0x[0-9A-Fa-f]+", "", text)


def format_option(value: Any) -> str:
    """Return the value of a model's option as it appears in a label."""
    is_matrix = isinstance(value, tuple) and any(isinstance(row, tuple) for row in value)
    is_array = len(getattr(value, "shape", ())) > 0
    if is_matrix or is_array:
        return "[...]"
    return getattr(value, "__name__", None) or strip_addresses(repr(value))
