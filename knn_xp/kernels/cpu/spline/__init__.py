"""Smoothing splines, in time linear in the number of knots.

Piece j ends at knot j, and the first and last pieces are the straight ends. A piece has four
coefficients: the curvature at its start and, at its end, the curvature, slope and value. A line
then has no curvature to round, so neither a strong penalty nor close knots lose digits.
"""
