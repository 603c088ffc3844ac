"""Polyak's heavy ball method."""

from torch.optim.optimizer import ParamsT

from torchstab.errors import require_number
from torchstab.optim.base import ExplicitOptimizer, Group
from torchstab.optim.momentum import apply_momentum


class HeavyBall(ExplicitOptimizer):
    """Polyak's heavy ball: `x <- x - lr g(x) + momentum (x - x_previous)`.

    This equals `torch.optim.SGD` with momentum while `lr` is constant. When `lr` changes, torch
    rescales the velocity that has built up, and this method does not.

    Args:
        params: Parameters, or groups of them.
        lr: Step size.
        momentum: Share of the last step that is repeated, in [0, 1).
        weight_decay: L2 penalty, added to the gradient.
        maximize: Ascend the objective.
    """

    _algorithm = "HeavyBall"

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        momentum: float = 0.9,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            params,
            {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "maximize": maximize},
        )

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        group["momentum"] = require_number("momentum", group["momentum"], least=0, below=1)

    def _update(self, index: int, group: Group) -> None:
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        apply_momentum(parameters, self.state, group, group["momentum"], nesterov=False)
