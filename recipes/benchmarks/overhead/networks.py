"""The networks that are timed. They take images of 28 x 28, or of 7 x 7 for "MLP"."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torchvision.models import resnet18


def mlp(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 10))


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


def strided_cnn() -> nn.Module:
    layers = [nn.Conv2d(1, 8, 5, stride=2), nn.ReLU(), nn.Conv2d(8, 16, 3, stride=2), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * 5 * 5, 10))


class FrozenEmbedding(nn.Module):
    """Looks each pixel up in a frozen table of 134 MB, and trains only a head."""

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.rand(2**20, 32) - 0.5)
        self.head = nn.Sequential(nn.Linear(28 * 32, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, images: Tensor) -> Tensor:
        shades = (images.flatten(1).clamp(0, 1) * 3).round().long()
        rows = shades + 1024 * torch.arange(28 * 28, device=images.device)
        logits: Tensor = self.head(self.table(rows).unflatten(1, (28, 28)).sum(2).flatten(1))
        return logits


MODELS: dict[str, Callable[[], nn.Module]] = {
    "MLP": lambda: mlp(49),
    "wide MLP": lambda: mlp(784),
    "strided CNN": strided_cnn,
    "small CNN": lambda: cnn(8),
    "large CNN": lambda: cnn(32),
    "ResNet-18": resnet,
    "transformer": transformer,
    "frozen embedding": FrozenEmbedding,
}
