"""The kinds of model that torchstab tells apart."""

from enum import Enum


class Task(Enum):
    """What a model predicts."""

    MULTI_CLASS = "multi-class"
    BINARY = "binary"
    MULTI_LABEL = "multi-label"
    TOKENS = "tokens"
    """A class for each token or pixel: language models, tagging, segmentation."""
    REGRESSION = "regression"
    OTHER = "other"

    @property
    def is_classifier(self) -> bool:
        """Whether the outputs are logits, which a temperature can calibrate."""
        return self not in (Task.REGRESSION, Task.OTHER)
