"""Locally weighted polynomials."""
