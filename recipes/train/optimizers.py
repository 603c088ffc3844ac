"""The optimizers on offer, and their default learning rates."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from torchstab.optim import NAG, SGLD, HeavyBall, ProximalPoint
from torchstab.recipes.train.settings import Settings

# Each with its learning rate from scratch.
_OPTIMIZERS: dict[str, tuple[Any, float]] = {
    "adamw": (partial(AdamW, fused=True), 1e-3),
    "adam": (partial(Adam, fused=True), 1e-3),
    "sgd": (SGD, 0.05),
    "heavy-ball": (HeavyBall, 0.01),
    "nag": (NAG, 0.01),
    "sgld": (partial(SGLD, temperature=1e-6), 0.05),
    "proximal-point": (partial(ProximalPoint, max_iter=5), 0.05),
}
_FRAGILE = ("alexnet", "convnext", "maxvit", "squeezenet", "swin", "vgg", "vit")
"""With large layers that no BatchNorm follows, these collapse at the others' rate."""


def learning_rate(architecture: str, settings: Settings) -> float:
    """The given rate, or the optimizer's: a tenth of it to fine-tune, or for a fragile network."""
    is_gentle = settings.weights is not None or architecture.startswith(_FRAGILE)
    return settings.lr or _OPTIMIZERS[settings.optimizer][1] / (10 if is_gentle else 1)


def make_optimizer(
    parameters: Iterable[nn.Parameter], architecture: str, settings: Settings
) -> Optimizer:
    """The chosen optimizer."""
    options = {"lr": learning_rate(architecture, settings), "weight_decay": settings.weight_decay}
    if settings.temperature is not None:
        options["temperature"] = settings.temperature
    optimizer: Optimizer = _OPTIMIZERS[settings.optimizer][0](parameters, **options)
    return optimizer
