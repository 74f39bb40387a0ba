"""The boundary between portable code and compiled kernels, in `cpu/` (Numba) and `cuda/` (CuPy).

A kernel speeds up one operation, whose answer is defined by portable code.

- `registry` has one row for each kernel.
- `contracts/` has the Protocol and the request records of each operation.
- `dispatch` gives a caller the kernel's module, or None if portable code should run.
- `loading`, `cache` and `sources` decide when a CPU kernel is loaded, and store its machine code.

These conventions hold for every kernel:

- The *sum* of two rows is Σ|difference|^power over the columns from left to right, in float64 with
  no fused multiply-add. If `power` is infinite, it is the largest |difference|.
- Neighbours are ordered by (sum, index), and indices are int64.
- Rows may have any real dtype and any strides. They are finite and no larger than 2**400, so only
  a Minkowski sum can overflow.
- A kernel keeps within `ctx.memory` and `ctx.threads`.
"""

from knn_xp.kernels.dispatch import find_kernel, get_family, request_kernels
from knn_xp.kernels.errors import KernelWarning

__all__ = ["KernelWarning", "find_kernel", "get_family", "request_kernels"]
