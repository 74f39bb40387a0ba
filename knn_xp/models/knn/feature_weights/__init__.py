"""`KNN(feature_weights="learn")`: a weight for each column, learned from the training rows.

`sample` prepares the rows, `relevance` gives the initial weights, `surrogate` is a smooth
leave-one-out loss, and `learner` descends it. `fit` then searches the weighted columns.
"""
