"""A fit of `Preprocessed`, against scikit-learn's pipeline and against its own invariances."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from sklearn.compose import make_column_transformer
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, PolynomialFeatures, StandardScaler
from sklearn.tree import DecisionTreeRegressor

import knn_xp as kx
from knn_xp.backend import to_host
from tests.models.preprocessing.tables import (
    make_number_transformer,
    make_table,
    make_transformer,
    predict_by_pipeline,
)

TABLE, Y = make_table()
QUERIES, _ = make_table(12, seed=1)
TREE = DecisionTreeRegressor(max_depth=3, max_features=2, random_state=0)
MODELS = {
    "knn": (kx.KNN(3, weights="distance"), KNeighborsRegressor(3, weights="distance")),
    "cosine": (kx.KNN(3, metric="cosine"), KNeighborsRegressor(3, metric="cosine")),
    "ridge": (kx.Ridge(2), Ridge(2)),
    "linear": (kx.Linear(), LinearRegression()),
    "estimator": (TREE, TREE),
}


@pytest.mark.parametrize("name", MODELS)
def test_predictions_equal_those_of_a_pipeline(name):
    model, estimator = MODELS[name]
    predictions = kx.Preprocessed(model).predict(TABLE, Y, QUERIES)
    assert_allclose(predictions[0], predict_by_pipeline(estimator, TABLE, Y, QUERIES), rtol=1e-9)


def test_a_table_is_encoded_on_the_device_of_y(be):
    fit = kx.Preprocessed(kx.Ridge([2, 20])).fit(TABLE, be.array(Y), engine=be.engine)
    expected = [predict_by_pipeline(Ridge(alpha), TABLE, Y, QUERIES) for alpha in (2, 20)]
    assert_allclose(be.host(fit.predict(QUERIES)), expected, rtol=1e-9)


def test_each_member_of_a_batch_has_its_own_scales_and_columns(be):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4, 30, 3)) * rng.uniform(1, 99, (4, 1, 3))
    X[:, ::5, 0] = np.nan
    X[1, :, 1] = 7
    X[2, :, 2] = np.nan
    y = rng.normal(size=(4, 30))
    queries = np.array([[np.nan, 7, 3], [5, 7, np.nan]])

    fit = kx.Preprocessed(kx.Ridge(1)).fit(be.array(X), be.array(y), engine=be.engine)

    predictions = be.host(fit.predict(be.array(queries)))
    coef = be.host(fit.coef)
    for member, columns in enumerate([[0, 1, 2], [0, 2], [0, 1], [0, 1, 2]]):
        pipeline = make_pipeline(make_number_transformer(), Ridge(1))
        pipeline.fit(X[member][:, columns], y[member])
        assert_allclose(predictions[member, 0], pipeline.predict(queries[:, columns]))
        expected_coef = np.zeros(3)
        expected_coef[columns] = pipeline[1].coef_ / pipeline[0][1].scale_
        assert_allclose(coef[member, 0], expected_coef)


def test_classes_have_probabilities_and_labels():
    labels = np.where(np.median(Y) < Y, "dear", "cheap")
    fit = kx.Preprocessed(LogisticRegression()).fit(TABLE, labels)
    expected = predict_by_pipeline(LogisticRegression(), TABLE, labels, QUERIES)
    assert fit.predict(QUERIES)[0].tolist() == expected.tolist()

    probabilities = kx.Preprocessed(kx.KNN(5)).predict_proba(TABLE, labels, QUERIES)
    expected = predict_by_pipeline(KNeighborsRegressor(5), TABLE, labels == "dear", QUERIES)
    assert_allclose(probabilities[0, :, 1], expected)


def test_an_unseen_category_is_equally_far_from_all():
    table = pd.DataFrame({"town": ["Bath"] * 7 + ["Hull", "York", None]})
    y = np.arange(10.0) ** 2
    predictions = kx.Preprocessed(kx.KNN(1)).predict(table, y, {"town": ["Ely", "Hull", None]})
    assert_allclose(predictions[0], [y.mean(), y[7], y[9]])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.default_cases(1)
def test_row_order_changes_no_prediction_among_ties(seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.integers(0, 6, (200, 2)) / 10, columns=["a", "b"])
    table["label"] = rng.choice([f"label {index}" for index in range(130)], 200)
    table = table.mask(rng.random(table.shape) < 0.1)
    y = rng.normal(size=200)
    order = rng.permutation(200)
    model = kx.Preprocessed(kx.KNN([1, 4]))
    expected = model.predict(table, y, table)
    assert_allclose(model.predict(table.iloc[order], y[order], table), expected, atol=1e-14)


def test_equal_distances_stay_tied_in_any_units(be):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 9, (60, 2))
    y = rng.normal(size=60)
    variances = X.var(axis=0)
    expected = []
    for query in X[:20]:
        squares = ((X - query) ** 2 / variances).sum(axis=1)
        limit = np.sort(squares)[3]
        is_tied = squares == limit
        is_nearer = squares < limit
        expected.append((y[is_nearer].sum() + (4 - is_nearer.sum()) * y[is_tied].mean()) / 4)
    rows = be.array(X * [0.1, 7000] + [5, 1])
    fit = kx.Preprocessed(kx.KNN(4)).fit(rows, be.array(y), engine=be.engine)
    for each in (fit, pickle.loads(pickle.dumps(fit))):
        assert_allclose(to_host(each.predict(rows[:20, :]))[0], expected)


@pytest.mark.parametrize(
    "model",
    [kx.KNN(3, metric="mahalanobis"), kx.Polynomial(2), kx.Spline(4), kx.LocalLinear(1), TREE],
    ids=["mahalanobis", "polynomial", "spline", "local-linear", "estimator"],
)
@pytest.mark.default_cases(2)
def test_constant_and_empty_columns_and_identifiers_change_nothing(model):
    noise = np.where(np.arange(len(Y)) % 2, 0.1 + 0.2, 0.3)
    table = TABLE[["age"]].assign(
        one=1, noise=noise, nan=np.nan, none=None, text="a", flag=True, id=TABLE.index.astype(str)
    )
    queries = QUERIES[["age"]].assign(one=9, noise=5, nan=3, none="b", text="b", flag=False, id="1")
    fit = kx.Preprocessed(model).fit(table, Y)
    expected = kx.Preprocessed(model).predict(TABLE[["age"]], Y, QUERIES)
    assert_allclose(fit.predict(queries), expected)
    assert [column.ignored_reason for column in fit.preprocessing] == [
        None,
        *["constant"] * 2,
        *["no values"] * 2,
        *["constant"] * 2,
        "no frequent category",
    ]


@pytest.mark.parametrize("model", [kx.KNN(2), kx.Linear()], ids=["knn", "linear"])
def test_a_table_without_a_usable_column_predicts_the_mean(model):
    table = pd.DataFrame({"town": ["York"] * 3, "area": np.nan})
    assert_allclose(kx.Preprocessed(model).predict(table, [1.0, 2.0, 6.0], table[:1]), [[3]])


def test_rare_categories_share_an_indicator():
    names = [f"name {index // 2}" for index in range(6000)] + ["Jones", "Smith"] * 1000
    y = np.append(np.zeros(6000), [1.0, 3.0] * 1000)
    fit = kx.Preprocessed(kx.Linear()).fit({"name": names}, y)
    (summary,) = fit.preprocessing
    assert (summary.categories, summary.pooled_count) == (("Jones", "Smith"), 3000)
    assert fit.coef_names == ["name=Jones", "name=Smith", "name=(rare)"]
    assert_allclose(fit.predict({"name": ["Smith", "name 7"]}), [[3, 0]], atol=1e-9)


def test_many_frequent_categories_each_have_an_indicator():
    table = {"code": [str(index % 200) for index in range(600)]}
    y = np.arange(600.0) % 200
    assert_array_equal(kx.Preprocessed(kx.KNN(3)).predict(table, y, table)[0], y)


def test_the_summary_reports_fill_values_and_categories():
    area, town, _, has_garden = kx.Preprocessed(kx.KNN()).fit(TABLE, Y).preprocessing
    assert area[:4] == ("area", "number", 7, TABLE.area.median())
    assert town.categories == ("Bath", "Ely 0", "Hull", "Rye 0", "York", None)
    assert (town.kind, town.missing_count, has_garden.kind) == ("category", 5, "boolean")
    assert kx.KNN(1).fit([0, 1], [0, 1]).preprocessing is None


def test_scale_false_keeps_the_units():
    X = TABLE[["area", "age"]].assign(constant=5.0)
    queries = QUERIES[["area", "age"]].assign(constant=50.0)
    model = kx.KNN(3, weights="distance")
    expected = model.predict(X.fillna(X.median()), Y, queries.fillna(X.median()))
    assert_allclose(kx.Preprocessed(model, scale=False).predict(X, Y, queries), expected)


def test_sample_weights_reach_the_model():
    weights = np.random.default_rng(0).uniform(0.5, 2, len(Y))
    pipeline = make_pipeline(make_transformer(), Ridge(2))
    expected = pipeline.fit(TABLE, Y, ridge__sample_weight=weights).predict(QUERIES)
    predictions = kx.Preprocessed(kx.Ridge(2)).predict(TABLE, Y, QUERIES, sample_weight=weights)
    assert_allclose(predictions[0], expected)


def test_coefficients_are_in_the_units_of_the_columns():
    table = TABLE.assign(constant=1.0)[["constant", *TABLE.columns]]
    fit = kx.Tuned(kx.Preprocessed(kx.Ridge([1e9, 2])), cv=3).fit(table, Y)
    coef = dict(zip(fit.coef_names, fit.coef[0], strict=True))
    row = {"constant": 1, "area": 90, "town": "York", "age": 0.02, "has_garden": True}
    terms = 90 * coef["area"] + coef["town=York"] + 0.02 * coef["age"] + coef["has_garden"]
    expected = predict_by_pipeline(Ridge(2), TABLE, Y, pd.DataFrame([row]))
    assert coef["constant"] == 0
    assert_allclose(fit.intercept + terms, expected)
    with pytest.raises(AttributeError, match="has no coef"):
        _ = kx.Preprocessed(kx.KNN()).fit(TABLE, Y).coef


def test_polynomial_coefficients_equal_those_of_the_raw_columns():
    X = np.random.default_rng(0).normal([5, -40], [1, 9], (len(Y), 2))
    fit = kx.Preprocessed(kx.Polynomial(2)).fit(X, Y)
    expected = LinearRegression().fit(PolynomialFeatures(2, include_bias=False).fit_transform(X), Y)
    assert fit.coef_names == ["x0", "x1", "x0^2", "x0*x1", "x1^2"]
    assert_allclose(fit.coef[0], expected.coef_, rtol=1e-6)
    assert_allclose(fit.intercept[0], expected.intercept_, rtol=1e-6)


def test_a_saved_fit_predicts_the_same(tmp_path):
    table = TABLE.assign(day=pd.date_range("2024", periods=len(Y)))
    queries = QUERIES.assign(day=pd.Timestamp("2024-01-20"))
    model = kx.Preprocessed(kx.KNN([2, 5], feature_weights="learn"))
    fit = model.fit(table, Y)
    fit.save(tmp_path / "fit.npz")
    for loaded in (kx.load(tmp_path / "fit.npz"), pickle.loads(pickle.dumps(fit))):
        assert_array_equal(loaded.predict(queries), fit.predict(queries))
        assert loaded.preprocessing == fit.preprocessing
        assert loaded.feature_weights.index.tolist() == list(table.columns)
        assert loaded.model == model


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas], ids=["pandas", "polars"])
@pytest.mark.default_cases(1)
def test_a_transformer_gets_the_users_frame(convert, tmp_path):
    table = convert(TABLE)
    frame_types = set()

    def check_frame(frame):
        frame_types.add((type(frame), tuple(frame.columns), tuple(map(str, frame.dtypes))))
        return frame

    transformer = make_pipeline(FunctionTransformer(check_frame), make_transformer())
    fit = kx.Preprocessed(kx.KNN(3), transformer).fit(table, Y)

    expected = predict_by_pipeline(KNeighborsRegressor(3), TABLE, Y, QUERIES)
    reordered = QUERIES[QUERIES.columns[::-1]].assign(extra=0)
    assert_allclose(fit.predict(reordered)[0], expected)
    assert_allclose(fit.predict(pl.from_pandas(reordered))[0], expected)
    assert frame_types == {(type(table), tuple(table.columns), tuple(map(str, table.dtypes)))}
    assert not hasattr(transformer[1], "transformers_")
    with pytest.raises(TypeError, match="pickle"):
        fit.save(tmp_path / "fit.npz")


def test_a_fit_with_a_transformer_keeps_its_own_rows_and_pickles():
    table = TABLE.copy()
    fit = kx.Preprocessed(kx.Ridge(2), make_transformer()).fit(table, Y)
    table.loc[:, "area"] = 0.0
    loaded = pickle.loads(pickle.dumps(fit))
    assert_allclose(loaded.predict(QUERIES)[0], predict_by_pipeline(Ridge(2), TABLE, Y, QUERIES))
    assert_allclose(loaded.coef[0], Ridge(2).fit(make_transformer().fit_transform(TABLE), Y).coef_)
    assert loaded.coef_names[0] == "pipeline-1__area"


def test_a_transformer_may_take_documents_and_give_sparse_rows():
    rng = np.random.default_rng(0)
    texts = [" ".join(f"word{index}" for index in rng.integers(400, size=30)) for _ in Y]
    frame = pd.DataFrame({"text": texts})
    by_name = make_column_transformer((TfidfVectorizer(), "text"))
    pipeline = make_pipeline(TfidfVectorizer(), KNeighborsRegressor(3))
    expected = pipeline.fit(texts[8:], Y[8:]).predict(texts[:8])
    for X, transformer in [(texts, TfidfVectorizer()), (frame, by_name)]:
        predictions = kx.Preprocessed(kx.KNN(3), transformer).predict(X[8:], Y[8:], X[:8])
        assert_allclose(predictions[0], expected)


def test_a_transformer_may_take_sparse_rows():
    X = csr_array(np.random.default_rng(0).poisson(0.5, (len(Y), 9)).astype(float))
    transformer = TruncatedSVD(3, random_state=0)
    expected = predict_by_pipeline(Ridge(1), X, Y, X[:4], transformer)
    assert_allclose(kx.Preprocessed(kx.Ridge(1), transformer).predict(X, Y, X[:4])[0], expected)


@pytest.mark.parametrize(
    ("create", "error", "message"),
    [
        (lambda: kx.Preprocessed([kx.KNN()]), TypeError, "wrap each"),
        (lambda: kx.Preprocessed(kx.KNN), TypeError, "call it"),
        (lambda: kx.Preprocessed(kx.KNN(), StandardScaler), TypeError, "call it"),
        (lambda: kx.Preprocessed(kx.KNN(), Ridge()), TypeError, "fit and transform"),
        (lambda: kx.Preprocessed(kx.KNN(), StandardScaler(), scale=False), ValueError, "only one"),
        (lambda: kx.Preprocessed(kx.KNN(metric="precomputed")), ValueError, "precomputed"),
        (lambda: kx.Preprocessed(kx.KNN(90)).fit(TABLE, Y), ValueError, "k=90 exceeds"),
        (lambda: kx.Preprocessed(kx.KNN()).fit(TABLE[:0], []), ValueError, "no rows"),
        (lambda: kx.Preprocessed(kx.KNN()).fit(TABLE[[]], Y), ValueError, "no columns"),
        (
            lambda: kx.Preprocessed(kx.KNN(), StandardScaler()).fit(TABLE[["area"]], Y),
            ValueError,
            "transformer's output holds NaN at row 3",
        ),
    ],
)
def test_bad_arguments_are_refused(create, error, message):
    with pytest.raises(error, match=message):
        create()
