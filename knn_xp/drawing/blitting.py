"""Redrawing a few artists over a cached image of the rest of their figure."""

from collections.abc import Callable, Iterable
from typing import Any


class Blitter:
    """Redraws the artists that `list_artists` returns. Ticks and legends are far slower to draw."""

    def __init__(self, figure: Any, list_artists: Callable[[], Iterable[Any]]) -> None:
        self._figure = figure
        self._list_artists = list_artists
        self._artists: list[Any] = []
        self._background: Any = None
        figure.canvas.mpl_connect("draw_event", self._capture_background)

    def redraw_figure(self) -> None:
        """Request a draw of the whole figure, which also renews the cached image."""
        self._collect_artists()
        self._background = None
        self._figure.canvas.draw_idle()

    def update_artists(self, update: Callable[[], None]) -> None:
        """Call `update`, which may change, add or remove only the listed artists, and draw them."""
        was_stale = self._figure.stale
        update()
        if self._background is None:
            self.redraw_figure()
            return
        canvas = self._figure.canvas
        self._collect_artists()
        canvas.restore_region(self._background)
        self._draw_artists(canvas.get_renderer())
        canvas.blit(self._figure.bbox)
        # In interactive mode, pyplot would draw the whole of a stale figure again.
        self._figure.stale = was_stale

    def _collect_artists(self) -> None:
        self._artists = sorted(self._list_artists(), key=lambda artist: artist.get_zorder())
        for artist in self._artists:
            artist.set_animated(True)  # Axes then skip it, unless the figure is being saved.

    def _capture_background(self, event: Any) -> None:
        canvas = event.canvas
        self._background = None
        if canvas.is_saving():
            return
        # Only Agg has this method. ipympl can blit too, although its `supports_blit` is False.
        if hasattr(canvas, "get_renderer"):
            self._background = canvas.copy_from_bbox(self._figure.bbox)
        self._draw_artists(event.renderer)

    def _draw_artists(self, renderer: Any) -> None:
        for artist in self._artists:
            if artist.figure is not None:  # Clearing its axes has not removed it.
                artist.draw(renderer)
