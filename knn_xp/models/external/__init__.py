"""Other libraries' estimators as models."""
