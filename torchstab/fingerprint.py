"""Noticing that some code changed a model or its optimizers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torchmetrics import Metric

Fingerprint = dict[str, Any]

_SCALARS = (bool, int, float, str, type(None))
# What nn.Module and LightningModule keep for themselves.
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | {
    "_current_fx_name",
    "_metric_attributes",
    "_trainer",
    "_device",
    "_dtype",
}


def fingerprint(
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    *,
    gradients: bool = False,
    metrics: bool = False,
) -> Fingerprint:
    """A small summary of all that training could depend on, by a readable name for each part.

    Tensors count by their norm, since a write through `.data` leaves no other trace.
    """
    summary: Fingerprint = {}
    tensors: dict[str, Tensor] = {}
    for path, module in model.named_modules():
        if isinstance(module, Metric) and not metrics:
            continue
        prefix = f"{path}." if path else ""
        for name, value in vars(module).items():
            # A layer's tensor attributes are caches of its last forward pass.
            if name not in _BOOKKEEPING and not (path and isinstance(value, Tensor)):
                summary[prefix + name] = _shallow(value)
        summary[f"{prefix}hooks"] = (len(module._forward_pre_hooks), len(module._forward_hooks))
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and not is_lazy(tensor):
                tensors[prefix + name] = tensor
                summary[f"{prefix}{name}.requires_grad"] = tensor.requires_grad
                if gradients and tensor.grad is not None:
                    tensors[f"{prefix}{name}.grad"] = tensor.grad
    for number, optimizer in enumerate(optimizers):
        for group_number, group in enumerate(optimizer.param_groups):
            for name, value in group.items():
                setting = float(value) if name == "lr" else _shallow(value)
                summary[f"optimizers[{number}].param_groups[{group_number}].{name}"] = setting
    return summary | dict(zip(tensors, _norms(tensors.values()), strict=True))


def changes(before: Fingerprint, after: Fingerprint) -> list[str]:
    """The names of the parts that differ."""
    if before == after:
        return []
    return [name for name in after | before if repr(before.get(name)) != repr(after.get(name))]


def _shallow(value: Any) -> Any:
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, Tensor):
        return id(value), value._version
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return len(value), [v for v in items if isinstance(v, _SCALARS)] if len(value) < 100 else []
    return id(value)


@torch.no_grad()
def _norms(tensors: Iterable[Tensor]) -> list[float]:
    dense = [t if t.layout is torch.strided else t.to_sparse().coalesce().values() for t in tensors]
    floats = [t if t.is_complex() or t.dtype is torch.float64 else t.float() for t in dense]
    if not floats:
        return []
    return torch.stack([n.to(floats[0].device) for n in torch._foreach_norm(floats)]).tolist()
