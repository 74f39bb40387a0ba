"""The CUDA runtime, driver and libraries below CuPy. Device memory is host memory.

Nothing is compiled or run here: a launch is only recorded.
"""

import ctypes
import sys
import types
import zlib

import numpy as np

from tests.mock_gpu.trace import current, note

DEVICES, MEMORY = 2, 80 * 2**30
# An H100's answers, by CUDA's number for each attribute: threads in a block, warp size,
# multiprocessors, and the two parts of the compute capability.
_ATTRIBUTES = {1: 1024, 10: 32, 16: 132, 75: 9, 76: 0}
_COPY_KINDS = {1: "upload", 2: "wait"}  # any other copy stays on the devices
_C_TYPES = {
    "PyObject *": ctypes.py_object, "unsigned int": ctypes.c_uint, "intptr_t": ctypes.c_ssize_t,
    "size_t": ctypes.c_size_t,
}  # fmt: skip
_allocations, _kernel_names = {}, [None]


def install():
    assert "cupy" not in sys.modules, "the mock devices must come before CuPy is imported"
    from cupy_backends.cuda import libs
    from cupy_backends.cuda.api import driver, runtime

    for name, function in _runtime().items():
        _replace(runtime, name, function)
    _replace(driver, "moduleGetFunction", _number_kernel)
    _replace(driver, "launchKernel", _launch)
    libs.cublas = sys.modules[f"{libs.__name__}.cublas"] = _Cublas("cublas")

    from cupy.cuda import compiler, cub, function, thrust

    compiler._compile_module_with_cache = lambda *_, **__: function.Module()
    thrust.sort = thrust.argsort = lambda *_: note("launch", "thrust sort", _ATTRIBUTES[16])
    cub.device_scan = lambda x, _: note("launch", "cub scan", _ATTRIBUTES[16]) or x
    cub.device_reduce = cub.device_segmented_reduce = _reduce


def _runtime():
    idle = [
        "_ensure_context", "eventDestroy", "eventRecord", "streamDestroy", "streamWaitEvent",
        "eventSynchronize", "streamSynchronize",
    ]  # fmt: skip
    answers = dict.fromkeys(idle) | {
        "getDeviceCount": DEVICES, "driverGetVersion": 13000, "runtimeGetVersion": 13000,
        "memGetInfo": (MEMORY, MEMORY), "getDeviceProperties": {"name": b"mock", "warpSize": 32},
        "eventCreate": 1, "eventCreateWithFlags": 1, "eventQuery": 0, "streamIsCapturing": 0,
        "streamCreate": 8, "streamCreateWithFlags": 8, "streamCreateWithPriority": 8,
        "pointerGetMemoryType": 0,
        "deviceCanAccessPeer": 0,  # so that CuPy refuses an array on another device
    }  # fmt: skip

    def copy_between(target, _, source, __, size, *___):
        _copy(target, source, size, None)

    return {name: lambda *_, answer=answer: answer for name, answer in answers.items()} | {
        "getDevice": lambda: current.device,
        "setDevice": lambda number: setattr(current, "device", number),
        "deviceGetAttribute": lambda attribute, _: _ATTRIBUTES.get(attribute, 0),
        "deviceSynchronize": lambda: note("wait", "device"),
        "malloc": _allocate, "hostAlloc": _allocate, "free": _free, "freeHost": _free,
        "memcpy": _copy, "memcpyAsync": _copy, "memset": _fill, "memsetAsync": _fill,
        "memcpyPeer": copy_between, "memcpyPeerAsync": copy_between,
    }  # fmt: skip


def _replace(module, name, function):
    """Replace a function of a Cython module, for Python and for the modules that link to it.

    Those find it through a capsule, whose name is its C signature.
    """
    api, capsule = ctypes.pythonapi, ctypes.py_object(module.__pyx_capi__[name])
    api.PyCapsule_GetName.restype = ctypes.c_char_p
    result, parameters = api.PyCapsule_GetName(capsule).decode().rstrip(")").split("(")
    kinds = [result.strip(), *parameters.split("skip_dispatch")[0].split(", ")[:-1]]
    callback = ctypes.PYFUNCTYPE(*(_C_TYPES.get(kind, ctypes.c_int) for kind in kinds))(function)
    api.Py_IncRef(ctypes.py_object(callback))  # CuPy calls it until the process ends
    api.PyCapsule_SetPointer(capsule, ctypes.cast(callback, ctypes.c_void_p))
    setattr(module, name, function)


def _allocate(size, *_):
    block = np.empty(size + 512, np.uint8)
    address = block.ctypes.data + -block.ctypes.data % 512
    _allocations[address] = block
    return address


def _free(address, allocations=_allocations):  # it is also called while Python shuts down
    allocations.pop(address, None)


def _copy(target, source, size, direction, *_):
    note(_COPY_KINDS.get(direction, "launch"), "copy", size)
    ctypes.memmove(target, source, size)


def _fill(address, byte, size, *_):
    note("launch", "fill", size)
    ctypes.memset(address, byte, size)


def _number_kernel(_, name):
    _kernel_names.append(name)
    return len(_kernel_names) - 1


def _launch(kernel, x, y, z, *_):
    note("launch", _kernel_names[kernel], x * y * z)


def _reduce(x, operation, axes, kept_axes, out=None, keepdims=False, segment=0):
    """CUB fills the card for one reduction, but gives each segment of several a single block."""
    import cupy
    from cupy.cuda import cub

    note("launch", "cub reduce", x.size // max(segment, 1) if kept_axes else _ATTRIBUTES[16])
    if out is not None:
        return out
    sizes = [size if axis in kept_axes else 1 for axis, size in enumerate(x.shape)]
    shape = sizes if keepdims else [sizes[axis] for axis in kept_axes]
    finds_place = operation in (cub.CUPY_CUB_ARGMIN, cub.CUPY_CUB_ARGMAX)
    order = "C" if x.flags.c_contiguous else "F"
    return cupy.ndarray(tuple(shape), np.int64 if finds_place else x.dtype, order=order)


class _Cublas(types.ModuleType):
    """Every constant is some number, and every function succeeds."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if name.startswith("CUBLAS"):
            return zlib.crc32(name.encode()) % 1000
        is_launch = "gemm" in name or "trsm" in name
        return lambda *_: (is_launch and note("launch", name, _ATTRIBUTES[16])) or 0
