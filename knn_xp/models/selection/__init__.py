"""Choosing a model's setting by cross-validation."""
