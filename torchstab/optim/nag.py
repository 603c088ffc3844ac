"""Nesterov's accelerated gradient method."""

import math
from collections import defaultdict
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchstab.errors import require_number
from torchstab.optim.base import ExplicitOptimizer, Group
from torchstab.optim.momentum import apply_momentum


class NAG(ExplicitOptimizer):
    """Nesterov's accelerated gradient: `x' = w - lr g(w)`, then `w' = x' + m (x' - x)`.

    The parameters hold the look-ahead point `w`, where gradients are taken. `solution()` gives
    the iterate `x`, which the convergence rates are about.

    Args:
        params: Parameters, or groups of them.
        lr: Step size.
        momentum: A fixed `m` in [0, 1), used as it is. None follows Nesterov's schedule, which
            starts at 0 and rises towards 1.
        weight_decay: L2 penalty, added to the gradient.
        max_momentum: Cap on the schedule. 1 gives the textbook method, for full batches: with
            minibatches, uncapped momentum lets their noise build up.
        condition_number: Smoothness over strong convexity, `k`, in place of `momentum`. It sets
            the momentum to `(sqrt(k) - 1) / (sqrt(k) + 1)`.
        maximize: Ascend the objective.
    """

    _algorithm = "NAG"

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        momentum: float | None = None,
        weight_decay: float = 0,
        *,
        max_momentum: float = 0.9,
        condition_number: float | None = None,
        maximize: bool = False,
    ) -> None:
        options = {
            "lr": lr,
            "momentum": momentum,
            "weight_decay": weight_decay,
            "max_momentum": max_momentum,
            "condition_number": condition_number,
            "maximize": maximize,
        }
        super().__init__(params, _with_momentum_from_condition(options))

    def add_param_group(self, param_group: Group) -> None:
        """Add a group, which may have a `condition_number` of its own."""
        super().add_param_group(_with_momentum_from_condition(param_group))

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        group["max_momentum"] = require_number(
            "max_momentum", group["max_momentum"], least=0, most=1
        )
        if group["momentum"] is not None:
            group["momentum"] = require_number("momentum", group["momentum"], least=0, below=1)

    def _update(self, index: int, group: Group) -> None:
        # A parameter that starts late, such as an unfrozen layer, starts its own schedule.
        by_term = defaultdict(list)
        for parameter in group["params"]:
            if parameter.grad is not None:
                by_term[self.state[parameter].get("schedule_term", 1.0)].append(parameter)
        for term, parameters in by_term.items():
            next_term = (1 + math.sqrt(1 + 4 * term**2)) / 2
            momentum = group["momentum"]
            if momentum is None:
                momentum = min((term - 1) / next_term, group["max_momentum"])
            apply_momentum(parameters, self.state, group, momentum, nesterov=True)
            for parameter in parameters:
                self.state[parameter]["schedule_term"] = next_term

    def _output(self, parameter: Tensor, state: dict[str, Any]) -> Tensor | None:
        if "momentum_buffer" not in state:
            return None
        return parameter.add(state["momentum_buffer"], alpha=state["scale"])


def _with_momentum_from_condition(options: Group) -> Group:
    options = dict(options)
    condition_number = options.pop("condition_number", None)
    if condition_number is not None:
        if options.get("momentum") is not None:
            raise ValueError("condition_number sets the momentum. Pass only one of the two.")
        root = math.sqrt(require_number("condition_number", condition_number, least=1))
        options["momentum"] = (root - 1) / (root + 1)
    return options
