"""Train a small model and many shadows as one batched computation."""

from torchstab.shadows.stacked_run import StackedRun

__all__ = ["StackedRun"]
