"""The partitioning estimate, or regressogram: the mean of y in each cell of a grid."""
