"""Resuming checkpoints that were written under earlier defaults of cross-validation."""

import os
from pathlib import Path
from typing import Any

from knn_xp.backend import archives
from knn_xp.models import Model, Tuned


def read_identity(checkpoint: str | os.PathLike[str] | None) -> dict[str, Any]:
    """Read what `checkpoint` records of its study. It is empty if nothing is recorded."""
    if checkpoint is None:
        return {}
    path = Path(checkpoint).expanduser()
    if not path.is_file() or path.stat().st_size == 0:
        return {}
    with archives.open_archive(path) as (header, _):
        return header.get("about", {}).get("identity", {})


def restore_tuned_models(
    models: tuple[Model, ...], checkpoint: str | os.PathLike[str] | None
) -> tuple[Model, ...]:
    """Replace each `Tuned` by its version 1, if that is what wrote `checkpoint`."""
    if not any(isinstance(model, Tuned) for model in models):
        return models
    signatures = read_identity(checkpoint).get("models", [])
    old_models = [model.to_version_1() if isinstance(model, Tuned) else model for model in models]
    is_old = [model.signature for model in old_models] == signatures
    return tuple(old_models) if is_old else models
