"""A linear model of each algorithm's run time.

`count_operations` turns the shape of a search into terms such as "m × n × p". For each algorithm,
`costs.csv` gives the seconds per unit of each term on one thread, to build and to query.
`python -m bench.costs` fits them, on a processor with AVX2. Terms that count vector instructions
are scaled for other processors. The CUDA rows are estimates until it has run on a GPU.
"""

import csv
import functools
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from knn_xp.kernels.contracts.batched_scan import count_equivalent_rows, should_use_products
from knn_xp.search.algorithms.registry import ALGORITHMS, SearchAlgorithm, SearchShape

COSTS_PATH = Path(__file__).with_name("costs.csv")
PHASES = ("build", "query")

# The terms that count vector instructions: on floats, and on the bytes of the 8-bit filter.
_FLOAT_TERMS = {
    "cpu scan": ["vectors np"],
    "cpu levels": ["mnp"],
    "cpu lanes": ["lanes np", "lanes kk"],
    "cpu slabs": ["lanes kk", "m slab"],
    "cpu tree": ["m leaf", "m near"],
}
_BYTE_TERMS = {"cpu screen": ["m far", "m far p"]}


class VectorFactors(NamedTuple):
    """A processor's instruction counts, relative to AVX2's, for which the table is fitted."""

    floats: float
    bytes: float


# By NumPy's name for an instruction set; the first that the processor has applies. AVX-512 counts
# as AVX2, because many processors halve its rate. ASIMDDP is Arm's dot product.
_VECTOR_FACTORS = {
    "X86_V3": VectorFactors(floats=1, bytes=1),
    "X86_V2": VectorFactors(floats=2, bytes=2),
    "ASIMDDP": VectorFactors(floats=2, bytes=1.3),
}
_DEFAULT_VECTOR_FACTORS = VectorFactors(floats=2, bytes=5)


class CostEstimate(NamedTuple):
    """The predicted time of `algorithm` for one `SearchShape`, on one thread."""

    algorithm: SearchAlgorithm
    build_seconds: float
    query_seconds: float

    @property
    def total_seconds(self) -> float:
        return self.build_seconds + self.query_seconds


@functools.lru_cache(1024)
def estimate_costs(shape: SearchShape, family: str | None) -> tuple[CostEstimate, ...]:
    """Return an estimate for each algorithm of `family` that supports `shape`, fastest first.

    `family` is "cpu" or "cuda" for kernels, and None for portable code.
    """
    operation_counts = np.array(list(count_operations(shape).values()))
    coefficients = load_coefficients()
    estimates = []
    for algorithm in ALGORITHMS:
        if algorithm.family == family and algorithm.supports(shape):
            seconds = coefficients[algorithm.name] @ operation_counts
            estimates.append(CostEstimate(algorithm, *seconds.tolist()))
    return tuple(sorted(estimates, key=lambda estimate: estimate.total_seconds))


def count_operations(shape: SearchShape) -> dict[str, float]:
    """Return the terms of the cost model for a whole batch, keyed by column of `costs.csv`."""
    batch, n, p, m, k = shape[:5]
    leaf_size = shape.leaf_size
    dimension = shape.intrinsic_dimension or p
    # Boxes fit a Manhattan ball worse, as if it had more dimensions.
    dimension_factor = 1.3 if shape.power < 2 else 1
    effective_dimension = min(100, dimension * dimension_factor)
    # The rows that one query visits in a tree, at two rates of growth with the dimension.
    near_rows = n / (1 + n / (k + 8) * 1.6**-effective_dimension)
    far_rows = n / (1 + n / (k + 8) * 2.2**-effective_dimension)
    # The rows that one query visits in slabs.
    slab_rows = n * min(1, 8 / m + 2.5 * (k / n) ** (1 / p))
    lane_count = m + -m % 8  # the queries, padded to whole vectors
    vector_count = math.ceil(m / (16 if shape.is_float32 else 8))
    # The rows that a scan of every row measures exactly, or what costs as much.
    scanned_rows: float = n
    if shape.power == 2 and should_use_products(n, p, m, k, needs_sums=True):
        scanned_rows = count_equivalent_rows(n, m, k, needs_sums=True)
    counts_per_set = {
        "set": 1,
        "n": n,
        "np": n * p,
        "n log n": n * math.log2(n),
        "n levels": n * max(0, math.log2(n / leaf_size)),
        "m": m,
        "mp": m * p,
        "mk": m * k,
        "mkp": m * k * p,
        "mk log k": m * k * math.log2(k),
        "mk log n/k": m * k * math.log2(n / k),
        "mn": m * n,
        "mnp": m * n * p,
        "lanes np": lane_count * scanned_rows * p,
        "lanes kk": lane_count * k**1.5,
        "m sqrt nk": m * math.sqrt(n * k * (p + 30)),
        "m leaf": m * min(n, leaf_size) * (p + 2),
        "m near": m * near_rows * (p + 2),
        "m far": m * far_rows,
        "m far p": m * far_rows * p,
        "read": min(n, m * (far_rows + leaf_size)) * p,
        "m slab": lane_count * slab_rows * (p + 2),
        "vectors np": vector_count * n * p,
    }
    return {"call": 1} | {term: batch * count for term, count in counts_per_set.items()}


@functools.cache
def load_coefficients() -> dict[str, np.ndarray]:
    """Return each algorithm's seconds per operation, `(phases, terms)`, by name."""
    header, *rows = csv.reader(COSTS_PATH.read_text("utf-8").splitlines())
    terms = header[2:]
    coefficients = {algorithm.name: np.zeros((len(PHASES), len(terms))) for algorithm in ALGORITHMS}
    for name, phase, *cells in rows:
        coefficients[name][PHASES.index(phase)] = [float(cell or 0) for cell in cells]

    factors = get_vector_factors()
    for vector_terms, factor in ((_FLOAT_TERMS, factors.floats), (_BYTE_TERMS, factors.bytes)):
        for name, scaled_terms in vector_terms.items():
            coefficients[name][:, np.isin(terms, scaled_terms)] *= factor
    return coefficients


def get_vector_factors() -> VectorFactors:
    """Return this processor's factors. NumPy knows its instructions, without importing LLVM."""
    extensions = np.show_config(mode="dicts")["SIMD Extensions"]
    available = {*extensions.get("baseline", ()), *extensions.get("found", ())}
    for name, factors in _VECTOR_FACTORS.items():
        if name in available:
            return factors
    return _DEFAULT_VECTOR_FACTORS
