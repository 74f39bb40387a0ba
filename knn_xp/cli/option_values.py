"""Converters from the text of an option to its value, for argparse's `type=`."""

import codecs
import csv
import functools
import math
from argparse import ArgumentTypeError
from collections.abc import Callable
from decimal import Decimal

from knn_xp.backend.scalars import MAX_SETTINGS
from knn_xp.models.losses import LOSSES

MODEL_NAMES = ("knn", "weighted-knn", "linear", "ridge", "lasso")
_GRID_SYNTAX = f"up to {MAX_SETTINGS:,} whole numbers, such as 5, 1,5,9, 1:30 or 1:99:2"
_CONVERSION_ERRORS = (
    ArgumentTypeError,
    ArithmeticError,
    LookupError,
    TypeError,
    ValueError,
    csv.Error,
)


def _explain_errors[T](syntax: str) -> Callable[[Callable[[str], T]], Callable[[str], T]]:
    """Make a converter report any failure by the `syntax` that it expects."""

    def wrap_converter(convert: Callable[[str], T]) -> Callable[[str], T]:
        @functools.wraps(convert)
        def convert_text(text: str) -> T:
            try:
                return convert(text)
            except _CONVERSION_ERRORS:
                raise ArgumentTypeError(f"{text!r} must be {syntax}") from None

        return convert_text

    return wrap_converter


@_explain_errors("a whole number, such as 500 or 1e6")
def parse_integer(text: str) -> int:
    number = Decimal(text)
    if not abs(number) <= 2**64 or number % 1:
        raise ValueError
    return int(number)


@_explain_errors(_GRID_SYNTAX)
def parse_grid(text: str) -> list[int]:
    values: list[int] = []
    for part in text.split(","):
        first, *rest = map(parse_integer, part.split(":"))
        last, *step = rest or [first]
        span = range(first, last + 1, *step)
        if not (first <= last and 0 < len(span) <= MAX_SETTINGS - len(values)):
            raise ValueError
        values += span
    return list(dict.fromkeys(values))


@_explain_errors(f"none, or {_GRID_SYNTAX}")
def parse_optional_grid(text: str) -> list[int]:
    return [] if text == "none" else parse_grid(text)


@_explain_errors("loo or a number of folds")
def parse_cv(text: str) -> str | int:
    return text if text == "loo" else parse_integer(text)


@_explain_errors("a fraction between 0 and 1, such as 0.9")
def parse_fraction(text: str) -> float:
    fraction = float(text)
    if not 0 < fraction < 1:
        raise ValueError
    return fraction


@_explain_errors("numbers, such as 0.3 or '0,0;1,0.5'")
def parse_matrix(text: str) -> list[list[float]]:
    return [[float(cell) for cell in row.split(",")] for row in text.split(";")]


@_explain_errors(f"{', '.join(LOSSES)} or a cost matrix such as '0,1;5,0'")
def parse_loss(text: str) -> str | list[list[float]]:
    name = text.replace("-", "_")
    return name if name in LOSSES else parse_matrix(text)


@_explain_errors("names with commas between")
def parse_names(text: str) -> list[str]:
    return next(csv.reader([text], skipinitialspace=True)) or [text]


@_explain_errors(f"one or more of {', '.join(MODEL_NAMES)}")
def parse_model_names(text: str) -> list[str]:
    names = parse_names(text.lower().replace("_", "-"))
    if not set(names) <= set(MODEL_NAMES):
        raise ValueError
    return names


@_explain_errors("balanced, or weights by label such as yes=5,no=1")
def parse_class_weight(text: str) -> str | dict[str, float]:
    if text == "balanced":
        return text
    weights = {}
    for entry in parse_names(text):
        label, weight = entry.rsplit("=", 1)
        weights[label] = float(weight)
    if not all(0 <= weight < math.inf for weight in weights.values()):
        raise ValueError
    return weights


@_explain_errors("one ASCII character, tab or space")
def parse_delimiter(text: str) -> str:
    (code,) = {"tab": "\t", r"\t": "\t", "space": " "}.get(text, text).encode()
    return chr(code)


@_explain_errors("an encoding, such as cp1251")
def parse_encoding(text: str) -> str:
    return codecs.lookup(text).name
