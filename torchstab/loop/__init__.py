"""Shadows and studies for a plain PyTorch loop."""

from torchstab.loop.stability_loop import StabilityLoop

__all__ = ["StabilityLoop"]
