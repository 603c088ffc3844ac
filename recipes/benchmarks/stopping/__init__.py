"""Compare stopping rules by the test accuracy and loss of the weights that each one keeps."""

from torchstab.recipes.benchmarks.stopping.command import stopping

__all__ = ["stopping"]
