"""Polynomial least squares with few terms."""
