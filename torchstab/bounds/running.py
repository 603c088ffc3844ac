"""The stability bounds as recursions, which follow an optimizer at a constant cost per step."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal

from torch.optim import SGD, Optimizer

from torchstab.bounds.bound import is_small_step
from torchstab.optim import NAG, SGLD, HeavyBall, ProximalPoint

Method = Literal["gradient descent", "heavy ball", "NAG", "proximal point"]


def method_of(optimizer: Optimizer) -> Method | None:
    """Whose bound describes the distance between two runs of this optimizer."""
    group = optimizer.param_groups[0]
    if group.get("maximize"):
        return None
    if isinstance(optimizer, ProximalPoint):
        return "proximal point"
    # SGLD's noise is the same in both runs, and cancels.
    if not isinstance(optimizer, SGD | SGLD | HeavyBall | NAG):
        return None
    if all(group.get("momentum", 0) == 0 for group in optimizer.param_groups):
        return "gradient descent"
    return "NAG" if isinstance(optimizer, NAG) or group.get("nesterov") else "heavy ball"


@dataclass
class RunningBound:
    """Sums over the steps so far, in plain numbers.

    Attributes:
        method: Whose bound is followed.
        lr: The latest step size.
        momentum: The greatest momentum so far.
        total: The sum of the step sizes, each as later steps have shrunk or raised it.
        accelerated: NAG's sum, in which a step size counts twice more for each later step.
        inexact: The distance that ProximalPoint's inner errors may add, without the latest step's.
    """

    method: Method
    lr: float | None = None
    momentum: float = 0.0
    total: float = 0.0
    accelerated: float = 0.0
    inexact: float = 0.0

    def advance(self, optimizer: Optimizer) -> None:
        """Count the step that the optimizer is about to take."""
        groups = optimizer.param_groups
        lr = max(float(group["lr"]) for group in groups)
        if self.method == "proximal point":
            self.inexact += self._latest_inexactness(optimizer)
            factor = 1.0
        elif self.method == "gradient descent":
            factor = max(1 - lr * min(group["weight_decay"] for group in groups), 0)
        elif self.total and self.lr is not None and lr > self.lr:
            factor = math.sqrt(lr / self.lr) if self.lr else math.inf
        else:
            factor = 1.0
        self.accelerated = factor * (self.accelerated + 2 * self.total) + lr
        self.total = factor * self.total + lr
        self.momentum = max(self.momentum, *(group.get("momentum") or 0 for group in groups))
        self.lr = lr

    def distance(self, optimizer: Optimizer, push: float) -> float:
        """The bound, where `push` is the Lipschitz constant times the share of data swapped."""
        if self.method == "NAG":
            return 4 * push * self.accelerated
        if self.method == "heavy ball":
            gap = 1 - math.sqrt(self.momentum)
            return 4 * push * self.total / gap if gap > 0 else math.inf
        return 2 * push * self.total + self.inexact + self._latest_inexactness(optimizer)

    def obstacle(self, optimizer: Optimizer, smoothness: float | None) -> str | None:
        """The assumption that the optimizer's next step breaks, if any."""
        groups = optimizer.param_groups
        if any(_step_settings(group) != _step_settings(groups[0]) for group in groups):
            return "the parameter groups differ in learning rate or momentum"
        if self.method == "proximal point":
            return None
        if smoothness is None:
            return "the smoothness is not known (pass smoothness=)"
        lr, momentum = float(groups[0]["lr"]), groups[0].get("momentum") or 0
        smoothness += max(group["weight_decay"] for group in groups)
        if method_of(optimizer) != self.method or (
            self.method == "heavy ball" and self.lr is not None and momentum != self.momentum
        ):
            return "the momentum changes"
        if isinstance(optimizer, SGD) and momentum:
            if groups[0]["dampening"]:
                return "SGD's momentum is dampened"
            if self.lr not in (None, lr):
                return "torch's SGD rescales its momentum when the learning rate changes"
        if self.method == "heavy ball" and lr * smoothness >= 1 - momentum:
            limit = (1 - momentum) / smoothness
            return f"the learning rate {lr:.3g} is not below (1 - momentum)/smoothness, {limit:.3g}"
        if not is_small_step(lr, smoothness):
            return f"the learning rate {lr:.3g} is above 1/smoothness, {1 / smoothness:.3g}"
        return None

    def _latest_inexactness(self, optimizer: Optimizer) -> float:
        solve = optimizer.last_solve if isinstance(optimizer, ProximalPoint) else None
        if solve is None or not self.lr:
            return 0.0
        return 2 * math.sqrt(2 * max(solve.error, solve.tolerance) * self.lr)


def _step_settings(group: dict[str, Any]) -> list[Any]:
    names = ("momentum", "max_momentum", "nesterov", "dampening", "maximize")
    return [float(group["lr"]), *map(group.get, names)]
