"""How the cells of a training file were read, so that other files can be read in the same way."""

from dataclasses import dataclass, field
from typing import Any, Self

from knn_xp.cli.files.categories import Categories


@dataclass
class Schema:
    """A column that is in neither `categories` nor `date_formats` holds numbers."""

    source: str
    """The name of the training file or saved model, for messages."""
    features: list[str]
    """In the order in which models get them."""
    target: str = ""
    categories: dict[str, Categories] = field(default_factory=dict)
    date_formats: dict[str, str] = field(default_factory=dict)
    has_percent_signs: dict[str, bool] = field(default_factory=dict)
    """By numeric column. The first file that is parsed fills it."""
    decimal_mark: str = ""
    """The mark of a file that leaves it open; "" if no file has shown one."""
    numbered_columns: list[str] = field(default_factory=list)
    """Every column of a training file that has no header."""

    @property
    def classes(self) -> Categories | None:
        return self.categories.get(self.target)

    def to_dict(self) -> dict[str, Any]:
        """Return the plain values that a saved model stores. The keys must never change."""
        return {
            "features": self.features,
            "target": self.target,
            "categories": {name: labels.names for name, labels in self.categories.items()},
            "date_formats": self.date_formats,
            "has_percent_signs": self.has_percent_signs,
            "decimal_mark": self.decimal_mark,
            "numbered_columns": self.numbered_columns,
        }

    @classmethod
    def from_dict(cls, source: str, stored: dict[str, Any]) -> Self:
        categories = {name: Categories(labels) for name, labels in stored["categories"].items()}
        fields: dict[str, Any] = stored | {"categories": categories}
        return cls(source, **fields)
