"""The HTML and text views of results and fits, parsed and compared with their own numbers."""

import pickle
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

import knn_xp as kx
from knn_xp.drawing import reports
from knn_xp.results import Sweep

PROBLEM = kx.problems.cosine_cubic()
X, Y = kx.problems.friedman1(5).sample(40)
MARKUP = "<script>$x$ & $y$"


class View:
    """The parsed HTML of a value. Parsing it as XML also checks that every element is closed."""

    def __init__(self, value):
        self.html = value if isinstance(value, str) else value._repr_html_()
        root = ElementTree.fromstring(self.html.replace("<br>", "\n"))
        self.text = "\n".join("".join(element.itertext()) for element in root.iter("p"))
        self.tables = []
        self.highlighted_rows = []
        for table in root.iter("table"):
            header, *rows = table.iter("tr")
            cells = [[read_cell(cell) for cell in row] for row in rows]
            self.tables.append(pd.DataFrame(cells, columns=[read_cell(cell) for cell in header]))
            self.highlighted_rows += [
                index for index, row in enumerate(rows) if row.find("td/strong") is not None
            ]


def read_cell(element):
    return "".join(element.itertext()).strip()


def assert_estimates_match(cells, values, errors):
    """Assert that `cells` are "value ± error", rounded at the second digit of the error."""
    actual = np.array([cell.split("±") for cell in cells], float)
    assert np.all(abs(actual - np.column_stack([values, errors])) <= 0.06 * np.c_[errors])


def make_frame():
    frame = pd.DataFrame(
        {"area": X[:, 0], MARKUP: np.where(X[:, 3] > 0.5, MARKUP, "b"), "unit": "m"}
    )
    frame.loc[:2, "area"] = np.nan
    return frame


def test_a_table_keeps_its_ends_and_highlighted_rows():
    rows = np.arange(1000 * 50).reshape(1000, 50)
    table = reports.Table([str(index) for index in range(50)], rows, 1, highlighted_rows=[500])
    view = View(reports.format_html([table]))
    (actual,) = view.tables
    expected = [*range(0, 1500, 50), "...", 25000, "...", *range(48500, 50000, 50)]
    assert actual["0"].tolist() == [str(value) for value in expected]
    assert view.highlighted_rows == [31]
    assert actual.shape[1] == 21
    assert actual["49"].iloc[-1] == "49999"
    assert "\n25000 " in reports.format_text([table])


def test_text_is_never_markup():
    table = reports.Table([MARKUP], [[MARKUP], ["x" * 10_000]], 1)
    view = View(reports.format_html([[MARKUP], table]))
    assert view.text == view.tables[0][MARKUP][0] == MARKUP
    assert "<script" not in view.html
    assert "$" not in view.html
    assert len(view.html) < 2000


def test_a_study_marks_its_best_row():
    study = kx.simulate(PROBLEM, kx.KNN([1, 5, 30]), 40, 20, at=10)
    view = View(study)
    table = study.table()
    assert view.highlighted_rows == [table.mse.argmin()] == [1]
    assert_estimates_match(view.tables[0].mse, table.mse, table.mse_se)


def test_a_sweep_is_one_table():
    def make_problem(noise):
        return kx.problems.cosine_cubic(noise_sd=noise)

    factors = {"noise": [0.1, 3]}
    sweep = kx.sweep(make_problem, kx.KNN([1, 9]), [20, 30], factors=factors, replicates=8, at=10)
    view = View(sweep)
    (actual,) = view.tables
    table = sweep.table()
    for name in ("n", "noise", "noise_term"):
        assert_allclose(actual[name].astype(float), table[name])
    assert_estimates_match(actual.mse, table.mse, table.mse_se)
    assert view.highlighted_rows == sorted(table.groupby(["n", "noise"]).mse.idxmin())
    assert repr(sweep).count("setting") == 1


def test_a_long_sweep_shows_the_best_settings_of_its_first_and_last_cells():
    study = kx.simulate(PROBLEM, [kx.Polynomial([0, 1]), kx.KNN([20, 4, 1])], 30, 2, at=5)
    sweep = Sweep({(30, level): study for level in range(1000)}, ("n", "level"))
    view = View(sweep)
    (actual,) = view.tables
    assert len(actual) <= 61
    best_degree = study.table().mse[:2].argmin()
    assert set(actual.setting) == {f"degree={best_degree}", "k=4", "..."}
    assert actual.level.iloc[[0, -1]].tolist() == ["0", "999"]
    assert view.highlighted_rows == np.flatnonzero(actual.setting == "k=4").tolist()
    assert "best setting" in view.text
    assert len(view.text) < 2000


def test_least_squares_shows_its_table(be):
    fit = kx.lstsq(be.array(X), be.array(Y), cov="HC3")
    view = View(fit)
    (actual,) = view.tables
    expected = np.linalg.lstsq(np.c_[np.ones(40), X], Y)[0]
    assert_allclose(actual.coef.astype(float), expected, rtol=1e-4)
    assert_allclose(actual.iloc[:, 1:].astype(float), fit.table().iloc[:, 1:], rtol=1e-4)
    assert "HC3" in view.text
    assert "AIC" in view.text


def test_a_batch_of_least_squares_fits_stays_short():
    view = View(kx.lstsq(*PROBLEM.sample(10, replicate=range(500))))
    assert len(view.tables[0]) == 61
    assert view.tables[0].member.iloc[-1] == "499"
    assert len(view.text) < 1000


def test_a_linear_fit_shows_the_coefficients_of_each_setting_and_target(be):
    targets = np.c_[Y, 1 - Y]
    fit = kx.Polynomial([0, 1]).fit(be.array(X), be.array(targets))
    (actual,) = View(fit).tables
    expected = np.linalg.lstsq(np.c_[np.ones(40), X], targets)[0]
    assert_allclose(actual["degree=1, target 1"].astype(float), expected[:, 1], rtol=1e-4)
    assert_allclose(actual["degree=0, target 0"].astype(float), [Y.mean(), *[0] * 5], rtol=1e-4)
    assert "40 rows, 5 columns, 2 targets" in repr(fit)


def test_a_fit_shows_what_it_chose_and_preprocessed(tmp_path):
    frame = make_frame()
    models = [kx.Preprocessed(kx.KNN(15)), kx.Preprocessed(kx.Ridge([0.5, 1e4]))]
    fit = kx.Tuned(models, cv=2).fit(frame, Y)
    view = View(fit)
    columns, coefficients = view.tables
    assert "Chosen: Preprocessed(Ridge) alpha=0.5" in view.text
    assert f"cv_error {fit.cv_error:.5g}" in view.text
    assert columns.column.tolist() == list(frame.columns)
    assert columns.missing.tolist() == ["3", "0", "0"]
    assert columns.preprocessing.tolist() == [
        f"fill value {frame.area.median():.6g}",
        f"2 indicators: {MARKUP}, b",
        "ignored: constant",
    ]
    assert_allclose(coefficients.coef[1:].astype(float), fit.coef[0], rtol=1e-4)
    fit.save(tmp_path / "fit.npz")
    assert repr(kx.load(tmp_path / "fit.npz")) == repr(pickle.loads(pickle.dumps(fit))) == repr(fit)


@pytest.mark.parametrize("is_preprocessed", [False, True])
def test_a_fit_shows_its_learned_weights(is_preprocessed):
    model = kx.KNN(3, feature_weights="learn")
    fit = kx.Preprocessed(model).fit(make_frame(), Y) if is_preprocessed else model.fit(X, Y)
    (actual,) = View(fit).tables
    assert actual.column.tolist() == [str(name) for name in fit.feature_weights.index]
    assert_allclose(actual["learned weight"].astype(float), fit.feature_weights, atol=0.0051)


def test_showing_a_batch_trains_nothing(monkeypatch):
    fit = kx.Tuned(kx.Ridge([1, 2])).fit(*PROBLEM.sample(10, replicate=range(50)))
    monkeypatch.setattr(kx.Tuned, "train", lambda *arguments: pytest.fail("The fit was trained."))
    assert "50 training sets of 10 rows, 1 column;" in repr(fit)
    assert View(fit).tables == []


@pytest.mark.parametrize(
    ("model", "y", "expected"),
    [
        (kx.KNN(range(1, 31)), Y, "k = 1, 2, 3, ..., 28, 29, 30 (30 settings)"),
        (kx.KNN(3), np.where(Y > 14, MARKUP, "low"), f"Classes: {MARKUP}, low"),
        (kx.Lasso([0.5, 1], relaxation=[0, 1]), Y, "alpha, relaxation = (0.5, 0), "),
        (kx.Grid(DecisionTreeRegressor(), max_depth=[1, None]), Y, "max_depth = 1, None"),
        (kx.Tuned(DecisionTreeRegressor(), cv=2), Y, "Chosen: DecisionTreeRegressor()"),
        (kx.Preprocessed(kx.KNN(3), transformer=StandardScaler()), Y, "Fitted to 40 rows;"),
    ],
)
def test_both_views_of_a_fit_describe_it(model, y, expected):
    fit = model.fit(X, y)
    assert expected in repr(fit)
    assert expected in View(fit).text
