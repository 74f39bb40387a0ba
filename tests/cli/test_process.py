"""Start-up, interruption, clusters and GPUs."""

import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import knn_xp as kx
from knn_xp.cli import doctor, options
from tests.backends import has_gpu

SMALL = "simulate --k 1:3 --degree 1 --points 5 --engine portable"


def list_imports(command):
    command = [sys.executable, "-X", "importtime", "-m", "knn_xp", *command.split()]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in log.splitlines()}


@pytest.mark.exhaustive
def test_start_up_is_light(cli, houses):
    heavy = {"numba", "matplotlib", "sklearn", "scipy", "cupy", "distributed"}
    assert not list_imports("--help") & {*heavy, "pandas", "pyarrow"}
    assert list_imports("tune houses.csv --target price") & {*heavy, "pyarrow"} == {"pyarrow"}


@pytest.mark.parametrize("command", ["simulate", "tune", "resample", "predict", "doctor"])
def test_help(cli, command):
    assert cli(command, "--help").startswith(f"usage: knn-xp {command}")


def test_doctor_sets_the_exit_status(cli, monkeypatch):
    monkeypatch.setattr(doctor, "run", lambda args: 3)
    assert cli.run("doctor")[0] == 3


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_ctrl_c_keeps_the_finished_work(cli):
    command = f"{SMALL} --replicates 1e15 --checkpoint c.npz --out o.csv".split()
    with subprocess.Popen(
        [sys.executable, "-m", "knn_xp", *command],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # shells' jobs ignore it
    ) as process:
        try:
            deadline = time.monotonic() + 60
            while not Path("c.npz").exists() and time.monotonic() < deadline:
                time.sleep(0.02)
            process.send_signal(signal.SIGINT)
            _, err = process.communicate(timeout=20)
        finally:
            process.kill()
    assert process.returncode == 130
    assert err == "knn-xp: interrupted; run it again to go on from c.npz.\n"
    assert not Path("o.csv").exists()
    more = f"{SMALL} --replicates {kx.load('c.npz').replicates + 10}"
    resumed = cli.get_table(more, "--checkpoint", "c.npz")
    np.testing.assert_allclose(resumed.mse, cli.get_table(more).mse, rtol=1e-9)


def test_a_cluster_gives_the_same_numbers(cli):
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(
        n_workers=1, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    ) as cluster:  # fmt: skip
        remote = cli.get_table(f"{SMALL} --replicates 40 --scheduler", cluster.scheduler_address)
        assert cluster.workers[0].state.executed_count > 0
    np.testing.assert_allclose(remote.mse, cli.get_table(f"{SMALL} --replicates 40").mse, rtol=1e-9)


def test_an_unreachable_scheduler(cli, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr(options, "_CONNECT_SECONDS", 0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        assert f"Cannot reach a Dask scheduler at {address}" in cli.get_error(
            SMALL, "--scheduler", address
        )
    assert "must be an address" in cli.get_error(SMALL, "--scheduler", "")


@pytest.mark.parametrize(
    "command",
    [
        "simulate --replicates 20",
        "tune houses.csv --target price",
        "resample houses.csv --target price --replicates 4",
        "predict houses.csv houses.csv --target price",
    ],
)
def test_on_a_gpu_or_without_one(cli, houses, command):
    if has_gpu():
        actual, expected = (cli.get_table(command, "--backend", name) for name in ("cupy", "numpy"))
        np.testing.assert_allclose(actual.iloc[:, -2:], expected.iloc[:, -2:], rtol=1e-8)
    else:
        assert "needs an NVIDIA GPU" in cli.get_error(
            command, "--backend", "cupy", "--out", "o.csv"
        )


@pytest.mark.skipif(not has_gpu(), reason="needs a GPU")
@pytest.mark.parametrize("backend", ["cupy"])
def test_a_table_of_categories_on_a_gpu(cli, houses, backend):
    houses.assign(site=["north", "south"] * 20, price=houses.price > 6).to_csv("a.csv")
    command = "predict a.csv a.csv --target price --model knn,linear --k 3 --cv 2 --interval 0.8"
    expected = cli.get_table(command)
    assert cli.get_table(command, "--backend", backend, "--save", "m.npz").equals(expected)
    assert cli.get_table("predict m.npz a.csv --interval 0.8").equals(expected)


def test_version(cli):
    assert cli("--version") == f"knn-xp {kx.__version__}\n"
