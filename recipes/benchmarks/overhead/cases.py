"""The models, data and callbacks that are timed."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision.models import resnet18
from torchvision.transforms import v2

from torchstab import Swap
from torchstab.callbacks import StabilityEarlyStopping, StabilityMonitor
from torchstab.recipes.datasets.fashion_mnist import load_fashion_mnist

BATCH_SIZE = 64


def mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def cnn(width: int) -> nn.Module:
    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    head = nn.Linear(2 * width * 7 * 7, 10)
    return nn.Sequential(*stage(1, width), *stage(width, 2 * width), nn.Flatten(), head)


def resnet() -> nn.Module:
    model: nn.Module = resnet18(num_classes=10)
    model.conv1 = nn.Conv2d(1, 64, 7, stride=2, padding=3, bias=False)
    return model


def transformer() -> nn.Module:
    """Reads an image as a sequence of its 28 rows."""
    layers = [nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(2)]
    head = nn.Linear(28 * 64, 10)
    return nn.Sequential(nn.Flatten(1, 2), nn.Linear(28, 64), *layers, nn.Flatten(), head)


MODELS: dict[str, Callable[[], nn.Module]] = {
    "MLP": mlp,
    "small CNN": lambda: cnn(8),
    "large CNN": lambda: cnn(32),
    "ResNet-18": resnet,
    "transformer": transformer,
}


class Images(Dataset[tuple[Tensor, Tensor]]):
    """`size` distinct images: the embedded ones, repeated with a little noise."""

    def __init__(self, size: int, augmented: bool) -> None:
        images, labels = load_fashion_mnist("train")
        rows = torch.arange(size) % len(labels)
        self.images = images[rows] / 255 + 0.02 * torch.randn(size, 1, 28, 28)
        self.labels = labels[rows]
        steps = [v2.RandomCrop(28, padding=2), v2.RandomHorizontalFlip(), v2.RandomRotation(10)]
        self.transform = v2.Compose(steps) if augmented else None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image = self.images[index]
        return image if self.transform is None else self.transform(image), self.labels[index]


class Classifier(L.LightningModule):
    """Also adds up the time of its optimizer steps, which hold forward and backward."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net
        self.model_seconds = 0.0

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        start = time.perf_counter()
        super().optimizer_step(*args, **kwargs)
        self.model_seconds += time.perf_counter() - start

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


@dataclass(frozen=True)
class Case:
    """One row of the table."""

    name: str
    model: str
    target: float | None
    shadows: int = 1
    stopping: bool = False
    augmented: bool = False
    examples: int = 4096
    epochs: int = 4
    repeats: int = 4

    def build(self) -> tuple[Classifier, DataLoader[Any]]:
        """The same module and loader each time. In order, so that swaps can be placed."""
        torch.manual_seed(0)
        loader = DataLoader(Images(self.examples, self.augmented), BATCH_SIZE)
        return Classifier(MODELS[self.model]()), loader

    def callback(self, position: float) -> L.Callback:
        """A shadow forks at its example, so `position`, from 0 to 1, says where in an epoch."""
        if self.stopping:
            return StabilityEarlyStopping()
        places = [int((i + position) / self.shadows * self.examples) for i in range(self.shadows)]
        return StabilityMonitor([Swap(place, (place + 1) % self.examples) for place in places])


CASES = (
    Case("augmented", "small CNN", 1.5, augmented=True),
    Case("cnn", "large CNN", 2.0),
    Case("resnet", "ResNet-18", 2.0, repeats=2),
    Case("transformer", "transformer", None),
    Case("mlp", "MLP", 2.2, epochs=20, repeats=10),
    Case("one-epoch", "large CNN", 1.6, examples=16384, epochs=1),
    Case("eight", "small CNN", 8.0, shadows=8),
    Case("stopping", "large CNN", 2.15, stopping=True, repeats=2),
    Case("stopping-8-epochs", "large CNN", 2.15, stopping=True, epochs=8, repeats=2),
    Case("mlp-10x-data", "MLP", None, examples=40960, epochs=2),
    Case("mlp-10x-length", "MLP", None, epochs=200, repeats=1),
)
