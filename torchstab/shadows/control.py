"""The control: a shadow that has seen the model's own data must equal the model."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchstab.shadows.shadow import Shadow

_WEIGHT_NOISE = 1e-5
"""The share of the weights' norm that one step's rounding can account for."""
_GRADIENT_NOISE = 1e-3
"""The same for gradients, which an accelerator may add up in 16 bits."""


class Control(Shadow):
    """Trains on the unswapped data, to show that a copy stays equal to the model."""

    def __init__(self) -> None:
        super().__init__(None)

    @property
    def is_readable(self) -> bool:
        """It has no readings."""
        return False

    def end(self) -> None:
        """Keep nothing."""
        self.sleep()
        self.has_ended = True

    def fail(self, cause: str) -> None:
        """The shadows that the user asked for report their own failures."""
        self.end()


class Agreement:
    """Tells a faulty set-up from kernels that do not repeat their results.

    Training amplifies any difference, so only the size of the first one can tell them apart.

    Attributes:
        is_noisy: Whether two runs on the same data have been seen to part by rounding.
    """

    def __init__(self) -> None:
        self.is_noisy = False

    @torch.no_grad()
    def check(self, model: nn.Module, control: nn.Module) -> tuple[float, str | None]:
        """Return the control's distance from `model` if that is noise, and else the fault."""
        ours, theirs = _parameters(model), _parameters(control)
        if alone := ours.keys() ^ theirs.keys():
            return 0.0, f"only one of the model and its copy has the parameter {min(alone)!r}."
        pairs = [_Pair(n, p, theirs[n]) for n, p in ours.items() if p.requires_grad]
        apart = [pair for pair in pairs if not torch.equal(pair.ours, pair.theirs)]
        distance = _norm([pair.ours - pair.theirs for pair in apart])
        if not distance > 0:  # A NaN in both is the run's own, and reported elsewhere.
            return 0.0, None
        if self.is_noisy or (_kernels_may_vary(model) and _is_rounding(pairs)):
            self.is_noisy = True
            return distance, None
        return 0.0, (
            f"a shadow that has seen the same data differs from the model, first in "
            f"{apart[0].name!r}. Training depends on something that a copy does not get, such as "
            f"the clock or another process. Move that state onto the model."
        )


@dataclass
class _Pair:
    name: str
    ours: Tensor
    theirs: Tensor

    @property
    def gradients(self) -> tuple[Tensor, Tensor] | None:
        ours, theirs = self.ours.grad, self.theirs.grad
        return None if ours is None or theirs is None else (ours.to_dense(), theirs.to_dense())

    @property
    def unexplained(self) -> Tensor:
        """The difference, but for gradients that are themselves noise: Adam blows those up."""
        difference = self.ours - self.theirs
        if (gradients := self.gradients) is None:
            return difference
        ours, theirs = gradients
        return difference * ((ours - theirs).abs() <= _GRADIENT_NOISE * ours.abs())


def _is_rounding(pairs: list[_Pair]) -> bool:
    gradients = [both for pair in pairs if (both := pair.gradients)]
    parted = _norm([ours - theirs for ours, theirs in gradients])
    coarsest = max(torch.finfo(pair.ours.dtype).eps for pair in pairs)
    if parted > max(_GRADIENT_NOISE, coarsest) * _norm([ours for ours, _ in gradients]):
        return False
    # Where a step has cleared its gradients, their noise can only be allowed for.
    share = max(_WEIGHT_NOISE if gradients else _GRADIENT_NOISE, coarsest)
    return _norm([p.unexplained for p in pairs]) <= share * _norm([p.ours for p in pairs])


def _kernels_may_vary(model: nn.Module) -> bool:
    if torch.are_deterministic_algorithms_enabled() and not (
        torch.is_deterministic_algorithms_warn_only_enabled()
    ):
        return False
    # A few threaded CPU kernels, such as index_put with accumulation, also add in any order.
    return torch.get_num_threads() > 1 or not all(p.is_cpu for p in model.parameters())


def _parameters(model: nn.Module) -> dict[str, Tensor]:
    return {name: p for name, p in model.named_parameters() if not is_lazy(p)}


def _norm(tensors: list[Tensor]) -> float:
    return math.hypot(*(float(tensor.abs().float().norm()) for tensor in tensors))
