"""Long studies: Dask workers, checkpoints, and what one client can feed."""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import knn_xp as kx
from bench.harness import Check, Row, shown

MODELS = [kx.KNN(range(1, 31)), kx.Polynomial([0, 1, 2, 6])]
REPLICATES = 200_000


def study(replicates=REPLICATES, **options):
    return kx.simulate(kx.problems.cosine_cubic(), MODELS, 80, replicates, at=200, **options)


def same(a, b):
    return np.allclose(a.table().mse, b.table().mse, rtol=1e-9, atol=0)


def rows(options):
    from distributed import Client, LocalCluster

    yield Check("checkpoints at the default interval", partial(checkpoints, options.threads))
    local = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, **local) as pair,
        LocalCluster(n_workers=1, **local) as single,
        Client(pair) as two,
        Client(single) as one,
    ):
        for replicates in (REPLICATES, 5 * REPLICATES):
            peers = {"one worker": partial(study, replicates, executor=one)}
            ours = partial(study, replicates, executor=two)
            yield Row(f"two one-thread workers, {replicates:,} replicates", ours, peers, same, 1.7)
        yield Check("workers that one client can feed", partial(client_load, two))


def checkpoints(threads):
    """The cost of a run that saves, against one that does not, in turns."""
    times = {False: [], True: []}
    with tempfile.TemporaryDirectory() as folder:
        for turn in range(8):
            path = Path(folder, f"{turn}.npz") if turn % 2 else None
            start = time.perf_counter()
            result = study(2 * REPLICATES, checkpoint=path, threads=threads)
            times[path is not None].append(time.perf_counter() - start)
        start = time.perf_counter()
        result.save(Path(folder, "once.npz"))
        write = time.perf_counter() - start
    cost = min(times[True]) / min(times[False]) - 1
    return cost < 0.02, f"{cost:+.1%} on {shown(min(times[False]))}; one write {shown(write)}"


def client_load(client):
    """A worker's time for each task, over the client's and scheduler's (they share a process)."""
    from distributed import get_task_stream

    with get_task_stream(client) as stream:
        start = time.process_time()
        study(2 * REPLICATES, executor=client)
        busy = time.process_time() - start
    tasks = [step["stop"] - step["start"] for task in stream.data for step in task["startstops"]]
    task, merge = np.percentile(tasks, 75), busy / len(stream.data)
    return (
        True,
        f"{task / merge:.0f} (a task {shown(task)}, receiving and merging it {shown(merge)})",
    )
