import json

import numpy as np
import pytest

import knn_xp as kx
from knn_xp import theory
from tests.oracles import reference

EXPECTED = json.loads(reference("theory/closed_form.json").read_text())


@pytest.mark.parametrize(
    ("function", "key", "first"),
    [
        (theory.cube_edge, "cube_edge", "fraction"),
        (theory.median_nearest_distance, "median_nearest_distance_in_ball", "n"),
        (theory.sample_size, "sample_size_for_error", "eps"),
    ],
)
def test_closed_forms_match_the_reference(be, function, key, first):
    a, p, values = ([case[name] for case in EXPECTED[key]] for name in (first, "p", "value"))
    np.testing.assert_allclose(be.host(function(be.array(a), be.array(p))), values, rtol=1e-13)
    alone = function(**{first: a[-1], "p": p[-1]})
    assert isinstance(alone, float)
    assert alone == pytest.approx(values[-1], rel=1e-13)


@pytest.mark.default_cases(2)
@pytest.mark.parametrize("p", [3, 30])
def test_the_ridgeless_error_matches_a_loop_of_pseudo_inverses(be, p):
    rng = np.random.default_rng(0)
    n = 12
    coef = np.full(p + 4, 0.3)
    X = rng.normal(size=(1000, n, p + 4))
    y = X @ coef + 0.5 * rng.normal(size=(1000, n))
    estimates = (np.linalg.pinv(X[:, :, :p]) @ y[..., None])[..., 0]
    errors = np.sum((estimates - coef[:p]) ** 2, axis=1) + 4 * 0.09
    mse = theory.compute_ridgeless_mse(
        be.array([n]), p, noise_variance=0.25, signal_variance=p * 0.09, omitted_variance=4 * 0.09
    )
    assert abs(be.host(mse)[0] - errors.mean()) < 4 * errors.std() / len(errors) ** 0.5


def test_the_ridgeless_error_at_the_interpolation_threshold():
    assert np.isinf(theory.compute_ridgeless_mse(10, [9, 10, 11])).all()
    noiseless = theory.compute_ridgeless_mse(10, [9, 10, 11], noise_variance=0, signal_variance=11)
    np.testing.assert_allclose(noiseless, [0, 0, 1])
    with pytest.raises(ValueError, match="noise_variance=-1"):
        theory.compute_ridgeless_mse(10, 3, noise_variance=-1)


def test_arguments_broadcast_and_lists_follow_an_array(be):
    edges = be.host(theory.cube_edge(be.array([[0.25], [1.0]], np.float32), [1, 2]))
    assert edges.dtype == np.float64
    np.testing.assert_allclose(edges, [[0.25, 0.5], [1, 1]])


def test_the_rates_agree_with_one_another():
    n, p = np.array([[10], [1000], [10**6]]), np.arange(1, 9)
    np.testing.assert_allclose(theory.sample_size(theory.error_rate(n, p), p) / n, 1)
    # The best k balances a bias² of (k/n)^(2/p) against a variance of 1/k.
    k = theory.best_k(n, p)
    np.testing.assert_allclose((k / n) ** (2 / p), 1 / k)


def test_extremes_neither_wrap_nor_warn():
    assert theory.sample_size(0.01, 1000) == np.inf
    assert theory.median_nearest_distance(10**30, 1) == pytest.approx(np.log(2) * 1e-30, 1e-13, 0)
    assert theory.cube_edge(0.5, np.uint8(255)) == pytest.approx(0.5 ** (1 / 255))


def test_half_of_simulated_nearest_distances_are_below_the_median():
    rows = kx.Ball(p=6).sample(4000 * 20).reshape(4000, 20, 6)
    nearest = np.linalg.norm(rows, axis=2).min(axis=1)
    assert np.mean(nearest < theory.median_nearest_distance(20, 6)) == pytest.approx(0.5, abs=0.03)


def test_effective_parameters_are_the_trace_of_the_smoother():
    x, ks = np.random.default_rng(0).random(12), [1, 5, 12]
    traces = np.trace(kx.KNN(ks).predict(x[:, None], np.eye(12), x), axis1=1, axis2=2)
    np.testing.assert_allclose(theory.effective_parameters(12, ks), traces)


@pytest.mark.parametrize("classes", [2, 3, 10])
def test_cover_hart_bounds_the_limit_of_one_neighbour_and_is_attained(classes):
    chances = np.random.default_rng(classes).dirichlet(np.ones(classes), size=(200, 5))
    limit, bayes = (1 - np.sum(chances**2, axis=2)).mean(1), (1 - chances.max(axis=2)).mean(1)
    bound = theory.cover_hart(bayes, classes)
    assert np.all((limit <= bound) & (bound <= 2 * bayes))
    even = np.array([0.8, *[0.2 / (classes - 1)] * (classes - 1)])
    assert theory.cover_hart(0.2, classes) == pytest.approx(1 - np.sum(even**2))
    assert theory.cover_hart(1 - 1 / classes, classes) == pytest.approx(1 - 1 / classes)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (theory.cube_edge, (1.5, 2), "fraction=1.5 must be a share"),
        (theory.cube_edge, (0.5, [1, 0]), "p=0 must be"),
        (theory.cube_edge, ([0.1, 0.2], [1, 2, 3]), r"fraction \(2,\) and p \(3,\)"),
        (theory.median_nearest_distance, (np.nan, 2), "n=nan must be"),
        (theory.best_k, (np.inf, 2), "n=inf must be"),
        (theory.error_rate, ("many", 2), "n holds"),
        (theory.sample_size, (0, 2), "eps=0 must be"),
        (theory.effective_parameters, (80, [5, 90]), "k=90 must be at most n"),
        (theory.cover_hart, (0.6,), "bayes_error=0.6 must be at most"),
        (theory.cover_hart, (0.1, 2.5), "classes=2.5 must be a whole number"),
    ],
)
def test_bad_arguments_are_named(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)
