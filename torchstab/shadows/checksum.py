"""Telling whether a model's weights are the ones that its shadows were in step with."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from torchstab.isolation.weights import stored_values


class Checksum(NamedTuple):
    """The sum of the magnitudes of the parameters `names`, or of all if that is None."""

    total: float
    names: list[str] | None

    @classmethod
    def of(cls, model: nn.Module) -> Checksum:
        """The checksum of the trainable parameters, with names, as a resume may freeze others."""
        names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        return cls(_total(model, names), names)

    def fits(self, model: nn.Module) -> bool:
        """Whether `model` has those weights. Another device adds them up in another order."""
        return math.isclose(_total(model, self.names), self.total, rel_tol=1e-12)


def _total(model: nn.Module, names: list[str] | None) -> float:
    wanted = None if names is None else set(names)
    return sum(
        float(stored_values(parameter.detach()).cpu().abs().sum(dtype=torch.float64))
        for name, parameter in model.named_parameters()
        if (wanted is None or name in wanted) and not is_lazy(parameter)
    )
