"""Leave-one-out neighbours under a metric that depends on the training rows."""
