"""scikit-learn-intelex as a peer. It has no build for this Python, so it runs under another.

    python3.14 -m venv intelex && intelex/bin/pip install scikit-learn-intelex
    python -m bench search --intelex intelex/bin/python

That interpreter runs this file, which times only the fit and the query.
"""

import atexit
import functools
import pickle
import subprocess
import sys
import time

import numpy as np


def search(python, X, queries, **options):
    """The indices that its `NearestNeighbors(**options)` finds, and the seconds that it takes."""
    child = _child(python)
    pickle.dump((X, queries, options), child.stdin)
    child.stdin.flush()
    return pickle.load(child.stdout)


@functools.cache
def _child(python):
    """`-I` keeps this Python's packages, and this folder's modules, off the child's path."""
    pipe = subprocess.PIPE
    child = subprocess.Popen([python, "-I", __file__], stdin=pipe, stdout=pipe)
    atexit.register(child.communicate)
    return child


def _serve():
    from sklearnex import set_config
    from sklearnex.neighbors import NearestNeighbors

    set_config(assume_finite=True, allow_sklearn_after_onedal=False)
    while sys.stdin.buffer.peek(1):
        X, queries, options = pickle.load(sys.stdin.buffer)
        X, queries = (x if x is None else np.array(x) for x in (X, queries))  # on huge pages
        start = time.perf_counter()
        indices = NearestNeighbors(**options).fit(X).kneighbors(queries)[1]
        pickle.dump((indices, time.perf_counter() - start), sys.stdout.buffer)
        sys.stdout.flush()


if __name__ == "__main__":
    _serve()
