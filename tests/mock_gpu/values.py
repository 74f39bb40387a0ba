"""What the kernels would have computed: CuPy's own from NumPy, and knn_xp's from the emulator.

Each CuPy call first runs for real, which checks it and allocates its result. Its NumPy twin then
runs on the same memory, and fills the result in.
"""

import functools
import inspect
import math
import operator

import cupy
import numpy as np
import scipy.linalg

from knn_xp.kernels.cuda import launch
from tests.cuda_host.emulator import Emulator
from tests.mock_gpu.trace import current, is_recording, note

_ARRAY = cupy.ndarray.__base__  # the compiled class, whose methods cannot be replaced
_WITHOUT_VALUES = {
    "broadcast_shapes", "can_cast", "common_type", "empty", "empty_like", "from_dlpack",
    "iscomplexobj", "isrealobj", "isscalar", "may_share_memory", "min_scalar_type", "ndim",
    "result_type", "shape", "shares_memory", "show_config", "size",
}  # fmt: skip
# These read values on their way, or call cuSOLVER. NumPy alone does them, and each is a wait.
_NUMPY_ALONE = {"bincount", "cholesky", "eigh", "isin", "qr", "repeat", "solve", "svd", "unique"}
# The least number of launches in a batched cuSOLVER call, with CuPy's copies and checks around it.
_SOLVER_LAUNCHES = {"cholesky": 6, "eigh": 3, "solve": 6}
_OPERATORS = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or"]
_OPERATORS += ["xor", "lshift", "rshift"]
_METHODS = [
    *(f"__{form}{name}__" for name in _OPERATORS for form in ("", "r", "i")),
    *(f"__{name}__" for name in ["lt", "le", "eq", "ne", "gt", "ge", "neg", "pos", "abs"]),
    "__invert__", "__getitem__", "__setitem__", "all", "any", "argmax", "argmin", "argsort",
    "astype", "clip", "copy", "cumsum", "dot", "fill", "flatten", "max", "mean", "min", "nonzero",
    "ravel", "reshape", "round", "std", "sum", "take", "var",
]  # fmt: skip


def install(folder):
    import cupyx.scipy.linalg  # it needs cuBLAS, which by now is the mock

    for module, twins in ((cupy, np), (cupy.linalg, np.linalg)):
        for name, real in list(vars(module).items()):
            twin = vars(twins).get(name)
            is_function = callable(real) and callable(twin) and not isinstance(real, type)
            if is_function and real is not twin and name[0] != "_" and name not in _WITHOUT_VALUES:
                both = _paired(name, real, twin)
                setattr(module, name, both if inspect.isfunction(real) else _Ufunc(real, both))
    for name in filter(functools.partial(hasattr, _ARRAY), _METHODS):
        setattr(cupy.ndarray, name, _paired(name, getattr(_ARRAY, name), _method(name)))
    cupyx.scipy.linalg.solve_triangular = _paired(
        "solve_triangular",
        cupyx.scipy.linalg.solve_triangular,
        functools.partial(scipy.linalg.solve_triangular, check_finite=False),
    )
    cupy.ndarray.__int__, cupy.ndarray.get = _as_int, _get
    _emulate_kernels(folder)


def _paired(name, real, twin):
    @functools.wraps(real)
    def both(*arguments, **options):
        if current.operation:  # CuPy is calling itself
            return real(*arguments, **options)
        first = next(_arrays(arguments), np.empty(0))
        current.operation, current.values = name, first.size
        try:
            on_host = _view(arguments)
            own = {key: _view(x) for key, x in options.items() if key != "blocking"}
            for _ in range(_SOLVER_LAUNCHES.get(name, 0)):
                note("launch", name, 1)
            if name in _NUMPY_ALONE:
                return _by_numpy(name, arguments, twin(*on_host, **own))
            current.selected = _selected(name, on_host)
            if (result := real(*arguments, **options)) is not NotImplemented:
                with np.errstate(all="ignore"):
                    _store(result, (_reversed_sum if name == "sum" else twin)(*on_host, **own))
                if is_recording():
                    _note_bytes(name, arguments, result)
            return result
        finally:
            current.operation, current.values = "", 0

    return both


class _Ufunc:
    """A paired ufunc, which keeps the real one's attributes."""

    def __init__(self, real, both):
        self._real, self._both = real, both

    def __call__(self, *arguments, **options):
        return self._both(*arguments, **options)

    def __getattr__(self, name):
        return getattr(self._real, name)


def _method(name):
    return lambda x, *rest, **options: operator.methodcaller(name, *rest, **options)(x)


def _reversed_sum(x, *rest, **options):
    """A GPU adds in its own order, so nothing may depend on NumPy's."""
    axis = rest[0] if rest else options.get("axis")
    return np.sum(np.flip(x, axis).copy(), *rest, **options)


class _Memory:
    def __init__(self, array):
        self.owner = array
        self.__array_interface__ = {
            "version": 3, "shape": array.shape, "typestr": array.dtype.str,
            "strides": array.strides, "data": (array.data.ptr, False),
        }  # fmt: skip


def _view(x):
    """`x`, with a NumPy view in place of each device array."""
    if isinstance(x, _ARRAY):
        return np.asarray(_Memory(x)) if x.size else np.empty(x.shape, x.dtype)
    return type(x)(map(_view, x)) if type(x) in (list, tuple) else x


def _arrays(x):
    if isinstance(x, _ARRAY):
        yield x
    elif isinstance(x, list | tuple):
        for part in x:
            yield from _arrays(part)


def _store(result, values):
    if isinstance(result, list | tuple):
        for pair in zip(result, values, strict=True):
            _store(*pair)
    elif isinstance(result, _ARRAY):
        target, values = _view(result), np.asarray(values)
        assert target.shape == values.shape, "CuPy and NumPy disagree on a shape"
        if target.ctypes.data != values.ctypes.data:  # or else it is a view, or was done in place
            np.copyto(target, values, casting="unsafe")


def _by_numpy(name, arguments, values):
    if any(x.device.id != current.device for x in _arrays(arguments)):
        raise ValueError(f"An argument of {name} is not on the current device.")
    note("wait", name)

    def uploaded(part):
        result = cupy.ndarray(np.shape(part), part.dtype)
        _view(result)[...] = part
        return result

    return tuple(map(uploaded, values)) if isinstance(values, tuple) else uploaded(values)


def _selected(name, arguments):
    """How many values a mask selects. CuPy waits for that count in the middle of such a call."""
    if name in ("nonzero", "flatnonzero", "argwhere"):
        return np.count_nonzero(arguments[0])
    if name in ("__getitem__", "__setitem__"):
        index = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:2]
        return sum(np.count_nonzero(x) for x in index if getattr(x, "dtype", None) == np.bool)
    return None


def _as_int(x):
    if not current.operation:
        return _ARRAY.__int__(x)
    note("wait", "count")
    return int(current.selected)


def _get(x, *arguments, **options):
    # CuPy would gather a strided array with a kernel of its own, which does not run here.
    whole = x if current.operation or x.flags.c_contiguous else _copied(x)
    return _ARRAY.get(whole, *arguments, **options)


def _copied(x):
    with x.device:
        return x.copy()


def _note_bytes(name, arguments, result):
    memory = result.data.mem if isinstance(result, _ARRAY) else None
    if not name.startswith("__i") and any(x.data.mem is memory for x in _arrays(arguments)):
        return  # a view moves nothing
    moved = {"__setitem__": [arguments[-1]] * 2, "__getitem__": [result] * 2, "take": [result] * 2}
    for x in _arrays(moved.get(name, [arguments, result])):
        distinct = math.prod(size for size, step in zip(x.shape, x.strides, strict=True) if step)
        note("bytes", name, x.itemsize * distinct)


def _emulate_kernels(folder):
    """The real `RawKernel` takes each launch, and the emulator then runs it."""
    real, emulator = launch.compile_source, functools.cache(lambda: Emulator(folder))

    def compiled(text, name):
        def run(grid, block, arguments):
            kernel(grid, block, arguments)
            arrays = {x.data.ptr: x.nbytes for x in _arrays(arguments)}
            note("operands", name, sum(arrays.values()))
            emulator().compile_source(text, name)(grid, block, _view(arguments))

        kernel = real(text, name)
        return run

    launch.compile_source = compiled
