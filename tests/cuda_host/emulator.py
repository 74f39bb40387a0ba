"""CUDA kernels compiled by g++ and run on NumPy arrays, in place of `cupy.RawKernel`."""

import ctypes
import subprocess
import threading
from pathlib import Path

import numpy as np

SOURCE_DIRECTORY = Path(__file__).parent
# kernel-address calls fibers.cpp at each access, and needs no sanitizer library in the process.
SANITIZER_OPTIONS = [
    "-fsanitize=kernel-address,bounds,alignment",
    "--param=asan-stack=0",
    "--param=asan-globals=0",
    "--param=asan-instrumentation-with-call-threshold=0",
]
_build_lock = threading.Lock()  # threads that want one kernel would write the same files


class KernelFault(Exception):
    pass


class Emulator:
    def __init__(self, directory):
        self.directory = directory
        self.libraries = {}
        self.backward = False  # Whether the threads of a block run in reverse order.
        self.runtime = directory / "fibers.so"
        with _build_lock:
            self._run_compiler(
                self.runtime, "-O2", "-U_FORTIFY_SOURCE", SOURCE_DIRECTORY / "fibers.cpp"
            )
            self._run = ctypes.PyDLL(str(self.runtime)).run  # holds the GIL: one launch at a time
        self._run.restype = ctypes.c_char_p

    def compile_source(self, text, name):
        """What `cupy.RawKernel(text, name)` is to a GPU."""
        with _build_lock:
            if text not in self.libraries:
                self.libraries[text] = self._build_library(text, name)
        return lambda *launch: self._launch(self.libraries[text].entry, name, *launch)

    def _build_library(self, text, name):
        file = self.directory / f"{name}{abs(hash(text))}.cpp"
        entry = f'extern "C" void entry(const long long* words) {{ call({name}, words); }}'
        file.write_text(f"{text}\n{entry}\n")
        self._run_compiler(
            file.with_suffix(".so"),
            "-O1",
            "-ffp-contract=off",
            "-fno-strict-aliasing",
            "-Wl,-Bsymbolic",
            *SANITIZER_OPTIONS,
            "-include",
            SOURCE_DIRECTORY / "cuda.h",
            file,
            self.runtime,
        )
        return ctypes.CDLL(str(file.with_suffix(".so")))

    def _launch(self, entry, name, grid, block, arguments):
        assert 0 < grid[0] < 2**31
        arrays = [(a.ctypes.data, a.nbytes) for a in arguments if isinstance(a, np.ndarray)]
        values = (np.uint64(a.ctypes.data) if isinstance(a, np.ndarray) else a for a in arguments)
        words = b"".join(value.tobytes().ljust(8, b"\0") for value in values)
        ranges = np.array(arrays, dtype=np.uint64).tobytes()
        fault = self._run(entry, words, ranges, len(arrays), *grid, *block, self.backward)
        if fault:
            raise KernelFault(f"In {name}, {fault.decode()}.")

    def _run_compiler(self, output, *arguments):
        command = ["g++", "-std=c++17", "-shared", "-fPIC", "-o", output, *arguments]
        process = subprocess.run(command, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
