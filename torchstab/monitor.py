"""The monitor, under its public name."""

from torchstab.studies.monitor import Monitor

__all__ = ["Monitor"]
