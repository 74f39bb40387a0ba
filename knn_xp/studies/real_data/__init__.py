"""A user's data set as the studies of real data take it, and remarks on it."""
