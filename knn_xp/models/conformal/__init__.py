"""Conformal prediction: intervals and sets of classes, calibrated on held-out rows."""
