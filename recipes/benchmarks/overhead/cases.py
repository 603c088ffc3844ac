"""The models, data and callbacks that are timed."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any, Literal

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset
from torchvision.transforms import v2

from torchstab import Swap
from torchstab.callbacks import StabilityAudit, StabilityEarlyStopping, StabilityMonitor
from torchstab.recipes.benchmarks.overhead.networks import MODELS
from torchstab.recipes.datasets.fashion_mnist import load_fashion_mnist

BATCH_SIZE = 50


def now() -> float:
    """Seconds of this process's CPU time, which other jobs disturb least; or of a GPU's clock."""
    return time.perf_counter() if torch.cuda.is_initialized() else time.process_time()


class Images(Dataset[tuple[Tensor, Tensor]]):
    """`size` distinct images: the embedded ones, repeated with a little noise."""

    def __init__(self, size: int, side: int, augmented: bool) -> None:
        images, labels = load_fashion_mnist("train")
        rows = torch.arange(size) % len(labels)
        self.images = images[rows] / 255 + 0.02 * torch.randn(size, 1, 28, 28)
        self.images = F.adaptive_avg_pool2d(self.images, side)
        self.labels = labels[rows]
        steps = [v2.RandomCrop(28, padding=2), v2.RandomHorizontalFlip(), v2.RandomRotation(10)]
        self.transform = v2.Compose(steps) if augmented else None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image = self.images[index]
        return image if self.transform is None else self.transform(image), self.labels[index]


class Classifier(L.LightningModule):
    """An ordinary module."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


class TimedClassifier(Classifier):
    """Also adds up the time of its optimizer steps, which hold forward and backward."""

    model_seconds = 0.0

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        start = now()
        super().optimizer_step(*args, **kwargs)
        self.model_seconds += now() - start


@dataclass(frozen=True)
class Case:
    """One row of the table. With `checkpoints`, each epoch saves one, as Lightning's default is."""

    name: str
    model: str
    study: Literal["monitor", "stopping", "audit"] = "monitor"
    shadows: int = 1
    augmented: bool = False
    checkpoints: bool = False
    examples: int = 2000
    epochs: int = 4
    repeats: int = 6

    def build(self, kind: type[Classifier]) -> tuple[Classifier, Images]:
        """The same module and data each time."""
        torch.manual_seed(0)
        side = 7 if self.model == "MLP" else 28
        return kind(MODELS[self.model]()), Images(self.examples, side, self.augmented)

    def callback(self, position: float) -> L.Callback:
        """A shadow forks at its example, so `position`, from 0 to 1, says where in an epoch."""
        if self.study == "stopping":
            return StabilityEarlyStopping()
        if self.study == "audit":
            return StabilityAudit(self.shadows)
        places = [int((i + position) / self.shadows * self.examples) for i in range(self.shadows)]
        return StabilityMonitor([Swap(place, (place + 1) % self.examples) for place in places])


CASES = (
    Case("folds-mlp", "MLP", "audit", 5, epochs=20),
    Case("ten-folds-mlp", "MLP", "audit", 10, epochs=20, repeats=4),
    Case("folds-wide-mlp", "wide MLP", "audit", 5, epochs=20, repeats=4),
    Case("folds-strided-cnn", "strided CNN", "audit", 5, epochs=10, repeats=4),
    Case("folds-small-cnn", "small CNN", "audit", 5, repeats=3),
    Case("folds-cnn", "large CNN", "audit", 5, examples=1000, repeats=2),
    Case("mlp", "wide MLP", epochs=20, repeats=8),
    Case("augmented", "small CNN", augmented=True, examples=4000, repeats=4),
    Case("cnn", "large CNN", examples=4000, repeats=2),
    Case("one-epoch", "large CNN", examples=6000, epochs=1, repeats=4),
    Case("resnet", "ResNet-18", examples=2000, repeats=2),
    Case("transformer", "transformer", examples=1000, repeats=2),
    Case("eight", "small CNN", shadows=8, repeats=3),
    Case("stopping", "large CNN", "stopping", examples=4000, repeats=2),
    Case("stopping-frozen", "frozen embedding", "stopping", checkpoints=True, repeats=4),
    Case("folds-10x-data", "MLP", "audit", 5, examples=20000, epochs=2, repeats=2),
    Case("folds-10x-length", "MLP", "audit", 5, epochs=200, repeats=1),
)
