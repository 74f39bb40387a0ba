"""Splits of a training set, and the held-out losses and predictions of a batch of them."""
