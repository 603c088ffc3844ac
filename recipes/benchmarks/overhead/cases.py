"""The fits that are timed: five kinds of work, each at two sizes."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset
from torchvision.models import VisionTransformer
from torchvision.transforms.v2.functional import pil_to_tensor, to_pil_image

from torchstab.recipes.datasets.fashion_mnist import load_fashion_mnist

BATCH_SIZE = 32
Examples = Dataset[tuple[Tensor, ...]]


def images(count: int, side: int, channels: int = 1) -> TensorDataset:
    """Distinct pictures: the embedded ones, each once as it is and then turned."""
    pictures, labels = load_fashion_mnist("train")
    pictures = torch.cat([pictures.rot90(turns, (2, 3)) for turns in range(4)])[:count] / 255
    pictures = F.adaptive_avg_pool2d(pictures, side).repeat(1, channels, 1, 1)
    return TensorDataset(pictures, labels.repeat(4)[:count])


class Photographs(Examples):
    """JPEG files of 320 x 320 pixels, which are decoded and shrunk on each reading."""

    def __init__(self, count: int, side: int) -> None:
        pictures, self.labels = images(count, 28).tensors
        self.shape = side, side
        self.files = []
        for picture in pictures:
            file = io.BytesIO()
            to_pil_image(picture).convert("RGB").resize((320, 320)).save(file, "JPEG")
            self.files.append(file.getvalue())

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        picture = Image.open(io.BytesIO(self.files[index])).resize(self.shape).convert("L")
        return pil_to_tensor(picture) / 255, self.labels[index]


def mlp(width: int, side: int) -> nn.Module:
    """One hidden layer."""
    return nn.Sequential(nn.Flatten(), nn.Linear(side**2, width), nn.ReLU(), nn.Linear(width, 10))


def cnn(width: int, side: int) -> nn.Module:
    """Two convolutions with BatchNorm."""

    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    head = nn.Linear(width * (side // 4) ** 2, 10)
    return nn.Sequential(*stage(1, width // 2), *stage(width // 2, width), nn.Flatten(), head)


def transformer(width: int, side: int, trained_layers: int) -> nn.Module:
    """torchvision's, with three layers. Only the head and the last `trained_layers` train."""
    model = VisionTransformer(side, 4, 3, 4, width, 4 * width, num_classes=10)
    model.requires_grad_(False)
    for part in [model.heads, *list(model.encoder.layers)[3 - trained_layers :]]:
        part.requires_grad_(True)
    assert isinstance(model, nn.Module)
    return model


class Size(NamedTuple):
    """Of the network, and of the data."""

    width: int
    examples: int


@dataclass(frozen=True)
class Case:
    """One kind of work.

    Attributes:
        network: Builds the model for a width and a side of the pictures.
        data: Builds a number of pictures with a side.
        sizes: The small and the large one.
        studies: Those that are timed, by their names in `STUDIES`.
        side: Of the pictures.
        gpu_factor: Multiplies the width and the side on a GPU, so that arithmetic still dominates.
    """

    network: Callable[[int, int], nn.Module]
    data: Callable[[int, int], Examples]
    sizes: tuple[Size, Size]
    studies: tuple[str, ...] = ("audit",)
    side: int = 28
    gpu_factor: int = 1
    epochs: int = 10


CASES = {
    "frozen": Case(
        partial(transformer, trained_layers=0),
        partial(images, channels=3),
        (Size(96, 320), Size(224, 480)),
        ("audit", "stopping"),
        gpu_factor=3,
    ),
    "top-third": Case(
        partial(transformer, trained_layers=1),
        partial(images, channels=3),
        (Size(64, 320), Size(160, 480)),
        gpu_factor=3,
    ),
    "loading": Case(mlp, Photographs, (Size(128, 320), Size(128, 960)), side=7),
    "arithmetic": Case(
        cnn,
        images,
        (Size(32, 480), Size(64, 960)),
        ("audit", "both", "stopping", "monitor"),
        gpu_factor=5,
    ),
    "mlp": Case(
        mlp, images, (Size(128, 800), Size(128, 3200)), ("audit", "monitor"), side=7, epochs=20
    ),
}
