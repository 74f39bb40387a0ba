"""scikit-learn's scores of held-out predictions, for `Tuned` and `cross_validate`."""
