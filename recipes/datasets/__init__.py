"""Small real data sets that ship with torchstab. Each has its terms in a file beside it."""
