"""`lstsq` against NumPy, statsmodels and the small inputs that other libraries get wrong."""

import pickle
import time
import tracemalloc
import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.preprocessing import PolynomialFeatures

import knn_xp as kx


@pytest.fixture
def lstsq(be):
    return partial(kx.lstsq, engine=be.engine)


def fit_without_warning(*args, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", kx.CollinearityWarning)
        return kx.lstsq(*args, **options)


def expand_monomials(X, degree):
    return PolynomialFeatures(degree, include_bias=False).fit_transform(X)


def fit_minimum_norm(A, y, intercept=True, w=None):
    """Return the minimum-norm slopes and the intercept, from a pseudo-inverse."""
    w = np.ones(len(y)) if w is None else w
    A_mean = np.average(A, axis=0, weights=w) if intercept else np.zeros(A.shape[1])
    y_mean = np.average(y, weights=w) if intercept else 0.0
    inverse = np.linalg.pinv((A - A_mean) * np.sqrt(w)[:, None], rtol=1e-11)
    coef = inverse @ ((y - y_mean) * np.sqrt(w))
    return coef, y_mean - A_mean @ coef


@pytest.mark.default_cases(12)
@pytest.mark.parametrize(("weighted", "memory_mb"), [(False, None), (True, None), (True, 0.05)])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(("p", "degree"), [(1, 1), (1, 4), (3, 1), (3, 3), (40, 1)])
def test_agrees_with_statsmodels(be, lstsq, p, degree, intercept, weighted, memory_mb):
    rng = np.random.default_rng(p + degree)
    X, y, queries = rng.normal(1, 2, (90, p)), rng.normal(size=90), rng.normal(size=(7, p))
    w = rng.uniform(0.1, 3, 90) if weighted else np.ones(90)
    A, query_terms = (
        PolynomialFeatures(degree, include_bias=intercept).fit_transform(v) for v in (X, queries)
    )
    reference = sm.WLS(y, A, w).fit()
    weights = be.array(w) if weighted else None
    fit = lstsq(be.array(X), be.array(y), degree, intercept, weights, memory_mb=memory_mb)
    table = fit.table(0.9)
    confidence = fit.predict(be.array(queries), "confidence", 0.9)
    prediction = fit.predict(be.array(queries), "prediction", 0.9, weights=1)
    frame = reference.get_prediction(query_terms, weights=np.ones(7)).summary_frame(alpha=0.1)
    weighted_terms = A * np.sqrt(w)[:, None]
    for actual, expected in [
        (be.host(fit.coef), reference.params[intercept:]),
        (table.coef, reference.params),
        (table.stderr, reference.bse),
        (table.t, reference.tvalues),
        (table.p, reference.pvalues),
        (table[["lower", "upper"]], reference.conf_int(0.1)),
        (be.host(fit.sigma), reference.scale**0.5),
        (be.host(fit.r2), reference.rsquared),
        (be.host(fit.residuals), reference.resid),
        (be.host(fit.leverage), np.diag(weighted_terms @ np.linalg.pinv(weighted_terms))),
        (be.host(confidence.stderr), frame.mean_se),
        (be.host(confidence.lower), frame.mean_ci_lower),
        (be.host(prediction.upper), frame.obs_ci_upper),
    ]:
        assert_allclose(actual, expected, rtol=1e-8, atol=1e-11)


@pytest.mark.default_cases(6)
@pytest.mark.parametrize("options", [{}, {"memory_mb": 0.05, "threads": 2}])
@pytest.mark.parametrize("shared", ["none", "X", "y"])
def test_batches_and_targets_equal_single_fits(be, lstsq, shared, options):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1, 1, 20, 2) if shared == "X" else (2, 5, 20, 2))
    y = rng.normal(size=(1, 1, 20, 3) if shared == "y" else (2, 5, 20, 3))
    queries = rng.normal(size=(4, 1, 1, 6, 2))
    fit = lstsq(be.array(X), be.array(y), 2, **options)
    predicted = be.host(fit.predict(be.array(queries)))
    X, y = np.broadcast_to(X, (2, 5, 20, 2)), np.broadcast_to(y, (2, 5, 20, 3))
    assert fit.coef.shape == (2, 5, 5, 3) and fit.rank.shape == (2, 5)
    for i, j, t in [(0, 0, 0), (1, 2, 1), (1, 4, 2)]:
        single = kx.lstsq(X[i, j], y[i, j, :, t], 2)
        for name in ("coef", "stderr", "intercept", "sigma", "r2", "fitted", "residuals"):
            assert_allclose(be.host(getattr(fit, name))[i, j, ..., t], getattr(single, name))
        assert_allclose(be.host(fit.leverage)[i, j], single.leverage)
        assert_allclose(predicted[3, i, j, :, t], single.predict(queries[3, 0, 0]))
        rows = fit.table().query(f"member == {5 * i + j} and target == {t}")
        assert_allclose(rows.p, single.table().p)


def test_mixed_scales(be, lstsq):
    a, b = np.arange(1.0, 5) * 1e7, np.array([0, 1, 1, 0])
    fit = lstsq(be.array(np.c_[a, b]), be.array(1e-7 * a + 5 * b))
    assert_allclose(be.host(fit.coef), [1e-7, 5], rtol=1e-13)


def test_years(be, lstsq):
    x = np.arange(2000, 2021)
    fit = lstsq(be.array(x), be.array((x - 2010) ** 3), 3)
    assert be.host(fit.r2) == 1 and be.host(fit.rank) == 4
    assert_allclose(be.host(fit.coef), [3 * 2010**2, -3 * 2010, 1], rtol=1e-12)


def test_integers_do_not_wrap(be, lstsq):
    x = np.arange(0, 110, 5, dtype=np.uint8)
    fit = lstsq(be.array(x), be.array(x.astype(float) ** 10), 10)
    assert_allclose(be.host(fit.predict(be.array([100], np.uint8))), [1e20], rtol=1e-12)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_extreme_units(be, lstsq, scale):
    x, y = np.arange(4.0), np.array([1.0, 3, 2, 4])
    for x_unit, y_unit in [(scale, 1), (1, scale), (scale, scale)]:
        fit = lstsq(be.array(x * x_unit), be.array(y * y_unit))
        estimates = np.r_[be.host(fit.coef), be.host(fit.stderr)] * (x_unit / y_unit)
        assert_allclose([*estimates, be.host(fit.r2)], [0.8, 0.18**0.5, 0.64])


def test_collinear_columns_are_named():
    a = np.arange(1.0, 6)
    frame = pd.DataFrame({"rain": a, "sun": a**2, "flood": 2 * a})
    with pytest.warns(kx.CollinearityWarning, match="collinear: rain, flood\\. The rank is 3 of 4"):
        fit = kx.lstsq(frame, 5 * a)
    assert_allclose(fit.coef, [1, 0, 2], atol=1e-13)


def test_warning_names_the_batch_member(be, lstsq):
    X = np.random.default_rng(0).normal(size=(3, 8, 2))
    X[2, :, 1] = 7.0
    with pytest.warns(kx.CollinearityWarning, match=r"intercept, x1\..* in batch member \(2,"):
        fit = lstsq(be.array(X), be.array(X[..., 0]))
    assert be.host(fit.rank).tolist() == [3, 3, 2]
    assert_allclose(be.host(fit.coef), [[1, 0]] * 3, atol=1e-14)


@pytest.mark.default_cases(23)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(
    ("n", "p", "rank", "degree"),
    [
        (30, 6, 3, 1),
        (5, 12, 12, 1),
        (1, 2, 2, 1),
        (4, 1, 1, 6),
        (40, 3, 2, 2),
        (80, 60, 35, 1),
        (20, 300, 300, 1),
        (20, 300, 7, 1),
        (1, 200, 200, 1),
        (25, 20, 20, 2),
    ],
)
def test_minimum_norm(be, lstsq, n, p, rank, degree, intercept, weighted):
    rng = np.random.default_rng(n)
    X = rng.normal(size=(n, rank)) @ rng.normal(size=(rank, p)) / rank**0.5 * rng.uniform(0.5, 3, p)
    y, queries = rng.normal(size=n), rng.normal(size=(5, p))
    w = np.r_[1, rng.integers(0, 4, n - 1)] if weighted else None
    coef, constant = fit_minimum_norm(expand_monomials(X, degree), y, intercept, w)
    with pytest.warns(kx.CollinearityWarning):
        fit = lstsq(be.array(X), be.array(y), degree, intercept, w)
    assert_allclose(be.host(fit.coef), coef, atol=1e-8)
    assert_allclose(be.host(fit.intercept), constant, atol=1e-8)
    expected = expand_monomials(queries, degree) @ coef + constant
    assert_allclose(be.host(fit.predict(be.array(queries))), expected, rtol=1e-7, atol=1e-7)
    assert be.host(fit.leverage).sum() == pytest.approx(be.host(fit.rank))


@pytest.mark.parametrize("seed", range(40))
def test_units_change_neither_rank_nor_fit(seed):
    rng = np.random.default_rng(seed)
    p, degree = rng.integers(2, 7), rng.integers(1, 3)
    rank = rng.integers(1, p + 1)
    X = rng.normal(size=(60, rank))
    X = np.c_[X, X @ rng.integers(1, 4, (rank, p - rank))][:, rng.permutation(p)]
    y = rng.normal(size=60)
    X_transformed = (X + 10.0 ** rng.integers(0, 8, p)) * 10.0 ** rng.integers(-30, 30, p)
    original = fit_without_warning(X, y, degree)
    transformed = fit_without_warning(
        X_transformed, y, degree, engine="tuned" if seed % 2 else "portable"
    )
    assert (
        original.rank == transformed.rank == np.linalg.matrix_rank(expand_monomials(X, degree)) + 1
    )
    assert_allclose(transformed.fitted, original.fitted, atol=1e-5)
    assert_allclose(transformed.predict(X_transformed), original.fitted, atol=1e-5)


def test_units_do_not_change_the_rank_of_wide_data():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(30, 200)), rng.normal(size=30)
    X[:, :3] = X[:, :3] * [1e40, 1e15, 1e-30] + [0, 1e20, 0]
    fit = fit_without_warning(X, y)
    assert fit.rank == 30
    assert_allclose(fit.fitted, y, atol=1e-8)


@pytest.mark.parametrize("separation", [1e-3, 1e-6, 1e-9])
def test_nearly_collinear_columns_are_kept(be, lstsq, separation):
    a, b, c = np.random.default_rng(0).normal(size=(3, 200))
    X = np.c_[a, a + separation * b, c, a + separation * (b + c**2)]
    fit = lstsq(be.array(X), be.array(X @ [1, 2, 3, 4]))
    assert_allclose(be.host(fit.coef), [1, 2, 3, 4], rtol=1e-14 / separation)


def test_high_degree_matches_a_chebyshev_fit(be, lstsq):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(1990, 2020, 200), rng.normal(size=200)
    fit = lstsq(be.array(x), be.array(y), 40)
    assert_allclose(be.host(fit.fitted), np.polynomial.Chebyshev.fit(x, y, 40)(x), atol=1e-9)


@pytest.mark.parametrize("degree", [5, 12, 40, 100])
def test_few_distinct_values_are_fitted_by_their_means(degree):
    x, y = np.repeat([2000.0, 2003, 2004, 2010], 3), np.random.default_rng(0).normal(size=12)
    fit = fit_without_warning(x, y, degree)
    assert fit.rank == 4
    assert_allclose(fit.fitted, np.repeat(y.reshape(4, 3).mean(axis=1), 3), atol=1e-8)


def test_float32_in_and_out(be):
    X = np.random.default_rng(0).normal(size=(50, 2)).astype(np.float32)
    X = np.c_[X, X.sum(axis=1)]  # collinear up to float32 rounding
    fit = fit_without_warning(be.array(X), be.array(3 * X[:, 2]), engine=be.engine)
    assert_allclose(be.host(fit.coef), [1, 1, 2], rtol=1e-5)
    results = (fit.coef, fit.stderr, fit.sigma, fit.leverage, fit.fitted, fit.predict(be.array(X)))
    assert {be.host(x).dtype for x in results} == {np.dtype(np.float32)}


def test_coarse_float32_features_keep_their_high_terms():
    rng = np.random.default_rng(0)
    X = (np.array([40.7, -74]) + rng.exponential(0.01, (500, 2))).astype(np.float32)
    assert kx.lstsq(X, rng.normal(size=500), 6).rank == 28


def test_rows_without_weight_do_not_count(be, lstsq):
    x, y = np.array([0, 1, 2, 3, 1e9]), np.array([1, 3, 2, 4, -1e15])
    fit = lstsq(be.array(x), be.array(y), weights=be.array([1, 1, 1, 1, 0]))
    assert_allclose(np.r_[be.host(fit.coef), be.host(fit.stderr)], [0.8, 0.18**0.5])


def test_nothing_left_to_estimate_is_nan():
    fit = kx.lstsq([0, 1], [5.0, 5.0])
    assert np.isnan([fit.sigma, fit.r2, *fit.stderr, *fit.table().p]).all()
    assert fit.predict([3]) == [5]


def test_frames_summary_and_later_edits():
    rng = np.random.default_rng(0)
    frame, y = pd.DataFrame(rng.normal(size=(30, 2)), columns=["a", "b"]), rng.normal(size=(30, 1))
    fit, before = kx.lstsq(frame, y, 2), frame.copy()
    frame.iloc[:] = 0
    assert fit.terms == ["intercept", "a", "b", "a^2", "a*b", "b^2"]
    assert_allclose(pickle.loads(pickle.dumps(fit)).predict(before[["b", "a"]]), fit.fitted)
    assert fit.predict(before[:0]).shape == (0,)
    text = fit.summary()
    assert f"{fit.coef[3]:.5g}" in text and "a*b" in text and "on 24 degrees of freedom" in text


def test_a_memory_map_is_read_in_tiles(tmp_path):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 200, (100_000, 30), dtype=np.uint8)
    y = X @ np.arange(30.0)
    np.save(tmp_path / "X.npy", X)
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    kx.lstsq(X[:99], y[:99], threads=1)
    tracemalloc.start()
    fit = kx.lstsq(mapped, y, memory_mb=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(fit.coef, np.arange(30), atol=1e-11)
    assert peak < 3 * y.nbytes + 2**20


def test_too_many_monomials_are_refused_quickly():
    start = time.process_time()
    with pytest.raises(ValueError, match="limit is 10,000"):
        kx.lstsq(np.ones((3, 1000)), np.ones(3), 50)
    assert time.process_time() - start < 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"degree": -1}, "degree=-1"),
        ({"degree": 10**9}, "degree <= 100"),
        ({"degree": 0, "intercept": False}, "nothing to fit"),
        ({"intercept": "no"}, "True or False"),
        ({"weights": [1, -1, 1]}, "must not be negative"),
        ({"y": [1, 2]}, "3 rows"),
        ({"y": [1, np.nan, 2]}, "NaN at row 1"),
        ({"X": [1, 2, np.inf]}, "infinity.* at row 2"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        kx.lstsq(**{"X": [1, 2, 3], "y": [1, 2, 4]} | options)


@pytest.mark.default_cases(2)
@pytest.mark.filterwarnings("ignore::knn_xp.CollinearityWarning")
@pytest.mark.parametrize("repeated", [False, True])
@pytest.mark.parametrize("intercept", [False, True])
def test_wide_fits_of_many_rows(be, intercept, repeated):
    rng = np.random.default_rng(0)
    X, y, w = rng.normal(size=(150, 260)), rng.normal(size=150), rng.integers(0, 9, 150) * 1.0
    X[1], w[:2] = X[0] if repeated else X[1], (1, 3)
    fit = kx.lstsq(be.array(X), be.array(y), 1, intercept, be.array(w), engine=be.engine)
    centre, level = (intercept * np.average(x, axis=0, weights=w) for x in (X, y))
    inverse = np.linalg.pinv((X - centre) * np.sqrt(w)[:, None], rtol=1e-11)
    assert_allclose(be.host(fit.coef), inverse @ ((y - level) * np.sqrt(w)), atol=1e-10)
    leverage = np.r_[[0.25, 0.75] if repeated else [1, 1], w[2:] > 0]
    assert_allclose(be.host(fit.leverage), leverage, atol=1e-10)
