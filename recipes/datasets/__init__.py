"""Small real data sets that ship with the package. Each has its licence in a file beside it."""
