"""Cubic regression splines and smoothing splines in one feature."""
