"""The real CuPy on two mock devices, for `pytest -m mock_gpu`.

CuPy itself checks each signature, dtype, stride and device, and decides each launch and wait. Only
what lies below it is replaced: `driver` stands in for the CUDA libraries, and `values` supplies
what the kernels would have computed. `trace` records what the devices were asked to do.

This cannot check CuPy's own arithmetic, the order of streams, or speed.
"""

from pathlib import Path

# Tests that need a real card: part of their id, and the reason.
LEFT_OUT = {
    "test_a_graph_of_device_arrays": "cuSPARSE needs a driver",
    "TestMixture": "it reads data that are not in the project, so it would be skipped",
    "test_references.py::test_nist": "the same",
    "test_references.py::test_filip": "the same",
    "test_examples.py": "the examples' full sizes would take hours in the kernel emulator",
}
installed = False


def install(folder: Path) -> None:
    """Call this before anything imports CuPy. The emulator builds its kernels in `folder`."""
    global installed
    from tests.mock_gpu import driver

    driver.install()
    from tests.mock_gpu import values

    values.install(folder)
    installed = True
