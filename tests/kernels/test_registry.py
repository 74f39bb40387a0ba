"""Each row of the registry names modules that implement its Protocol."""

import importlib
import inspect
import subprocess
import sys
import typing
from pathlib import Path
from types import ModuleType

import pytest

from knn_xp import kernels
from knn_xp.backend import Context
from knn_xp.kernels import loading, registry
from knn_xp.kernels.contracts.knn import CpuKNNKernel
from knn_xp.kernels.contracts.polynomial import CpuPolynomialKernel, CudaPolynomialKernel
from knn_xp.kernels.contracts.ridge import CpuRidgeKernel
from knn_xp.kernels.cuda import launch
from knn_xp.kernels.dispatch import PORTABLE_OVERHEAD_SECONDS

SPECS = {
    name: value for name, value in vars(registry).items() if isinstance(value, registry.KernelSpec)
}
MODULE_CASES = [
    (constant, family)
    for constant, spec in SPECS.items()
    for family in ("cpu", "cuda")
    if spec.get_module_name(family)
]


def assert_implements(module, protocol):
    """Each method has a function with the same parameters, and perhaps optional ones after them."""
    for name, member in inspect.getmembers(protocol):
        if name.startswith("_"):
            continue
        assert hasattr(module, name), f"{module.__name__} lacks {name}"
        if inspect.isfunction(member):
            _, *expected = inspect.signature(member).parameters.values()
            actual = list(inspect.signature(getattr(module, name)).parameters.values())
            assert actual[: len(expected)] == expected, f"{module.__name__}.{name}"
            assert all(extra.default is not extra.empty for extra in actual[len(expected) :])


@pytest.mark.parametrize(("constant", "family"), MODULE_CASES)
def test_each_module_implements_the_protocol_of_its_row(constant, family):
    (protocol,) = typing.get_args(typing.get_type_hints(registry)[constant])
    module = importlib.import_module(SPECS[constant].get_module_name(family))
    if protocol is not ModuleType:
        assert_implements(module, protocol)
    if family == "cpu":
        assert callable(getattr(module, SPECS[constant].warm_up_function))


@pytest.mark.parametrize(
    ("spec", "family", "protocol"),
    [
        (registry.KNN_RULES, "cpu", CpuKNNKernel),
        (registry.POLYNOMIAL, "cpu", CpuPolynomialKernel),
        (registry.POLYNOMIAL, "cuda", CudaPolynomialKernel),
        (registry.RIDGE, "cpu", CpuRidgeKernel),
    ],
)
def test_a_module_implements_the_extended_protocol_of_its_family(spec, family, protocol):
    assert_implements(importlib.import_module(spec.get_module_name(family)), protocol)


def test_each_row_has_the_name_of_its_constant():
    assert [spec.name for spec in SPECS.values()] == [constant.lower() for constant in SPECS]


def test_cuda_source_files_have_unique_names():
    directory = Path(launch.__file__).parent
    assert len(launch.find_source_files()) == len(list(directory.rglob("*.cu*")))


def test_find_kernel_returns_none_unless_the_family_has_a_module():
    ctx = Context.of(engine="tuned")
    assert kernels.find_kernel(registry.RESAMPLE_RANKS, ctx) is None
    assert kernels.find_kernel(registry.PARTITION, Context.of(engine="portable")) is None
    assert not ctx.kernels_used
    assert kernels.find_kernel(registry.PARTITION, ctx).__name__ == "knn_xp.kernels.cpu.partition"
    assert ctx.kernels_used == {"cpu"}


def test_find_kernel_requests_the_kernel_together_with_those_it_requires(monkeypatch):
    requests = []
    monkeypatch.setattr(loading, "request_cpu_kernels", lambda *args: requests.append(args))
    ctx = Context.of()
    kernel = kernels.find_kernel(registry.KNN_MEANS, ctx, seconds_saved=2, also_required=["scan"])
    assert kernel is None
    assert requests == [(["knn_means", "scan"], 2 + PORTABLE_OVERHEAD_SECONDS, 0)]


def test_importing_the_package_imports_no_kernel_module():
    code = "import sys, knn_xp; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    prefixes = ("knn_xp.kernels.cpu", "knn_xp.kernels.cuda", "numba", "cupy", "filelock")
    assert [name for name in modules if name.startswith(prefixes)] == []
