"""Robust errors and diagnostics against statsmodels, and against refits where it has no answer."""

import io
import pickle
import tracemalloc
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy.stats import norm
from sklearn.preprocessing import PolynomialFeatures

import knn_xp as kx
from knn_xp.estimators import LinearRegression

COVARIANCES = [None, "HC0", "HC1", "HC2", "HC3"]
ROW_DIAGNOSTICS = ["studentized_internal", "studentized_external", "cooks_distance"]
FIT_DIAGNOSTICS = ["f_statistic", "f_pvalue", "log_likelihood", "aic", "bic"]


def make_data(n=50, p=3, seed=0):
    """The noise grows with the first feature."""
    rng = np.random.default_rng(seed)
    X = rng.normal(1, 1, (n, p))
    return X, X[:, 0] / 2 + rng.normal(size=n) * (0.3 + X[:, 0] ** 2), rng.uniform(0.1, 3, n)


def fit_without_warning(*args, **options):
    with warnings.catch_warnings(action="ignore", category=kx.CollinearityWarning):
        return kx.lstsq(*args, **options)


def fit_reference(A, y, w=None, cov=None):
    """statsmodels' fit, and its diagnostics by our names. Its influence takes whitened rows."""
    w = np.ones(len(y)) if w is None else w
    fit = sm.WLS(y, A, w).fit(cov_type=cov or "nonrobust", use_t=True)
    rows = sm.OLS(y * w**0.5, A * w[:, None] ** 0.5).fit().get_influence()
    by_row = (
        rows.resid_studentized_internal,
        rows.resid_studentized_external,
        rows.cooks_distance[0],
    )
    overall = fit.fvalue, fit.f_pvalue, fit.llf, fit.aic, fit.bic, fit.df_model
    return fit, dict(
        zip([*ROW_DIAGNOSTICS, *FIT_DIAGNOSTICS, "df_model"], [*by_row, *overall], strict=True)
    )


def assert_agrees(be, fit, expected, rows=slice(None)):
    for name, values in expected.items():
        actual = be.host(getattr(fit, name))
        actual = actual[rows] if name in ROW_DIAGNOSTICS else actual
        assert_allclose(actual, values, rtol=1e-9, atol=1e-13, err_msg=name)


@pytest.mark.default_cases(9)
@pytest.mark.parametrize("cov", COVARIANCES)
@pytest.mark.parametrize(
    ("p", "degree", "intercept", "weighted", "memory_mb"),
    [
        (3, 1, True, False, None),
        (3, 1, False, True, None),
        (1, 4, True, True, None),
        (2, 2, False, False, None),
        (2, 3, True, True, 0.01),
    ],
)
def test_agrees_with_statsmodels(be, p, degree, intercept, weighted, memory_mb, cov):
    X, y, w = make_data(p=p)
    A = PolynomialFeatures(degree, include_bias=intercept).fit_transform(X)
    reference, expected = fit_reference(A, y, w if weighted else None, cov)
    options = {"cov": cov, "memory_mb": memory_mb, "engine": be.engine}
    weights = be.array(w) if weighted else None
    fit = kx.lstsq(be.array(X), be.array(y), degree, intercept, weights, **options)
    assert_agrees(be, fit, expected | {"stderr": reference.bse[intercept:]})
    table = fit.table(0.9)[["stderr", "t", "p", "lower", "upper"]]
    assert_allclose(
        table,
        np.c_[reference.bse, reference.tvalues, reference.pvalues, reference.conf_int(0.1)],
        1e-9,
    )
    frame = reference.get_prediction(A[:7], weights=np.ones(7)).summary_frame()
    mean = fit.predict(be.array(X[:7]), "confidence")
    prediction = fit.predict(be.array(X[:7]), "prediction", weights=1)
    assert_allclose(be.host(mean.lower), frame.mean_ci_lower, 1e-9)
    assert_allclose(be.host(prediction.upper), frame.obs_ci_upper, 1e-9)


@pytest.mark.parametrize("cov", [None, "HC1", "HC3"])
def test_columns_that_make_a_constant_are_tested_against_it(be, cov):
    X, y, w = make_data()
    dummies = np.eye(3)[np.arange(50) % 3]
    _, expected = fit_reference(sm.add_constant(np.c_[X, dummies[:, 1:]]), y, w, cov)
    inputs = be.array(np.c_[X, dummies]), be.array(y), 1, False, be.array(w)
    assert_agrees(be, kx.lstsq(*inputs, cov=cov, engine=be.engine), expected)


@pytest.mark.default_cases(8)
@pytest.mark.parametrize("cov", COVARIANCES)
@pytest.mark.parametrize("duplicate_count", [1, 150])
def test_collinear_columns_change_no_diagnostic(be, cov, duplicate_count):
    X, y, _ = make_data()
    reference, expected = fit_reference(sm.add_constant(X), y, cov=cov)
    repeated = np.c_[X, np.tile(X[:, 2:], duplicate_count)]
    fit = fit_without_warning(be.array(repeated), be.array(y), cov=cov, engine=be.engine)
    shared = np.full(duplicate_count + 1, reference.bse[3] / (duplicate_count + 1))
    assert_agrees(be, fit, expected | {"stderr": np.r_[reference.bse[1:3], shared]})


@pytest.mark.parametrize("cov", [None, "HC1", "HC3"])
def test_rows_without_weight_do_not_count(be, cov):
    X, y, w = make_data()
    X[:2], y[:2], w[:2] = 1e9, -1e15, 0
    reference, expected = fit_reference(sm.add_constant(X[2:]), y[2:], w[2:], cov)
    fit = kx.lstsq(be.array(X), be.array(y), weights=be.array(w), cov=cov, engine=be.engine)
    assert_agrees(be, fit, expected | {"stderr": reference.bse[1:]}, slice(2, None))
    assert_allclose(
        [be.host(getattr(fit, name))[1] for name in ROW_DIAGNOSTICS], [np.nan, np.nan, 0]
    )


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("cov", ["HC0", "HC2", "HC3"])
def test_a_row_of_leverage_one_spoils_only_what_depends_on_it(be, cov, dtype):
    X, y, _ = (x.astype(dtype).astype(float) for x in make_data())
    X_with_indicator = np.c_[X, np.arange(50) == 0]
    reference, expected = fit_reference(sm.add_constant(X[1:]), y[1:], cov=cov)
    fit = kx.lstsq(be.array(X_with_indicator, dtype), be.array(y, dtype), cov=cov, engine=be.engine)
    stderr, tolerance = be.host(fit.stderr), 1e-9 if dtype is np.float64 else 1e-5
    assert_allclose(stderr[:3], reference.bse[1:], tolerance)
    assert np.isnan([stderr[3], be.host(fit.f_statistic)]).tolist() == [cov != "HC0"] * 2
    for name in ROW_DIAGNOSTICS:
        rank_ratio = 4 / 5 if name == "cooks_distance" else 1  # the rank is one more
        actual = be.host(getattr(fit, name))
        assert actual.dtype == dtype
        assert_allclose(actual, np.r_[np.nan, rank_ratio * expected[name]], tolerance)


@pytest.mark.parametrize("cov", [None, "HC3"])
def test_an_exact_fit_is_significant(cov):
    assert kx.lstsq(range(10), range(0, 20, 2), cov=cov).f_pvalue < 1e-100


def test_a_singular_covariance_has_no_f_test():
    X, y, _ = make_data()
    assert np.isnan(kx.lstsq(np.c_[X, np.eye(50)[:, :2]], y, cov="HC0").f_statistic)


@pytest.mark.parametrize("options", [{}, {"memory_mb": 0.02, "threads": 2}])
@pytest.mark.parametrize("shared", ["X", "y", "weights"])
def test_batches_and_targets_equal_single_fits(be, shared, options):
    rng = np.random.default_rng(0)
    shapes = {"X": (20, 2), "y": (20, 3), "weights": (20,)}
    inputs = {k: rng.random(((1, 1) if k == shared else (2, 3)) + s) for k, s in shapes.items()}
    inputs["X"][0, 0, :, 1] = 1  # one member's columns make a constant
    fit_options = {"intercept": False, "cov": "HC3"}
    fit = kx.lstsq(**{k: be.array(x) for k, x in inputs.items()}, **fit_options, **options)
    queries = rng.random((4, 1, 1, 5, 2))
    bands = be.host(fit.predict(be.array(queries), "confidence").stderr)
    X, y, w = (np.broadcast_to(inputs[k], (2, 3, *s)) for k, s in shapes.items())
    for i, j, t in [(0, 0, 0), (0, 2, 1), (1, 2, 2)]:
        single = kx.lstsq(X[i, j], y[i, j, :, t], weights=w[i, j], **fit_options)
        for name in ["stderr", *ROW_DIAGNOSTICS, *FIT_DIAGNOSTICS]:
            assert_allclose(be.host(getattr(fit, name))[i, j, ..., t], getattr(single, name), 1e-9)
        assert be.host(fit.df_model)[i, j] == single.df_model
        assert_allclose(bands[3, i, j, :, t], single.predict(queries[3, 0, 0], "confidence").stderr)


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_units_and_origins_change_no_diagnostic(unit):
    X, y, _ = make_data()
    original = kx.lstsq(X, y, cov="HC3")
    transformed = kx.lstsq((X + 1e3) * unit, (y + 1e3) * unit, cov="HC3")
    for name in ["stderr", "f_statistic", *ROW_DIAGNOSTICS]:
        assert_allclose(getattr(transformed, name), getattr(original, name), 1e-8)
    assert_allclose(transformed.aic, original.aic + 100 * np.log(unit))


def test_robust_intervals_cover_where_classical_ones_do_not():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 200, 1))
    y = x[..., 0] * rng.normal(size=(2000, 200))
    rejected = [np.mean(kx.lstsq(x, y, cov=cov).f_pvalue < 0.05) for cov in (None, "HC3")]
    assert rejected[0] > 0.2
    assert 0.035 < rejected[1] < 0.065


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("cov", [None, "HC1", "HC3"])
@pytest.mark.parametrize(
    ("x", "y", "degree", "undefined"),
    [
        ([0, 1], [1, 3], 1, ROW_DIAGNOSTICS + FIT_DIAGNOSTICS),
        ([0, 1, 2], [1, 3, 2], 1, ["studentized_external"]),
        ([0, 1, 2], [1, 3, 2], 0, ["f_statistic", "f_pvalue"]),
        ([0, 1, 2, 3], [5, 5, 5, 5], 1, [*ROW_DIAGNOSTICS, "f_statistic", "f_pvalue"]),
    ],
)
def test_what_is_undefined_is_nan_and_still_prints_and_draws(x, y, degree, undefined, cov):
    fit = kx.lstsq(x, y, degree, cov=cov)
    assert [
        name for name in ROW_DIAGNOSTICS + FIT_DIAGNOSTICS if np.isnan(getattr(fit, name)).all()
    ] == undefined
    assert "AIC" in fit.summary()
    fit.plot(Figure().subplots(2, 2))[0, 0].figure.draw_without_rendering()


def test_memory_budget_holds():
    X, y, w = make_data(100_000, 20)
    kx.lstsq(X[:99], y[:99], cov="HC3").summary()
    tracemalloc.start()
    fit = kx.lstsq(X, y, weights=w, cov="HC3", memory_mb=1)
    assert np.isfinite([fit.cooks_distance.max(), fit.aic, fit.f_statistic]).all()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * y.nbytes + 2**20


def test_pickles_and_later_edits():
    X, y, w = make_data(2000)
    fit, expected = (kx.lstsq(X, y, weights=w, cov="HC2") for _ in range(2))
    summary = expected.summary()
    assert len(pickle.dumps(LinearRegression().fit(X, y, w))) < w.nbytes / 2
    w[:] = 1
    assert pickle.loads(pickle.dumps(fit)).summary() == summary
    assert f"F {expected.f_statistic:.5g} on 3 and 1996" in summary and "HC2 standard" in summary


def test_a_fit_from_before_the_diagnostics_says_so():
    old = kx.lstsq(*make_data()[:2])
    del old.cov, old._effects, old._weights, vars(old._predictor)["sandwich"]
    assert old.summary().endswith("rank 4 of 4")
    with pytest.raises(AttributeError, match="call lstsq again"):
        old.plot()


def test_the_panels_show_the_diagnostics_of_the_chosen_fit(be):
    X, y, w = make_data()
    y[7], w[0] = 60, 0
    reference, expected = fit_reference(sm.add_constant(X[1:]), y[1:], w[1:])
    r, weighted_terms = expected["studentized_internal"], reference.model.wexog
    fit = kx.lstsq(be.array([X[::-1], X]), be.array([np.c_[-y, y]]), weights=be.array(w))
    axes = fit.plot(Figure().subplots(1, 4), member=1, target=1)
    expected_points = [
        (reference.fittedvalues, reference.wresid),
        (norm.ppf((np.arange(49) + 0.5) / 49), np.sort(r)),
        (reference.fittedvalues, abs(r) ** 0.5),
        (np.diag(weighted_terms @ np.linalg.pinv(weighted_terms)), r),
    ]
    for ax, points in zip(axes, expected_points, strict=True):
        assert_allclose(ax.collections[0].get_offsets(), np.column_stack(points), atol=1e-9)
        assert "7" in [text.get_text() for text in ax.texts]
    h, contour = axes[3].lines[0].get_xydata()[:50].T
    assert_allclose(contour**2 * h / (4 * (1 - h)), 0.5)


def test_the_trend_is_lowess():
    x = np.linspace(-1, 1, 200)
    fitted, trend = kx.lstsq(x, x + x**2).plot(Figure().subplots(4))[0].lines[0].get_data()
    mean = np.mean(x**2)
    expected = sm.nonparametric.lowess(x**2 - mean, x + mean, it=0, xvals=fitted)
    assert_allclose(trend, expected, atol=0.01)


def test_a_new_figure_names_the_target_as_plain_text():
    X, y, _ = make_data()
    name = r"_cost in $ \oops{ or $"
    axes = kx.lstsq(X, pd.DataFrame({"a": y, name: -y})).plot(target=name)
    file = io.StringIO()
    with plt.rc_context({"svg.fonttype": "none"}):
        axes[0, 0].figure.savefig(file, format="svg")
    plt.close(axes[0, 0].figure)
    assert axes.shape == (2, 2)
    assert f"target {name}" in file.getvalue()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X, y: kx.lstsq(X, y, cov="HC4"), "cov='HC4' must be one of 'HC0'"),
        (lambda X, y: kx.lstsq(X, y).plot(member=1), "member=1 must be one of the batch, 0 to 0"),
        (lambda X, y: kx.lstsq(X, y).plot(target="z"), r"target='z' must be one of \[0\]"),
        (lambda X, y: kx.lstsq(X, y).plot(Figure().subplots()), "give four"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(*make_data()[:2])
