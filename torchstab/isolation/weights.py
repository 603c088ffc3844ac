"""Keeping, sharing and putting back a model's weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchstab.errors import warn
from torchstab.isolation.sharing import (
    aligned_clone,
    can_copy_lazily,
    has_storage,
    is_shared_weight,
    view_like,
    watch_copy,
)
from torchstab.isolation.torch_internals import (
    as_plain_tensors,
    lazy_clone,
    shared_address,
    storage_identity,
)


def copy_on_write(tensor: Tensor) -> Tensor:
    """A copy that, where possible, takes memory only once it or the original is written to."""
    with as_plain_tensors():
        if is_shared_weight(tensor):
            watch_copy(view := view_like(tensor, tensor.untyped_storage()), owner=object())
            return view
        tensor = tensor.detach()
        return lazy_clone(tensor) if can_copy_lazily(tensor) else aligned_clone(tensor)


def same_memory(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors have their elements in the same memory, and so are equal."""
    with as_plain_tensors():
        if not (has_storage(first) and has_storage(second)):
            return False
        is_shared_weight(first)  # It parts the two if either was written to.
        return _location(first) == _location(second)


def _location(tensor: Tensor) -> tuple[object, ...]:
    memory = shared_address(tensor) or storage_identity(tensor.untyped_storage())
    return memory, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def stored_values(tensor: Tensor) -> Tensor:
    """The elements that a tensor of any layout stores, as a dense tensor."""
    if tensor.layout is torch.sparse_coo:
        return tensor.detach().coalesce().values()
    if tensor.layout is torch.strided and not tensor.is_nested:
        return tensor.dequantize() if tensor.is_quantized else tensor
    return tensor.to_dense() if tensor.is_mkldnn else tensor.detach().values()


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
    """The model's weights and buffers, to load again later."""
    trainable = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
    return {
        name: copy_to_keep(value) if isinstance(value, Tensor) else value
        for name, value in (trainable | model.state_dict()).items()
    }


def copy_to_keep(tensor: Tensor) -> Tensor:
    """A copy that takes no memory on an accelerator."""
    is_free = tensor.is_cpu or is_shared_weight(tensor)
    return copy_on_write(tensor) if is_free else tensor.detach().to("cpu")


def load_weights(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """Load `weights`, even if pruning has renamed some, or a buffer has grown, since."""
    weights, present = dict(weights), model.state_dict()
    for name in present.keys() - weights.keys():
        if f"{name}_orig" in weights:
            weights[name] = weights.pop(f"{name}_orig") * weights.pop(f"{name}_mask")
        elif name.endswith("_orig") and (plain := name.removesuffix("_orig")) in weights:
            weights[name] = weights.pop(plain)
            weights[f"{plain}_mask"] = torch.ones_like(weights[name])
    for name, buffer in list(model.named_buffers()):
        if name in weights and weights[name].shape != buffer.shape:
            path, _, own_name = name.rpartition(".")
            setattr(model.get_submodule(path), own_name, buffer.new_empty(weights[name].shape))
    trainable = {name for name, p in model.named_parameters() if p.requires_grad}
    # A quantized layer saves its scales, and cannot load them.
    changed = {n: w for n, w in weights.items() if n in trainable or not _has(present, n, w)}
    missing, unused = nn.Module.load_state_dict(model, changed, strict=False)
    if unused and (renamed := trainable.intersection(missing)):
        warn(f"{min(renamed)} keeps its present value: the stored weights have no such name.")


def _has(state: Mapping[str, Any], name: str, value: object) -> bool:
    own = state.get(name)
    if not (isinstance(own, Tensor) and isinstance(value, Tensor)):
        return False
    is_dense = has_storage(own) and has_storage(value)
    return is_dense and (same_memory(own, value) or torch.equal(own, value.to(own.device)))
