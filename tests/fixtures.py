"""Fixtures that run a test once for each back end that this machine has."""

import pytest

from tests.backends import BACKENDS, has_gpu, load, why_no_gpu


def pytest_report_header():
    return [] if has_gpu() else f"The GPU tests are left out: {why_no_gpu()}"


@pytest.fixture(params=BACKENDS)
def be(request):
    """Each back end and engine in turn."""
    return load(request.param)


@pytest.fixture(params=["cupy"] * has_gpu())
def cupy(request):
    return pytest.importorskip(request.param)
