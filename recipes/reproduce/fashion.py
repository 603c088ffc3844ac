"""Fashion-MNIST, the optimizers that are compared on it, and a step that suits them all."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import TensorDataset

from torchstab.recipes.datasets.fashion_mnist import load_fashion_mnist
from torchstab.recipes.optimizers import OPTIMIZERS

_OPTIONS: dict[str, dict[str, Any]] = {
    "SGLD": {"temperature": 1e-5, "seed": 0},
    "ProximalPoint": {"max_iter": 3},
}


def optimizer_builder(title: str, lr: float) -> Callable[..., Optimizer]:
    """A function from a model's parameters to the optimizer of that title."""
    (build,) = (choice.build for choice in OPTIMIZERS.values() if choice.title == title)
    return partial(build, lr=lr, **_OPTIONS.get(title, {}))


def images(split: Literal["train", "test"], count: int) -> TensorDataset:
    images, labels = load_fashion_mnist(split)
    return TensorDataset((images[:count] / 255 - 0.29) / 0.35, labels[:count])


def seeded(network: Callable[[], nn.Module], seed: int) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return network()


def example_losses(model: nn.Module, batch: tuple[Tensor, ...]) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def step(model: nn.Module, optimizer: Optimizer, batch: tuple[Tensor, ...]) -> None:
    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = example_losses(model, batch).mean()
        loss.backward()
        return loss

    optimizer.step(closure)  # type: ignore[arg-type]
