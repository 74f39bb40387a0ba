"""Which class a score such as recall is about."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from knn_xp.models.scoring.scorers import Score


def find_positive_index(classes: np.ndarray | None, positive_class: Any) -> int | None:
    """Find the index in `classes` of `positive_class`, or of the default if there are two.

    The default is the class called 1, as in scikit-learn, or else the second.
    """
    if classes is None:
        if positive_class is not None:
            raise ValueError(
                f"positive_class={positive_class!r} needs classes, but the loss predicts numbers; "
                "leave loss out, or give 'zero_one' or a cost matrix."
            )
        return None
    labels = classes.tolist()
    if positive_class is None:
        if len(labels) != 2:
            return None
        return 0 if labels[0] == 1 else 1
    if np.ndim(positive_class) != 0 or positive_class not in labels:
        listed = ", ".join(map(repr, labels[:10])) + (", ..." if len(labels) > 10 else "")
        raise ValueError(
            f"positive_class={positive_class!r} is not a class of y; give one of {listed}."
        )
    return labels.index(positive_class)


def describe_positive_classes(
    scores: Sequence[Score], classes: np.ndarray | None, positive_index: int | None
) -> list[str]:
    """Return a line for each class that some of the `scores` take as positive."""
    columns_by_label: dict[Any, list[str]] = {}
    for score in scores:
        label = score.pos_label
        if score.needs_positive_class and classes is not None and positive_index is not None:
            label = classes.tolist()[positive_index]
        if label is not None:
            columns_by_label.setdefault(label, []).append(score.column)
    return [
        f"The positive class is {label!r}, for {', '.join(columns)}."
        for label, columns in columns_by_label.items()
    ]
