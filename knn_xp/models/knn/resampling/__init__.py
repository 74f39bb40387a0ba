"""kNN on many resamples of one data set, from a single search of all its rows."""
