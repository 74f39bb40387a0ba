"""Models with a fixed basis are averaged through moments, against quadrature and closed forms."""

import importlib
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from numpy.polynomial import hermite_e, legendre
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import knn_xp as kx
from tests.studies.helpers import assert_same

SPLIT = ["approximation_error", "estimation_error"]
COV = np.array([[2, 0.6], [0.6, 1]])
CENTRES = np.array([[0.0, 1], [2, -1]])


def compute_quadratic(X):
    return 1 + X[:, 0] * X[:, 1] - X[:, 1]


def compute_plane(X):
    return 1 + X[:, 0] - 2 * X[:, 1]


def compute_square(X):
    return X[:, 0] ** 2


def draw_uniform(rng, n):
    return rng.random(n)


def draw_box(rng, n):
    return rng.uniform([0, -2], [1, 2], (n, 2))


def create_grid(create_rule, count=6):
    """A Gauss rule in two features."""
    nodes, weights = create_rule(count)
    points = np.stack(np.meshgrid(nodes, nodes), axis=-1).reshape(-1, 2)
    return points, np.outer(weights, weights).ravel() / weights.sum() ** 2


def create_disc_rule():
    nodes, weights = legendre.leggauss(4)
    angles = np.arange(12) * np.pi / 6
    directions = np.column_stack([np.cos(angles), np.sin(angles)])
    points = 2 * np.sqrt((nodes + 1) / 2)[:, None, None] * directions
    return points.reshape(-1, 2), np.repeat(weights, 12) / 24


BOX_POINTS, BOX_WEIGHTS = create_grid(legendre.leggauss)
NORMAL_POINTS, NORMAL_WEIGHTS = create_grid(hermite_e.hermegauss)
BOX_RULE = (BOX_POINTS * [0.5, 2] + [0.5, 0], BOX_WEIGHTS)
RULES = {
    "box": (kx.Uniform([0, -2], [1, 2]), BOX_RULE),
    "normal": (
        kx.Normal([3, -1], cov=COV),
        ([3, -1] + NORMAL_POINTS @ np.linalg.cholesky(COV).T, NORMAL_WEIGHTS),
    ),
    "ball": (kx.Ball(2, 2), create_disc_rule()),
    "mixture": (
        kx.GaussianMixture(CENTRES, 0.5, [3, 1]),
        (
            np.vstack([centre + 0.5 * NORMAL_POINTS for centre in CENTRES]),
            np.outer([0.75, 0.25], NORMAL_WEIGHTS).ravel(),
        ),
    ),
    "sampler": (draw_box, BOX_RULE),
}
PLANES = [
    kx.Linear(),
    kx.Linear(intercept=False),
    kx.Ridge([0, 3]),
    kx.Ridge(2, scale=True),
    kx.Linear(columns=[0, 1, 2]),
]
QUADRATICS = [
    kx.Polynomial([2, 0]),
    kx.Ridge([0.5, 4], degree=2),
    kx.Ridge(1, degree=2, scale=True),
]


def integrate_errors(problem, models, n, replicate_count, rule, *, has_sampled_noise=False):
    """Return each replicate's mse `(replicates, settings)`, by quadrature of `predict`."""
    points, weights = rule
    X, y = problem.sample(n, replicate=range(replicate_count))
    truth = np.array([problem.truth(rows) for rows in X])
    errors = []
    for model in models:
        predictions = model.predict(X, y if has_sampled_noise else truth, points)
        squares = (predictions - problem.truth(points)) ** 2
        if not has_sampled_noise:  # The fits to the columns of the identity are the rows' weights.
            row_weights = model.predict(X, np.eye(n) + np.zeros((len(X), 1, 1)), points)
            noise_sd = problem.noise_sd(X.reshape(-1, 2)).reshape(-1, 1, 1, n)
            squares += np.sum((row_weights * noise_sd) ** 2, axis=-1)
        errors.append(squares @ weights)
    return np.concatenate(errors, axis=1)


def create_problem(truth, features):
    return kx.Problem(truth, features, lambda X: 0.5 + 0.1 * X[:, 0] ** 2)


@pytest.mark.default_cases(4)
@pytest.mark.parametrize("engine", ["portable", "tuned"])
@pytest.mark.parametrize("name", ["box", "normal", "ball", "mixture"])
def test_a_truth_in_the_basis_has_no_error_of_points(name, engine):
    features, rule = RULES[name]
    has_all_moments = name in ("box", "normal")
    models = QUADRATICS if has_all_moments else []
    for truth, group in ((compute_plane, PLANES), (compute_quadratic, models)):
        if group:
            problem = create_problem(truth, features)
            table = kx.simulate(problem, group, 12, 7, engine=engine).table()
            expected = integrate_errors(problem, group, 12, 7, rule).mean(axis=0)
            assert_allclose(table.mse, expected, rtol=1e-9)


@pytest.mark.parametrize("name", RULES)
def test_estimated_moments_are_within_their_standard_error(name):
    """The training sets are those of the oracle, so only the moments' error is left."""
    features, rule = RULES[name]
    problem = create_problem(compute_quadratic, features)
    models = [*PLANES[1:3], *QUADRATICS[:2]]
    mse = kx.simulate(problem, models, 12, 6).statistics["mse"]
    expected = integrate_errors(problem, models, 12, 6, rule).mean(axis=0)
    moment_se = np.linalg.norm(mse.deviations[-32:], axis=0)
    assert np.all(np.abs(mse.value - expected) <= 4 * moment_se + 1e-9 * expected)
    assert np.all(moment_se < 0.06 * expected)


@pytest.mark.default_cases(1)
def test_each_replicate_records_its_exact_errors(be):
    features, rule = RULES["normal"]
    problem = kx.Problem(compute_quadratic, features, 2)
    models = [kx.Polynomial([0, 1, 2]), kx.Tuned(kx.Ridge([0.1, 10], degree=2))]
    result = kx.simulate(problem, models, 15, 5, measures=[*SPLIT, "test_error"], **be.study)
    records = result.table(per_replicate=True).sort_values(["replicate"], kind="stable")
    expected = integrate_errors(problem, models, 15, 5, rule, has_sampled_noise=True).ravel()
    assert_allclose(records.test_error, expected + 4, rtol=1e-9)
    assert_allclose(records.approximation_error + records.estimation_error, expected, rtol=1e-9)
    # A plane leaves the product of the centred features, whose variance is 2 · 1 + 0.6².
    assert_allclose(result.table().approximation_error[1:], [2.36, 0, 0], rtol=1e-9)


@pytest.mark.parametrize(("features", "max_se"), [(kx.Uniform(), 3e-7), (draw_uniform, 1e-4)])
def test_a_line_approximates_a_square_to_one_in_180(features, max_se):
    models = [kx.Linear(), kx.Linear(intercept=False), kx.KNN(3)]
    problem = kx.Problem(compute_square, features, 0.1)
    table = kx.simulate(problem, models, 20, 200, measures=SPLIT).table()
    se = table.approximation_error_se[:2]
    assert np.all(np.abs(table.approximation_error[:2] - [1 / 180, 1 / 80]) < 4 * se)
    assert se[0] < max_se
    assert table.loc[2, SPLIT].isna().all()


@pytest.mark.parametrize("at", [None, np.linspace(0, 2, 9)], ids=["design", "given"])
def test_the_split_at_fixed_points_is_least_squares_on_them(at):
    design = np.linspace(0, 1, 11)
    points = design if at is None else at
    problem = kx.Problem(compute_square, design, 0.3)
    table = kx.simulate(problem, kx.Linear(), replicates=4, at=at, measures=SPLIT).table()
    best = np.polyval(np.polyfit(points, points**2, 1), points)
    lines = [np.polyfit(design, problem.sample(replicate=r)[1], 1) for r in range(4)]
    estimation = np.mean([(np.polyval(line, points) - best) ** 2 for line in lines])
    assert_allclose(table.loc[0, SPLIT].tolist(), [np.mean((best - points**2) ** 2), estimation])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": kx.KNN(2)}, "needs a model with a fixed basis"),
        ({"loss": "absolute"}, "splits the squared error"),
        ({"problem": kx.problems.linear(3000)}, "exceeds a limit: 2,048 terms"),
    ],
)
def test_a_split_that_is_not_available_is_refused(options, message):
    study = {"problem": kx.problems.linear(1), "models": kx.Linear(), "n": 5} | options
    with pytest.raises(ValueError, match=message):
        kx.simulate(**study, measures="estimation_error")


@pytest.mark.parametrize(("n", "p"), [(30, 6), (12, 30)])
def test_least_squares_and_ridgeless_closed_forms(n, p):
    problem = kx.Problem(lambda X: 2 * X[:, 0], kx.Normal(p=p), 1.5)
    row = kx.simulate(problem, kx.Linear(intercept=False), n, 1000).table().iloc[0]
    if p < n:
        bias2, mse = 0, 1.5**2 * p / (n - p - 1)
    else:
        bias2, mse = 4 * (1 - n / p) ** 2, 4 * (1 - n / p) + 1.5**2 * n / (p - n - 1)
    assert abs(row.mse - mse) < 4 * row.mse_se < 0.04 * mse
    assert abs(row.bias2 - bias2) < 4 * row.bias2_se + 1e-20


@pytest.mark.parametrize(
    ("features", "shifted", "degree"),
    [
        (kx.Uniform(), kx.Uniform(1e6, 1e6 + 1), 8),
        (kx.Normal(p=2), kx.Normal(1e6, p=2), 3),
        (draw_uniform, lambda rng, n: 1e6 + rng.random(n), 5),
    ],
    ids=["uniform", "normal", "sampler"],
)
def test_the_origin_of_the_features_does_not_matter(features, shifted, degree):
    run = partial(kx.simulate, models=kx.Polynomial([1, degree]), n=60, replicates=6)
    expected = run(kx.Problem(lambda X: np.sin(3 * X[:, 0]), features, 0.5)).table()
    actual = run(kx.Problem(lambda X: np.sin(3 * (X[:, 0] - 1e6)), shifted, 0.5)).table()
    assert_allclose(actual.mse, expected.mse, rtol=1e-6)


@pytest.mark.parametrize(
    ("features", "create_rule", "degree"),
    [(kx.Uniform(-1, 1), legendre.leggauss, 25), (kx.Normal(), hermite_e.hermegauss, 12)],
    ids=["uniform", "normal"],
)
def test_a_high_degree_keeps_its_digits(features, create_rule, degree):
    nodes, weights = create_rule(40)
    problem = kx.Problem(lambda X: X[:, 0] ** 3, features, 0.1)
    models = [kx.Polynomial([2, degree])]
    table = kx.simulate(problem, models, 400, 4, method="sample").table()
    rule = (nodes[:, None], weights / weights.sum())
    expected = integrate_errors(problem, models, 400, 4, rule, has_sampled_noise=True)
    assert_allclose(table.mse, expected.mean(axis=0), rtol=1e-7)


def test_collinear_and_constant_features():
    """Three indicators sum to the intercept, and the square of each is itself."""
    rows = np.column_stack([np.eye(3), np.full(3, 7.0)])
    problem = kx.Problem(lambda X: X[:, 0], lambda rng, n: rows[rng.integers(3, size=n)], 1)
    models = [kx.Linear(), kx.Polynomial([0, 2])]
    result = kx.simulate(problem, models, 40, 8, method="sample", measures=SPLIT)
    rule = (rows, np.full(3, 1 / 3))
    expected = integrate_errors(problem, models, 40, 8, rule, has_sampled_noise=True)
    assert_allclose(result.table().mse, expected.mean(axis=0), rtol=0.04)
    assert_allclose(result.table().approximation_error, [0, 2 / 9, 0], rtol=0.04, atol=1e-12)


def test_a_fixed_design_under_another_law_is_exact(be):
    x = np.linspace(0, 1, 9)
    problem = kx.Problem(lambda X: X[:, 0], x, 2)
    result = kx.simulate(problem, kx.Linear(), replicates=20, at=kx.Uniform(1, 3), **be.study)
    expected = 4 * (1 + (1.5**2 + 1 / 3) / x.var()) / 9
    assert_allclose(result.table().mse, expected, rtol=1e-9)
    assert result.cautions == []


def test_models_in_one_study_are_paired_and_do_not_affect_each_other():
    run = partial(kx.simulate, kx.problems.cosine_cubic(), n=40, replicates=64, method="sample")
    models = [kx.KNN(40), kx.Polynomial([0, 3])]
    together = run(models)
    for model, rows in zip(models, ([0], [1, 2]), strict=True):
        actual = together.table().loc[rows, ["bias2", "variance", "mse", "mse_se"]]
        assert_allclose(actual, run(model).table()[actual.columns], rtol=1e-9)
    # kNN on all rows is the constant fit, so only the error of its points is left.
    difference = together.difference(("KNN", 40), ("Polynomial", 0))
    assert abs(difference.estimate) < 4 * difference.se < together.table().mse_se[0]


STUDIES = {
    "exact": {"problem": kx.Problem(compute_plane, kx.Normal(cov=COV), 1)},
    "outside": {"problem": create_problem(compute_quadratic, kx.Ball(p=2)), "measures": SPLIT},
    "sampler": {"problem": kx.Problem(compute_quadratic, draw_box, 1), "measures": SPLIT},
    "classes": {"problem": kx.problems.mixture(), "loss": "squared", "keep_predictions": True},
}


@pytest.mark.default_cases(1)
def test_every_back_end_estimates_the_same_moments(be):
    """These replicates have more points than the first ones, which the host always draws."""
    models = [kx.Ridge([0.5, 2]), kx.Ridge(1, degree=2, scale=True)]
    run = partial(kx.simulate, create_problem(compute_quadratic, draw_box), models, 500, 10)
    assert_same(run(**be.study), run(engine="portable"))


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("name", STUDIES)
def test_one_seed_is_one_study_however_it_is_cut(name, tmp_path):
    study = STUDIES[name] | {"models": [kx.Ridge([0.5, 2]), kx.Polynomial(2)], "n": 140}
    whole = kx.simulate(**study, replicates=45, engine="portable", threads=1)
    study |= {"engine": "tuned", "checkpoint": tmp_path / "study.npz"}
    kx.simulate(**study, replicates=3)
    kx.simulate(**study, replicates=37, memory_mb=2, threads=3)
    with ThreadPoolExecutor(2) as pool:
        resumed = kx.simulate(**study, replicates=45, executor=pool)
    assert_same(resumed, whole)
    if "measures" in study:
        expected = whole.table(per_replicate=True)
        assert_frame_equal(resumed.table(per_replicate=True), expected, rtol=1e-8, atol=1e-12)


def test_a_checkpoint_from_before_moments_resumes_at_points(monkeypatch, tmp_path):
    run = partial(kx.simulate, kx.problems.cosine_cubic(), kx.Polynomial([1, 2]), 20)
    with monkeypatch.context() as patch:
        module = importlib.import_module("knn_xp.studies.simulate")
        patch.setattr(module, "read_identity", lambda _: {"the kind of study": "simulate"})
        run(35, checkpoint=tmp_path / "old.npz")
        expected = run(50)
    assert_same(run(50, checkpoint=tmp_path / "old.npz"), expected)
    assert "moments" in repr(run(50))
    assert "moments" not in repr(expected)


@pytest.mark.default_cases(1)
def test_shared_points_are_measured_as_if_they_were_given(be):
    run = partial(kx.simulate, STUDIES["exact"]["problem"], PLANES[2:] + QUADRATICS[:1], 15, 9)
    result = run(**be.study)
    expected = run(at=result.points)
    for name in ("bias", "variance"):
        assert_allclose(result.table(True)[name], expected.table(True)[name], atol=1e-10)


def test_a_subclass_that_overrides_train_is_averaged_at_points():
    class Nearest(kx.Linear):
        def train(self, data, ctx):
            return kx.KNN(1).train(data, ctx)

    run = partial(kx.simulate, kx.problems.cosine_cubic(), n=20, replicates=8)
    assert "moments" not in repr(run(Nearest(), engine="portable"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("features", [kx.Normal(p=40), lambda rng, n: rng.normal(size=(n, 40))])
def test_the_memory_budget_holds(features):
    problem = kx.Problem(lambda X: X[:, 0] ** 2, features, 1)
    run = partial(kx.simulate, problem, kx.Ridge([1, 2, 3]), 100, memory_mb=16)
    run(2)
    tracemalloc.start()
    run(400)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 16 * 2**20
