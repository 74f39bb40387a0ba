"""An external estimator gets the user's own tables, with configuration and metadata."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    LeaveOneOut,
    cross_val_score,
)
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

import knn_xp as kx
from knn_xp import estimators
from knn_xp.models.input_tables import take_table_rows

N, RNG = 24, np.random.default_rng(0)
LEVEL, WORD = np.arange(N) % 3, np.arange(N) // 2 % 2
X = RNG.random((N, 2))
Y = pd.Series(X[:, 0] + 5 * (LEVEL == 1) + WORD + RNG.normal(0, 0.1, N), np.arange(N)[::-1])
GROUPS, WEIGHTS = pd.Series([f"s{i // 3}" for i in range(N)], Y.index), RNG.random(N) + 0.1
X_WITH_NAN = np.where(np.arange(N)[:, None] % 7 == 3, np.nan, X)
TEXT = [("red fox", "a blue hen")[word] for word in WORD]
FRAME = pd.DataFrame({"x": X_WITH_NAN[:, 0], "level": pd.Categorical(LEVEL), "text": TEXT}, Y.index)
MSE = {"scoring": "neg_mean_squared_error", "error_score": "raise"}


def make_column_pipeline(*steps):
    return make_pipeline(make_column_transformer(*steps, sparse_threshold=0), LinearRegression())


def make_exact_ridge():
    return Ridge(0.01, tol=1e-12)


BY_TYPE = (OneHotEncoder(), make_column_selector(dtype_include="category"))
BY_NAME = make_column_pipeline(
    (SimpleImputer(), ["x"]), (OneHotEncoder(), ["level"]), (CountVectorizer(), "text")
)
KINDS = {
    "categories": lambda: (FRAME[["level"]].assign(x=X[:, 0]), make_column_pipeline(BY_TYPE)),
    "frame": lambda: (FRAME, BY_NAME),
    "polars": lambda: (
        pytest.importorskip("polars").DataFrame(
            {"x": X_WITH_NAN[:, 0], "level": LEVEL, "text": TEXT}
        ),
        BY_NAME,
    ),
    "documents": lambda: (TEXT, make_pipeline(CountVectorizer(), make_exact_ridge())),
    "series": lambda: (FRAME.text, make_pipeline(CountVectorizer(), make_exact_ridge())),
    "records": lambda: (
        [{"x": x, "text": text} for x, text in zip(X[:, 0], TEXT, strict=True)],
        make_pipeline(DictVectorizer(), make_exact_ridge()),
    ),
    "nan": lambda: (X_WITH_NAN, make_pipeline(SimpleImputer(), LinearRegression())),
    "sparse": lambda: (sparse.csr_array(X * (X > 0.4)), make_exact_ridge()),
    "images": lambda: (
        X.reshape(N, 1, 2),
        make_pipeline(FunctionTransformer(lambda images: images[:, 0]), LinearRegression()),
    ),
}


class SpyRegressor(RegressorMixin, BaseEstimator):
    """Passes the arguments of `fit` to `check`, and predicts 0."""

    def __init__(self, check):
        self.check = check

    def fit(self, X, y):
        self.check(X, y)
        return self

    def predict(self, X):
        return np.zeros(X.shape[0])


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", KINDS)
def test_cross_validation_equals_scikit_learns(kind):
    rows, model = KINDS[kind]()
    for cv, reference in [(KFold(4, shuffle=True, random_state=0),) * 2, ("loo", LeaveOneOut())]:
        expected = -cross_val_score(model, rows, Y, cv=reference, **MSE).mean()
        assert kx.cross_validate(rows, Y, model, cv=cv).best.error == pytest.approx(expected)
    train, test = (
        (take_table_rows(rows, indices), Y.iloc[indices])
        for indices in np.split(np.arange(N), [16])
    )
    fitted = clone(model).fit(*train)
    expected = [np.mean((fitted.predict(x) - y) ** 2) for x, y in (test, train)]
    table = kx.cross_validate(*train, model, test=test, memory_mb=0.001).table()
    assert_allclose(table[["error", "train_error"]], [expected])


@pytest.mark.exhaustive
@pytest.mark.parametrize("scheme", ["halves", "bootstrap"])
@pytest.mark.parametrize("kind", KINDS)
def test_resampling_equals_fits_to_the_same_rows(kind, scheme):
    rows, model = KINDS[kind]()
    if kind in ("categories", "frame", "polars"):  # a half may lack a level
        name = "columntransformer__onehotencoder__handle_unknown"
        model = clone(model).set_params(**{name: "ignore"})
    lookup_pipeline = make_pipeline(
        FunctionTransformer(lambda indices: take_table_rows(rows, indices[:, 0])), model
    )
    numbers, test_rows = np.arange(N), np.array([5, 1, 9])
    options = {"scheme": scheme, "replicates": 3, "threads": 2}
    tests = [
        (None, None),
        ((take_table_rows(rows, test_rows), Y.iloc[test_rows]), (test_rows, Y.iloc[test_rows])),
    ]
    for test, by_number in tests:
        actual = kx.resample(rows, Y, model, test=test, **options).table()
        expected = kx.resample(numbers, Y, lookup_pipeline, test=by_number, **options).table()
        assert_allclose(actual.iloc[:, 3:], expected.iloc[:, 3:], atol=1e-10)


def test_an_arrow_table():
    rows = pa.table({"x": X_WITH_NAN[:, 0], "level": LEVEL})
    model = make_column_pipeline((SimpleImputer(), ["x"]), (OneHotEncoder(), ["level"]))
    expected = -cross_val_score(model, rows, Y, cv=KFold(3), **MSE).mean()
    assert kx.cross_validate(rows, Y, model, cv=KFold(3)).best.error == pytest.approx(expected)


def test_points_that_are_not_numbers_are_known_by_their_rows():
    expected = kx.resample(np.arange(N), Y, kx.KNN(1), 2).points
    assert_array_equal(kx.resample(TEXT, Y, KINDS["documents"]()[1], 2).points, expected)


def test_our_models_refuse_categories_beside_an_estimator_that_gets_them():
    rows, model = KINDS["categories"]()
    for study, options in [(kx.cross_validate, {"cv": 3}), (kx.resample, {"replicates": 3})]:
        with pytest.raises(ValueError, match="X holds categories in column 'level'"):
            study(rows, Y, [kx.Linear(), model], **options)
    with pytest.raises(ValueError, match="X holds the text 'red fox'"):
        kx.cross_validate(FRAME, Y, [kx.Linear(), BY_NAME])


def test_classes_with_missing_values():
    labels = pd.Series(np.where(Y > 3, "high", "low"), Y.index, "category")
    model, rows = HistGradientBoostingClassifier(max_iter=3, min_samples_leaf=2), FRAME.iloc[:, :2]
    expected = 1 - cross_val_score(model, rows, labels, cv=KFold(3)).mean()
    assert kx.cross_validate(rows, labels, model, cv=KFold(3)).best.error == pytest.approx(expected)


@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_types_are_kept(be, dtype):
    def check(rows, y):
        assert (type(rows), rows.dtype, y.dtype, rows.shape[1:]) == (np.ndarray, dtype, dtype, (1,))

    values, models = be.array(np.arange(N), dtype), [kx.KNN(1), SpyRegressor(check)]
    kx.cross_validate(values, values, models, cv=2, engine=be.engine)
    kx.resample(values, values, models, 2, engine=be.engine)


def test_frames_keep_their_labels_and_are_copied():
    def check(rows, y):
        pd.testing.assert_frame_equal(rows, FRAME.loc[y.index])
        pd.testing.assert_series_equal(y, Y[y.index])
        rows.iloc[:, 0], y.iloc[:] = -1.0, -1.0

    kx.cross_validate(FRAME.copy(), Y.copy(), SpyRegressor(check), cv=2)
    kx.resample(FRAME.copy(), Y.copy(), SpyRegressor(check), 2, scheme="bootstrap")


def test_a_test_set_takes_the_names_and_order_of_the_training_columns():
    frame = pd.DataFrame(X, Y.index, ["a", "b"])
    for rows, queries in [(frame, X), (X, frame), (frame, frame[["b", "a"]])]:
        table = kx.cross_validate(rows, Y, LinearRegression(), test=(queries, Y)).table()
        assert_allclose(table.error, table.train_error)


def test_a_test_set_of_another_width_is_refused():
    with pytest.raises(ValueError, match=r"X_test has shape \(24, 1\) but X has \(24, 2\)"):
        kx.cross_validate(X_WITH_NAN, Y, LinearRegression(), test=(X[:, 0], Y))


def test_sparse_precomputed_distances():
    distances = abs(X[:, :1] - X[:, 0]) + 1
    model = SpyRegressor(
        lambda rows, y: assert_array_equal(rows.toarray().diagonal(), [1] * len(y))
    )
    tags = model.__sklearn_tags__()
    tags.input_tags.pairwise = True
    pairwise = type("Pairwise", (SpyRegressor,), {"__sklearn_tags__": lambda self: tags})(
        model.check
    )
    kx.cross_validate(sparse.coo_array(distances), Y, pairwise, cv=3)
    kx.resample(sparse.coo_array(distances), Y, pairwise, 2)
    with pytest.raises(ValueError, match=r"square X.*\(24, 2\)"):
        kx.cross_validate(X_WITH_NAN, Y, pairwise)


def test_a_splitter_gets_what_was_given():
    class Splitter:
        def split(self, *arguments):
            assert all(a is b for a, b in zip(arguments, (frame, Y, GROUPS), strict=True))
            return GroupKFold(2).split(*arguments)

    frame = pd.DataFrame(X, Y.index)
    kx.cross_validate(frame, Y, kx.KNN(1), cv=Splitter(), groups=GROUPS)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (np.ma.masked_greater(X, 0.9), "masked values"),
        (TEXT[1:], r"y has shape \(24,\) but X has 23 rows"),
        (np.ma.masked_greater(X[:, 0], 0.8), "masked values"),
        ([], "X has no rows"),
        ("text", "a table or a sequence of rows, not str"),
    ],
)
def test_bad_rows_are_still_refused(rows, message):
    with pytest.raises((ValueError, TypeError), match=message):
        kx.cross_validate(rows, Y, LinearRegression())


@pytest.mark.exhaustive
@pytest.mark.parametrize("where", ["threads", "thread pool", "processes"])
def test_settings_reach_every_thread_and_worker(where):
    by_name = make_column_transformer(("passthrough", ["x0"]))
    model = make_pipeline(StandardScaler(), by_name, LinearRegression())
    expected = kx.resample(X[:, 0], Y, kx.Linear(), 40)
    pool = ThreadPoolExecutor(2)
    if where == "processes":
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    options = {"threads": 2} if where == "threads" else {"executor": pool}
    with pool, sklearn.config_context(transform_output="pandas"):
        actual = kx.resample(X, Y, model, 40, **options)
        kx.simulate(kx.problems.cosine_cubic(), model, 10, 16, at=3, **options)
    with ThreadPoolExecutor(1) as other:
        assert other.submit(sklearn.get_config).result()["transform_output"] == "default"
    assert_allclose(actual.table().error, expected.table().error)


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("is_native", [False, True])
def test_groups_reach_an_inner_search(is_native, inside, routing):
    search = GridSearchCV(KNeighborsRegressor(), {"n_neighbors": [1, 3, 6]}, cv=GroupKFold(2))
    with sklearn.config_context(enable_metadata_routing=True):
        if is_native:
            search = estimators.KNeighborsRegressorCV([1, 3, 6], cv=GroupKFold(2))
            search.set_fit_request(groups=True)
        model, cv = make_pipeline(StandardScaler(), search) if inside else search, GroupKFold(4)
        expected = -cross_val_score(model, X, Y, cv=cv, params={"groups": GROUPS}, **MSE).mean()
    ungrouped = GridSearchCV(Ridge(), {}, cv=2)  # it would warn if it were given groups
    with sklearn.config_context(enable_metadata_routing=routing):
        result = kx.cross_validate(X, Y, [model, ungrouped], cv=cv, groups=GROUPS)
        test_result = kx.cross_validate(X, Y, model, test=(X, Y), groups=GROUPS)
    assert result.table().error[0] == pytest.approx(expected)
    assert "test rows have no groups" in repr(test_result)


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("routing", [False, True])
def test_weights_reach_every_fit(be, routing):
    with sklearn.config_context(enable_metadata_routing=True):
        reference = [LinearRegression(), estimators.KNeighborsRegressor(3)]
        reference = [estimator.set_fit_request(sample_weight=True) for estimator in reference]
        reference.append(make_pipeline(FunctionTransformer(), clone(reference[0])))
    study = (be.array(X), be.array(Y), [kx.Linear(), kx.KNN(3), kx.Linear(), *reference])
    options = {"sample_weight": WEIGHTS, "engine": be.engine}
    with sklearn.config_context(enable_metadata_routing=routing):
        results = [kx.cross_validate(*study, cv=cv, **options) for cv in (KFold(3), "loo")]
        results.append(kx.resample(*study, 4, threads=2, **options))
    for result in results:
        assert_allclose(*result.table().iloc[:, 3:].to_numpy().reshape(2, -1), atol=1e-12)
    params = {"sample_weight": WEIGHTS}
    expected = -cross_val_score(LinearRegression(), X, Y, cv=KFold(3), params=params, **MSE).mean()
    assert results[0].table().error[0] == pytest.approx(expected)


def test_weights_are_never_dropped():
    with pytest.raises(ValueError, match=r"KNeighborsRegressor\(\) takes no sample_weight"):
        kx.cross_validate(X, Y, KNeighborsRegressor(), sample_weight=WEIGHTS)
    with sklearn.config_context(enable_metadata_routing=True):
        model = Ridge().set_fit_request(sample_weight=False)
        with pytest.raises(ValueError, match="set_fit_request"):
            kx.cross_validate(X, Y, model, sample_weight=WEIGHTS)


@pytest.mark.default_cases(6)
@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_detects_other_rows(kind, tmp_path):
    rows = KINDS[kind]()[0]
    model = type(
        "ZeroRegressor", (), {"fit": lambda *_: None, "predict": lambda _, X: [0] * np.shape(X)[0]}
    )()
    all_rows = np.arange(N)

    def run_study(rows, replicates, queries=rows):
        return kx.resample(rows, Y, model, replicates, test=(queries, Y), checkpoint=tmp_path / "a")

    run_study(rows, 2)
    other = take_table_rows(rows, np.r_[2, all_rows[1:]])
    for changed in [(other, 3), (rows, 3, other)]:
        with pytest.raises(ValueError, match="belongs to another study"):
            run_study(*changed)
    assert run_study(take_table_rows(rows, all_rows), 3).replicates == 3


def test_a_checkpoint_detects_other_types_names_and_weights(tmp_path):
    rows, model = KINDS["categories"]()[0], SpyRegressor(print)
    kx.resample(rows, Y, model, 2, checkpoint=tmp_path / "a")
    ordered = rows.assign(level=rows.level.cat.as_ordered())
    for changed in (rows.astype(float), rows.rename(columns=str.upper), ordered):
        with pytest.raises(ValueError, match="the rows as given differ"):
            kx.resample(changed, Y, model, 3, checkpoint=tmp_path / "a")
    kx.resample(X, Y, kx.Linear(), 2, sample_weight=WEIGHTS, checkpoint=tmp_path / "b")
    for weights in (None, WEIGHTS**2):
        with pytest.raises(ValueError, match="digest of the data"):
            kx.resample(X, Y, kx.Linear(), 3, sample_weight=weights, checkpoint=tmp_path / "b")
