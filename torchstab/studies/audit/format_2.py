"""Reading what an audit stored in format 2, which kept probabilities and no other predictions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lightning_utilities import apply_to_collection
from torch import Tensor

from torchstab.answers.estimates import Scores
from torchstab.answers.intervals import Measurement
from torchstab.answers.predictions import Predictions
from torchstab.answers.task import Task
from torchstab.studies.audit.record import Record
from torchstab.studies.audit.snapshot import Snapshot, accuracy_of

_UNCHANGED = ("keys", "class_names", "started_late", "failure", "stacked", "evidence")


def migrated(progress: Mapping[str, Any]) -> dict[str, Any]:
    """The state of a `Record`."""
    progress = apply_to_collection(progress, Tensor, Tensor.cpu)
    latest, kept = (progress[name] and _snapshot(progress[name]) for name in ("latest", "kept"))
    record = Record(latest, kept)
    if latest is not None:
        record.fold_of, record.related = latest.fold_of, latest.heldout.units
    return record.state_dict() | {name: progress[name] for name in _UNCHANGED}


def _snapshot(state: Mapping[str, Any]) -> Snapshot:
    task = Task(state["task"])
    heldout, trained = (
        {name: Scores.from_state_dict(scores) for name, scores in state[side].items()}
        for side in ("heldout", "trained")
    )
    measurements = {}
    if "accuracy" in heldout:
        measurements["accuracy"] = accuracy_of(task, heldout["accuracy"], trained["accuracy"].mean)
    if "metric" in heldout:
        seen = trained["metric"].mean
        measurements["metric"] = Measurement(heldout["metric"], seen, is_by_example=False)
    losses, own = (heldout["loss"], trained["loss"]), state["has_own_losses"]
    found = Snapshot(state["step"], task, state["fold_of"], *losses, own, measurements)
    if (chances := state["probabilities"]) is None:
        return found
    logits, labels = chances.clamp(min=1e-38).log(), state["labels"].long()
    if task is Task.BINARY:
        logits = logits[:, 1] - logits[:, 0]
    elif task is Task.MULTI_LABEL:
        logits = logits - (1 - chances).clamp(min=1e-8).log()
    has_loss = (found.heldout.weights > 0).view(-1, *[1] * (labels.ndim - 1))
    labels = labels.where(has_loss, -1)
    predictions = Predictions.of(task, logits, labels, heldout["accuracy"].units)
    if task is not Task.MULTI_CLASS:
        predictions = replace(predictions, targets=labels.float())
    return replace(found, predictions=predictions)
