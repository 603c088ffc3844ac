"""Early stopping: choosing a block, scoring it, judging the scores, and restoring a model."""

from torchstab.studies.stopping.study import Stopping

__all__ = ["Stopping"]
