"""A figure with sliders: one fit, and the error over many training sets, as the set-up changes."""

__lazy_modules__ = [
    "matplotlib.backend_bases",
    "matplotlib.layout_engine",
    "matplotlib.pyplot",
    "matplotlib.widgets",
]

import logging
from dataclasses import replace
from functools import lru_cache
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.backend_bases import FigureManagerBase
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.widgets import Button, Slider

from knn_xp.backend import Array
from knn_xp.drawing import style
from knn_xp.drawing.blitting import Blitter
from knn_xp.models.external.estimator import as_models
from knn_xp.models.losses import Loss
from knn_xp.problems import Problem
from knn_xp.results import Result
from knn_xp.studies.explorer_panels import draw_fit_panel, draw_study_panel
from knn_xp.studies.simulate import simulate

# The sliders end at these multiples of the initial values.
_MAX_N_FACTOR = 5
_MAX_NOISE_FACTOR = 3
_NOISE_STEPS = 60
_CACHED_STUDIES = 32
_NON_INTERACTIVE_MESSAGE = (
    "The sliders of plots.explore cannot move, because Matplotlib's back end %r is not "
    "interactive. In a notebook, run `%%pip install ipympl`, restart Jupyter, and run "
    "`%%matplotlib widget` before explore. In a script, install a GUI toolkit "
    "(`pip install PySide6`), leave MPLBACKEND unset, and call plt.show()."
)

_logger = logging.getLogger(__name__)


def explore(
    problem: Problem, model: Any, n: int | None = None, *, replicates: int = 100, seed: int = 0
) -> "Explorer":
    """Make a figure with sliders for the setting, n and the noise, and a button for a new draw.

    The left panel shows the fit to one training set, and the right one the error and its parts
    over `replicates` of them. Show it with `plt.show()`, or in a notebook after
    `%matplotlib widget`. Under a non-interactive back end, a log message says what to install.

    Parameters
    ----------
    problem : Problem
        The noise slider sets the standard deviation of normal noise, or multiplies any other noise.
        For classes, it sets the fraction of labels that are drawn at random.
    model : model, list of models, or dict of models by name
        The setting slider runs through all of their settings.
    n : int, optional
        The initial number of training rows; by default 80. A fixed design has no slider for it.
    replicates : int, default 100
        The number of training sets in each simulation. Lower it for a slow model.
    seed : int, default 0
        The seed of the training sets.

    Returns
    -------
    explorer : Explorer

    Examples
    --------
    >>> from knn_xp import KNN, problems
    >>> explorer = explore(problems.cosine_cubic(), KNN(k=range(1, 31)), n=80)
    >>> explorer.sliders["setting"].set_val(3)
    >>> explorer.axes[0].get_title()
    'KNN k=3, draw 1'
    >>> plt.close(explorer.figure)
    """
    return Explorer(problem, model, n, replicates, seed)


class Explorer:
    """What `explore` returns.

    Attributes
    ----------
    figure, axes
        The Matplotlib figure, and its two panels.
    sliders : dict
        The sliders "setting" (its number, from 1), "n" and "noise", for those that can vary.
    button : matplotlib.widgets.Button
        The button that draws a new training set.
    study : Result
        The simulation on the right.
    """

    def __init__(
        self, problem: Problem, model: Any, n: int | None, replicates: int, seed: int
    ) -> None:
        if not isinstance(problem, Problem):
            raise TypeError(f"problem must be a Problem, not {type(problem).__name__}.")
        n = problem.size(80 if n is None and not problem.is_fixed else n)
        self._problem = problem
        self._models = as_models(model)
        self._seed = seed
        self._n = n
        self._replicate = 0

        @lru_cache(_CACHED_STUDIES)
        def run_study(n: int, noise: float) -> Result:
            noisy = _set_noise_level(problem, noise)
            return simulate(noisy, self._models, n, replicates, seed=seed, progress=False)

        name, noise, max_noise = _get_noise_range(problem, n, seed)
        self._run_study = run_study
        self.study = run_study(n, noise)
        count = len(self.study.settings)
        ranges: dict[str, tuple[str, float, float, float, float]] = {}
        if count > 1:
            ranges["setting"] = ("Setting", 1, count, self.study.best.row + 1, 1)
        if not problem.is_fixed:
            ranges["n"] = ("Training rows, n", self._find_min_rows(), _MAX_N_FACTOR * n, n, 1)
        ranges["noise"] = (name, 0, max_noise, noise, max_noise / _NOISE_STEPS)

        self.figure = plt.figure(figsize=(11.5, 6.2), layout="constrained")
        panels, controls = self.figure.subfigures(2, 1, squeeze=False, height_ratios=[5, 1]).flat
        self.axes = panels.subplots(1, 2)
        self.sliders = {}
        for row, (key, (label, low, high, start, step)) in enumerate(ranges.items()):
            ax = controls.add_axes((0.17, 0.7 - 0.28 * row, 0.47, 0.2))
            self.sliders[key] = Slider(
                ax, label, low, high, valinit=start, valstep=step, valfmt="%.4g", color=style.BLUE
            )
            self.sliders[key].valtext.set(**style.LITERAL)
            # A slider would draw the figure before the panels have changed, and again after.
            self.sliders[key].drawon = False
            self.sliders[key].on_changed(
                self._show_setting if key == "setting" else self._draw_panels
            )
        self.button = Button(controls.add_axes((0.85, 0.3, 0.12, 0.42)), "New draw")
        self.button.on_clicked(self._show_next_draw)
        # Matplotlib holds widgets weakly, and they must last as long as their figure.
        vars(self.figure)["explorer"] = self
        self._blitter = Blitter(self.figure, self._list_setting_artists)
        self.figure.canvas.mpl_connect("resize_event", self._update_layout)
        self._draw_panels()
        # Every interactive back end has a manager class of its own.
        if type(self.figure.canvas.manager) is FigureManagerBase:
            # Not a warning: scripts that set the sliders and save the figure are valid programs.
            _logger.warning(_NON_INTERACTIVE_MESSAGE, plt.get_backend())

    def _find_min_rows(self) -> int:
        """The fewest rows to which every setting can be fitted."""
        rule = Loss.checked(None, labelled=self._problem.classifies)
        p = self._problem.sample(self._n, seed=self._seed)[0].shape[1]
        low = min(self._n, max(5, self._n // 10))
        high = self._n
        while low < high:
            middle = (low + high) // 2
            try:
                for model in self._models:
                    model.check(middle, p, rule)
                high = middle
            except ValueError:
                low = middle + 1
        return low

    def _read_slider(self, name: str, default: float) -> float:
        slider = self.sliders.get(name)
        return float(np.clip(slider.val, slider.valmin, slider.valmax)) if slider else default

    def _show_next_draw(self, _: Any) -> None:
        self._replicate += 1
        self._draw_panels()

    def _draw_panels(self, _: Any = None) -> None:
        """Fit every setting to the current training set, and draw both panels again."""
        n = round(self._read_slider("n", self._n))
        noise = self._read_slider("noise", 0)
        problem = _set_noise_level(self._problem, noise)
        self.study = self._run_study(n, noise)
        left, right = self.axes
        for ax in self.axes:
            ax.clear()
        self._show_fit = draw_fit_panel(
            left, problem, self._models, n, seed=self._seed, replicate=self._replicate
        )
        self._move_marker = draw_study_panel(right, self.study)
        right.set_title(f"Over {self.study.replicates:,} training sets of {n:,} rows")
        self._update_setting_artists()
        self._update_layout()

    def _show_setting(self, _: Any) -> None:
        self._blitter.update_artists(self._update_setting_artists)

    def _update_setting_artists(self) -> None:
        row = round(self._read_slider("setting", 1)) - 1
        self._show_fit(row)
        self._move_marker(row)
        name = style.shortened(str(self.study.settings[row]), 44)
        self.axes[0].title.set(text=f"{name}, draw {self._replicate + 1}", **style.LITERAL)
        if "setting" in self.sliders:
            self.sliders["setting"].valtext.set_text(style.shortened(name, 30))

    def _list_setting_artists(self) -> list[Any]:
        """List the artists that change with the setting, and those that they could cover."""
        if "setting" not in self.sliders:
            return []
        left, right = self.axes
        slider = self.sliders["setting"]
        marker = right.lines[0]
        fit_artists = [*left.images, *left.collections, *left.lines, *left.spines.values()]
        slider_artists = [*slider.ax.patches, *slider.ax.lines, slider.valtext]
        return [*fit_artists, left.title, marker, *slider_artists]

    def _update_layout(self, _: Any = None) -> None:
        """Lay the figure out once. A layout engine that stayed on would run in every draw."""
        ConstrainedLayoutEngine().execute(self.figure)
        self.figure.set_layout_engine("none")
        self._blitter.redraw_figure()


def _get_noise_range(problem: Problem, n: int, seed: int) -> tuple[str, float, float]:
    """The name of the noise slider, where it starts and where it ends."""
    if problem.classifies:
        return "Random labels", 0.0, 1.0
    if problem.noise or callable(problem.noise_sd):
        return "Noise, as a multiple", 1.0, _MAX_NOISE_FACTOR
    sd = problem.noise_sd or 0.0
    max_sd = _MAX_NOISE_FACTOR * sd or float(problem.sample(n, seed=seed)[1].std()) or 1.0
    return "Noise, σ", sd, max_sd


def _set_noise_level(problem: Problem, level: float) -> Problem:
    """`problem` with its noise slider at `level`."""
    probabilities = problem.probabilities
    noise = problem.noise
    sd = problem.noise_sd
    if probabilities:

        def mix_with_uniform(X: Array) -> Array:
            values = np.asarray(probabilities(X), float)
            classes = max(2, values.size // len(X))
            return (1 - level) * values + level / classes

        # A plain problem, since the mixture draws its labels without asking for probabilities.
        return (
            Problem(features=problem.features, probabilities=mix_with_uniform) if level else problem
        )
    if noise:
        return replace(problem, noise=lambda rng, X: level * np.asarray(noise(rng, X)))
    if callable(sd):
        return replace(problem, noise_sd=lambda X: level * np.asarray(sd(X)))
    return replace(problem, noise_sd=level)
