"""Logistic regression, as Chen, Jin and Yu's experiments use it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Linear(nn.Module):
    """A linear score for each row of features, which starts at zero."""

    def __init__(self, features: int, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1, features, dtype=dtype))

    def forward(self, features: Tensor) -> Tensor:
        # Stacked, this product's backward pass is about twice as fast as nn.Linear's.
        return (self.weight @ features.mT)[0]


def example_losses(model: nn.Module, batch: tuple[Tensor, ...]) -> Tensor:
    """Each example's logistic loss, for labels of -1 and 1."""
    features, labels = batch
    return -F.logsigmoid(model(features) * labels)


def mean_loss(model: nn.Module, batch: tuple[Tensor, ...]) -> Tensor:
    """The batch's mean logistic loss, for labels of -1 and 1."""
    features, labels = batch
    return -F.logsigmoid(model(features) * labels).mean()


def constants(features: Tensor) -> dict[str, float]:
    """The Lipschitz constant and the smoothness of every example's loss, as `bounds` takes them."""
    longest = float(features.norm(dim=1).max())
    return {"lipschitz": longest, "smoothness": longest**2 / 4}
