"""The papers' experiments, run with the shipped optimizers."""
