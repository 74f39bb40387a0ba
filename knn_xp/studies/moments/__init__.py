"""Averaging the squared error of a model with a fixed basis through the features' moments."""
