"""The tasks' networks, each with room to overfit its data."""

from torch import Tensor, nn


def mlp(inputs: Tensor, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(inputs[0].numel(), 96),
        nn.ReLU(),
        nn.Linear(96, 96),
        nn.ReLU(),
        nn.Linear(96, outputs),
    )


def cnn(inputs: Tensor, outputs: int) -> nn.Module:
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
