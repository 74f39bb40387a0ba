"""From sorted neighbours to estimates: weights, cutoffs at each k, statistics and votes."""
