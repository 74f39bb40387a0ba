"""A tuned model chooses as a loop of refits does, and as scikit-learn's search does."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Lasso, Ridge
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    ShuffleSplit,
    StratifiedKFold,
    cross_val_predict,
)
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeRegressor

import knn_xp as kx
from tests.models.naive_knn import naive_knn
from tests.studies.helpers import assert_same

CURVE = kx.problems.cosine_cubic()
MIXTURE = kx.problems.mixture()
KS = [1, 2, 3, 5, 8]
ALPHAS = [0.01, 0.3, 3.0]
MODELS = [
    kx.KNN(KS),
    kx.KNN(KS[::-1], weights="distance"),
    kx.KNN(KS, weights="gaussian"),
    kx.KNN(KS, scale=True),
    kx.KNN(KS, ties="index"),
    kx.Polynomial([0, 1, 3]),
    kx.Ridge([1e-4, 0, 0.1, 3], degree=3),
    kx.Spline([2, 4, 6]),
    kx.Spline(penalty=[1e-5, 1e-3, 1]),
    kx.Partition([1, 3, 6]),
    kx.NadarayaWatson([0.03, 0.1, 1]),
    kx.LocalLinear([0.05, 0.2, 1]),
]


def sample_batch(problem, n, count):
    return map(np.stack, zip(*(problem.sample(n, replicate=r) for r in range(count)), strict=True))


def predict_by_refits(model, X, y, queries, loss="squared"):
    """Predict with the setting of minimum error over a refit without each row."""
    held_out = [
        model.predict(np.delete(X, i, 0), np.delete(y, i), X[[i]], loss=loss) for i in range(len(y))
    ]
    residuals = np.hstack(held_out) - y
    errors = {"squared": residuals**2, "absolute": abs(residuals), "zero_one": residuals != 0}[
        loss
    ].mean(axis=1)
    return model.predict(X, y, queries, loss=loss)[np.argmin(errors.round(12))]


def predict_by_cross_validate(tuned, X, y, queries, **options):
    result = kx.cross_validate(X, y, tuned.model, cv=tuned.cv, seed=tuned.seed, **options)
    choice = result.best if tuned.rule == "best" else result.best_1se
    return tuned.model.predict(X, y, queries, **options)[choice.row]


@pytest.mark.default_cases(3)
@pytest.mark.parametrize("loss", ["squared", "absolute", "zero_one"])
@pytest.mark.parametrize("model", [kx.KNN(KS), kx.Ridge(ALPHAS, degree=2)], ids=["knn", "ridge"])
def test_a_study_equals_a_loop(be, model, loss):
    problem = MIXTURE if loss == "zero_one" else CURVE
    points = problem.sample(7, seed=9)[0]
    study = kx.simulate(
        problem, kx.Tuned(model), 14, 5, at=points, loss=loss, keep_predictions=True, **be.study
    )
    expected = [
        predict_by_refits(model, X, y, points, loss)
        for X, y in zip(*sample_batch(problem, 14, 5), strict=True)
    ]
    assert_allclose(study.predictions[:, 0], expected, atol=1e-9)


@pytest.mark.default_cases(5)
@pytest.mark.parametrize(("cv", "rule"), [("loo", "best"), ("loo", "1se"), (4, "1se")])
@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.label)
def test_a_batch_chooses_as_cross_validate_does(model, cv, rule):
    (X, y), queries = sample_batch(CURVE, 22, 4), np.linspace(0, 1, 5)
    tuned = kx.Tuned(model, cv, rule, seed=3)
    for rows in (X, X.round(1), X[0]):  # distinct rows, ties, and one design for all
        pairs = zip(np.broadcast_to(rows, X.shape), y, strict=True)
        expected = [predict_by_cross_validate(tuned, *pair, queries) for pair in pairs]
        actual = tuned.predict(rows[None] if rows.ndim == 2 else rows, y, queries)
        assert_allclose(actual[:, 0], expected, atol=1e-7)


@pytest.mark.default_cases(4)
@pytest.mark.parametrize("cv", ["loo", 3, StratifiedKFold(3)], ids=str)
@pytest.mark.parametrize(
    "model",
    [
        kx.KNN(KS),
        kx.KNN(KS, class_weight="balanced"),
        kx.KNN(KS, vote_ties="nearest"),
        kx.Ridge(ALPHAS),
    ],
    ids=lambda model: model.label,
)
def test_classes(model, cv):
    X, y = sample_batch(MIXTURE, 30, 3)
    labels = np.array(["a", "b", "c"])[np.where(X[..., 0] > 1, 2, y)]
    costs = [[0, 1, 1], [4, 0, 1], [1, 2, 0]]
    for tuned, loss in ((kx.Tuned(model, cv), None), (kx.Tuned(model, cv, "1se"), costs)):
        for rows in (X, X.round()):
            pairs = zip(rows, labels, strict=True)
            expected = [predict_by_cross_validate(tuned, *pair, X[0], loss=loss) for pair in pairs]
            assert_array_equal(tuned.predict(rows, labels, X[0], loss=loss)[:, 0], expected)


@pytest.mark.default_cases(2)
@pytest.mark.parametrize(
    ("model", "estimator", "values"),
    [
        (kx.KNN(KS), KNeighborsRegressor(), {"n_neighbors": KS}),
        (kx.Ridge(ALPHAS), Ridge(), {"alpha": ALPHAS}),
        (None, DecisionTreeRegressor(random_state=0), {"max_depth": [1, 2, None]}),
    ],
    ids=["knn", "ridge", "tree"],
)
def test_tuning_equals_grid_search(be, model, estimator, values):
    (X, y), cv = (
        sample_batch(kx.problems.friedman1(5), 32, 3),
        KFold(4, shuffle=True, random_state=1),
    )
    fit = kx.Tuned(model or kx.Grid(estimator, **values), cv).fit(
        be.array(X), be.array(y), engine=be.engine
    )
    actual, chosen, errors = be.host(fit.predict(be.array(X[0]))), fit.chosen, fit.cv_error
    for i in range(3):
        search = GridSearchCV(estimator, values, cv=cv, scoring="neg_mean_squared_error")
        assert_allclose(actual[i, 0], search.fit(X[i], y[i]).predict(X[0]))
        assert [str(chosen[i])] == list(map(str, search.best_params_.values()))
        assert_allclose(errors[i], -search.best_score_)


def test_the_simplest_of_a_grid_and_rows_held_out_twice():
    X, y = kx.problems.friedman1(5).sample(40)
    for model in (kx.Grid(Lasso(), alpha=[0.001, 0.2, 0.01, 0.03, 9]), kx.KNN(range(1, 15))):
        tuned = kx.Tuned(model, ShuffleSplit(6, test_size=0.4, random_state=0), "1se")
        assert_allclose(tuned.predict(X, y, X)[0], predict_by_cross_validate(tuned, X, y, X))
        assert tuned.fit(X, y).chosen != kx.Tuned(model, tuned.cv).fit(X, y).chosen


def test_nested_cross_validation_equals_scikit_learns():
    X, y = MIXTURE.sample(36)
    search = GridSearchCV(KNeighborsClassifier(), {"n_neighbors": [1, 3, 7]}, cv=KFold(3))
    expected = np.mean(cross_val_predict(search, X, y, cv=KFold(4)) != y)
    grid = kx.Grid(KNeighborsClassifier(), n_neighbors=[1, 3, 7])
    models = [kx.Tuned(model, KFold(3)) for model in (kx.KNN([1, 3, 7]), grid)]
    actual = kx.cross_validate(X, y, models, cv=KFold(4), loss="zero_one")
    assert_allclose(actual.table().error, expected)


def test_nested_leave_one_out_and_resampling():
    (X, y), model = CURVE.sample(12), kx.KNN([1, 2, 3])
    held_out = [
        predict_by_refits(model, np.delete(X, i, 0), np.delete(y, i), X[[i]])[0] for i in range(12)
    ]
    assert_allclose(
        kx.cross_validate(X, y, kx.Tuned(model), cv="loo").best.error, np.mean((held_out - y) ** 2)
    )
    grid = kx.Grid(KNeighborsRegressor(), n_neighbors=[1, 2, 3])
    table = kx.resample(*CURVE.sample(24), [kx.Tuned(model, 3), kx.Tuned(grid, 3)], 4).table()
    assert_allclose(table.error[0], table.error[1])
    with pytest.raises(ValueError, match="Tuned holds out rows"):
        kx.resample(X, y, kx.Tuned(model), scheme="bootstrap")


@pytest.mark.parametrize(("cv", "rule"), [("loo", "best"), (3, "1se"), (GroupKFold(3), "best")])
def test_groups_are_held_out_whole_while_tuning(cv, rule):
    X, y = (np.repeat(x, 3, axis=0) for x in CURVE.sample(20))
    groups = np.repeat(np.arange(20), 3)
    model = kx.KNN([1, 6, 9, 15])
    test = CURVE.sample(9, seed=1)
    inner = kx.cross_validate(X, y, model, cv=cv, groups=groups)
    choice = inner.best if rule == "best" else inner.best_1se
    table = kx.cross_validate(
        X, y, [model, kx.Tuned(model, cv, rule)], test=test, groups=groups
    ).table()
    assert choice.value > 1
    assert_allclose(table.error[4], table.error[choice.row])


@pytest.mark.exhaustive
def test_frames_weights_targets_and_pickles():
    X, y = kx.problems.friedman1(5).sample(30)
    frame = pd.DataFrame(X, columns=list("abcde"))
    weights = X[:, 0] + 0.1
    tuned = kx.Tuned(kx.KNN(KS))
    fit = pickle.loads(pickle.dumps(tuned.fit(frame, y, sample_weight=weights)))
    expected = predict_by_cross_validate(tuned, X, y, X, sample_weight=weights)
    assert_allclose(fit.predict(frame[list("edcba")])[0], expected)
    assert fit.predict(np.stack([X, X])).shape == (2, 1, 30)
    two_targets = np.column_stack([y, 9 * X[:, 4]])
    assert_allclose(
        tuned.predict(X, two_targets, X)[0], predict_by_cross_validate(tuned, X, two_targets, X)
    )
    frame["a"] = np.where(frame.a > 0.5, "high", "low")
    steps = make_column_transformer((OneHotEncoder(), ["a"]), remainder="passthrough"), Ridge()
    pipeline, values = make_pipeline(*steps), {"ridge__alpha": ALPHAS}
    search = GridSearchCV(pipeline, values, cv=KFold(2), scoring="neg_mean_squared_error")
    models = [kx.Tuned(kx.Grid(pipeline, **values), KFold(2)), search]
    assert_allclose(*kx.cross_validate(frame, y, models, cv=3).table().error)


def test_an_exact_fit_takes_the_first_setting_whatever_the_rounding():
    x = np.random.default_rng(0).random((20, 12, 1))
    assert set(kx.Tuned(kx.Polynomial(range(5))).fit(x, 3 * x[..., 0] + 1).chosen) == {1}


@pytest.mark.default_cases(1)
def test_one_seed_gives_one_study(be):
    models = {
        "knn": kx.Tuned(kx.KNN(range(1, 12))),
        "folds": kx.Tuned(kx.KNN(range(1, 12)), KFold(3, shuffle=True), "1se"),
        "ridge": kx.Tuned(kx.Ridge(ALPHAS, degree=4), 3),
    }
    expected = kx.simulate(CURVE, models, 20, 40, engine="portable", threads=1)
    assert_same(kx.simulate(CURVE, models, 20, 40, memory_mb=1, **be.study), expected)


@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_each_refit_standardises_by_its_own_rows(be, weights):
    X, y = sample_batch(kx.problems.friedman1(5), 12, 3)
    X, model = X * [1, 10, 100, 1, 1], kx.KNN([1, 2, 4], scale=True, weights=weights)
    for outlier in (X[0, 0, 0], 1e6):
        X[0, 0, 0] = outlier
        errors = kx.Tuned(model).fit(be.array(X), be.array(y), engine=be.engine).cv_error
        refits = [
            model.predict(np.delete(X, i, 1), np.delete(y, i, 1), X[:, [i]]) for i in range(12)
        ]
        assert_allclose(errors, np.mean((np.dstack(refits) - y[:, None]) ** 2, axis=2).min(axis=1))


def test_a_checkpoint_identifies_the_tuning_options(tmp_path):
    def run_study(replicates, **options):
        return kx.simulate(
            CURVE, kx.Tuned(kx.KNN(KS), **options), 20, replicates, checkpoint=tmp_path / "c"
        )

    run_study(5)
    assert_same(run_study(9), kx.simulate(CURVE, kx.Tuned(kx.KNN(KS)), 20, 9))
    with pytest.raises(ValueError, match="another study"):
        run_study(12, cv=5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rule": "worst"}, "rule='worst'"),
        ({"cv": 1}, "at least 2"),
        ({"cv": "kfold"}, "must be 'loo'"),
        ({"cv": object()}, "must be 'loo'"),
        ({"cv": 11}, "cv=11 on 10 rows"),
        ({"cv": 2}, "k=8 exceeds the 5"),
        ({"cv": KFold(2)}, "k=8 exceeds the 5"),
        ({"cv": []}, "no splits"),
        ({"cv": [(range(9), [8, 9])]}, "overlap"),
        ({"model": kx.KNN([1, 10])}, "k=10 exceeds the 9 other"),
        ({"model": [kx.KNN(), 3]}, "neither a model"),
        ({"model": []}, "empty"),
        ({"model": [kx.KNN(), kx.KNN(metric="precomputed")]}, "tune them separately"),
        ({"model": [kx.Linear(), kx.KNN([1, 10])]}, "k=10 exceeds the 9 other"),
        ({"score": "acuracy"}, "score is 'acuracy'.*'accuracy'"),
        ({"score": ["r2"]}, "score is"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kx.Tuned(**{"model": kx.KNN(KS)} | options).fit(*CURVE.sample(10))


@pytest.mark.parametrize("loss", ["squared", "absolute"])
def test_a_batch_with_many_duplicates_is_tuned_as_by_refits(be, loss):
    rng, ks = np.random.default_rng(1), [6, 1, 25]
    X, y = rng.integers(3, size=(3, 40, 1)) / 10, rng.normal(size=(3, 40))
    fit = kx.Tuned(kx.KNN(ks)).fit(be.array(X), be.array(y), loss=loss, engine=be.engine)
    options = {"statistic": "mean" if loss == "squared" else "median", "ties": "share"}
    for rows, targets, actual in zip(X, y, fit.cv_error, strict=True):
        held_out = [
            naive_knn(
                np.delete(rows, i, axis=0), np.delete(targets, i), rows[i, None], ks, **options
            )
            for i in range(40)
        ]
        errors = np.abs(np.hstack(held_out) - targets) ** (2 if loss == "squared" else 1)
        assert actual == pytest.approx(errors.mean(axis=1).min())


@pytest.mark.parametrize(
    "model", [kx.KNN(KS), kx.Spline([2, 4]), kx.Grid(Ridge(), alpha=ALPHAS)], ids=lambda x: x.label
)
def test_the_tags_are_those_of_the_inner_model(model):
    tuned = kx.Tuned(model)
    assert tuned.tags == replace(
        model.tags, inner_validator=tuned, has_leave_one_out_shortcut=False
    )
    for flag in ("takes_weights", "takes_sparse", "takes_nan", "ignores_origin"):
        assert getattr(tuned, flag) == getattr(model.tags, flag)
