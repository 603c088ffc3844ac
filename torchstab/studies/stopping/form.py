"""Telling a deliberate change of a model, such as pruning or growing it, from training."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Self

import torch
from torch import nn
from torch.nn.parameter import is_lazy

PRUNED_SHARE = 0.05
"""Training alone is taken not to zero this share of the weights between two kept checks."""


@dataclass(frozen=True)
class Form:
    """What training leaves as it is, and a restore must not take back.

    Attributes:
        layout: A digest of the parameters' names and shapes, and of the kinds of module.
        zeros: For each trainable weight, how many of its numbers are 0 or masked.
        masked: How many numbers masks hide, in all.
        size: How many trainable numbers there are.
    """

    layout: str
    zeros: dict[str, int]
    masked: int
    size: int

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        """The form of `model`. Making a pruning permanent does not change it."""
        # torch's pruning keeps `weight` as `weight_orig` times `weight_mask`.
        weights = {
            n.removesuffix("_orig"): p for n, p in model.named_parameters() if not is_lazy(p)
        }
        masks = {
            name.removesuffix("_mask"): int(buffer.numel() - buffer.count_nonzero())
            for name, buffer in model.named_buffers()
            if name.endswith("mask") and buffer.layout is torch.strided
            if name.removesuffix("_mask") in weights or ".parametrizations." in f".{name}"
        }
        trainable = {name: p.detach() for name, p in weights.items() if p.requires_grad}
        # A tensor that is all zeros was initialised so, and not pruned.
        zeros = {
            n: (p.numel() - int(p.count_nonzero())) % p.numel()
            for n, p in trainable.items()
            if p.numel()
        }
        shapes = sorted((name, *p.shape) for name, p in weights.items())
        kinds = [type(module).__name__ for module in model.modules()]
        layout = hashlib.sha256(repr((shapes, kinds)).encode()).hexdigest()
        zeros = {name: max(count, masks.get(name, 0)) for name, count in zeros.items()}
        return cls(layout, zeros, sum(masks.values()), sum(p.numel() for p in trainable.values()))

    def departs_from(self, earlier: Form, shadow: nn.Module | None = None) -> bool:
        """Whether going back to `earlier` would undo a deliberate change.

        A clamp or a soft threshold also makes zeros, but how many depends on the data. So a few
        new ones count only if `shadow`, which has other data, has exactly as many.
        """
        if self.layout != earlier.layout or self.masked > earlier.masked:
            return True
        rise = sum(count - earlier.zeros.get(name, count) for name, count in self.zeros.items())
        if rise < 2 or rise >= PRUNED_SHARE * self.size:
            return rise >= 2
        return shadow is not None and sum(Form.of(shadow).zeros.values()) == sum(
            self.zeros.values()
        )
