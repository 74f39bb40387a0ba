import contextlib
import zlib

import pytest

from knn_xp import kernels
from knn_xp.kernels import dispatch
from knn_xp.kernels.cuda import first_use, launch
from tests.backends import load
from tests.cuda_host.emulator import Emulator


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    return Emulator(tmp_path_factory.mktemp("cuda_host"))


@pytest.fixture
def be(request, emulator, monkeypatch):
    """NumPy arrays sent through the CUDA kernels and their Python code."""
    # Every kernel has dozens of cases, so it meets both orders of threads.
    emulator.backward = zlib.crc32(request.node.name.encode()) % 2
    monkeypatch.setattr(launch, "compile_source", emulator.compile_source)
    monkeypatch.setattr(launch, "require_float32_accumulation", contextlib.nullcontext)
    for module in (kernels, dispatch):
        monkeypatch.setattr(
            module, "get_family", lambda ctx: "cuda" if ctx.engine == "tuned" else None
        )
    monkeypatch.setattr(first_use, "verify_once", lambda *_, ctx: True)  # it would hide a fault
    launch._get_variant.cache_clear()
    yield load("numpy-tuned")
    launch._get_variant.cache_clear()


@pytest.fixture
def damage(monkeypatch):
    """Replace a piece of one kernel's source."""
    build_source = launch.build_source

    def replace_text(kernel, old, new):
        def build_damaged_source(name, macros):
            text = build_source(name, macros)
            assert name != kernel or old in text
            return text.replace(old, new) if name == kernel else text

        monkeypatch.setattr(launch, "build_source", build_damaged_source)

    return replace_text
