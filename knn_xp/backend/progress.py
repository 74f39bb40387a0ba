"""Signs of life during a long wait, for a person at a terminal or a notebook."""

__lazy_modules__ = ["tqdm"]

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

_QUIET_SECONDS = 2

Tick = Callable[[int], object]


def is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


@contextmanager
def progress_bar(
    total: int | None, unit: str, show: bool | Tick | None, done: int = 0
) -> Iterator[Tick]:
    """A function to call with each count of finished work. With `show` None, it decides.

    If `show` is such a function, this work is a part of that bar's. It adds `total` to it, also
    if it ends early.
    """
    if callable(show):
        left = total or 0

        def tick(count: int) -> None:
            nonlocal left
            show(count := min(count, left))
            left -= count

        tick(done)
        yield tick
        tick(left)
        return
    if not (is_watched() if show is None else show):
        yield lambda count: None
        return
    delay = 0 if show else _QUIET_SECONDS
    with tqdm(total=total, initial=done, unit=f" {unit}", unit_scale=True, delay=delay) as bar:
        yield bar.update
