"""The lasso's path, forward selection and the search for best subsets."""
