"""4,000 images of Fashion-MNIST: the first 2,000 of its training set and of its test set."""

from importlib.resources import files
from typing import Literal

import numpy as np
import torch
from torch import Tensor

CLASSES = (
    *("T-shirt", "trouser", "pullover", "dress", "coat"),
    *("sandal", "shirt", "sneaker", "bag", "ankle boot"),
)
"""The name of each label."""


def load_fashion_mnist(split: Literal["train", "test"]) -> tuple[Tensor, Tensor]:
    """Return images (2000 x 1 x 28 x 28, uint8) and their labels (int64)."""
    with (files(__package__) / "fashion_mnist.npz").open("rb") as file, np.load(file) as arrays:
        images, labels = arrays[f"{split}_images"], arrays[f"{split}_labels"]
    return torch.from_numpy(images).unsqueeze(1), torch.from_numpy(labels).long()
