"""`torchstab train`: any torchvision classifier on a folder of images, with no validation set."""

from typing import TYPE_CHECKING, Any

from torchstab.recipes.train.command import train

if TYPE_CHECKING:
    from torchstab.recipes.train.classifier import ImageClassifier

__all__ = ["ImageClassifier", "train"]


def __getattr__(name: str) -> Any:
    """Import torch only on use, so that `--help` is quick."""
    if name != "ImageClassifier":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from torchstab.recipes.train.classifier import ImageClassifier

    return ImageClassifier
