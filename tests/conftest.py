import os
import tempfile
from pathlib import Path

import pytest

import knn_xp as kx
from tests import mock_gpu, tiers

os.environ.setdefault("MPLBACKEND", "Agg")


def pytest_configure(config):
    if config.getoption("markexpr").startswith("mock_gpu"):
        build_directory = tempfile.TemporaryDirectory()
        config.add_cleanup(build_directory.cleanup)
        mock_gpu.install(Path(build_directory.name))
    config.pluginmanager.import_plugin("tests.fixtures")  # they depend on which devices there are


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the tests that use CuPy and the exhaustive cases, before `-m` selects among them."""
    for item in items:
        given = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if any(isinstance(x, str) and x.split("-")[0] == "cupy" for x in given):
            item.add_marker("gpu")
            if mock_gpu.installed and not any(part in item.nodeid for part in mock_gpu.LEFT_OUT):
                item.add_marker("mock_gpu")
    tiers.mark_exhaustive_cases(items)


@pytest.fixture(scope="session", autouse=True)
def kernels_are_ready(request):
    """No test changes engine by chance, and none meets a variant that `warm_up` left out."""
    if request.config.getoption("markexpr").startswith(("gpu", "mock_gpu")):
        with pytest.MonkeyPatch.context() as patch:  # a card's time is too dear for compiling these
            patch.setattr(kx.kernels.loading, "request_cpu_kernels", lambda *_: False)
            yield
        return
    from numba.core import event

    assert kx.warm_up()
    with event.install_recorder("numba:compile") as compiled:
        yield
    functions = {str(one.data["dispatcher"]) + str(one.data["args"]) for _, one in compiled.buffer}
    assert not functions
