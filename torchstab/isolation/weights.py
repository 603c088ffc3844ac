"""Keeping, sharing and putting back a model's weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchstab.errors import warn
from torchstab.isolation.torch_internals import lazy_clone, shared_address

_ALIGNMENT = 64


def can_share(tensor: Tensor) -> bool:
    """Whether `copy_on_write` can put off copying `tensor`."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return False
    storage = tensor.untyped_storage()
    # Memory that NumPy or another process also sees cannot be handed over.
    return storage.resizable() and (tensor.is_cuda or (tensor.is_cpu and not storage.is_shared()))


def copy_on_write(tensor: Tensor) -> Tensor:
    """A copy that takes memory only once it, or the original, is written to."""
    return lazy_clone(tensor.detach()) if can_share(tensor) else aligned_clone(tensor.detach())


def aligned_clone(tensor: Tensor) -> Tensor:
    """A clone at the same address modulo 64, by which a product with a single row rounds.

    torch aligns its own memory, but not the weights that it maps from a file.
    """
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and tensor.is_cpu
    if not is_plain or tensor.untyped_storage().resizable() or not tensor.is_contiguous():
        return tensor.clone()
    if not (shift := tensor.data_ptr() % _ALIGNMENT):
        return tensor.clone()
    storage = torch.UntypedStorage(shift + tensor.nbytes)[shift:]
    return tensor.new_empty(0).set_(storage).view_as(tensor).copy_(tensor)


def same_memory(first: Tensor, second: Tensor) -> bool:
    """Whether one is a `copy_on_write` of the other, and neither was written to since."""
    address = shared_address(first)
    return bool(
        address is not None
        and address == shared_address(second)
        and first.storage_offset() == second.storage_offset()
    )


def stored_values(tensor: Tensor) -> Tensor:
    """The elements that a tensor of any layout stores, as a dense tensor."""
    if tensor.layout is torch.sparse_coo:
        return tensor.detach().coalesce().values()
    if tensor.layout is torch.strided and not tensor.is_nested:
        return tensor.dequantize() if tensor.is_quantized else tensor
    return tensor.to_dense() if tensor.is_mkldnn else tensor.detach().values()


def share_frozen(main: nn.Module, shadow: nn.Module) -> None:
    """Let the shadow's frozen weights use the model's memory, where they are equal."""
    originals = dict(main.named_parameters())
    for name, own in shadow.named_parameters():
        original = originals.get(name)
        if original is None or own.requires_grad or original.requires_grad or is_lazy(own):
            continue
        is_apart = can_share(original) and not same_memory(own, original)
        if is_apart and torch.equal(own, original):
            own.data = copy_on_write(original)


def is_finite(model: nn.Module) -> bool:
    """Whether no trainable parameter is NaN or infinite."""
    trainable = (p for p in model.parameters() if p.requires_grad and not is_lazy(p))
    return all(bool(stored_values(p).isfinite().all()) for p in trainable)


def can_be_nudged(model: nn.Module) -> bool:
    """Whether the weights exist yet, and some are not 0, which has no rounding error."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return not any(map(is_lazy, trainable)) and any(bool(p.any()) for p in trainable)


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
    trainable = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
    return {
        name: value.to("cpu", copy=True) if isinstance(value, Tensor) else value
        for name, value in (trainable | model.state_dict()).items()
    }


def load_weights(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """Load `weights`, even if pruning has renamed some, or a buffer has grown, since."""
    weights = dict(weights)
    for name in model.state_dict().keys() - weights.keys():
        if f"{name}_orig" in weights:
            weights[name] = weights.pop(f"{name}_orig") * weights.pop(f"{name}_mask")
        elif name.endswith("_orig") and (plain := name.removesuffix("_orig")) in weights:
            weights[name] = weights.pop(plain)
            weights[f"{plain}_mask"] = torch.ones_like(weights[name])
    for name, buffer in list(model.named_buffers()):
        if name in weights and weights[name].shape != buffer.shape:
            path, _, own_name = name.rpartition(".")
            setattr(model.get_submodule(path), own_name, buffer.new_empty(weights[name].shape))
    missing, unused = nn.Module.load_state_dict(model, weights, strict=False)
    trainable = {name for name, p in model.named_parameters() if p.requires_grad}
    if unused and (renamed := trainable.intersection(missing)):
        warn(f"{min(renamed)} keeps its present value: the stored weights have no such name.")
