"""Linear models that select columns: the lasso, forward stepwise and best subset."""
