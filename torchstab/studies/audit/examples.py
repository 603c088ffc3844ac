"""The table of examples."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchstab.answers.predictions import Predictions
from torchstab.answers.task import Task
from torchstab.studies.audit.flags import Flags
from torchstab.studies.audit.record import Record
from torchstab.studies.audit.snapshot import Snapshot

if TYPE_CHECKING:
    import pandas as pd

_UNKNOWN = {"f": math.nan, "i": -1, "b": False, "O": ()}
"""What an example that no fold scores has in a column of each kind."""


def tabulate(record: Record, snapshot: Snapshot, flags: Flags) -> pd.DataFrame:
    """A row for each of the record's examples, with what the snapshot and its flags say of it."""
    import pandas as pd  # Slow to import.

    heldout, trained = snapshot.heldout, snapshot.trained
    known = 1.0 if snapshot.has_own_losses else math.nan
    columns: dict[str, Any] = {
        "fold": snapshot.fold_of,
        "train_loss": known * trained.values,
        "heldout_loss": known * heldout.values,
        "memorization": known * (heldout.values - trained.values),
    }
    if len(heldout.weights[heldout.weights > 0].unique()) > 1:
        columns["weight"] = heldout.weights
    columns["label_score"] = flags.scores
    if flags.is_wrong is not None:
        columns["is_label_issue"] = flags.is_wrong
    if snapshot.predictions is not None:
        columns |= _labels_and_predictions(snapshot.predictions, flags.worst)
    scored, everything = (record.fold_of >= 0).nonzero()[:, 0].numpy(), range(len(record.keys))
    table = pd.DataFrame(index=everything)
    for name, values in columns.items():
        column = pd.Series(values.numpy() if isinstance(values, Tensor) else values, scored)
        table[name] = column.reindex(everything, fill_value=_UNKNOWN[column.dtype.kind])  # type: ignore[arg-type]
    table["related"] = record.related.numpy()
    return table.set_axis(pd.Index(record.keys, name="example")).copy()


def for_all_examples(record: Record, values: Tensor) -> NDArray[np.floating]:
    """A copy of `values`, with a row of NaN for each example that no fold scores."""
    found = values.new_full((len(record.keys), *values.shape[1:]), math.nan)
    found[record.fold_of >= 0] = values
    return found.numpy()


def missing_losses(snapshot: Snapshot) -> list[str]:
    """Sentences on the examples that have no loss."""
    notes = []
    if not snapshot.has_own_losses:
        notes.append(
            "The step's loss is not a mean or a sum over examples, so the audit has estimates but "
            "no loss for each example."
        )
    if not snapshot.is_complete:
        notes.append(
            "At this check the model itself was scored on the first fold alone, which the gap and "
            "the memorization scores rest on. A run that ends normally scores it on all of them."
        )
    if missing := int((snapshot.heldout.weights == 0).sum()):
        notes.append(
            f"{missing:,} of {len(snapshot.fold_of):,} examples have no finite loss under the "
            f"model or under their shadow, and are left out of the estimates."
        )
    return notes


def _labels_and_predictions(p: Predictions, worst: Tensor | None) -> dict[str, Any]:
    if p.task is Task.REGRESSION:
        return _of_values(p) if len(p.rows) == len(p.units) else {}
    if p.task is Task.MULTI_LABEL:
        columns = {"label": _present(p.labels > 0), "predicted": _present(p.predicted > 0)}
        if worst is None:
            return columns
        return columns | {"worst_part": (worst % p.outputs[0].numel()).where(worst >= 0, -1)}
    if p.task is not Task.TOKENS:
        return {"label": p.labels.flatten(), "predicted": p.predicted.flatten()}
    p = p.flat()
    if worst is None or p.places is None:
        return {}
    of_parts = {"label": p.labels, "predicted": p.predicted, "worst_part": p.places}
    return {name: values[worst].where(worst >= 0, -1) for name, values in of_parts.items()}


def _of_values(p: Predictions) -> dict[str, Any]:
    targets = p.targets.double().where(p.counted, math.nan).reshape(len(p.rows), -1)
    outputs = p.outputs.double().reshape(targets.shape)
    if targets.shape[1] == 1:
        return {"label": targets[:, 0], "predicted": outputs[:, 0]}
    errors = (outputs - targets).abs()
    worst = (errors / errors.nanmedian(0).values).nan_to_num(-1).max(1)
    return {
        "label": list(map(tuple, targets.tolist())),
        "predicted": list(map(tuple, outputs.tolist())),
        "worst_part": torch.where(worst.values >= 0, worst.indices, -1),
    }


def _present(marks: Tensor) -> list[tuple[int, ...]]:
    return [tuple(row.nonzero()[0].tolist()) for row in marks.flatten(1).numpy()]
