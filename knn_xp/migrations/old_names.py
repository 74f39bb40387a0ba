"""The globals that the pickles of releases 0.1 to 0.4 can name, and what each one now means.

These tables record history, so they must not follow a rename or a move. A name that is in `GLOBALS`
and in none of the other tables was internal, and resolves to a placeholder.
"""

from typing import Any

from knn_xp.migrations.objects import create_context, create_version_1_context

# For each module, its space-separated globals.
GLOBALS = {
    "knn_xp.backend.context": "_on_this_machine _restore",
    "knn_xp.backend.sparse": "Graph SparseArray",
    "knn_xp.estimators.choosing": "KNeighborsClassifierCV KNeighborsRegressorCV",
    "knn_xp.estimators.graphs": (
        "KNeighborsTransformer RadiusNeighborsTransformer kneighbors_graph radius_neighbors_graph"
    ),
    "knn_xp.estimators.linear": "LinearRegression",
    "knn_xp.estimators.neighbors": "NearestNeighbors",
    "knn_xp.estimators.radius": "RadiusNeighborsClassifier RadiusNeighborsRegressor",
    "knn_xp.estimators.supervised": "KNeighborsClassifier KNeighborsRegressor",
    "knn_xp.linalg.coefficients": "Coefficients",
    "knn_xp.linalg.compiled": "CompiledDesign _Columns",
    "knn_xp.linalg.design": "Design Factors",
    "knn_xp.linalg.fitting": "CollinearityWarning lstsq",
    "knn_xp.linalg.graded": "Graded",
    "knn_xp.linalg.minimum_norm": "Shortening",
    "knn_xp.linalg.newton": "Newton",
    "knn_xp.linalg.orthogonal": "Orthonormal",
    "knn_xp.linalg.plane": "Plane",
    "knn_xp.linalg.polynomials": "Polynomials",
    "knn_xp.linalg.predictor": "Predictor",
    "knn_xp.linalg.result": "Interval LeastSquares _Text",
    "knn_xp.linalg.rows": "Extent",
    "knn_xp.linalg.sandwich": "Sandwich",
    "knn_xp.linalg.spline_pieces": "Pieces",
    "knn_xp.linalg.spline_sweeps": "Distinct HeldOutSplines _Equations",
    "knn_xp.linalg.splines": "NaturalSplines",
    "knn_xp.linalg.thin_plate": "Projected Spectrum",
    "knn_xp.models.base": "Model",
    "knn_xp.models.fitted": "Fitted",
    "knn_xp.models.foreign": "Foreign _ForeignFit",
    "knn_xp.models.given": "Given",
    "knn_xp.models.grid": "Grid",
    "knn_xp.models.knn.averaging": "Averaging",
    "knn_xp.models.knn.compiled": "Path",
    "knn_xp.models.knn.driver": "Lists",
    "knn_xp.models.knn.fit": "NeighbourFit",
    "knn_xp.models.knn.held_out": "HeldOut _Standardised _Whitened",
    "knn_xp.models.knn.model": "KNN",
    "knn_xp.models.knn.outputs": "Outputs",
    "knn_xp.models.knn.random_votes": "RandomVoteFit",
    "knn_xp.models.knn.shared_ties": "DistinctRows Entries",
    "knn_xp.models.knn.tie_sums": "Ties",
    "knn_xp.models.losses": "Loss",
    "knn_xp.models.protocol": "Estimate Fit",
    "knn_xp.models.smoothers.least_squares": "Linear Polynomial PolynomialFit",
    "knn_xp.models.smoothers.local": "KernelFit LocalLinear LocalPolynomial NadarayaWatson",
    "knn_xp.models.smoothers.nested": "Shortened Terms",
    "knn_xp.models.smoothers.partition": "Cells Partition PartitionFit",
    "knn_xp.models.smoothers.partition_cells": "Cells",
    "knn_xp.models.smoothers.penalties": "Penalty _left_by_penalty left_by_shortest",
    "knn_xp.models.smoothers.projection": "Projection ProjectionFit",
    "knn_xp.models.smoothers.projection_folds": "Reduced",
    "knn_xp.models.smoothers.ridge": "PlaneFit Ridge",
    "knn_xp.models.smoothers.spline": "Spline SplineFit _LeftOut",
    "knn_xp.models.smoothers.thin_plate": "ThinPlate ThinPlateFit",
    "knn_xp.models.training": "Training",
    "knn_xp.models.tuned": "Tuned TunedFit TunedFitted _Part",
    "knn_xp.models.validation": "HeldOutError Validation",
    "knn_xp.problems.catalogue": (
        "_Mixture _bump _cosine_cubic _cubic _friedman1 _linear _second_half _step bump "
        "cosine_cubic cubic friedman1 linear mixture step"
    ),
    "knn_xp.problems.laws": "Ball FixedDesign GaussianMixture Normal Sampled Uniform",
    "knn_xp.problems.problem": "Problem",
    "knn_xp.search.index": "Index neighbors within",
    "knn_xp.search.line": "Line",
    "knn_xp.search.metrics": "Metric Transform",
    "knn_xp.search.names": "Parameters",
    "knn_xp.search.portable": "Searcher",
    "knn_xp.search.routes": "Router",
    "knn_xp.search.routes.filtered": "Filtered",
    "knn_xp.search.routes.levels": "Levels",
    "knn_xp.search.routes.router": "Router",
    "knn_xp.search.routes.screen": "BlasScreen",
    "knn_xp.search.routes.shortlists": "SciPyScan SciPyTree Window",
    "knn_xp.search.screen": "Screen",
    "knn_xp.search.space": "Space",
    "knn_xp.search.storage.cosine": "UnitRows",
    "knn_xp.search.storage.dense": "DenseRows",
    "knn_xp.search.storage.precomputed": "Precomputed",
    "knn_xp.studies.cross_validate": "cross_validate",
    "knn_xp.studies.montecarlo.blocks": "ReplicateError",
    "knn_xp.studies.resample": "resample",
    "knn_xp.studies.results.cells": "Sweep",
    "knn_xp.studies.results.loading": "load",
    "knn_xp.studies.results.result": "Result load",
    "knn_xp.studies.results.settings": "Choice Difference Setting",
    "knn_xp.studies.results.statistics": "BatchAverage PointAverage RowAverage",
    "knn_xp.studies.simulate": "simulate",
    "knn_xp.studies.sweep": "Sweep sweep",
}

# By their documented module. Users' own functions and classes name some of these, if cloudpickle
# stored them by value.
_DOCUMENTED_NAMES = {
    "knn_xp": (
        "Ball CollinearityWarning GaussianMixture Grid Index KNN Linear LocalLinear "
        "LocalPolynomial NadarayaWatson Normal Partition Polynomial Problem ReplicateError Result "
        "Ridge Spline ThinPlate Tuned Uniform cross_validate load lstsq neighbors resample "
        "simulate sweep within"
    ),
    "knn_xp.estimators": (
        "KNeighborsClassifier KNeighborsClassifierCV KNeighborsRegressor KNeighborsRegressorCV "
        "KNeighborsTransformer LinearRegression NearestNeighbors RadiusNeighborsClassifier "
        "RadiusNeighborsRegressor RadiusNeighborsTransformer kneighbors_graph "
        "radius_neighbors_graph"
    ),
    "knn_xp.models": "Estimate Fit Model",
    "knn_xp.problems": "bump cosine_cubic cubic friedman1 linear mixture step",
}
DOCUMENTED = {name: module for module, names in _DOCUMENTED_NAMES.items() for name in names.split()}

# The kind of each other class that users hold, directly or in their own objects.
CLASS_KINDS = {
    "Choice": "Choice",
    "Coefficients": "Coefficients",
    "Difference": "Difference",
    "Fitted": "FittedModel",
    "FixedDesign": "FixedDesign",
    "Foreign": "ExternalEstimator",
    "Graph": "Graph",
    "Interval": "Interval",
    "LeastSquares": "LeastSquares",
    "Loss": "Loss",
    "Sampled": "SampledDistribution",
    "Setting": "Setting",
    "SparseArray": "SparseArray",
    "Sweep": "Sweep",
    "Training": "TrainingData",
    "TunedFit": "TunedFit",
    "TunedFitted": "FittedTunedModel",
    "_ForeignFit": "ExternalFit",
    "_Mixture": "MixtureProblem",
}

NAMED_TUPLES = {
    "Distinct",
    "Extent",
    "Factors",
    "HeldOutError",
    "Orthonormal",
    "Pieces",
    "Plane",
    "Projected",
    "Sandwich",
    "Shortening",
    "Spectrum",
    "Terms",
    "_Part",
}

FUNCTION_KINDS = {
    "_bump": "bump truth",
    "_cosine_cubic": "cosine_cubic truth",
    "_cubic": "cubic truth",
    "_friedman1": "friedman1 truth",
    "_linear": "linear truth",
    "_second_half": "mixture probabilities",
    "_step": "step truth",
}

SUBSTITUTES: dict[str, Any] = {
    "Parameters": dict,
    "_Text": str,
    "_on_this_machine": create_context,
    "_restore": create_version_1_context,
}
