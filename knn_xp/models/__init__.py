"""Models, which are grids of settings; and the losses that turn estimates into decisions."""

from knn_xp.models.base import Model
from knn_xp.models.external.grid import Grid
from knn_xp.models.knn import KNN
from knn_xp.models.linear.polynomial import Linear, Polynomial
from knn_xp.models.linear.ridge import Ridge
from knn_xp.models.local_polynomial.model import LocalLinear, LocalPolynomial, NadarayaWatson
from knn_xp.models.partition.model import Partition
from knn_xp.models.plan import Footprint, Plan, Workload, force_plan
from knn_xp.models.preprocessing.model import Preprocessed
from knn_xp.models.protocol import Estimate, Fit
from knn_xp.models.selection.tuned import Tuned
from knn_xp.models.sparse_regression.lasso import Lasso
from knn_xp.models.sparse_regression.subsets import BestSubset, ForwardStepwise
from knn_xp.models.spline.model import Spline
from knn_xp.models.tags import ModelTags
from knn_xp.models.thin_plate.model import ThinPlate
from knn_xp.models.training import Training

__all__ = [
    "KNN",
    "BestSubset",
    "Estimate",
    "Fit",
    "Footprint",
    "ForwardStepwise",
    "Grid",
    "Lasso",
    "Linear",
    "LocalLinear",
    "LocalPolynomial",
    "Model",
    "ModelTags",
    "NadarayaWatson",
    "Partition",
    "Plan",
    "Polynomial",
    "Preprocessed",
    "Ridge",
    "Spline",
    "ThinPlate",
    "Training",
    "Tuned",
    "Workload",
    "force_plan",
]
