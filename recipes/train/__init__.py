"""`torchstab train`: any torchvision classifier on a folder of images, with both callbacks."""

from torchstab.recipes.train.classifier import ImageClassifier
from torchstab.recipes.train.command import train

__all__ = ["ImageClassifier", "train"]
