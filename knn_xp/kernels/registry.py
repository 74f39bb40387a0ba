"""One row for each kernel. Importing this module imports neither Numba nor CuPy.

To add a kernel, describe its operation in `contracts/`, write its modules, and add a row here. A
CPU module also defines a warm-up function, which takes a `Context` and calls every compiled
function with every combination of argument types that the module can pass to it.
"""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

from knn_xp.kernels.contracts.donors import DonorKernel
from knn_xp.kernels.contracts.feature_weights import SurrogateKernel
from knn_xp.kernels.contracts.knn import KNNKernel, ResampleRanksKernel
from knn_xp.kernels.contracts.local_polynomial import LocalPolynomialKernel
from knn_xp.kernels.contracts.partition import PartitionKernel
from knn_xp.kernels.contracts.polynomial import PolynomialKernel
from knn_xp.kernels.contracts.random import RandomKernel
from knn_xp.kernels.contracts.ridge import RidgeKernel
from knn_xp.kernels.contracts.search import HammingJaccardKernel
from knn_xp.kernels.contracts.shared_ties import SharedTieKernel
from knn_xp.kernels.contracts.sparse_regression import (
    CorrelationKernel,
    LassoKernel,
    PredictionSumsKernel,
    SubsetKernel,
)
from knn_xp.kernels.contracts.sparse_search import InvertedIndexKernel
from knn_xp.kernels.contracts.spline import SplineKernel
from knn_xp.kernels.contracts.thin_plate import ThinPlateKernel


@dataclass(frozen=True)
class KernelSpec[T]:
    """A kernel whose CPU and CUDA modules implement the Protocol `T`."""

    name: str
    cpu_module: str | None = None
    """The module's name in `knn_xp.kernels.cpu`."""
    cuda_module: str | None = None
    """The module's name in `knn_xp.kernels.cuda`."""
    compile_seconds: float = 0
    """The time to compile the CPU kernel, as `python -m bench.costs kernels` prints it."""
    warm_up_function: str = "warm_up"
    """The name of the warm-up function in `cpu_module`. Kernels that share a module differ here."""

    def get_module_name(self, family: str) -> str | None:
        """Return the qualified name of the module for `family`, "cpu" or "cuda", if it has one."""
        module = self.cpu_module if family == "cpu" else self.cuda_module
        return None if module is None else f"knn_xp.kernels.{family}.{module}"


RANDOM: KernelSpec[RandomKernel] = KernelSpec(
    "random", cpu_module="random", cuda_module="random.philox", compile_seconds=1
)

POLYNOMIAL: KernelSpec[PolynomialKernel] = KernelSpec(
    "polynomial",
    cpu_module="polynomial.least_squares",
    cuda_module="polynomial.least_squares",
    compile_seconds=7,
)
# Studies need no residuals, so `compute_residuals` is compiled separately.
POLYNOMIAL_RESIDUALS: KernelSpec[PolynomialKernel] = KernelSpec(
    "polynomial_residuals",
    cpu_module="polynomial.least_squares",
    cuda_module="polynomial.least_squares",
    compile_seconds=4,
    warm_up_function="warm_up_residuals",
)
RIDGE: KernelSpec[RidgeKernel] = KernelSpec("ridge", cpu_module="ridge.sums", compile_seconds=6)

# Unweighted means are compiled separately from the other aggregation rules, which take longer.
KNN_MEANS: KernelSpec[KNNKernel] = KernelSpec(
    "knn_means",
    cpu_module="knn.fused",
    cuda_module="knn.fused",
    compile_seconds=4,
    warm_up_function="warm_up_means",
)
KNN_RULES: KernelSpec[KNNKernel] = KernelSpec(
    "knn_rules",
    cpu_module="knn.fused",
    cuda_module="knn.fused",
    compile_seconds=7,
    warm_up_function="warm_up_rules",
)
SHARED_TIES: KernelSpec[SharedTieKernel] = KernelSpec(
    "shared_ties", cpu_module="knn.shared_ties", compile_seconds=2
)
FEATURE_WEIGHTS: KernelSpec[SurrogateKernel] = KernelSpec(
    "feature_weights", cpu_module="feature_weights", compile_seconds=2
)
RESAMPLE_RANKS: KernelSpec[ResampleRanksKernel] = KernelSpec(
    "resample_ranks", cuda_module="knn.resample_ranks"
)

LOCAL_POLYNOMIAL: KernelSpec[LocalPolynomialKernel] = KernelSpec(
    "local_polynomial",
    cpu_module="local_polynomial.sums",
    cuda_module="local_polynomial.sums",
    compile_seconds=6,
)
PARTITION: KernelSpec[PartitionKernel] = KernelSpec(
    "partition", cpu_module="partition", compile_seconds=4
)
SPLINE: KernelSpec[SplineKernel] = KernelSpec(
    "spline", cpu_module="spline.smoothing", compile_seconds=6
)
THIN_PLATE: KernelSpec[ThinPlateKernel] = KernelSpec(
    "thin_plate", cpu_module="thin_plate", compile_seconds=1
)

CORRELATIONS: KernelSpec[CorrelationKernel] = KernelSpec(
    "correlations", cpu_module="sparse_regression.correlations", compile_seconds=3
)
PREDICTION_SUMS: KernelSpec[PredictionSumsKernel] = KernelSpec(
    "prediction_sums", cpu_module="sparse_regression.prediction_sums", compile_seconds=1
)
LASSO: KernelSpec[LassoKernel] = KernelSpec(
    "lasso", cpu_module="sparse_regression.lasso", compile_seconds=4
)
SUBSETS: KernelSpec[SubsetKernel] = KernelSpec(
    "subsets", cpu_module="sparse_regression.subsets", compile_seconds=4
)

HAMMING_JACCARD: KernelSpec[HammingJaccardKernel] = KernelSpec(
    "hamming_jaccard", cpu_module="search.hamming_jaccard", compile_seconds=4
)
DONORS: KernelSpec[DonorKernel] = KernelSpec(
    "donors", cpu_module="search.donors", compile_seconds=4
)
INVERTED_INDEX: KernelSpec[InvertedIndexKernel] = KernelSpec(
    "inverted_index", cpu_module="sparse_search.inverted_index", compile_seconds=7
)

# The dense searches have no Protocol here: the table of algorithms in `knn_xp.search` names each
# entry point, and defines its interface.
BATCHED_LINE: KernelSpec[ModuleType] = KernelSpec(
    "batched_line",
    cpu_module="batched_search.algorithms",
    compile_seconds=2,
    warm_up_function="warm_up_line",
)
BATCHED_SCAN: KernelSpec[ModuleType] = KernelSpec(
    "batched_scan",
    cpu_module="batched_search.algorithms",
    compile_seconds=7,
    warm_up_function="warm_up_scan",
)
SORTED_LINE: KernelSpec[ModuleType] = KernelSpec(
    "sorted_line", cpu_module="search.sorted_line", compile_seconds=2
)
SCAN: KernelSpec[ModuleType] = KernelSpec("scan", cpu_module="search.scan", compile_seconds=7)
TREE: KernelSpec[ModuleType] = KernelSpec(
    "tree", cpu_module="search.tree", compile_seconds=8, warm_up_function="warm_up_tree"
)
SCREEN: KernelSpec[ModuleType] = KernelSpec(
    "screen", cpu_module="search.tree", compile_seconds=11, warm_up_function="warm_up_screen"
)
LEVEL_SCAN: KernelSpec[ModuleType] = KernelSpec(
    "level_scan", cpu_module="search.level_scan", compile_seconds=5
)
CUDA_SEARCH: KernelSpec[ModuleType] = KernelSpec("cuda_search", cuda_module="search.algorithms")

CPU_KERNELS: dict[str, KernelSpec[Any]] = {
    spec.name: spec
    for spec in list(globals().values())
    if isinstance(spec, KernelSpec) and spec.cpu_module is not None
}
"""Every row above that has a CPU module, by name."""
