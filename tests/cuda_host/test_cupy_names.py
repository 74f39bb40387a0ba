"""Whatever the package calls on `xp` or `cupy` exists in the installed CuPy, and takes its call."""

import ast
import functools
import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import knn_xp
from knn_xp.kernels.cuda import launch

pytestmark = pytest.mark.cuda_host

PACKAGE = Path(knn_xp.__file__).parent
# Importing these needs cuBLAS itself. They are looked up in the text of CuPy's binding instead.
CUBLAS = "cupy.cuda.cublas"


def iter_problems(text):
    """What is wrong with the uses of `xp` and `cupy` in a module's source."""
    import array_api_compat.cupy as xp
    import cupy

    nodes = list(ast.walk(ast.parse(text)))
    calls = {node.func: node for node in nodes if isinstance(node, ast.Call)}
    for node in nodes:
        dotted = ast.unparse(node) if isinstance(node, ast.Attribute) else ""
        use = re.fullmatch(r"(?:[\w.]+\.)?(xp|^cupy)\.([\w.]+)", dotted)
        if not use or dotted == CUBLAS:
            continue
        try:
            attribute = functools.reduce(getattr, use[2].split("."), xp if use[1] == "xp" else cupy)
            if node in calls and inspect.isfunction(attribute):
                call = calls[node]
                keywords = {word.arg: None for word in call.keywords if word.arg}
                inspect.signature(attribute).bind_partial(*call.args, **keywords)
        except (AttributeError, TypeError) as error:
            yield f"line {node.lineno}, {dotted}: {error}"


@pytest.mark.exhaustive
def test_the_package_uses_only_what_cupy_has():
    files = [file for file in PACKAGE.rglob("*.py") if file.parent.name != "cpu"]
    actual = {file.name: list(iter_problems(file.read_text(encoding="utf-8"))) for file in files}
    assert {name: wrong for name, wrong in actual.items() if wrong} == {}


def test_a_wrong_name_or_keyword_is_noticed():
    text = "ctx.xp.no_such(x); xp.take(x, i, along=0); cupy.cuda.Nothing; xp.take(x, i, axis=0)"
    assert len(list(iter_problems(text))) == 3


def test_array_methods_and_compiled_calls_exist():
    import cupy

    text = "".join(
        file.read_text(encoding="utf-8") for file in PACKAGE.glob("kernels/cuda/**/*.py")
    )
    methods = {name for name in re.findall(r"(?<!xp)\.(\w+)", text) if hasattr(np.ndarray, name)}
    assert [name for name in methods if not hasattr(cupy.ndarray, name)] == []
    assert (
        launch.compile_source(launch.build_source("draw", {"BLOCK": 32}), "draw").options
        == launch.COMPILE_OPTIONS
    )
    libraries = Path(cupy.__file__).parents[1] / "cupy_backends" / "cuda" / "libs"
    binding = next(libraries.glob("cublas.*.so")).read_bytes()
    assert b"getMathMode(intptr_t handle)" in binding
    assert b"setMathMode(intptr_t handle, int mode)" in binding
