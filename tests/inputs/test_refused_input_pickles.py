"""Fits that version 0.4 trained on input that is now refused still answer queries of that kind."""

import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

from tests.oracles import DATA

FIXTURE = DATA / "v2" / "refused-inputs.pickle"
NEIGHBOR_FITS = ["Index", "KNN", "Tuned", "NearestNeighbors", "KNeighborsRegressor", "Radius"]
LINEAR_FITS = ["lstsq", "Polynomial", "LinearRegression"]
CASES = [
    (kind, name)
    for kind in ("dates", "datetimes", "numpy times", "categories")
    for name in NEIGHBOR_FITS + LINEAR_FITS
]
CASES += [(kind, name) for kind in ("degrees", "shuffled weights") for name in NEIGHBOR_FITS]


def create_rows(kind, row_count):
    rng = np.random.default_rng(row_count)
    sizes, days = rng.normal(size=row_count), rng.integers(1, 29, row_count).tolist()
    dates = [datetime.date(2024, 1, day) for day in days]
    match kind:
        case "dates":
            return pl.DataFrame({"size": sizes, "day": dates})
        case "datetimes":
            return pl.DataFrame({"size": sizes, "day": pl.Series(dates).cast(pl.Datetime("ns"))})
        case "numpy times":
            return [[size, np.datetime64(date)] for size, date in zip(sizes, dates, strict=True)]
        case "categories":
            return pd.DataFrame({"size": sizes, "day": pd.Categorical(days)})
        case "degrees":
            return np.column_stack([45 + sizes, days])
    return pd.DataFrame({"size": sizes, "day": days})


def query_fit(fit, queries):
    if hasattr(fit, "predict"):
        return fit.predict(queries)
    return (fit.query if hasattr(fit, "query") else fit.kneighbors)(queries, 3)[0]


@pytest.fixture(scope="module")
def stored_fits():
    """For each case, the pickled fit and its answer at `create_rows(kind, 5)`."""
    return pickle.loads(FIXTURE.read_bytes())


@pytest.mark.parametrize(("kind", "name"), CASES)
def test_a_stored_fit_answers_as_it_did(stored_fits, kind, name):
    pickled, expected = stored_fits[kind, name]
    fit = pickle.loads(pickled)
    for loaded in (fit, pickle.loads(pickle.dumps(fit))):
        assert_allclose(query_fit(loaded, create_rows(kind, 5)), expected, rtol=1e-9)


@pytest.mark.parametrize(("kind", "message"), [("dates", "the time"), ("degrees", "latitude")])
def test_refitting_a_stored_estimator_applies_the_checks(stored_fits, kind, message):
    estimator = pickle.loads(stored_fits[kind, "KNeighborsRegressor"][0])
    rows = create_rows(kind, 20)
    valid_rows = rows.cast(pl.Float64) if kind == "dates" else np.radians(rows)
    with pytest.raises(ValueError, match=message):
        estimator.fit(rows, np.arange(20))
    with pytest.raises(ValueError, match=message):
        estimator.fit(valid_rows, np.arange(20)).predict(rows)
