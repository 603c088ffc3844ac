"""The papers' experiments, run with the shipped optimizers."""

from torchstab.recipes.reproduce.command import reproduce

__all__ = ["reproduce"]
