"""The optimizer that `train` was asked for, and its learning rate."""

from __future__ import annotations

from collections.abc import Iterable

from torch import nn
from torch.optim import Optimizer

from torchstab.recipes.optimizers import OPTIMIZERS
from torchstab.recipes.train.settings import Settings

_FRAGILE = ("alexnet", "convnext", "maxvit", "squeezenet", "swin", "vgg", "vit")
"""With large layers that no BatchNorm follows, these collapse at the others' rate."""


def learning_rate(architecture: str, settings: Settings) -> float:
    """The given rate, or the optimizer's: a tenth of it to fine-tune, or for a fragile network."""
    is_gentle = settings.weights is not None or architecture.startswith(_FRAGILE)
    return settings.lr or OPTIMIZERS[settings.optimizer].lr / (10 if is_gentle else 1)


def make_optimizer(
    parameters: Iterable[nn.Parameter], architecture: str, settings: Settings
) -> Optimizer:
    """The chosen optimizer."""
    options = {"lr": learning_rate(architecture, settings), "weight_decay": settings.weight_decay}
    if settings.temperature is not None:
        options["temperature"] = settings.temperature
    return OPTIMIZERS[settings.optimizer].build(parameters, **options)
