"""Global least squares and ridge regression, as projections on an orthonormal basis."""
