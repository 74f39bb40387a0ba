"""The library's keyword arguments, from the options that commands share."""

import logging
import sys
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any

from knn_xp.backend import Context
from knn_xp.models import KNN

MAX_DEFAULT_K = 30
_CONNECT_SECONDS = 5


def create_knn(args: Namespace, max_k: int, **options: Any) -> KNN:
    """Create the kNN that the options describe. The default grid stops at `max_k`."""
    k = args.k or range(1, max(1, min(MAX_DEFAULT_K, max_k)) + 1)
    return KNN(k, metric=args.metric, p=args.power, weights=args.weights, **options)


def get_limits(args: Namespace) -> dict[str, Any]:
    return {"memory_mb": args.memory_mb, "threads": args.threads, "engine": args.engine}


def create_context(args: Namespace) -> Context:
    """Create this process's context. It raises for a missing GPU or an invalid limit."""
    is_remote = getattr(args, "scheduler", None) is not None
    return Context.named("numpy" if is_remote else args.backend, **get_limits(args))


@contextmanager
def open_monte_carlo_options(args: Namespace) -> Iterator[dict[str, Any]]:
    """Yield the options of `simulate` and `resample`, connected to the cluster if there is one."""
    names = ("replicates", "seed", "rtol", "backend", "checkpoint", "checkpoint_seconds")
    options = {name: getattr(args, name) for name in names} | get_limits(args)
    if args.scheduler is None:
        yield options
        return
    with _connect_client(args.scheduler) as client:
        try:
            yield options | {"executor": client}
        except CancelledError:
            raise OSError(f"Lost the Dask scheduler at {args.scheduler} during the run.") from None


def _connect_client(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise ImportError('--scheduler needs Dask; run pip install "dask[distributed]".') from None
    if not address.rpartition(":")[2].isdigit():
        raise ValueError(f"--scheduler {address!r} must be an address such as tcp://host:8786.")
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)  # failures get our one line
    try:
        client = Client(address, timeout=_CONNECT_SECONDS)
    except (OSError, ValueError) as error:
        raise OSError(
            f"Cannot reach a Dask scheduler at {address} ({error}); check that it is running."
        ) from None
    if not client.nthreads():
        print(f"Waiting for a worker to join {address}.", file=sys.stderr)
    return client
