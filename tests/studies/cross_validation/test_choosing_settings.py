"""Choosing a setting: class weights, the corrected error, and the values of a `Grid`."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsRegressor, RadiusNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import knn_xp as kx
from knn_xp.estimators import KNeighborsClassifierCV

X, Y = kx.problems.friedman1(5).sample(60)
NOISE = np.random.default_rng(0).normal(size=60)
KS = range(1, 41)


def sample_rare_class(seed):
    rng = np.random.default_rng(seed)
    y = (np.arange(300) < 15).astype(int)
    return rng.normal(size=(300, 2)) + 1.5 * y[:, None], y


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("rule", ["best", "1se"])
@pytest.mark.parametrize("cv", [None, 4])
@pytest.mark.parametrize("class_weight", ["balanced", {1: 19}], ids=str)
def test_tuning_honours_class_weight(be, class_weight, cv, rule):
    rows, y = map(np.stack, zip(sample_rare_class(0), sample_rare_class(1), strict=True))
    estimator = KNeighborsClassifierCV(KS, class_weight=class_weight, cv=cv, rule=rule)
    expected = [estimator.fit(*pair).n_neighbors_ for pair in zip(rows, y, strict=True)]
    assert min(expected) > 3
    model = kx.KNN(KS, class_weight=class_weight)
    options = {"loss": "zero_one", "engine": be.engine}
    fit = kx.Tuned(model, cv, rule).fit(be.array(rows), be.array(y), **options)
    assert_array_equal(fit.chosen, expected)
    result = kx.cross_validate(be.array(rows[0]), be.array(y[0]), model, cv=cv, **options)
    assert (result.best if rule == "best" else result.best_1se).value == expected[0]


@pytest.mark.parametrize("options", [{}, {"test": sample_rare_class(1)}], ids=["folds", "test"])
def test_the_weighted_error_of_an_estimator_is_the_balanced_error(options):
    pipeline = make_pipeline(StandardScaler(), DecisionTreeClassifier(class_weight="balanced"))
    grid = kx.Grid(pipeline, decisiontreeclassifier__max_depth=[1, 2, 20])
    scores = ["accuracy", "balanced_accuracy"]
    result = kx.cross_validate(*sample_rare_class(0), grid, scores=scores, **options)
    table = result.table()
    assert_allclose(table.weighted_error, 1 - table.balanced_accuracy)
    assert_allclose(table.error, 1 - table.accuracy)
    assert result.best.row == table.weighted_error.argmin() != table.error.argmin()
    assert "by which the best setting is chosen" in repr(result)
    assert "Class-weighted error" in [x.get_text() for x in result.plot().get_legend().get_texts()]


def test_a_cost_matrix_or_a_grid_of_weights_is_not_reweighted():
    rows, y = sample_rare_class(0)
    weighted_knn = kx.KNN([1, 9], class_weight="balanced")
    grid = kx.Grid(LogisticRegression(), class_weight=[None, "balanced"])
    for model, loss in [(weighted_knn, [[0, 1], [1, 0]]), (grid, "zero_one")]:
        result = kx.cross_validate(rows, y, model, loss=loss)
        assert result.best.error == result.table().error.min()


def test_the_corrected_error_matches_a_bootstrap_of_the_losses():
    """On a test set the losses are independent, as the bootstrap takes them to be."""
    test = kx.problems.friedman1(5).sample(400, seed=1)
    result = kx.cross_validate(X, Y, kx.KNN(range(2, 8)), test=test, keep_predictions=True)
    losses = (result.predictions - test[1]) ** 2
    out_of_bag_errors = []
    for counts in np.random.default_rng(0).multinomial(400, np.full(400, 1 / 400), 4000):
        selected = np.argmin(losses @ counts)
        out_of_bag_errors.append(losses[selected, counts == 0].mean())
    optimism = np.mean(out_of_bag_errors) - result.best.error
    assert optimism > 0.05
    assert result.best.corrected_error - result.best.error == pytest.approx(optimism, rel=0.35)


@pytest.mark.parametrize("score", ["recall", "precision", "jaccard"])
def test_the_corrected_error_of_a_choice_by_score_matches_a_bootstrap(score, tmp_path):
    """The labels are coin flips. "jaccard" has no closed form, so blocks give its covariances."""
    rng = np.random.default_rng(1)
    rows, labels = rng.normal(size=(700, 2)), rng.random(700) < 0.5
    y = labels[300:]
    result = kx.cross_validate(
        rows[:300],
        labels[:300],
        kx.KNN([1, 3, 7, 15, 31]),
        test=(rows[300:], y),
        scores=score,
        keep_predictions=True,
    )
    predictions = result.predictions
    denominators = {"recall": y, "precision": predictions, "jaccard": predictions | y}[score]
    out_of_bag_errors = []
    for counts in rng.multinomial(400, np.full(400, 1 / 400), 4000):
        selected = np.argmax(((predictions & y) @ counts) / (denominators @ counts))
        out_of_bag_errors.append(np.mean((predictions[selected] != y)[counts == 0]))
    result.save(tmp_path / "result")
    best = kx.load(tmp_path / "result").choose_by(score).best
    assert best.corrected_error == pytest.approx(np.mean(out_of_bag_errors), abs=0.004)


def test_a_score_that_negates_the_error_gets_the_same_correction():
    score = "neg_mean_squared_error"
    result = kx.cross_validate(X, NOISE, kx.KNN(range(1, 13)), scores=score)
    expected, actual = result.best, result.choose_by(score).best
    assert expected.corrected_error > expected.error + 0.01
    assert actual.corrected_error == pytest.approx(expected.corrected_error)
    assert actual.corrected_error_se == pytest.approx(expected.corrected_error_se)


def test_a_decisive_score_needs_no_correction_where_the_errors_are_close():
    rng = np.random.default_rng(0)
    rows, y = rng.normal(size=(400, 2)), np.arange(400) % 2 == 0
    models = [kx.KNN([1, 3, 5, 9]), DummyClassifier(strategy="constant", constant=True)]
    result = kx.cross_validate(rows, y, models, cv=2, scores="recall")
    assert result.best.corrected_error > result.best.error + 0.005
    best = result.choose_by("recall").best
    assert best.corrected_error == best.error == 0.5


def test_the_corrected_error_is_printed_saved_and_pickled(tmp_path):
    result = kx.cross_validate(X, NOISE, [kx.KNN(KS), kx.KNN(KS), kx.Linear()])
    best = result.best
    assert best.corrected_error > best.error
    result.save(tmp_path / "result")
    for restored in (kx.load(tmp_path / "result").best, pickle.loads(pickle.dumps(best))):
        assert restored == best
        assert restored.corrected_error == best.corrected_error
        assert restored.corrected_error_se == best.corrected_error_se
    for text in (repr(result), result._repr_html_()):
        assert f"corrected_error {best.corrected_error:.2f} ±" in text


@pytest.mark.parametrize("models", [kx.Linear(), [kx.Linear(), kx.Linear(), kx.Polynomial(0)]])
def test_a_setting_without_a_rival_needs_no_correction(models):
    best = kx.cross_validate(X, X[:, 0] + NOISE / 100, models).best
    assert_allclose([best.corrected_error, best.corrected_error_se], [best.error, best.error_se])


@pytest.mark.default_cases(1)
@pytest.mark.parametrize(
    ("estimator", "values", "expected"),
    [
        (KNeighborsRegressor(weights="distance"), {"n_neighbors": [9, 21, 5]}, 21),
        (KNeighborsRegressor(weights="distance", algorithm="brute"), {"n_neighbors": [21, 9]}, 21),
        (RadiusNeighborsRegressor(weights="distance"), {"radius": [1.0, 3.0, 1.2]}, 3.0),
        (
            make_pipeline(KNeighborsRegressor(weights="distance")),
            {"kneighborsregressor__n_neighbors": [12, 21, 15]},
            21,
        ),
        (
            KNeighborsRegressor(),
            {"n_neighbors": [21, 12], "weights": ["distance", "uniform"]},
            (21, "uniform"),
        ),
    ],
)
def test_the_simplest_setting_of_a_grid_that_interpolates(estimator, values, expected, tmp_path):
    grid = kx.Grid(estimator, **values)
    assert kx.Tuned(grid, rule="1se").fit(X, NOISE).chosen == expected
    kx.cross_validate(X, NOISE, grid).save(tmp_path / "result")
    assert str(kx.load(tmp_path / "result").best_1se.value) == str(expected)


def get_literals(values):
    return [repr(value) for value in values]


@pytest.mark.default_cases(2)
@pytest.mark.parametrize(
    "values",
    [{"max_depth": [2, None]}, {"max_features": [1, 1.0]}, {"max_features": [2, 0.9, "sqrt"]}],
    ids=str,
)
def test_a_grid_reports_its_values_as_given(values, tmp_path):
    ((name, expected),) = values.items()
    grid = kx.Grid(DecisionTreeRegressor(random_state=0), **values)
    kx.cross_validate(X, Y, {"tree": grid, "line": kx.Linear()}).save(tmp_path / "result")
    result = kx.load(tmp_path / "result")
    assert get_literals(result.table().value[:-1]) == get_literals(expected)
    for row, value in enumerate(expected):
        assert f"{name}={value} " in repr(result)
        assert result.difference(("tree", value), "line") == result.difference(row, "line")
    best = result.find_best(range(len(expected)))
    assert repr(kx.Tuned(grid).fit(X, Y).chosen) == repr(best.value) == repr(expected[best.row])
    problem = kx.problems.friedman1(5)
    study = kx.simulate(problem, kx.Tuned(grid, cv=2), 20, 12, at=4, measures="chosen")
    chosen = set(get_literals(study.table(per_replicate=True).chosen))
    assert len(chosen) > 1
    assert chosen <= set(get_literals(expected))


def test_the_chosen_value_of_a_grid_can_be_an_object():
    scaler = StandardScaler()
    pipeline = make_pipeline(StandardScaler(), KNeighborsRegressor())
    grid = kx.Grid(pipeline, standardscaler=[None, scaler])
    assert kx.Tuned(grid).fit(X * [1, 1, 1000, 1, 1], Y).chosen is scaler
