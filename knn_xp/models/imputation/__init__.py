"""Filling each missing cell with the weighted mean of its k nearest donors.

A cell's *donors* are the training rows that have a value in its column. Donors that tie at the k-th
distance share the remaining weight, so the order of the rows does not matter. A donor at an
undefined distance has no weight, and a cell whose donors have none gets its column's mean.
"""
