"""The control: a shadow that has seen the model's own data must equal the model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchstab.shadows.shadow import Shadow

# Shares of a norm that one step's rounding can account for.
_WEIGHT_NOISE = 1e-5
_GRADIENT_NOISE = 1e-3
_COARSE_NOISE = 3e-2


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
        pairs = [Pair.of(name, p, theirs[name]) for name, p in ours.items() if p.requires_grad]
        apart = [pair for pair in pairs if not torch.equal(pair.ours, pair.theirs)]
        distance = _norm([pair.ours - pair.theirs for pair in apart])
        if not distance > 0:  # A NaN in both is the run's own, and reported elsewhere.
            return 0.0, None
        is_coarse = not pairs[0].ours.is_cpu  # An accelerator may add up in 16 bits.
        if self.is_noisy or (_kernels_may_vary(model) and differ_by_rounding(pairs, is_coarse)):
            self.is_noisy = True
            return distance, None
        return 0.0, (
            f"a shadow that has seen the same data differs from the model, first in "
            f"{apart[0].name!r}. Training depends on something that a copy does not get, such as "
            f"the clock or another process. Move that state onto the model."
        )


@dataclass
class Pair:
    """One tensor as two runs have it after the same step, with its gradients if both have one."""

    name: str
    ours: Tensor
    theirs: Tensor
    gradients: tuple[Tensor, Tensor] | None

    @classmethod
    def of(cls, name: str, ours: Tensor, theirs: Tensor, number: int | None = None) -> Pair:
        """With `number`, `theirs` is a stack, and that is the place in it."""
        place = ... if number is None else number
        gradients = None
        if ours.grad is not None and theirs.grad is not None:
            gradients = (ours.grad.to_dense(), theirs.grad.to_dense()[place])
        return cls(name, ours.detach(), theirs.detach()[place], gradients)

    @property
    def unexplained(self) -> Tensor:
        """The difference, but for gradients that are themselves noise: Adam blows those up."""
        if self.ours.dtype is torch.bool:
            return self.ours != self.theirs
        difference = self.ours - self.theirs
        if self.gradients is None:
            return difference
        ours, theirs = self.gradients
        return difference * ((ours - theirs).abs() <= _GRADIENT_NOISE * ours.abs())


def differ_by_rounding(pairs: Sequence[Pair], is_coarse: bool) -> bool:
    """Whether one step's rounding explains how `pairs` differ. `is_coarse` allows for 16 bits."""
    noise = _COARSE_NOISE if is_coarse else _GRADIENT_NOISE
    gradients = [pair.gradients for pair in pairs if pair.gradients]
    parted = _norm([ours - theirs for ours, theirs in gradients])
    if not parted <= noise * _norm([ours for ours, _ in gradients]):
        return False
    steps = [torch.finfo(pair.ours.dtype).eps for pair in pairs if pair.ours.is_floating_point()]
    # Without gradients, their noise can only be allowed for.
    share = max([_WEIGHT_NOISE if gradients else noise / 10, *steps])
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
    return math.hypot(
        *(
            float((tensor.abs() if tensor.is_complex() else tensor).float().norm())
            for tensor in tensors
        )
    )
