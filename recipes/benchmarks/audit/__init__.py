"""The audit against cleanlab, MAPIE, the area under the margin, and a validation split."""

from torchstab.recipes.benchmarks.audit.command import audit

__all__ = ["audit"]
