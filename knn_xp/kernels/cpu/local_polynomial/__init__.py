"""Locally weighted polynomials. A *pack* is `LANES` points, one in each lane of a vector."""
