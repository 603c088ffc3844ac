"""Changing a model's last layer so that it gives calibrated logits."""

from __future__ import annotations

import gc
import weakref

import torch
from torch import Tensor, nn

LastLayer = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d

_folded: weakref.WeakKeyDictionary[nn.Module, float] = weakref.WeakKeyDictionary()
"""A checksum of each layer as it was left, which tells a second fold from reloaded weights."""


@torch.no_grad()
def rescale(layer: LastLayer, temperature: float, bias: list[float]) -> None:
    """Make `layer` give `outputs / temperature + bias`, or raise and leave it as it is.

    An empty `bias` fits a layer of any size.
    """
    if not isinstance(layer, LastLayer):
        raise TypeError(
            f"fold_into takes the nn.Linear or convolution that gives the logits, such as "
            f"model.head; got a {type(layer).__name__}."
        )
    own = dict(layer.named_parameters())
    if own.keys() - {"bias"} != {"weight"} or not layer.weight.is_floating_point():
        raise ValueError(
            "This layer's weight is quantized, pruned or computed from other parameters, so it "
            "cannot be rescaled exactly. Merge them first, or use probabilities()."
        )
    if bias and len(bias) != len(layer.weight):
        raise ValueError(
            f"This layer has {len(layer.weight):,} outputs, and the calibration is for "
            f"{len(bias):,}. Pass the layer that gives the logits."
        )
    if any(bias) and layer.bias is None:
        raise ValueError(
            "This layer has no bias to take the calibration's. Fold calibration(bias=False) "
            "instead, which is a temperature alone and does not undo class weights, or use "
            "probabilities()."
        )
    if _folded.get(layer) == _checksum(layer):
        raise ValueError("A calibration has already been folded into this layer.")
    if _sharer(layer) is not None:
        gc.collect()  # A discarded copy of the model does not count.
        if (other := _sharer(layer)) is not None:
            raise ValueError(
                f"This layer's weights are tied to those of another ({other}), which would change "
                f"too. Give it its own copy first, or use probabilities()."
            )
    for parameter in own.values():
        parameter.div_(temperature)
    if bias and layer.bias is not None:
        layer.bias += torch.tensor(bias, dtype=layer.bias.dtype, device=layer.bias.device)
    _folded[layer] = _checksum(layer)


def _checksum(layer: nn.Module) -> float:
    return sum(float(parameter.float().norm()) for parameter in layer.parameters())


def _sharer(layer: nn.Module) -> str | None:
    """The class of another module with one of this layer's parameters, if there is one."""
    # A layer does not know its model, so every module of the process is asked.
    for other in gc.get_objects():
        if issubclass(type(other), nn.Module) and other is not layer:
            for theirs in filter(torch.is_tensor, vars(other).get("_parameters", {}).values()):
                if any(_are_tied(ours, theirs) for ours in layer.parameters()):
                    return type(other).__name__
    return None


def _are_tied(ours: Tensor, theirs: Tensor) -> bool:
    if type(theirs) is not nn.Parameter or theirs.layout is not torch.strided:
        return ours is theirs
    is_one_storage = ours.untyped_storage() is theirs.untyped_storage()
    return is_one_storage and bool(ours.storage_offset() == theirs.storage_offset())
