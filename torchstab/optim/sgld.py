"""Stochastic gradient Langevin dynamics."""

import math
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from torchstab.errors import require_count, require_number
from torchstab.optim.base import (
    ExplicitOptimizer,
    Group,
    check_real_and_whole,
    dense_gradient,
    spans_ranks,
)
from torchstab.optim.noise import add_gaussian_noise


class SGLD(ExplicitOptimizer):
    """Langevin dynamics: `x <- x - lr g(x) + sqrt(2 lr temperature) N(0, I)`.

    With a loss that is a mean over `n` examples, `temperature=1/n` samples the posterior as `lr`
    goes to 0, and `weight_decay` is the Gaussian prior's precision over `n`.

    The noise depends only on the seed, the step and the parameter's place in the optimizer. Steps
    leave the global random streams alone, and a copy or a resumed run draws the same.

    Args:
        params: Parameters, or groups of them.
        lr: Step size.
        temperature: The chain's target is proportional to `exp(-loss / temperature)`.
        weight_decay: L2 penalty, added to the gradient.
        seed: Seed of the noise. None draws one from torch's global stream, so that each chain
            has noise of its own, and `torch.manual_seed` repeats them all.
        maximize: Ascend the objective.
        sync_ranks: In a distributed job, use rank 0's seed everywhere, so that replicas stay
            equal. Turn it off where each rank runs a chain of its own.
    """

    _algorithm = "SGLD"

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        temperature: float,
        weight_decay: float = 0,
        *,
        seed: int | None = None,
        maximize: bool = False,
        sync_ranks: bool = True,
    ) -> None:
        if seed is None:
            seed = int(torch.randint(2**63 - 1, (), device="cpu"))
        defaults = {
            "lr": lr,
            "temperature": temperature,
            "weight_decay": weight_decay,
            "seed": seed,
            "maximize": maximize,
            "sync_ranks": sync_ranks,
            "step": 0,
        }
        super().__init__(params, defaults)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state. Groups added afterwards take its seed, as they would have in its run."""
        super().load_state_dict(state_dict)
        self.defaults["seed"] = self.param_groups[0]["seed"]

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        group["temperature"] = require_number("temperature", group["temperature"], least=0)
        seed = self.defaults["seed"] if group["seed"] is None else group["seed"]
        # Ranks exchange it as a signed 64-bit integer.
        group["seed"] = require_count("seed", seed, least=0) % 2**63

    def _update(self, index: int, group: Group) -> None:
        # Not in the constructor, which may run before the processes have been joined.
        if group["step"] == 0 and group["params"] and spans_ranks(group):
            seed = torch.tensor(group["seed"], device=group["params"][0].device)
            torch.distributed.broadcast(seed, src=0)
            group["seed"] = int(seed)
        lr = float(group["lr"])
        std = math.sqrt(2 * lr * group["temperature"])
        for place, parameter in enumerate(group["params"]):
            if parameter.grad is None:
                continue
            check_real_and_whole(parameter, self)
            # 16-bit parameters are rounded once, so that the noise carries the drift through.
            values = parameter.to(torch.promote_types(parameter.dtype, torch.float32))
            if group["weight_decay"]:
                values.mul_(1 - lr * group["weight_decay"])
            values.add_(dense_gradient(parameter), alpha=lr if group["maximize"] else -lr)
            if std:
                add_gaussian_noise(values, std, (group["seed"], group["step"], index, place))
            if values is not parameter:
                parameter.copy_(values)
        group["step"] += 1
