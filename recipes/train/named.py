"""torchvision's data sets, by name."""

from pathlib import Path

import numpy as np
from torchvision.datasets import CIFAR10, FashionMNIST

from torchstab.recipes.train.images import ImageSet, LabelledImage

DATA_SETS = {
    "fashionmnist": (FashionMNIST, "FashionMNIST/raw"),
    "cifar10": (CIFAR10, CIFAR10.base_folder),
}
"""By lower-case name: the class, and where it keeps its files."""


def read_named(name: str, data_dir: Path, split: str) -> ImageSet:
    """The "train" or "test" split, downloaded into `data_dir` unless it is there."""
    kind, place = DATA_SETS[name.lower()]
    try:
        data = kind(data_dir, train=split == "train", download=True)
    except (OSError, RuntimeError) as error:
        raise ValueError(
            f"{kind.__name__} is not in {data_dir / place}, and could not be downloaded "
            f"({' '.join(str(error).split())}). Copy its files there, or pass --data-dir."
        ) from error
    pixels, labels = np.asarray(data.data), np.asarray(data.targets).tolist()
    images = [
        LabelledImage(f"{split}[{i}] ({data.classes[label]})", label, pixels[i], group=str(i))
        for i, label in enumerate(labels)
    ]
    return ImageSet(images, list(data.classes), pixels.shape[1], digest=kind.__name__)
