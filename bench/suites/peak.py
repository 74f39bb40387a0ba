"""The 8-bit product that filters wide rows, on one thread, as a share of the processor's peak."""

import functools
import timeit

import numba
import numpy as np

from bench.harness import Check
from bench.suites.search import normal
from knn_xp.backend import Context
from knn_xp.kernels.cpu.search import int8_filter
from knn_xp.kernels.cpu.search.panels import PANEL_ROWS, allocate_uninitialised, load16
from knn_xp.kernels.cpu.search.tree import ScreenedTree
from knn_xp.kernels.cpu.vectors.byte_products import accumulate_byte_products
from knn_xp.kernels.cpu.vectors.simd import pointer, store

_GROUP = 256


@numba.njit
def _multiply_and_add(values, rounds):
    """The product's instructions and nothing else, on values in the nearest cache."""
    a = b = c = d = load16(values, 0)
    for i in range(rounds):
        factor = load16(values, i % 64 * PANEL_ROWS)
        for j in range(0, len(values), 4 * PANEL_ROWS):
            a = accumulate_byte_products(a, factor, load16(values, j))
            b = accumulate_byte_products(b, factor, load16(values, j + PANEL_ROWS))
            c = accumulate_byte_products(c, factor, load16(values, j + 2 * PANEL_ROWS))
            d = accumulate_byte_products(d, factor, load16(values, j + 3 * PANEL_ROWS))
    store(values, 0, a ^ b ^ c ^ d)


@numba.njit(_nrt=False)
def _filter_all_panels(quantised, p, queries):
    codes = pointer(quantised.codes, 0)
    positions = pointer(quantised.positions, 0)
    for panel in range(len(quantised.int8.codes)):
        int8_filter.filter_panel(quantised.int8, panel, p, queries, _GROUP, codes, positions)


def _rate(job, products):
    """Billions of multiply-adds a second."""
    return products / min(timeit.repeat(job, number=1, repeat=6)) / 1e9


@functools.cache
def _peak():
    values, rounds = allocate_uninitialised((4096,), np.int32), 200_000
    values[:] = 0
    return _rate(lambda: _multiply_and_add(values, rounds), rounds * values.nbytes)


def share(n, p):
    (X, queries), ctx = normal(n, 4 * _GROUP, p, np.float32), Context.of(threads=1)
    tree = ScreenedTree(X, 2, 0, ctx)
    int8_queries = int8_filter.Int8Queries.allocate(_GROUP, p)
    int8_queries.bound_terms[:] = np.inf  # so that no row passes
    alone = _rate(lambda: _filter_all_panels(tree.quantised, p, int8_queries), X.size * _GROUP)
    whole = _rate(lambda: tree.query(queries, 10, ctx), X.size * len(queries))
    shares = f"the product {alone / _peak():.0%}, a whole query {whole / _peak():.0%}"
    return True, f"{shares}, of {_peak():.0f} billion multiply-adds a second"


def rows(options):
    for n, p in [(54_000, 16), (30_000, 64), (77_000, 128), (47_000, 768)]:
        yield Check(f"share of the peak: n={n} p={p}", functools.partial(share, n, p))
