"""The benchmarks' small networks, each with room to overfit its data."""

import torch
from torch import Tensor, nn


def mlp(inputs: Tensor, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(inputs[0].numel(), 96),
        nn.ReLU(),
        nn.Linear(96, 96),
        nn.ReLU(),
        nn.Linear(96, outputs),
    )


def cnn(inputs: Tensor, outputs: int) -> nn.Sequential:
    """Two strided convolutions and two linear layers, for 14 x 14 images."""
    return nn.Sequential(
        nn.Conv2d(1, 12, 4, stride=2),
        nn.ReLU(),
        nn.Conv2d(12, 24, 2, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(24 * 3 * 3, 64),
        nn.ReLU(),
        nn.Linear(64, outputs),
    )


def augmented_mlp(inputs: Tensor, outputs: int) -> nn.Module:
    """`mlp` behind random shifts and flips, with dropout."""
    *hidden, last = mlp(inputs, outputs)
    return nn.Sequential(ShiftAndFlip(), *hidden, nn.Dropout(0.2), last)


def augmented_cnn(inputs: Tensor, outputs: int) -> nn.Module:
    """`cnn` behind random shifts and flips, with dropout."""
    *hidden, last = cnn(inputs, outputs)
    return nn.Sequential(ShiftAndFlip(), *hidden, nn.Dropout(0.2), last)


class ShiftAndFlip(nn.Module):
    """In training, moves a batch of images by up to a pixel, and mirrors about half of them."""

    def forward(self, images: Tensor) -> Tensor:
        if not self.training:
            return images
        shifted = images.roll(torch.randint(-1, 2, (2,)).tolist(), (2, 3))
        return torch.where(torch.rand(len(images), 1, 1, 1) < 0.5, shifted.flip(3), shifted)


class CharacterModel(nn.Module):
    """Predicts each next character from the last four."""

    def __init__(self, inputs: Tensor, outputs: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(outputs, 12)
        self.head = nn.Sequential(nn.Linear(4 * 12, 64), nn.ReLU(), nn.Linear(64, outputs))

    def forward(self, characters: Tensor) -> Tensor:
        embedded = nn.functional.pad(self.embedding(characters), (0, 0, 3, 0))
        logits: Tensor = self.head(embedded.unfold(1, 4, 1).flatten(2))
        return logits.transpose(1, 2)


class Tagger(nn.Module):
    """Gives each item of a run its own logits, from that item alone."""

    def __init__(self, inputs: Tensor, outputs: int) -> None:
        super().__init__()
        self.layers = mlp(inputs[:, 0], outputs)[1:]

    def forward(self, runs: Tensor) -> Tensor:
        logits: Tensor = self.layers(runs)
        return logits.transpose(1, 2)


class SetTagger(Tagger):
    """Gives each label its greatest logit over the items of a run."""

    def forward(self, runs: Tensor) -> Tensor:
        return super().forward(runs).amax(2)
