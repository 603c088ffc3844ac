"""Small real data sets that ship with torchstab. Each has its terms and credit in a file beside it."""
