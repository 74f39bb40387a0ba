"""Polynomial least squares, on chunks of rows that stay in cache."""
