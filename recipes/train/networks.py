"""Any torchvision classifier, fitted to a number of classes and a size of image.

It may start from torchvision's weights, a state dict, or a model that this command saved.
"""

import difflib
import re
from collections import OrderedDict
from collections.abc import Mapping
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torchvision.models
from torch import Tensor, nn
from torchvision.models import get_model_weights
from torchvision.models.vision_transformer import VisionTransformer, interpolate_embeddings

from torchstab.recipes.train.classifier import ImageClassifier, upgraded
from torchstab.recipes.train.images import ImageSet
from torchstab.recipes.train.pixels import Preprocessing

DEFAULT_ARCHITECTURE = "resnet18"
_WITH_AUXILIARY_HEADS = ("googlenet", "inception_v3")


@dataclass
class Start:
    """An architecture, and what is known of the weights that it starts from, if any."""

    architecture: str
    state: OrderedDict[str, Tensor] | None = None
    preprocessing: Preprocessing | None = None
    classes: list[str] | None = None
    transform_input: bool = False
    """torchvision's GoogLeNet and Inception weights need the network to rescale its input."""


def find_start(model: str | None, weights: str | None) -> Start:
    """Look up `--model` and `--weights`."""
    architecture = _architecture(model or DEFAULT_ARCHITECTURE)
    if weights is None:
        return Start(architecture)
    published = torchvision.models.get_model_weights(architecture).__members__
    if (path := Path(weights)).is_file():
        content = _read(path)
        if "architecture" in content and "preprocessing" in content:
            return _from_saved_model(content, architecture if model else None)
        same_file = (each for each in published.values() if Path(each.url).name == path.name)
        source = next(same_file, published["DEFAULT"])
    elif weights.upper() in published:
        source = published[weights.upper()]
        content = _download(source)
    else:
        raise ValueError(
            f"--weights {weights} is neither a file nor one of torchvision's weights for "
            f"{architecture}: {', '.join(published)}."
        )
    preset = source.transforms()
    preprocessing = Preprocessing(
        preset.crop_size[0],
        preset.resize_size[0],
        tuple(preset.mean),
        tuple(preset.std),
        preset.interpolation.value,
    )
    return Start(architecture, _state(content), preprocessing, transform_input=True)


def _architecture(name: str) -> str:
    names = torchvision.models.list_models(torchvision.models)
    if name.lower() not in names:
        close = difflib.get_close_matches(name.lower(), names) or names
        raise ValueError(f"torchvision has no classifier {name!r}. Try {', '.join(close)}.")
    return name.lower()


def _from_saved_model(saved: Mapping[str, Any], wanted: str | None) -> Start:
    saved = upgraded(saved)
    if wanted not in (None, saved["architecture"]):
        raise ValueError(f"--weights holds a {saved['architecture']}. Leave out --model {wanted}.")
    return Start(
        saved["architecture"],
        saved["state_dict"],
        Preprocessing(**saved["preprocessing"]),
        saved["classes"],
        saved["arguments"].get("transform_input", False),
    )


def _download(source: Any) -> Any:
    try:
        return source.get_state_dict(check_hash=True, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError) as error:
        raise ValueError(
            f"The pretrained weights could not be fetched ({error}). Download {source.url} on "
            f"another machine, and pass that file as --weights."
        ) from error


def _read(path: Path) -> Mapping[str, Any]:
    try:
        if path.suffix == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        return _ordered(torch.load(path, map_location="cpu", weights_only=True))
    except ImportError as error:
        raise ValueError(f"Reading {path} needs `pip install safetensors`.") from error
    except Exception as error:  # Unpickling a file of another kind can raise anything.
        raise ValueError(
            f"{path} is damaged, or holds more than weights ({type(error).__name__}). Pass a file "
            f"written by torch.save(model.state_dict(), ...), or a model.pt from this command."
        ) from error


def _ordered(state: Mapping[str, Any]) -> OrderedDict[str, Any]:
    """A copy that keeps the module versions, without which MNASNet refuses to load."""
    copy = OrderedDict(state.items())
    vars(copy)["_metadata"] = getattr(state, "_metadata", {"": {"version": 2}})
    return copy


def _state(content: Mapping[str, Any]) -> OrderedDict[str, Tensor]:
    """The state dict in a training script's checkpoint, under the bare network's names."""
    inner = (content.get(key) for key in ("state_dict", "model_state_dict", "model"))
    state = _ordered(next((each for each in inner if isinstance(each, Mapping)), content))
    for key in list(state):
        bare = re.sub(r"^((module|model|network|_orig_mod)\.)+", "", str(key))
        # torchvision's DenseNet files say norm.1 for norm1.
        state[re.sub(r"(denselayer\d+\.(?:norm|conv))\.([12])\.", r"\1\2.", bare)] = state.pop(key)
    return state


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
