"""Kernel smoothers: a weighted mean, plane or polynomial around each query."""
