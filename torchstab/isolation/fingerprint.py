"""Noticing that some code changed a model or its optimizers."""

from __future__ import annotations

from collections.abc import Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric

from torchstab.isolation.copying import LARGE
from torchstab.isolation.stand_ins import is_output
from torchstab.isolation.torch_internals import (
    MODULE_BOOKKEEPING,
    foreach_norm,
    forward_hook_counts,
    own_buffers,
    own_parameters,
    version_of,
)
from torchstab.isolation.walk import (
    LINKS_TO_THE_TRAINER,
    SCALARS,
    SEQUENCES,
    Found,
    Parts,
    attributes_of,
    items_of,
    walk,
)
from torchstab.isolation.weights import stored_values

Fingerprint = dict[str, Any]

_NOT_ENTERED = (nn.Module, Optimizer, Dataset, DataLoader, Tensor, type, ModuleType, FunctionType)
_MAX_ITEMS = 100
_SAMPLE = 1024
_NORMS = "the norms"
# What nn.Module and Lightning keep for themselves.
BOOKKEEPING = MODULE_BOOKKEEPING | {
    *LINKS_TO_THE_TRAINER,
    *("_current_fx_name", "_metric_attributes", "_device", "_dtype"),
}


class _Norms(NamedTuple):
    """The norms of named tensors. They stay on their device until fingerprints are compared."""

    names: list[str]
    values: Tensor


def fingerprint(
    model: nn.Module,
    optimizers: Sequence[Optimizer] = (),
    *,
    gradients: bool = False,
    metrics: bool = False,
) -> Fingerprint:
    """A small summary of all that training could depend on, to be compared with `changes`.

    Tensors count by their norm, since a write through `.data` leaves no other trace. Large frozen
    ones count by their version and the norm of a sample. Nothing waits for the device.
    """
    summary: Fingerprint = {}
    tensors: dict[str, Tensor] = {}
    for path, module in model.named_modules():
        if not metrics and Metric in type(module).__mro__:
            continue
        prefix = f"{path}." if path else ""
        for name, value in vars(module).items():
            if name in BOOKKEEPING:
                continue
            if type(value) in SCALARS:
                summary[prefix + name] = value
            elif not issubclass(type(value), Tensor):
                summary[prefix + name] = outline(value)
            elif not forward_hook_counts(module)[0]:  # As under weight_norm, a hook makes it anew.
                tensors[prefix + name] = value
        summary[f"{prefix}hooks"] = forward_hook_counts(module)
        for name, tensor in (*own_parameters(module).items(), *own_buffers(module).items()):
            if tensor is not None and not is_lazy(tensor):
                tensors[prefix + name] = tensor
                summary[f"{prefix}{name}.requires_grad"] = tensor.requires_grad
                if gradients and tensor.grad is not None:
                    tensors[f"{prefix}{name}.grad"] = tensor.grad
    for number, optimizer in enumerate(optimizers):
        states = [list(map(_trace, state.values())) for state in optimizer.state.values()]
        summary[f"optimizers[{number}].state"] = states
        for group_number, group in enumerate(optimizer.param_groups):
            for name, value in group.items():
                path = f"optimizers[{number}].param_groups[{group_number}].{name}"
                if isinstance(value, Tensor):
                    tensors[path] = value
                else:
                    is_list = type(value) in (list, tuple)
                    summary[path] = list(map(_trace, value)) if is_list else _trace(value)
    for name, tensor in tensors.items():
        tensors[name] = values = stored_values(tensor)
        if values.numel() > LARGE and not (tensor.requires_grad or name.endswith(".grad")):
            summary[name], tensors[name] = version_of(tensor), _sample(values)
    summary[_NORMS] = _Norms(list(tensors), _norms(list(tensors.values())))
    return summary


def changes(before: Fingerprint, after: Fingerprint) -> list[str]:
    """The readable names of the parts that differ. It waits for the device once."""
    before, after = dict(before), dict(after)
    old, new = (each.pop(_NORMS, None) or _Norms([], torch.empty(0)) for each in (before, after))
    names = []
    if before != after:
        names = [name for name in after | before if repr(before.get(name)) != repr(after.get(name))]
    norms = torch.cat([old.values.to(new.values.device), new.values]).tolist()
    olds = dict(zip(old.names, norms, strict=False))
    news = dict(zip(new.names, norms[len(olds) :], strict=True))
    if olds != news:
        names += [name for name in news | olds if repr(olds.get(name)) != repr(news.get(name))]
    return list(dict.fromkeys(names))


def outline(value: object, depth: int = 3) -> object:
    """Something that changes when a setting in `value` does: a configuration, a short list."""
    if type(value) in SCALARS:
        return value

    def parts(found: Found) -> Parts:
        item = found.value
        if found.depth == depth or found.is_a(*_NOT_ENTERED) or callable(item) or is_output(item):
            return ()
        attributes = (part for part in attributes_of(item).items() if part[0] not in BOOKKEEPING)
        return [*items_of(item, _MAX_ITEMS), *attributes]

    return [_trace(found.value) for found in walk([value], parts)]


def _trace(value: Any) -> object:
    cls = type(value)
    if cls in SCALARS or issubclass(cls, int | float | str):
        return value
    if issubclass(cls, Tensor):
        # Parameters are followed by their values, which may be swapped out and back.
        return id(value), None if issubclass(cls, nn.Parameter) else version_of(value)
    return (len(value),) if issubclass(cls, (dict, *SEQUENCES)) else id(value)


def _sample(tensor: Tensor) -> Tensor:
    """Evenly spaced elements, as a view."""
    per_axis = max(round(_SAMPLE ** (1 / tensor.ndim)), 1)
    return tensor[tuple(slice(None, None, max(size // per_axis, 1)) for size in tensor.shape)]


@torch.no_grad()
def _norms(tensors: list[Tensor]) -> Tensor:
    if not tensors:
        return torch.empty(0)
    floats = [t if t.is_complex() or t.dtype is torch.float64 else t.float() for t in tensors]
    norms = foreach_norm(floats)
    if len(devices := {norm.device for norm in norms}) > 1:
        has_doubles = any(norm.dtype is torch.float64 for norm in norms)  # Not every GPU has them.
        device = "cpu" if has_doubles else min(devices, key=lambda each: each.type == "cpu")
        norms = [norm.to(device) for norm in norms]
    return torch.stack(norms)
