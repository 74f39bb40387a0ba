"""`knn-xp resample`: variance and the rest of the error, on a data file."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from knn_xp.cli import data_report, options
from knn_xp.cli.baseline import describe_baseline, describe_target_units, evaluate_baseline
from knn_xp.cli.candidates import create_model, select_model_names
from knn_xp.cli.dataset import Dataset, Rows
from knn_xp.cli.files import outputs
from knn_xp.studies import Result, load, resample
from knn_xp.studies.resampling.sampling import (
    DEFAULT_TEST_FRACTION,
    get_half_size,
    select_test_groups,
)
from knn_xp.studies.resampling.study import GROUPS_DIGEST_KEY


def run(args: Namespace) -> int:
    outputs.check_paths(args)
    options.create_context(args)  # refuses a missing GPU before any file is read
    checkpoint = _load_checkpoint(args.checkpoint)
    if checkpoint is not None and args.loss is None and checkpoint.about["loss"] == "squared":
        args.loss = "squared"  # Up to version 0.5, a target of two values was regressed.
    with options.open_monte_carlo_options(args) as study_options:
        dataset = Dataset(args)
        names = select_model_names(args, dataset)
        fraction = args.hold_out or DEFAULT_TEST_FRACTION
        rows, test_rows = _split_rows(dataset, fraction, args.seed)
        is_preprocessed = dataset.needs_preprocessing
        if checkpoint is not None:
            identity = checkpoint.about.get("identity", {})
            rows, test_rows = _match_checkpoint(identity, dataset, rows, test_rows)
            is_preprocessed = is_preprocessed and _has_preprocessed_models(identity)
        training_count = len(rows.y) - (round(fraction * len(rows.y)) if test_rows is None else 0)
        max_k = _get_fit_size(args.scheme, training_count, rows.groups)
        models = [
            create_model(name, args, dataset, max_k=max_k, is_preprocessed=is_preprocessed)
            for name in names
        ]
        result = resample(
            rows.X,
            rows.y,
            models,
            test=test_rows or fraction,
            groups=rows.groups,
            scheme=args.scheme,
            loss=dataset.loss,
            **study_options,
        )
    opening = data_report.describe_data(args, dataset, names)
    result = data_report.prepend_notes(result, opening, dataset)
    baseline = evaluate_baseline(dataset, rows.y, (test_rows or rows).y)
    closing = describe_target_units(dataset, baseline, result.best)
    closing.append(describe_baseline(baseline, result.best))
    outputs.write_results(args, result, [repr(result), *closing])
    return 0


def _split_rows(dataset: Dataset, fraction: float, seed: int) -> tuple[Rows, Rows | None]:
    """Return the training and test rows. The latter are None if `resample` is to draw them."""
    rows = dataset.rows
    if dataset.test_rows is not None or rows.groups is None:
        return rows, dataset.test_rows
    is_test = select_test_groups(rows.groups, fraction, seed)
    return rows.select_rows(~is_test), rows.select_rows(is_test)


def _get_fit_size(scheme: str, row_count: int, groups: np.ndarray | None) -> int:
    if scheme == "bootstrap":
        return row_count
    return row_count // 2 if groups is None else get_half_size(groups)


def _load_checkpoint(name: str | None) -> Result | None:
    path = Path(name or "").expanduser()
    if not path.is_file() or path.stat().st_size == 0:
        return None
    saved = load(path)
    return saved if isinstance(saved, Result) else None


def _has_preprocessed_models(identity: dict[str, Any]) -> bool:
    return "Preprocessed(" in str(identity)


def _match_checkpoint(
    identity: dict[str, Any], dataset: Dataset, rows: Rows, test_rows: Rows | None
) -> tuple[Rows, Rows | None]:
    """Return the rows as the release that wrote a checkpoint with this `identity` passed them."""
    ignores_groups = rows.groups is not None and GROUPS_DIGEST_KEY not in identity  # up to 0.4
    scales_indicators = dataset.needs_preprocessing and not _has_preprocessed_models(identity)
    if ignores_groups:
        dataset.notes.append(
            "The checkpoint resamples rows and counts them as independent, and goes on so. "
            "For standard errors over groups, start a new one."
        )
    if scales_indicators:  # up to 0.5
        dataset.notes.append("The checkpoint standardises indicators too, and goes on so.")

    def convert_rows(part: Rows) -> Rows:
        X = _expand_categories(part.X) if scales_indicators else part.X
        return Rows(X, part.y, None if ignores_groups else part.groups)

    return convert_rows(rows), None if test_rows is None else convert_rows(test_rows)


def _expand_categories(frame: pd.DataFrame) -> pd.DataFrame:
    """Replace each categorical column by its indicators, in the same position."""
    return pd.concat([pd.get_dummies(frame[[name]], dtype=float) for name in frame], axis=1)
