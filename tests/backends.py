"""The back ends and engines that tests run on."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest

from knn_xp.backend import Context, namespace, to_host


@functools.cache
def why_no_gpu():
    try:
        Context.named("cupy")
    except RuntimeError as error:
        return str(error)
    return None


def has_gpu():
    return why_no_gpu() is None


BACKENDS = ["numpy-portable", "numpy-tuned", "strict-portable"]
BACKENDS += ["cupy-portable", "cupy-tuned"] if has_gpu() else []


@dataclass(frozen=True)
class Backend:
    name: str
    xp: Any
    device: Any
    engine: str

    @property
    def study(self):
        """Keyword arguments that put `simulate` on this back end."""
        return {"backend": self.xp, "device": self.device, "engine": self.engine}

    def context(self, **options):
        return Context.named(self.xp, self.device, engine=self.engine, **options)

    def array(self, x, dtype=None):
        return self.context().asarray(np.asarray(x, dtype=dtype))

    def host(self, x):
        """A result as a NumPy array, after checking that it stayed on this back end."""
        ctx = self.context()
        assert namespace(x) is ctx.xp
        assert x.device == ctx.device
        return to_host(x)


def load(name):
    library, engine = name.split("-")
    if library == "strict":
        xp = pytest.importorskip("array_api_strict")
        return Backend(name, xp, xp.Device("device1"), engine)
    return Backend(name, pytest.importorskip(library), None, engine)
