"""The fits that are timed: five kinds of work, each at two sizes."""

from __future__ import annotations

import io
from collections.abc import Callable
from dataclasses import dataclass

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


def images(count: int, side: int = 28, channels: int = 1) -> TensorDataset:
    """Distinct pictures: the embedded ones, each once as it is and then turned."""
    pictures, labels = load_fashion_mnist("train")
    pictures = torch.cat([pictures.rot90(turns, (2, 3)) for turns in range(4)])[:count] / 255
    pictures = F.adaptive_avg_pool2d(pictures, side).repeat(1, channels, 1, 1)
    return TensorDataset(pictures, labels.repeat(4)[:count])


class Photographs(Examples):
    """JPEG files of 320 x 320 pixels, which are decoded and shrunk on each reading."""

    def __init__(self, count: int) -> None:
        pictures, self.labels = images(count).tensors
        self.files = []
        for picture in pictures:
            file = io.BytesIO()
            to_pil_image(picture).convert("RGB").resize((320, 320)).save(file, "JPEG")
            self.files.append(file.getvalue())

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        picture = Image.open(io.BytesIO(self.files[index])).resize((7, 7)).convert("L")
        return pil_to_tensor(picture) / 255, self.labels[index]


def mlp(width: int) -> nn.Module:
    """For pictures of 7 x 7."""
    return nn.Sequential(
        nn.Flatten(), nn.Linear(49, 4 * width), nn.ReLU(), nn.Linear(4 * width, 10)
    )


def cnn(width: int) -> nn.Module:
    """Two convolutions with BatchNorm."""

    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    head = nn.Linear(width * 7 * 7, 10)
    return nn.Sequential(*stage(1, width // 2), *stage(width // 2, width), nn.Flatten(), head)


def transformer(width: int, trained_layers: int) -> nn.Module:
    """torchvision's, with three layers. Only the head and the last `trained_layers` train."""
    model = VisionTransformer(28, 4, 3, 4, 2 * width, 8 * width, num_classes=10)
    model.requires_grad_(False)
    for part in [model.heads, *list(model.encoder.layers)[3 - trained_layers :]]:
        part.requires_grad_(True)
    assert isinstance(model, nn.Module)
    return model


@dataclass(frozen=True)
class Case:
    """One kind of work.

    Attributes:
        network: Builds the model at a width.
        data: Builds that many examples.
        examples: How many there are at the small and at the large size.
        studies: Those that are timed, by their names in `STUDIES`.
        widens_on_gpu: Whether the case is about arithmetic, of which a GPU needs more.
    """

    network: Callable[[int], nn.Module]
    data: Callable[[int], Examples]
    examples: tuple[int, int]
    studies: tuple[str, ...]
    epochs: int = 10
    widens_on_gpu: bool = True


CASES = {
    "frozen": Case(
        lambda width: transformer(width, trained_layers=0),
        lambda count: images(count, channels=3),
        (256, 384),
        ("audit", "stopping"),
    ),
    "top-third": Case(
        lambda width: transformer(width, trained_layers=1),
        lambda count: images(count, channels=3),
        (128, 192),
        ("audit",),
    ),
    "loading": Case(mlp, Photographs, (128, 384), ("audit",), widens_on_gpu=False),
    "arithmetic": Case(cnn, images, (160, 256), ("audit", "both", "stopping", "monitor")),
    "mlp": Case(
        mlp,
        lambda count: images(count, side=7),
        (640, 1600),
        ("audit", "monitor"),
        epochs=20,
        widens_on_gpu=False,
    ),
}
WIDTHS = (32, 48)
"""At the small and at the large size."""
GPU_WIDENING = 12
