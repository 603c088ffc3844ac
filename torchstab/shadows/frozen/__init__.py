"""Computing the frozen part of a model once, for all the folds and for all the checks."""
