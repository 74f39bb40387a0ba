"""Monte Carlo studies: from a range of replicates to sums, and from sums to estimates."""
