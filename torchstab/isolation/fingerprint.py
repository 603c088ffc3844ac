"""Noticing that some code changed a model or its optimizers."""

from __future__ import annotations

import dis
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric

from torchstab.isolation.muting import is_output
from torchstab.isolation.walk import own_methods

Fingerprint = dict[str, Any]

_SCALARS = (bool, int, float, str, type(None))
_NOT_ENTERED = (nn.Module, Optimizer, Dataset, DataLoader, type)
_MAX_ITEMS = 100
_MAX_ELEMENTS = 2**20
# What nn.Module and Lightning keep for themselves.
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | {
    "_current_fx_name",
    "_metric_attributes",
    "_trainer",
    "trainer",
    "_device",
    "_dtype",
}


def fingerprint(
    model: nn.Module,
    optimizers: Sequence[Optimizer] = (),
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
            if name in _BOOKKEEPING or (isinstance(value, Tensor) and _is_cache(module, name)):
                continue
            if isinstance(value, Tensor) and value.numel() <= _MAX_ELEMENTS:
                tensors[prefix + name] = value
            else:
                summary[prefix + name] = outline(value)
        summary[f"{prefix}hooks"] = (len(module._forward_pre_hooks), len(module._forward_hooks))
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and not is_lazy(tensor):
                tensors[prefix + name] = tensor
                summary[f"{prefix}{name}.requires_grad"] = tensor.requires_grad
                if gradients and tensor.grad is not None:
                    tensors[f"{prefix}{name}.grad"] = tensor.grad
    for number, optimizer in enumerate(optimizers):
        summary[f"optimizers[{number}].state"] = [outline(s) for s in optimizer.state.values()]
        for group_number, group in enumerate(optimizer.param_groups):
            for name, value in group.items():
                setting = float(value) if name == "lr" else outline(value, depth=1)
                summary[f"optimizers[{number}].param_groups[{group_number}].{name}"] = setting
    return summary | dict(zip(tensors, _norms(tensors.values()), strict=True))


def changes(before: Fingerprint, after: Fingerprint) -> list[str]:
    """The names of the parts that differ."""
    if before == after:
        return []
    return [name for name in after | before if repr(before.get(name)) != repr(after.get(name))]


def outline(value: Any, depth: int = 3) -> Any:
    """Something that changes when a setting in `value` does: a configuration, a short list."""
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, Tensor):
        # Parameters are followed by their values, which may be swapped out and back.
        is_followed = isinstance(value, nn.Parameter) or value.is_inference()
        return id(value), None if is_followed else value._version
    if isinstance(value, list | tuple | Mapping):
        items = value.values() if isinstance(value, Mapping) else value
        is_entered = depth > 0 and len(value) < _MAX_ITEMS
        return len(value), [outline(item, depth - 1) for item in items] if is_entered else []
    if depth == 0 or callable(value) or isinstance(value, _NOT_ENTERED) or is_output(value):
        return id(value)
    attributes = getattr(value, "__dict__", {}).items()
    return id(value), [outline(v, depth - 1) for name, v in attributes if name not in _BOOKKEEPING]


def _is_cache(module: nn.Module, name: str) -> bool:
    """Whether every forward pass writes this tensor attribute anew."""
    cls: type = type(module)
    return bool(module._forward_pre_hooks) or name in _stored_by_forward(cls)


@cache
def _stored_by_forward(cls: type) -> frozenset[str]:
    methods = [method for method in own_methods(cls) if method.__name__ == "forward"]
    steps = [step for method in methods for step in dis.get_instructions(method)]
    return frozenset(step.argval for step in steps if step.opname == "STORE_ATTR")


@torch.no_grad()
def _norms(tensors: Iterable[Tensor]) -> list[float]:
    dense = [t if t.layout is torch.strided else t.to_sparse().coalesce().values() for t in tensors]
    floats = [t if t.is_complex() or t.dtype is torch.float64 else t.float() for t in dense]
    if not floats:
        return []
    return torch.stack([n.to(floats[0].device) for n in torch._foreach_norm(floats)]).tolist()
