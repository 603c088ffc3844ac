"""The choices that decide what a run learns."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from torchstab.optim import NAG, SGLD, HeavyBall, ProximalPoint
from torchstab.recipes.train.pixels import Augmentation

OptimizerName = Literal["adamw", "adam", "sgd", "heavy-ball", "nag", "sgld", "proximal-point"]
Rule = Literal["minimum", "crossing"]

# Each with its learning rate from scratch. Fine-tuning takes a tenth of it.
_OPTIMIZERS: dict[str, tuple[Any, float]] = {
    "adamw": (AdamW, 1e-3),
    "adam": (Adam, 1e-3),
    "sgd": (SGD, 0.05),
    "heavy-ball": (HeavyBall, 0.01),
    "nag": (NAG, 0.01),
    "sgld": (partial(SGLD, temperature=1e-6), 0.05),
    "proximal-point": (partial(ProximalPoint, max_iter=5), 0.05),
}


@dataclass(frozen=True)
class Settings:
    """The command's options of the same names. A resume must repeat them."""

    model: str | None
    weights: str | None
    optimizer: OptimizerName
    lr: float | None
    weight_decay: float
    temperature: float | None
    batch_size: int
    image_size: int | None
    augment: Augmentation
    limit: int | None
    rule: Rule
    loss_floor: float | None
    patience: int | None
    group_subfolders: bool
    swaps: int
    chaos_floor: bool
    seed: int

    def __post_init__(self) -> None:
        if self.lr is not None and not 0 < self.lr < math.inf:
            raise ValueError(f"--lr must be a positive number; got {self.lr}.")
        if self.temperature is not None and self.optimizer != "sgld":
            raise ValueError("--temperature is for --optimizer sgld. Leave it out.")
        if self.rule == "crossing" and self.loss_floor is None:
            raise ValueError(
                "--rule crossing needs --loss-floor, the lowest training loss that can be "
                "reached. Pass 0 for a network that can fit its data."
            )
        if self.rule == "crossing" and self.group_subfolders:
            raise ValueError("--group-subfolders is for --rule minimum. Leave it out.")

    @property
    def learning_rate(self) -> float:
        """The given rate, or the optimizer's default."""
        return self.lr or _OPTIMIZERS[self.optimizer][1] / (1 if self.weights is None else 10)

    def make_optimizer(self, parameters: Iterable[nn.Parameter]) -> Optimizer:
        """The chosen optimizer."""
        options = {} if self.temperature is None else {"temperature": self.temperature}
        optimizer: Optimizer = _OPTIMIZERS[self.optimizer][0](
            parameters, lr=self.learning_rate, weight_decay=self.weight_decay, **options
        )
        return optimizer
