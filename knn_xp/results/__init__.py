"""What a study returns: estimates with their errors, as tables, text and files."""

from knn_xp.results.loading import load
from knn_xp.results.result import Result
from knn_xp.results.sweep import Sweep

__all__ = ["Result", "Sweep", "load"]
