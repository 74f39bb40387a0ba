"""Columns of labels: their distinct values, and the spellings of each."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from knn_xp.cli.files.numerals import MISSING
from knn_xp.cli.files.table import Column

# A lone sign or point is more often a label, as in the classes + and -.
MISSING_LABELS = set(MISSING) - {"-", "."}
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?")
_DECIMAL = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")
_LETTERS = re.compile(r"[^\W\d_]+")
# Such as Aa or AaBb, in which case is what tells alleles apart.
_REPEATED_LETTERS = re.compile(r"(?:(.)\1+)+", re.IGNORECASE)
_TWO_LETTER_WORDS = ("no", "ja", "si", "sí", "ok", "on", "up", "да")


class Categories:
    """The sorted labels of a training column, and the spellings that match each.

    Labels are text, so "007" and "7" may both occur. If all are plain numbers they sort by value,
    and 1.0 is 1. A marker such as NA is a missing value unless it is one of the labels.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self.names = sorted(names)
        self.is_numeric = _are_plain_numbers(self.names)
        if self.is_numeric:
            self.names.sort(key=float)
        self._exact_names = set(self.names)
        self._names_by_key = {get_label_key(name): name for name in self.names}
        self._names_by_value = defaultdict(list)
        for name in filter(_DECIMAL.fullmatch, self.names):
            self._names_by_value[Decimal(name)].append(name)

    @classmethod
    def from_column(cls, column: Column, *, keep_markers: bool) -> Categories:
        """Collect the labels of `column`, each under its most frequent spelling.

        With `keep_markers`, a marker such as NA is a label, unless the others are plain numbers.
        """
        cell_counts = count_cells(column)
        cells = [cell for cell in cell_counts if cell.lower() not in MISSING]
        is_numeric = bool(cells) and all(map(_PLAIN_NUMBER.fullmatch, cells))
        markers = MISSING if is_numeric else () if keep_markers else MISSING_LABELS
        spelling_counts = Counter[str]()
        for cell, count in cell_counts.items():
            if cell.lower() not in markers:
                spelling_counts[_normalize_cell(cell, is_numeric=is_numeric)] += count
        names_by_key: dict[str, str] = {}
        for spelling in sorted(spelling_counts, key=lambda x: (-spelling_counts[x], x)):
            names_by_key.setdefault(get_label_key(spelling), spelling)
        return cls(names_by_key.values())

    def encode_column(self, column: Column) -> pd.Categorical:
        """Return each row's label. The categories are `names`, and then any unknown labels."""
        cells = pc.unique(column.text)
        labels = [self.get_name(cell or "") for cell in cells.to_pylist()]
        unknown_labels = sorted(set(labels) - {"", *self.names})
        categories = pd.Index(self.names + unknown_labels, dtype=str)
        cell_indices = pc.index_in(column.text, cells).to_numpy()
        return pd.Categorical.from_codes(categories.get_indexer(labels)[cell_indices], categories)

    def find_variants(self, column: Column) -> dict[str, list[str]]:
        """Find the other spellings that `column` has, by the name of their label."""
        variants = defaultdict(list)
        for cell in sorted(count_cells(column)):
            name = self.get_name(cell)
            if name not in ("", _normalize_cell(cell, is_numeric=self.is_numeric)):
                variants[name].append(cell)
        return variants

    def get_name(self, cell: str) -> str:
        """Return the label that `cell` spells, known or not, or "" for a missing value."""
        if cell in self._exact_names:
            return cell
        spelling = _normalize_cell(cell, is_numeric=self.is_numeric)
        name = self._names_by_key.get(get_label_key(spelling))
        if name is not None:
            return name
        if spelling.lower() in (MISSING if self.is_numeric else MISSING_LABELS):
            return ""
        # A spreadsheet stores the code 007 as the number 7.
        equal_names = self._names_by_value[Decimal(cell)] if _DECIMAL.fullmatch(cell) else []
        return equal_names[0] if len(equal_names) == 1 else spelling

    def to_array(self) -> np.ndarray:
        """Return the labels as the library takes them, in an order that sorting preserves."""
        if not self.is_numeric:
            return np.array(self.names)
        return np.array([float(name) if "." in name else int(name) for name in self.names])


def count_cells(column: Column) -> dict[str, int]:
    """Count the rows that hold each distinct text. Empty cells are left out."""
    value_counts = pc.value_counts(column.text.drop_null())
    cells = value_counts.field("values").to_pylist()
    return dict(zip(cells, value_counts.field("counts").to_pylist(), strict=True))


def _are_plain_numbers(names: list[str]) -> bool:
    """Return True if `names` can be converted to floats without merging any, as 1.1 and 1.10."""
    if not names or not all(map(_PLAIN_NUMBER.fullmatch, names)):
        return False
    return len(set(map(float, names))) == len(names)


def _normalize_cell(cell: str, *, is_numeric: bool) -> str:
    if is_numeric:
        return re.sub(r"\.0+$", "", cell)
    return unicodedata.normalize("NFC", cell.replace("\N{NO-BREAK SPACE}", " "))


def get_label_key(label: str) -> str:
    """What the spellings of a label share: words match in any case, and codes only exactly.

    >>> [get_label_key(label) for label in ("Very  GOOD", "No", "Aa", "AaBb", "mW", "x7Kq")]
    ['very good', 'no', 'Aa', 'AaBb', 'mW', 'x7Kq']
    """
    label = " ".join(unicodedata.normalize("NFKC", label).split())
    if not any(map(_is_word, _LETTERS.findall(label))):
        return label
    return _LETTERS.sub(lambda match: _normalize_case(match[0]), label)


def _is_word(letters: str) -> bool:
    if _REPEATED_LETTERS.fullmatch(letters):
        return False
    if len(letters) < 3:
        return letters.lower() in _TWO_LETTER_WORDS
    return len(letters) > 4 or letters in (letters.lower(), letters.upper(), letters.title())


def _normalize_case(letters: str) -> str:
    return letters if _REPEATED_LETTERS.fullmatch(letters) else letters.casefold()
