"""Fashion-MNIST, and how the optimizers that are compared on it train a network."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from torchstab import Audit, Monitor
from torchstab.recipes.datasets.fashion_mnist import load_fashion_mnist
from torchstab.recipes.optimizers import OPTIMIZERS
from torchstab.recipes.plain_loop import train_in_loop

_OPTIONS: dict[str, dict[str, Any]] = {
    "SGLD": {"temperature": 1e-5, "seed": 0},
    "ProximalPoint": {"max_iter": 3},
}


def images(split: Literal["train", "test"], count: int) -> TensorDataset:
    images, labels = load_fashion_mnist(split)
    return TensorDataset((images[:count] / 255 - 0.29) / 0.35, labels[:count])


class Training(NamedTuple):
    """What is the same for every optimizer.

    The loss on all the data is taken after every `look_every` steps. Training ends if it is at
    most `goal`.
    """

    network: Callable[[], nn.Module]
    data: TensorDataset
    batch_size: int
    epochs: int
    seed: int
    look_every: int
    goal: float = -torch.inf

    def run(self, title: str, lr: float, study: Audit | Monitor) -> list[float]:
        """Train with the optimizer of that title. Return the training loss at each look."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            model = self.network()
        (build,) = (choice.build for choice in OPTIMIZERS.values() if choice.title == title)
        objects = model, build(model.parameters(), lr=lr, **_OPTIONS.get(title, {}))
        generator, losses = torch.Generator().manual_seed(self.seed), []

        @torch.no_grad()
        def has_reached_goal(model: nn.Module, step: int, steps_in_epoch: int) -> bool:
            if (step + 1) % self.look_every:
                return False
            losses.append(_example_losses(model, self.data.tensors).mean().item())
            return losses[-1] <= self.goal

        loader = DataLoader(self.data, self.batch_size, shuffle=True, generator=generator)
        train_in_loop(objects, loader, _example_losses, self.epochs, [study], has_reached_goal)
        return losses


def _example_losses(model: nn.Module, batch: tuple[Tensor, ...]) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")
