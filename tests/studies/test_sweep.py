"""Factorial designs. The oracle for a cell is the study that it stands for, run alone."""

import io
import multiprocessing
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from sklearn.model_selection import GridSearchCV, LeaveOneOut
from sklearn.neighbors import KNeighborsRegressor
from sklearn.tree import DecisionTreeRegressor

import knn_xp as kx
from tests.oracles import DATA

MODELS = [kx.KNN([1, 4]), kx.Linear()]
FACTORS = {"noise": [0.5, 1], "rho": [0, 0.6]}
HOSTILE = r"_a/$ \oops{ <b>$"


def correlated(noise, rho):
    features = kx.Normal(cov=[[1, rho], [rho, 1]])
    return kx.Problem(lambda X: X[:, 0] * X[:, 1], features, noise)


def design(**changes):
    options = {"problem": correlated, "models": MODELS, "n": [10, 20], "factors": FACTORS}
    return kx.sweep(**options | {"replicates": 8, "at": 3} | changes)


def assert_same_table(a, b):
    assert_frame_equal(a.table(), b.table(), rtol=1e-9, atol=1e-11)


@pytest.fixture(scope="module")
def grid():
    return design(engine="portable")


@pytest.fixture(autouse=True)
def no_figure_is_left():
    yield
    plt.close("all")


@pytest.mark.default_cases(1)
def test_each_cell_is_its_own_study(be):
    table = design(**be.study).table()
    assert list(table)[:6] == ["model", "parameter", "value", "n", "noise", "rho"]
    assert len(table) == 8 * 3
    for n, noise, rho in product([10, 20], *FACTORS.values()):
        alone = kx.simulate(correlated(noise, rho), MODELS, n, 8, at=3, engine="portable").table()
        rows = table[(table.n == n) & (table.noise == noise) & (table.rho == rho)]
        assert_allclose(rows.iloc[:, 6:], alone.iloc[:, 3:], rtol=1e-9, atol=1e-11)
        assert_allclose(rows.noise_term, noise**2)


def test_the_table_for_points_has_the_factors_too(grid):
    table = grid.table(per_point=True)
    rows = table[(table.n == 20) & (table.noise == 1) & (table.rho == 0)]
    assert_allclose(rows.mse, grid.results[20, 1, 0].table(per_point=True).mse)


@pytest.mark.exhaustive
def test_tuned_methods_and_measures_reach_the_long_tables():
    tree = kx.Grid(DecisionTreeRegressor(), max_depth=[1, 3])
    models = {"kNN-CV": kx.Tuned(kx.KNN([1, 3, 5])), "tree": tree}
    options = {"measures": ["train_error", "chosen"], "replicates": 3}
    swept = design(models=models, n=12, factors=FACTORS | {"rho": 0.6}, **options)
    each = swept.table(per_replicate=True)
    assert list(each)[:8] == [
        *("replicate", "model", "parameter", "value"),
        *swept.factors,
        "test_error",
    ]
    for row in each.query("model == 'kNN-CV'").itertuples():
        X, y = correlated(row.noise, row.rho).sample(12, replicate=row.replicate)
        search = GridSearchCV(KNeighborsRegressor(), {"n_neighbors": [1, 3, 5]}, cv=LeaveOneOut())
        search.set_params(scoring="neg_mean_squared_error").fit(X, y)
        assert row.chosen == search.best_params_["n_neighbors"]
        assert_allclose(row.train_error, -search.score(X, y), atol=1e-12)
    chosen = swept.table().query("model == 'kNN-CV'").chosen
    assert has_line(swept.plot(terms="chosen"), FACTORS["noise"], chosen)


def test_cells_share_their_random_numbers():
    options = {"replicates": 3, "at": [[0.5]], "keep_predictions": True}
    cells = kx.sweep(
        kx.problems.linear, kx.Polynomial(0), [5, 6], factors={"noise_sd": [0, 1, 2]}, **options
    ).results
    means = {cell: result.predictions[:, 0, 0] for cell, result in cells.items()}
    assert_allclose(means[5, 2] - means[5, 0], 2 * (means[5, 1] - means[5, 0]))
    sixth = [kx.problems.linear().sample(6, replicate=r)[1][5] for r in range(3)]
    assert_allclose(6 * means[6, 1] - 5 * means[5, 1], sixth)


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("at", [None, 20, [[0.3]]], ids=["renewed", "drawn", "given"])
def test_a_difference_between_cells_is_sharp_and_honest(at):
    """A constant fitted to y = x + noise has mse = (x − its mean)² + (1 / 3 + sd²) / n."""
    options = {"factors": {"noise_sd": [1, 1.1]}, "replicates": 64, "at": at, "method": "sample"}
    found = []
    for seed in range(30):
        swept = kx.sweep(kx.problems.linear, kx.Polynomial(0), 5, seed=seed, **options)
        found.append(swept.difference((5, 1.1), (5, 1)))
    gaps, errors = np.array([(one.estimate - 0.21 / 5, one.se) for one in found]).T
    assert np.mean(abs(gaps) < 2 * errors) >= 0.83
    assert 0.6 < errors.mean() / gaps.std() < 1.6
    assert found[-1].se < swept.table().mse_se.min() / 2


def test_cells_that_cannot_be_paired_get_a_bound():
    swept = kx.sweep(kx.problems.linear(), MODELS, [10, 200], replicates=200)
    rows = swept.table().query("model == 'Linear'")
    found = swept.difference((10, 1), (200, 1), "Linear", of="variance")
    assert_allclose(
        [found.estimate, found.se], [-np.diff(rows.variance)[0], rows.variance_se.sum()]
    )
    with pytest.raises(ValueError, match=r"levels of n, p, such as \(10, 1\)"):
        swept.difference(10, 200)


@pytest.mark.exhaustive
def test_levels_of_any_kind_get_names_and_come_back_from_a_file(tmp_path):
    def problem(truth, law, flag, sd):
        return kx.Problem(lambda X: truth(X[:, 0]), law, sd)

    factors = {
        "truth": [np.sin, lambda x: x, lambda x: 2 * x],
        "law": {HOSTILE: kx.Uniform(), "bell": kx.Normal()},
        "flag": True,
        "sd": [None, np.float32(0.5)],
    }
    swept = design(problem=problem, factors=factors, n=5, replicates=2, checkpoint=tmp_path / "a")
    table = swept.table()
    assert list(table.truth.unique()) == ["sin", "<lambda> 2", "<lambda> 3"]
    assert list(table.law.unique()) == [HOSTILE, "bell"]
    assert len(list(tmp_path.iterdir())) == 12
    swept.save(tmp_path / "all.npz")
    loaded = kx.load(tmp_path / "all.npz")
    assert_frame_equal(loaded.table(), table, check_exact=True)
    assert (list(loaded.results), repr(loaded)) == (list(swept.results), repr(swept))
    assert not re.search(r"<b>|\$", loaded._repr_html_())
    for roles in ({"x": "law", "col": "truth"}, {"x": "sd", "row": "law"}, {"col": "sd"}):
        picture = io.StringIO()
        with plt.rc_context({"svg.fonttype": "none"}):
            loaded.plot(**roles)[0, 0].figure.savefig(picture, format="svg")
        assert HOSTILE.replace("<b>", "&lt;b&gt;") in picture.getvalue()
    with pytest.raises(ValueError, match="holds a whole sweep"):
        kx.simulate(correlated(1, 0), MODELS, 10, checkpoint=tmp_path / "all.npz")


def test_a_stored_sweep_still_opens():
    assert_same_table(kx.load(DATA / "v2" / "sweep.npz"), design(n=10, replicates=4))


def test_functions_get_what_they_name():
    def fixed(n, step):
        return kx.Problem(lambda X: X[:, 0], step * np.arange(n), 1)

    swept = kx.sweep(fixed, lambda step, n: kx.KNN(n // step), [3, 9], factors={"step": [1, 3]})
    assert_allclose(swept.table().variance, [1 / 3, 1 / 9, 1, 1 / 3])
    without_n = kx.sweep(lambda rows: fixed(rows, 1), kx.KNN(1), factors={"rows": [3, 5]})
    assert list(without_n.results) == [(3, 3), (5, 5)]
    both = kx.sweep(kx.problems.bump, kx.KNN(1), 5, [1, 2], factors={"noise_sd": 1}, replicates=2)
    assert list(both.results) == [(5, 1, 1), (5, 2, 1)]


@pytest.mark.exhaustive
def test_short_cells_side_by_side_give_the_same_sweep_in_the_same_order():
    def models(n):
        return kx.ThinPlate(0.1) if n == 400 else kx.KNN([1, 3])

    run = partial(kx.sweep, kx.problems.bump, models, [10, 400, 30], [1, 2], replicates=8, at=20)
    assert_frame_equal(run(threads=3).table(), run(threads=1).table(), rtol=1e-9)
    assert list(run(threads=2).results)[:3] == [(10, 1), (400, 1), (30, 1)]


def test_an_executor_gives_the_same_sweep(grid):
    with ThreadPoolExecutor(2) as pool:
        assert_same_table(design(executor=pool), grid)


def test_one_bar_counts_the_whole_design(capsys, tmp_path):
    design(replicates=4, n=10, checkpoint=tmp_path / "a")
    assert capsys.readouterr().err == ""
    design(replicates=500, rtol=0.5, checkpoint=tmp_path / "a", progress=True)
    shown = capsys.readouterr().err
    assert shown.count("\n") == 1
    assert "4.00k/4.00k" in shown


def test_a_design_can_grow_but_not_change(grid, tmp_path):
    design(n=10, factors={"rho": 0.0, "noise": 1.0}, replicates=4, checkpoint=tmp_path / "a")
    assert [path.name for path in tmp_path.iterdir()] == ["a.n10.noise1.rho0"]
    assert_same_table(design(checkpoint=tmp_path / "a"), grid)
    assert len(list(tmp_path.iterdir())) == 8
    with pytest.raises(ValueError, match=r"(?s)another study.*n = 10, noise = 0.5, rho = 0\."):
        design(problem=lambda noise, rho: correlated(2 * noise, rho), checkpoint=tmp_path / "a")
    kx.sweep(kx.problems.bump, kx.KNN(1), 5, 2, replicates=2, checkpoint=tmp_path / "b")
    assert (tmp_path / "b.n5.p2").exists()


def with_pause(seconds, calls):
    def problem(noise):
        def features(rng, n):
            calls.append((n, noise))
            time.sleep(seconds)
            return rng.random(n)

        return kx.Problem(lambda X: X[:, 0], features, noise)

    return {"problem": problem, "factors": {"noise": [1, 2]}, "replicates": 100}


def slow_design(path):
    design(**with_pause(0.004, []), checkpoint=path, checkpoint_seconds=0, engine="portable")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a fork server")
def test_a_killed_sweep_resumes_to_the_same_numbers(tmp_path):
    context, second = multiprocessing.get_context("forkserver"), tmp_path / "grid.n20.noise1"
    process, deadline = (
        context.Process(target=slow_design, args=(tmp_path / "grid",)),
        time.time() + 60,
    )
    process.start()
    while process.is_alive() and not second.exists() and time.time() < deadline:
        time.sleep(0.002)
    process.kill()
    process.join()
    assert kx.load(tmp_path / "grid.n10.noise1").replicates == 100
    assert not (tmp_path / "grid.n20.noise2").exists()
    calls = []
    resumed = design(**with_pause(0, calls), checkpoint=tmp_path / "grid")
    assert_same_table(resumed, design(**with_pause(0, [])))
    assert calls.count((10, 1)) == calls.count((20, 2)) - 100
    assert len(list(tmp_path.iterdir())) == 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"problem": correlated(1, 0)}, "give both"),
        ({"factors": None}, "give both"),
        ({"problem": "bump"}, "must be a Problem"),
        ({"problem": lambda noise, rho: None}, "must return a Problem, not None"),
        ({"factors": ["noise"]}, "must be a dict"),
        ({"factors": FACTORS | {"n": [1]}}, "give its levels once, as n="),
        ({"factors": FACTORS | {"model": [1]}}, "rename it"),
        ({"factors": FACTORS | {"rho": []}}, "rho must hold between 1"),
        ({"factors": FACTORS | {"rho": [0, 0.0]}}, "the level 0 twice"),
        ({"factors": FACTORS | {"tau": 1}}, "unexpected keyword argument 'tau'"),
        ({"factors": FACTORS | {"rho": [0, 1]}}, r"(?s)positive definite.*rho = 1\."),
        ({"factors": {"noise": range(1000), "rho": range(1000)}}, "2,000,000 cells"),
        ({"n": [10, 3]}, r"(?s)k=4 exceeds.*cell n = 3"),
        ({"n": None}, "Give n"),
    ],
)
def test_a_bad_design_is_refused_before_any_cell_runs(changes, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        design(**changes, checkpoint=tmp_path / "a")
    assert not list(tmp_path.iterdir())


def lines(ax):
    return [line.get_xydata() for line in ax.lines if len(line.get_xydata())]


def has_line(ax, x, y):
    wanted = np.column_stack([x, y])
    return any(xy.shape == wanted.shape and np.allclose(xy, wanted) for xy in lines(ax))


def test_each_panel_shows_its_cells(grid):
    panels, table = grid.plot(x="n", row="noise", col="rho"), grid.table()
    assert panels.shape == (2, 2)
    for (i, noise), (j, rho) in product(*map(enumerate, FACTORS.values())):
        assert panels[i, j].get_title() == f"noise = {noise}, rho = {rho}"
        rows = table[(table.noise == noise) & (table.rho == rho) & (table.value == 4)]
        assert has_line(panels[i, j], rows.n, rows.mse)
    assert [ax.get_title() for ax in grid.plot().flat] == [ax.get_title() for ax in panels.flat]


def test_factors_without_panels_get_curves(grid):
    table, given = grid.table(), Figure().subplots(1, 2)
    assert grid.plot(given, x="rho", col="n")[0, 1] is given[1]
    rows = table[(table.n == 20) & (table.noise == 1) & (table.model == "Linear")]
    assert has_line(given[1], rows.rho, rows.mse)
    floors = grid.plot(Figure().subplots(), terms="noise", best=True)
    assert all(has_line(floors, [10, 20], [level] * 2) for level in (0.25, 1))


def test_an_exploding_model_leaves_the_scale_and_a_noisy_cell_does_not():
    wild = design(models=[*MODELS, kx.Polynomial(5)], n=[21, 60], factors=FACTORS | {"noise": 1})
    panels, table = wild.plot(), wild.table()
    assert table.mse[table.model != "Polynomial"].max() < panels[0, 0].get_ylim()[1] < 30
    assert panels[0, 0].figure.legends[0].get_texts()[-1].get_text().startswith("Off the scale")
    noisy = design(factors={"noise": [1, 1.1, 100], "rho": 0}, at=[[0, 0]])
    assert noisy.plot(x="n", col="noise")[0, 2].get_ylim()[1] > noisy.table().mse.max()


def test_a_model_keeps_its_colour_where_another_is_missing():
    swept = design(models=lambda rho: MODELS[rho == 0 :], factors=FACTORS | {"noise": 1})
    left, right = swept.plot(col="rho", terms="mse")[0]
    table = swept.table().query("model == 'Linear'")
    colours = [
        line.get_color()
        for ax, rho in [(left, 0), (right, 0.6)]
        for line in ax.lines
        if list(line.get_ydata()) == list(table.mse[table.rho == rho])
    ]
    assert len(colours) == 2
    assert colours[0] == colours[1]


@pytest.mark.default_cases(1)
@pytest.mark.parametrize(
    "models", [kx.KNN(range(1, 41)), {k: kx.KNN(k + 1) for k in range(10)}], ids=["40", "10"]
)
def test_a_crowded_legend_is_short_and_clear_of_the_panels(models):
    panels = design(models=models, n=[40, 60], replicates=2).plot(best=False)
    figure = panels[0, 0].figure
    figure.draw_without_rendering()
    (legend,) = figure.legends
    assert len(legend.get_texts()) <= 12
    assert len(lines(panels[0, 0])) >= (10 if isinstance(models, dict) else 40)
    assert not any(legend.get_window_extent().overlaps(ax.get_tightbbox()) for ax in panels.flat)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"row": "p"}, "row='p' must be one of 'n', 'noise', 'rho'"),
        ({"x": "rho", "col": "rho"}, "must be different factors"),
        ({"ax": Figure().subplots(), "col": "rho"}, "1 by 2 panels, but ax holds 1"),
    ],
)
def test_a_bad_plot_is_refused_before_a_figure_is_made(grid, options, message):
    with pytest.raises(ValueError, match=message):
        grid.plot(**options)
    assert not plt.get_fignums()
