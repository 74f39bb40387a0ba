"""Nearest neighbours in one training set, for many queries.

The entry points are `scan`, `tree`, `sorted_line` and `hamming_jaccard`. The first two read rows
into `panels`, filter them, compute `exact_sums` for the rest, and keep the best in `reservoirs`.
"""
