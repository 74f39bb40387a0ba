"""The studies against values that were computed without this library."""

import json

import numpy as np
import pytest

import knn_xp as kx
from tests.oracles import read, reference

CLOSED = json.loads(reference("theory/closed_form.json").read_text())
METHODS = pytest.mark.parametrize("method", ["auto", "sample"])


def assert_within_errors(table, name, expected, expected_se=0.0, precise_to=0.1):
    """Within four standard errors, which must themselves be small for that to mean anything."""
    expected = np.asarray(expected)
    se = np.hypot(table[f"{name}_se"].to_numpy(), np.asarray(expected_se))
    np.testing.assert_array_less(np.abs(table[name].to_numpy() - expected), 4 * se + 1e-12)
    np.testing.assert_array_less(se, precise_to * np.abs(expected).max())


def at_the_origin(problem, models, n, p, **options):
    return kx.sweep(problem, models, n, p, at=lambda p: [[0.0] * p], **options)


@METHODS
def test_knn_in_one_dimension(be, method):
    exact, problem = read("theory/knn_1d.csv"), kx.problems.cosine_cubic()
    study = kx.simulate(problem, kx.KNN(exact.k), 80, 4000, at=[0.3], method=method, **be.study)
    table = study.table(per_point=True)
    for name in ("bias", "bias2", "variance", "mse", "epe"):
        assert_within_errors(table, name, exact[f"exact_{name}"], precise_to=0.03)


def test_knn_without_noise_has_only_the_variance_of_the_design(be):
    exact, problem = read("theory/knn_1d.csv"), kx.problems.cosine_cubic(noise_sd=0)
    table = kx.simulate(problem, kx.KNN(exact.k), 80, 4000, at=[0.3], **be.study).table()
    assert_within_errors(table, "variance", exact.exact_variance_from_design)


@pytest.mark.default_cases(5)
@METHODS
def test_polynomials(be, method):
    expected, problem = read("theory/poly_study.csv"), kx.problems.cosine_cubic()
    models = kx.Polynomial(expected.degree)
    study = kx.simulate(problem, models, 80, 4000, at=[0.3], method=method, **be.study)
    table = study.table(per_point=True)
    for name in ("bias", "variance", "mse"):
        assert_within_errors(table, name, expected[f"cond_{name}"], expected[f"cond_{name}_se"])
    assert_within_errors(table, "bias2", expected.sim_bias2, expected.sim_bias2_se)
    for name in ("bias", "variance"):
        assert_within_errors(table[:1], name, CLOSED["poly_degree_0_exact"][name])


@pytest.mark.parametrize(
    ("method", "file", "models", "prefix"),
    [
        ("sample", "knn_1d", kx.KNN([1, 5, 10, 30]), "sim"),
        ("sample", "poly_study", kx.Polynomial([0, 1, 2, 6]), "sim"),
        ("auto", "poly_study", kx.Polynomial([0, 1, 2, 6]), "cond"),
    ],
)
def test_standard_errors_are_those_of_the_reference_simulations(method, file, models, prefix):
    expected, problem, replicates = read(f"theory/{file}.csv"), kx.problems.cosine_cubic(), 8000
    table = kx.simulate(problem, models, 80, replicates, at=[0.3], method=method).table(True)
    for name in ("bias", "variance", "mse"):
        scaled = expected[f"{prefix}_{name}_se"] * np.sqrt(200_000 / replicates)
        np.testing.assert_allclose(table[f"{name}_se"], scaled, rtol=0.4)


def test_the_truth_at_the_reference_point():
    truth = kx.problems.cosine_cubic().truth(np.array([[0.3]]))
    assert truth[0] == pytest.approx(CLOSED["m_at_0_3"], rel=1e-14)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("file", "problem"),
    [
        ("esl_fig_2_7", kx.problems.bump),
        ("esl_fig_2_8", lambda p: kx.problems.cubic(p, noise_sd=0)),
    ],
)
def test_one_neighbour_as_dimensions_are_added(file, problem):
    exact = read(f"theory/{file}.csv")
    table = at_the_origin(problem, kx.KNN(1), 1000, exact.p, replicates=2000).table(per_point=True)
    for name in ("bias", "variance", "mse"):
        # The reference simulation's error, since a heavy tail makes a short run's own unsteady.
        table[f"{name}_se"] = exact[f"sim_{name}_se"] * np.sqrt(20_000 / 2000)
        assert_within_errors(table, name, exact[f"exact_{name}"])


def test_one_neighbour_in_five_dimensions_on_every_back_end(be):
    exact = read("theory/esl_fig_2_7.csv").query("p == 5")
    table = at_the_origin(kx.problems.bump, kx.KNN(1), 1000, 5, replicates=400, **be.study).table()
    for name in ("bias2", "variance", "mse"):
        assert_within_errors(table, name, exact[f"exact_{name}"])


@pytest.mark.default_cases(3)
@METHODS
@pytest.mark.parametrize("truth", ["linear", "cubic"])
def test_one_neighbour_against_least_squares(truth, method):
    expected = read("theory/esl_fig_2_9.csv").query("f == @truth")
    expected = expected if method == "auto" else expected[::3]
    models, problem = [kx.KNN(1), kx.Linear()], kx.problems.CATALOGUE[truth]
    table = at_the_origin(problem, models, 500, expected.p, replicates=400, method=method).table()
    nearest, linear = table[::2], table[1::2]
    assert_within_errors(nearest, "epe", expected.exact_epe_1nn)
    assert_within_errors(linear, "epe", expected.sim_epe_ols, expected.sim_epe_ols_se, 0.003)
    if method == "auto":
        ratio = nearest.epe.to_numpy() / linear.epe.to_numpy()
        np.testing.assert_allclose(ratio, expected.ratio, rtol=0.04)


def test_knn_on_a_step_in_twenty_dimensions():
    expected, step = read("theory/esl_fig_7_3_knn.csv"), kx.problems.step(20)
    study = kx.simulate(step, kx.KNN(expected.k), 80, 200, at=2000)
    for name in ("bias2", "variance", "mse"):
        expect = expected[f"sim_{name}"], expected[f"sim_{name}_se"]
        assert_within_errors(study.table(), name, *expect, precise_to=0.025)
    assert study.best.value in (7, 9, 11)


@pytest.mark.default_cases(1)
def test_the_same_step_under_zero_one_loss(be):
    expected, step = read("theory/esl_fig_7_3_knn.csv"), kx.problems.step(20)
    problem = kx.Problem(features=step.features, probabilities=step.truth)
    table = kx.simulate(problem, kx.KNN(expected.k), 80, 64, at=1000, **be.study).table()
    assert_within_errors(table, "error", expected.sim_error01, expected.sim_error01_se)
    assert not table.bayes_error.any()


class TestMixture:
    """The book's own mixture data, which are not in the project."""

    @pytest.fixture(autouse=True)
    def files(self):
        train, self.grid = read("esl_mixture/train.csv"), read("esl_mixture/grid.csv")
        self.X, self.y = train[["x1", "x2"]].to_numpy(), train.y.to_numpy()
        self.points = self.grid[["x1", "x2"]].to_numpy()
        self.problem = kx.problems.mixture(centres=read("esl_mixture/means.csv")[["x1", "x2"]])
        self.expected = json.loads(reference("esl_mixture/expected.json").read_text())

    def grid_error(self, predicted):
        prob, marginal = self.grid.prob.to_numpy(), self.grid.marginal.to_numpy()
        return np.where(predicted == 1, 1 - prob, prob) @ marginal

    def test_bayes_error_on_the_grid(self, be):
        points = be.array(self.points)
        chances = be.host(self.problem.probabilities(points))
        np.testing.assert_allclose(chances, self.grid.prob, rtol=1e-9)
        error = self.grid_error(self.problem.bayes_rule(points))
        assert error == pytest.approx(self.expected["bayes_error_grid"], rel=1e-12)
        assert round(error, 5) == 0.21012

    def test_bayes_error_of_a_study(self, be):
        table = kx.simulate(self.problem, kx.KNN(1), 2, 4, at=20_000, **be.study).table()
        expected = self.expected["bayes_error_whole_plane"]
        assert_within_errors(table, "bayes_error", expected, precise_to=0.01)

    def test_drawn_labels_have_the_bayes_error(self):
        X, y = self.problem.sample(100_000)
        error = np.mean(self.problem.bayes_rule(X) != y)
        assert error == pytest.approx(self.expected["bayes_error_whole_plane"], abs=0.005)

    def test_the_linear_rule(self, be):
        expected, (X, y, points) = self.expected["linear"], self.arrays(be)
        fit = kx.lstsq(X, y, engine=be.engine)
        np.testing.assert_allclose([float(fit.intercept), *be.host(fit.coef)], expected["coef"])
        for loss, name in (("zero_one", "train_error"), ("squared", "train_mse")):
            table = kx.cross_validate(X, y, kx.Linear(), loss=loss, engine=be.engine).table()
            assert table.train_error[0] == pytest.approx(expected[name], rel=1e-12)
        (classes,) = be.host(kx.Linear().predict(X, y, points, loss="zero_one", engine=be.engine))
        np.testing.assert_array_equal(classes, read("esl_mixture/grid_pred.csv").linear_class)
        assert self.grid_error(classes) == pytest.approx(expected["grid_test_error"], rel=1e-12)

    def test_knn_errors(self, be):
        expected, (X, y, points) = read("esl_mixture/knn_error.csv"), self.arrays(be)
        model, options = kx.KNN(expected.k), {"loss": "zero_one", "engine": be.engine}
        table = kx.cross_validate(X, y, model, **options).table()
        np.testing.assert_allclose(table.train_error, expected.train_error, atol=1e-12)
        np.testing.assert_allclose(table.error, expected.loo_error, atol=1e-12)
        classes = be.host(model.predict(X, y, points, **options))
        np.testing.assert_array_equal(classes.sum(axis=1), expected.grid_points_class1)
        np.testing.assert_allclose(self.grid_error(classes), expected.grid_test_error, rtol=1e-12)

    def test_knn_votes(self, be):
        expected, ks = read("esl_mixture/grid_pred.csv"), [1, 7, 15]
        shares = be.host(kx.KNN(ks).predict_proba(*self.arrays(be), engine=be.engine))
        for k, share in zip(ks, shares, strict=True):
            np.testing.assert_allclose(k * share[:, 1], expected[f"votes_k{k}"], atol=1e-12)

    def arrays(self, be):
        return be.array(self.X), be.array(self.y), be.array(self.points)
