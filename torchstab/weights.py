"""Keeping, sharing and putting back a model's weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy


def copy_on_write(tensor: Tensor) -> Tensor:
    """A copy that takes memory only once it, or the original, is written to."""
    storage = tensor.untyped_storage()
    # Memory that NumPy or another process also sees cannot be handed over.
    if storage.resizable() and (tensor.is_cuda or (tensor.is_cpu and not storage.is_shared())):
        return torch._lazy_clone(tensor.detach())
    return tensor.detach().clone()


def same_memory(first: Tensor, second: Tensor) -> bool:
    """Whether one is a `copy_on_write` of the other, and neither was written to since."""
    torch_c: Any = torch._C
    return bool(
        torch_c._is_cow_tensor(first)
        and torch_c._data_address(first) == torch_c._data_address(second)
        and first.storage_offset() == second.storage_offset()
    )


def share_frozen(main: nn.Module, shadow: nn.Module) -> None:
    """Let the shadow's frozen weights use the main model's memory, where they are equal."""
    originals = dict(main.named_parameters())
    for name, own in shadow.named_parameters():
        original = originals.get(name)
        if original is None or own.requires_grad or original.requires_grad or is_lazy(own):
            continue
        if not same_memory(own, original) and torch.equal(own, original):
            own.data = copy_on_write(original)


def checksum(model: nn.Module) -> float:
    """A number that tells whether a model's weights are the ones that it had before."""
    parameters = [p.detach() for p in model.parameters() if not is_lazy(p)]
    return sum(float(p.abs().sum(dtype=torch.float64)) for p in parameters)


def is_finite(model: nn.Module) -> bool:
    """Whether no parameter is NaN or infinite."""
    return all(bool(p.isfinite().all()) for p in model.parameters() if not is_lazy(p))


@torch.no_grad()
def nudge(model: nn.Module, seed: int) -> None:
    """Move each trainable weight up or down by one rounding error."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            signs = torch.randint(2, parameter.shape, generator=generator) * 2 - 1
            parameter.addcmul_(
                parameter, signs.to(parameter), value=torch.finfo(parameter.dtype).eps
            )


def copy_weights(model: nn.Module) -> dict[str, Any]:
    """The model's weights and buffers, copied to the CPU."""
    return {
        name: value.to("cpu", copy=True) if isinstance(value, Tensor) else value
        for name, value in model.state_dict().items()
    }


def load_weights(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """Load `weights`, even if pruning has renamed some of them since they were copied."""
    weights = dict(weights)
    for name in model.state_dict().keys() - weights.keys():
        if f"{name}_orig" in weights:
            weights[name] = weights.pop(f"{name}_orig") * weights.pop(f"{name}_mask")
        elif name.endswith("_orig") and (plain := name.removesuffix("_orig")) in weights:
            weights[name] = weights.pop(plain)
            weights[f"{plain}_mask"] = torch.ones_like(weights[name])
    model.load_state_dict(weights, strict=getattr(model, "strict_loading", True))
