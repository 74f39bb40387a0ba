"""Random numbers. The portable implementation is `backend.philox`."""

from typing import Protocol

from knn_xp.backend import Array, Context
from knn_xp.backend.philox import Request


class RandomKernel(Protocol):
    def fill(self, request: Request, ctx: Context) -> Array:
        """Return the draws `(len(request.replicates), request.size)`."""
