"""Early stopping, under its public name."""

from torchstab.studies.stopping import Stopping

__all__ = ["Stopping"]
