"""A small CNN on Fashion-MNIST, and a training step that suits every optimizer."""

from collections import OrderedDict
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import TensorDataset

from torchstab.recipes.datasets.fashion_mnist import load_fashion_mnist


def images(split: Literal["train", "test"], count: int) -> TensorDataset:
    images, labels = load_fashion_mnist(split)
    return TensorDataset((images[:count] / 255 - 0.29) / 0.35, labels[:count])


def network(seed: int) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return _layers()


def _layers() -> nn.Module:
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(1, 8, 4, stride=2),
        relu1=nn.ReLU(),
        conv2=nn.Conv2d(8, 16, 3, stride=2),
        relu2=nn.ReLU(),
        flatten=nn.Flatten(),
        hidden=nn.Linear(16 * 6 * 6, 32),
        relu3=nn.ReLU(),
        output=nn.Linear(32, 10),
    )
    return nn.Sequential(layers)


def example_losses(model: nn.Module, batch: tuple[Tensor, ...]) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def step(model: nn.Module, optimizer: Optimizer, batch: tuple[Tensor, ...]) -> None:
    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = example_losses(model, batch).mean()
        loss.backward()
        return loss

    optimizer.step(closure)  # type: ignore[arg-type]
