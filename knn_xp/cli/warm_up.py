"""`knn-xp warm-up`: compile and store every CPU kernel."""

from argparse import Namespace

from knn_xp.kernels import cache, loading, registry


def run(args: Namespace) -> int:
    if not loading.warm_up():
        raise RuntimeError(
            "Some kernels could not be compiled; check that NUMBA_DISABLE_JIT is unset."
        )
    if not all(map(cache.is_stored, registry.CPU_KERNELS)):
        raise OSError(
            f"Cannot store the kernels in {cache.get_directory()}; set NUMBA_CACHE_DIR to a "
            "directory that can be written."
        )
    print(f"Every kernel is ready, in {cache.get_directory()}.")
    return 0
