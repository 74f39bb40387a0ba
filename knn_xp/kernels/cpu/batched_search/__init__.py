"""Nearest neighbours in a batch of small training sets, with one query in each lane of a vector.

A *member* is one training set of the batch, and a *pack* is `LANES` queries. `algorithms` has the
entry points, and `searcher` dispatches to `line` (one column) or `scan` (any number of columns).
"""
