"""The implementation of `resample`: the choice of rows, and the Monte Carlo study over fits."""
