"""Thin-plate splines: a plane, plus a multiple of r² log r around each training row."""
