"""The optimizers that `train` offers and that the experiments compare."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch.optim import SGD, Adam, AdamW, Optimizer

from torchstab.optim import NAG, SGLD, HeavyBall, ProximalPoint


class OptimizerChoice(NamedTuple):
    """An optimizer's name in reports, how to build it, and a rate for a network from scratch."""

    title: str
    build: Callable[..., Optimizer]
    lr: float


OPTIMIZERS = {
    "adamw": OptimizerChoice("AdamW", partial(AdamW, fused=True), 1e-3),
    "adam": OptimizerChoice("Adam", partial(Adam, fused=True), 1e-3),
    "sgd": OptimizerChoice("SGD", SGD, 0.05),
    "heavy-ball": OptimizerChoice("HeavyBall", HeavyBall, 0.01),
    "nag": OptimizerChoice("NAG", NAG, 0.01),
    "sgld": OptimizerChoice("SGLD", partial(SGLD, temperature=1e-6), 0.05),
    "proximal-point": OptimizerChoice("ProximalPoint", partial(ProximalPoint, max_iter=5), 0.05),
}
"""By the name that `--optimizer` takes."""
