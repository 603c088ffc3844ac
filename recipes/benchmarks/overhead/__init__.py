"""What measuring costs, in time and memory, against a plain fit."""

from torchstab.recipes.benchmarks.overhead.command import overhead

__all__ = ["overhead"]
