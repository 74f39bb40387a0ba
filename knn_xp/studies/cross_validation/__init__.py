"""The implementation of `cross_validate`: its stages, their predictions, and the scores."""
