"""Properties that every linear smoother has."""

import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import knn_xp as kx
from knn_xp.models import Training
from tests.models.smoother_helpers import draw_sample, predict

MODELS = [
    kx.Polynomial([3, 0, 14]),
    kx.Ridge([0, 0.1, 3], degree=3),
    kx.Ridge(1),
    kx.Partition([1, 4, 30], limits=(0, 1)),
    kx.NadarayaWatson([0.02, 0.3], kernel="epanechnikov"),
    kx.LocalLinear([0.1, 0.3]),
    kx.LocalLinear([0.02, 0.3], kernel="tricube"),
    kx.LocalPolynomial([0.15, 0.3]),
    kx.Spline([2, 5]),
    kx.Spline(penalty=[1e-4, 1e-1]),
    kx.ThinPlate([1e-4, 1e-1]),
]


@pytest.mark.default_cases(23)
@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_variance_and_trace_follow_from_the_smoother_matrix(be, model):
    rng, ctx = np.random.default_rng(1), be.context()
    X, queries = rng.random((2, 12, 1)), rng.random((1, 5, 1))
    data = Training(be.array(X), be.array(np.eye(12)[None]))
    smoother_matrix = be.host(model.train(data, ctx).estimate(be.array(queries), ctx).values)
    assert_allclose(smoother_matrix.sum(axis=3), 1, atol=1e-6)
    for noise in (0.3, rng.random((2, 12))):
        noisy = replace(data, variances=noise if isinstance(noise, float) else be.array(noise))
        actual = be.host(model.train(noisy, ctx).estimate(be.array(queries), ctx).variance)
        expected = np.einsum("bmsn,bn->bms", smoother_matrix**2, noise * np.ones((2, 12)))
        assert_allclose(actual, expected, rtol=1e-6)
    hat = model.predict(X[1], np.eye(12), X[1])
    traces = model.effective_parameters(be.array(X[1]))
    assert_allclose(traces, np.trace(hat, axis1=1, axis2=2), rtol=1e-6)
    assert_allclose(
        smoother_matrix[1].swapaxes(0, 1), model.predict(X[1], np.eye(12), queries[0]), atol=1e-6
    )


@pytest.mark.default_cases(24)
@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_one_row_or_one_value_of_x(be, model):
    assert_allclose(predict(be, model, [0.5], [3.0], [0.5, 0.9]), 3)
    assert_allclose(predict(be, model, [0.5] * 3, [1.0, 2, 6], [0.5, 0.9]), 3)


@pytest.mark.parametrize("model", [kx.Linear(), *MODELS], ids=repr)
def test_a_fit_survives_pickling_and_edits(model):
    X, y, queries = draw_sample(30)
    expected, fit = model.predict(X, y, queries), model.fit(X, y, engine="tuned")
    X[:], y[:] = 0, 0
    assert_allclose(pickle.loads(pickle.dumps(fit)).predict(queries), expected, rtol=1e-8)


@pytest.mark.default_cases(5)
@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_the_memory_budget_holds(model):
    X, y, _ = draw_sample(350 if isinstance(model, kx.ThinPlate) else 1500)
    model.predict(X[:50], y[:50], X[:5], threads=1, engine="portable")
    tracemalloc.start()
    out = model.predict(X, y, X, memory_mb=6, threads=1, engine="portable")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < out.nbytes + 6 * 2**20


@pytest.mark.default_cases(8)
@pytest.mark.parametrize("model", MODELS[1:], ids=repr)
def test_studies_match_the_portable_engine_on_numpy(be, model):
    problem, options = kx.problems.cosine_cubic(), {"n": 20, "replicates": 24, "at": [0.3, 0.6]}
    actual = kx.simulate(problem, model, **options, **be.study).table()
    portable = kx.simulate(problem, model, **options, engine="portable", memory_mb=0.2).table()
    assert_allclose(actual[["bias2", "variance"]], portable[["bias2", "variance"]], rtol=1e-8)


@pytest.mark.parametrize(
    ("create_model", "message"),
    [
        (lambda: kx.Partition(0), "bins=0"),
        (lambda: kx.Partition(10**12), "limit"),
        (lambda: kx.Partition(limits=(1, 0)), "low < high"),
        (lambda: kx.NadarayaWatson(0), "bandwidth=0"),
        (lambda: kx.LocalLinear(kernel="box"), "kernel='box'"),
        (lambda: kx.Spline(1), "df=1"),
        (lambda: kx.Spline([4, 5], penalty=1), "single df"),
        (lambda: kx.Spline().predict(np.eye(2), [1, 2], np.eye(2)), "one feature"),
    ],
)
def test_invalid_settings(create_model, message):
    with pytest.raises(ValueError, match=message):
        create_model()
