"""What a printout says about a likely mistake, and about rounding noise."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import knn_xp as kx

X, Y = kx.problems.friedman1(5).sample(60)
NOISE = np.random.default_rng(0).normal(size=60)
LABELS = np.digitize(Y, [12, 16])


@pytest.mark.parametrize(
    ("y", "options", "is_noted"),
    [
        (LABELS, {}, True),
        (LABELS.astype(float), {"cv": 3}, True),
        (LABELS, {"loss": "squared"}, False),
        (LABELS, {"loss": "zero_one"}, False),
        (LABELS + 0.5, {}, False),
        (np.maximum(np.arange(60), 40), {}, False),
    ],
)
def test_regressed_labels_get_a_note(be, y, options, is_noted):
    result = kx.cross_validate(be.array(X), be.array(y), kx.KNN(3), engine=be.engine, **options)
    assert ("3 distinct integers and is regressed" in repr(result)) == is_noted
    assert ("loss='zero_one'" in repr(result)) == is_noted


@pytest.mark.parametrize(
    ("y", "model", "advice"),
    [
        (NOISE, kx.KNN([3, 1, 2]), "a larger k"),
        (Y, kx.KNN([20, 30, 40]), "a smaller k"),
        (Y, kx.Ridge([10, 100, 1000]), "a smaller alpha"),
        (NOISE, kx.Grid(Ridge(), alpha=[0.01, 0.1, 1]), "a larger alpha"),
        (Y, kx.KNN([1, 3, 50]), None),
        (Y, kx.KNN([1, 50, 59]), None),
        (X[:, 0], kx.Ridge([0, 1, 10]), None),
        (Y, kx.KNN([20, 30]), None),
    ],
)
def test_a_best_setting_at_an_edge_that_can_move_gets_a_caution(y, model, advice):
    result = kx.cross_validate(X, y, model)
    cautions = [sentence for sentence in result.cautions if "edge of its grid" in sentence]
    assert len(cautions) == (0 if advice is None else 1)
    assert advice is None or advice in repr(result)


def has_overlap_caution(rows, y, model, test):
    return "also in the training set" in repr(kx.cross_validate(rows, y, model, test=test))


@pytest.mark.parametrize("convert", [np.array, pd.DataFrame, sparse.csr_array])
@pytest.mark.parametrize("rows", [slice(None), slice(None, None, -1), slice(20, 40)], ids=str)
def test_test_rows_from_the_training_set_get_a_caution(convert, rows):
    assert has_overlap_caution(convert(X), LABELS, kx.KNN(3), (convert(X[rows]), LABELS[rows]))
    assert not has_overlap_caution(convert(X), Y, kx.KNN(3), (convert(X[rows]), NOISE[rows]))


def test_categories_that_repeat_by_chance_get_no_caution():
    frame = pd.DataFrame({"site": np.array(list("abc"))[LABELS]})
    model = make_pipeline(make_column_transformer((OneHotEncoder(), ["site"])), Ridge())
    assert not has_overlap_caution(frame[:40], LABELS[:40], model, (frame[40:], LABELS[40:]))
    assert has_overlap_caution(frame, LABELS, model, (frame.copy(), LABELS))


@pytest.mark.parametrize("scale", [1e-20, 1, 1e9])
def test_a_bias_of_rounding_size_prints_as_zero(scale):
    problem = kx.Problem(lambda X: scale * (1 + X[:, 0]), kx.problems.linear().features, scale)
    result = kx.simulate(problem, kx.Polynomial([0, 1]), 30, 50)
    header, constant, line = repr(result).split("\n\n")[1].splitlines()
    assert header.split()[2] == "bias2"
    assert line.split()[2] == "0"
    assert float(constant.split()[2]) == pytest.approx(result.table().bias2[0], rel=0.1)


def test_an_exact_fit_prints_an_error_of_zero():
    result = kx.cross_validate(X, X[:, 0] / 3, kx.Linear())
    assert 0 < result.best.error < 1e-28
    assert "Best: Linear degree=1, error 0\n" in repr(result)
