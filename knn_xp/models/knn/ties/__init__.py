"""`ties="share"`: rows tied at the k-th distance share the remaining weight."""
