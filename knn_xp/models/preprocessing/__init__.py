"""`Preprocessed`: any model on tables with categories, dates and missing values."""
