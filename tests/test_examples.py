"""Every example runs as a script, draws its picture, and prints what the gallery says of it."""

import re
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from tests.backends import has_gpu

ROOT = Path(__file__).parents[1]
PRINTS = {
    "01_knn_fits": "",
    "02_train_and_test_error": r"Best k = 10, test error 0\.3252452",
    "03_metrics_and_scaling": r"KNN +23\.\d+\nKNN\(scale=True\) +3\.9",
    "04_mixture": r"Bayes rule 0\.22\d, KNN k=21 0\.23",
    "05_bias_and_variance": r"Fixed design: variance 0\.0083.*\nRandom design: variance 0\.03",
    "06_polynomials": r"Best: Polynomial degree=6",
    "07_curse_of_dimensionality": r"at p = 10: 0\.5[12]",
    "08_least_squares": r"x₁: 1\.(79|80)",
    "09_consistency": r"the best is KNN\(statistic='median'\)",
    "10_smoothers": r"(.* 0\.02\d+\n){4}",
    "11_train_and_test_over_many_sets": r"least with [89] columns",
    "12_knn_and_nested_linear_fits": r"k=9 .* 0\.16.*\n.*k=1[579] .*\n(.*columns=10 .*\n){2}",
    "13_what_cross_validation_estimates": r"a correlation of -0\.2\d",
    "14_a_small_paper": "",
    "15_double_descent": r"6: simulated 3\.[34].* 3\.385\np = 90: simulated 3\.[45].* 3\.515",
    "16_coverage": r"n = 320: classical 0\.7\d+, HC0 0\.9\d+, HC3 0\.9[45]",
    "17_lasso_and_best_subset": r"0\.05 +1\.08\d +1\.08\d +1\.0[56]\d +1\.06\d",
}


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("backend", ["numpy", "cupy"] if has_gpu() else ["numpy"])
@pytest.mark.parametrize("name", PRINTS)
def test_example(name, backend, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name, "--backend", backend, "--out", "picture.png"])
    with plt.rc_context():
        figure = runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")[
            "figure"
        ]
    plt.close(figure)
    assert re.search(PRINTS[name], capsys.readouterr().out)
    assert [path.name for path in tmp_path.iterdir()] == ["picture.png"]
    assert plt.imread("picture.png").std() > 0.05
    assert all(ax.lines or ax.collections for ax in figure.axes)


def test_the_gallery_shows_every_example():
    gallery = (ROOT / "docs" / "gallery.md").read_text(encoding="utf-8")
    assert sorted(path.stem for path in (ROOT / "examples").glob("*.py")) == list(PRINTS)
    for name in PRINTS:
        assert f"(../examples/{name}.py)" in gallery
        assert f"(images/{name}.png)" in gallery
        assert (ROOT / "docs" / "images" / f"{name}.png").exists()
