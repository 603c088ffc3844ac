"""Momentum updates on torch's fused SGD kernel.

Both methods keep one displacement per parameter, in the parameter's own units:

    heavy ball:  d <- momentum d + lr g      x <- x - d
    Nesterov:    d <- momentum (d + lr g)    x <- x - lr g - d

The kernel's buffer is in gradient units, which is the same thing only while `lr` and `momentum`
stay constant. So `d` is stored as `scale * buffer`, and a change of units is folded into the
kernel's coefficients at no cost.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchstab.isolation.torch_internals import (
    foreach_add,
    foreach_add_,
    foreach_mul_,
    foreach_neg,
    fused_sgd_,
)
from torchstab.optim.base import Group, dense_gradient

# A smaller unit could overflow a float32 buffer, and a larger jump would cost the kernel digits.
_SMALLEST_UNIT = 1e-20
_LARGEST_JUMP = 100.0


@dataclass(frozen=True)
class MomentumStep:
    """One step's coefficients, for parameters whose buffers have the same scale."""

    lr: float
    momentum: float
    weight_decay: float
    maximize: bool
    nesterov: bool

    @property
    def unit(self) -> float:
        """The scale at which the kernel's own recursion is this one."""
        return self.lr * self.momentum if self.nesterov else self.lr

    def fused(
        self, parameters: list[Tensor], gradients: list[Tensor], buffers: list[Tensor], scale: float
    ) -> float:
        """Update in one pass over memory, and return the buffers' new scale."""
        carry = self.momentum * scale / self.lr
        # With Nesterov the kernel applies its one coefficient twice, so each use takes a root.
        coefficient = math.sqrt(carry) if self.nesterov else carry
        fused_sgd_(
            parameters,
            gradients,
            buffers,
            weight_decay=self.weight_decay,
            momentum=coefficient,
            lr=self.lr,
            dampening=1 - self.momentum / coefficient if self.nesterov else 0.0,
            nesterov=self.nesterov,
            maximize=self.maximize,
            is_first_step=False,
        )
        # The kernel does not tell autograd that it wrote to them.
        torch.autograd.graph.increment_version(parameters)
        return self.lr * coefficient if self.nesterov else self.lr

    def plain(
        self, parameters: list[Tensor], gradients: list[Tensor], buffers: list[Tensor], scale: float
    ) -> float:
        """Update tensors of any type and layout, and return the buffers' new scale."""
        in_range = self.unit > _SMALLEST_UNIT and parameters[0].dtype is not torch.float16
        new_scale = self.unit if in_range else 1.0
        descent = list(foreach_neg(gradients)) if self.maximize else gradients
        if self.weight_decay:
            descent = list(foreach_add(descent, parameters, alpha=self.weight_decay))
        foreach_mul_(buffers, self.momentum * scale / new_scale)
        foreach_add_(buffers, descent, alpha=self.unit / new_scale)
        if self.nesterov:
            foreach_add_(parameters, descent, alpha=-self.lr)
        foreach_add_(parameters, buffers, alpha=-new_scale)
        return new_scale

    def suits_kernel(self, scale: float) -> bool:
        """Whether the kernel can take this step. At momentum 0 it leaves the buffer stale."""
        return (
            self.momentum > 0
            and self.unit > _SMALLEST_UNIT
            and 1 / _LARGEST_JUMP < scale / self.unit < _LARGEST_JUMP
        )


def apply_momentum(
    parameters: list[Tensor],
    states: dict[Tensor, Any],
    group: Group,
    momentum: float,
    *,
    nesterov: bool,
) -> None:
    """Step `parameters`, which all have gradients, with their group's options."""
    step = MomentumStep(
        float(group["lr"]), momentum, group["weight_decay"], group["maximize"], nesterov
    )
    alike = defaultdict(list)
    for parameter in parameters:
        state = states[parameter]
        if "momentum_buffer" not in state:
            state.update(momentum_buffer=torch.zeros_like(parameter), scale=0.0)
        tensors = parameter, dense_gradient(parameter), state["momentum_buffer"]
        kind = state["scale"], _fusable(*tensors), parameter.device, parameter.dtype
        alike[kind].append((*tensors, state))
    for (scale, fusable, _, _), rows in alike.items():
        update = step.fused if fusable and step.suits_kernel(scale) else step.plain
        members, gradients, buffers, member_states = map(list, zip(*rows, strict=True))
        new_scale = update(members, gradients, buffers, scale)
        for state in member_states:
            state["scale"] = new_scale


def _fusable(parameter: Tensor, gradient: Tensor, buffer: Tensor) -> bool:
    # The CPU kernel walks raw memory, and gives wrong numbers unless the three layouts agree.
    # A buffer has no gaps, so a parameter with the same strides has none.
    return (
        (parameter.is_cpu or parameter.is_cuda)
        and parameter.dtype in (torch.float32, torch.float64)
        and gradient.dtype is parameter.dtype
        and (
            parameter.stride() == gradient.stride() == buffer.stride()
            or (parameter.is_contiguous() and gradient.is_contiguous() and buffer.is_contiguous())
        )
    )
