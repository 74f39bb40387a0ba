"""kNN predictions and their sums, fused with the search.

A *pack* is `LANES` points, one in each lane of a vector. A packed array holds the vector of rank i,
or of the i-th k, at offset `i * LANES`. Inside the kernel, the ks are in increasing order.
"""
