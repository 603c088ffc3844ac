"""Fitting any torchvision classifier to a number of classes and a size of image."""

from __future__ import annotations

from collections import OrderedDict
from copy import copy, deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models import get_model_weights
from torchvision.models.vision_transformer import VisionTransformer, interpolate_embeddings

from torchstab.recipes.train.classifier import ImageClassifier
from torchstab.recipes.train.images import ImageSet
from torchstab.recipes.train.pixels import Preprocessing
from torchstab.recipes.train.weights import Start

_WITH_AUXILIARY_HEADS = ("googlenet", "inception_v3")


def build_classifier(start: Start, data: ImageSet, size: int | None) -> ImageClassifier:
    """The network for `data`, with the start's weights in all but a head for other classes."""
    name = start.architecture
    usual = _smallest_size(name, at_least=min(data.typical_side, 224))
    preprocessing = (start.preprocessing or Preprocessing(usual, usual)).at(size)
    preprocessing = replace(preprocessing, ranges={**preprocessing.ranges, **data.ranges})
    size = preprocessing.size
    arguments: dict[str, Any] = {"num_classes": len(data.classes)}
    if name in _WITH_AUXILIARY_HEADS:
        arguments |= {"init_weights": start.state is None, "transform_input": start.transform_input}
    elif name.startswith("vit_"):
        arguments["image_size"] = size
    try:
        classifier = ImageClassifier(name, arguments, data.classes, preprocessing)
        with torch.no_grad():  # On a copy, as auxiliary heads only run in training mode.
            deepcopy(classifier.network).train()(torch.zeros(2, 3, size, size))
    except (AssertionError, RuntimeError) as error:
        raise ValueError(
            f"{name} cannot take images of {size} pixels ({error}). Leave out --image-size, or "
            f"pass {_smallest_size(name, at_least=224)}."
        ) from error
    if start.state is not None:
        _load(classifier, start.state, keep_head=start.classes == data.classes)
    return classifier


def _smallest_size(name: str, at_least: int) -> int:
    if name == "inception_v3":
        return 299  # Its auxiliary head needs more than the rest of it does.
    needed: int = min(weights.meta["min_size"][0] for weights in get_model_weights(name))
    return max(needed, at_least, 32)


def _load(classifier: ImageClassifier, state: OrderedDict[str, Tensor], keep_head: bool) -> None:
    network, state = classifier.network, copy(state)
    auxiliary = [name for name, _ in network.named_children() if name.lower().startswith("aux")]
    layers = [name for name, m in network.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    heads = tuple(
        f"{[name for name in layers if name.startswith(part)][-1]}." for part in ["", *auxiliary]
    )
    for key in [key for key in state if key.startswith(heads) and not keep_head]:
        del state[key]
    try:
        if isinstance(network, VisionTransformer):
            state = interpolate_embeddings(network.image_size, network.patch_size, state)
        missing, unexpected = network.load_state_dict(state, strict=False)
        faults = [f"no {key}" for key in missing if not key.startswith((*heads, *auxiliary))]
        faults += [f"an extra {key}" for key in unexpected]
    except (KeyError, RuntimeError, ValueError) as error:
        faults = [str(error).splitlines()[-1].strip().rstrip(".")]
    if faults:
        more = f", and {len(faults) - 2} more" if len(faults) > 2 else ""
        raise ValueError(
            f"--weights does not fit {classifier.architecture} ({', '.join(faults[:2])}{more}). "
            f"Pass the --model that the weights were made for."
        )
