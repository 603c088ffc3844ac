"""The training data as shadows see it: examples, swaps of them, and the tap on the loader."""
