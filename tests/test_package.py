"""What a user meets before any result: imports, start-up, and where the package is installed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import knn_xp as kx
from tests.backends import has_gpu

HEAVY = "{'sklearn', 'scipy', 'numba', 'pandas', 'matplotlib', 'cupy', 'distributed'}"


def run(code, **options):
    command = [sys.executable, "-W", "error", "-c", f"import sys, knn_xp as kx\n{code}"]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_importing_and_small_studies_load_nothing_heavy():
    code = f"""
X, y = kx.problems.cosine_cubic().sample(80)
models = [kx.KNN(range(1, 11)), kx.Polynomial([1, 2])]
kx.simulate(kx.problems.cosine_cubic(), models, 80, 100)
kx.cross_validate(X, y, models)
kx.resample(X, y, models, 50)
kx.lstsq(X, y)
print(sorted({HEAVY} & set(sys.modules)))
"""
    assert run(code) == "[]"


@pytest.mark.exhaustive
def test_a_second_process_finds_the_compiled_kernels():
    code = """
from numba.core import event
with event.install_recorder("numba:compile") as compiled:
    kx.simulate(kx.problems.cosine_cubic(), kx.KNN(3), 20, 10, engine="tuned")
print(len(compiled.buffer))
"""
    run(code)
    assert run(code) == "0"


@pytest.mark.exhaustive
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_while_kernels_load_does_not_hang():
    code = """
import os, signal, threading, time, warnings
warnings.simplefilter("ignore", DeprecationWarning)
search = lambda: kx.neighbors([0, 3, 1], [5], engine="tuned")[1].item()
threading.Thread(target=search).start()
for _ in range(4):
    time.sleep(0.1)
    if not os.fork():
        signal.alarm(120)
        os._exit(search())
print([os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(4)])
"""
    assert run(code) == "[1, 1, 1, 1]"


@pytest.mark.exhaustive
def test_kernels_run_where_no_cache_can_be_written(tmp_path):
    package = tmp_path / "knn_xp"
    shutil.copytree(Path(kx.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    # Files in the way stop even root, whom permissions do not.
    for blocked in (package / "kernels" / "cpu" / "__pycache__", tmp_path / "home"):
        blocked.touch()
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(tmp_path / "home"))
    code = """
from knn_xp.problems.draws import Draws, Purpose
draws = Draws.single(0, kx.backend.Context.of(engine="tuned"), Purpose.TRAINING)
print(kx.__file__, kx.Uniform().draw(draws, 1).item())
"""
    expected = f"{package / '__init__.py'} {kx.Uniform().sample(1).item()}"
    assert run(code, cwd=tmp_path, env=os.environ | homes) == expected


def test_cupy_without_a_gpu_says_what_to_install():
    if has_gpu():
        pytest.skip("this machine has a GPU")
    with pytest.raises(RuntimeError, match="pip install"):
        kx.simulate(kx.problems.cosine_cubic(), kx.KNN(), 20, backend="cupy")


def test_the_api_page_lists_every_public_name():
    page = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in kx.__all__ if f"`{name}" not in page] == []
