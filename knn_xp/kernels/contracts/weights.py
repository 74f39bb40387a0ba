"""The names of the weight functions. A kernel identifies one by its index in these tuples."""

WINDOW_FUNCTIONS = ("gaussian", "epanechnikov", "tricube", "triangular")
"""The functions of distance / bandwidth, which kNN and the local polynomials share."""

WEIGHT_FUNCTIONS = ("uniform", "distance", *WINDOW_FUNCTIONS)
"""The weights that kNN can give to its neighbours."""
