"""kNN predictions and their sums, fused with the search."""
