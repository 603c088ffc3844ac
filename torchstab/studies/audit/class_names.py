"""Finding what a user calls the classes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from torchstab.answers.predictions import Predictions
from torchstab.answers.task import Task


def find_class_names(model: nn.Module, dataset: Any, p: Predictions | None) -> list[str] | None:
    """The names of the predicted classes: from the data set, or a Hugging Face model's config."""
    if p is None or not p.task.is_classifier:
        return None
    count = p.outputs[0].numel() if p.task is Task.MULTI_LABEL else p.classes
    for found in _candidates(model, dataset):
        names = [str(name) for name in found] if isinstance(found, list | tuple) else []
        if len(names) == count and names[0] != "LABEL_0":
            is_distinct = len(set(names)) == count
            return names if is_distinct else [f"{name} ({n})" for n, name in enumerate(names)]
    return None


def _candidates(model: nn.Module, dataset: Any) -> Iterator[Any]:
    while hasattr(dataset, "indices") and hasattr(dataset, "dataset"):  # A Subset.
        yield getattr(dataset, "classes", None)
        dataset = dataset.dataset
    yield getattr(dataset, "classes", None)
    for module in model.modules():
        if isinstance(names := getattr(vars(module).get("config"), "id2label", None), Mapping):
            yield [names.get(number, number) for number in range(len(names))]
    if isinstance(features := getattr(dataset, "features", None), Mapping):  # Of Hugging Face.
        for feature in (features.get("labels"), features.get("label")):
            yield getattr(getattr(feature, "feature", feature), "names", None)
