"""The sums and the fits of a study of a linear model, straight from their normal equations.

These plans accept only well-conditioned data, and leave the rest to `Model.train`.
"""
