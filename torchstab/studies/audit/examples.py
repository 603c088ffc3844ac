"""The table of examples, and the sentences that say how far to trust it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchstab.measures.table import OUTPUT_LIMIT, Task
from torchstab.studies.audit import labels
from torchstab.studies.audit.snapshot import WHOLE_EXAMPLE_CLASSES, Snapshot
from torchstab.swaps import Key

if TYPE_CHECKING:
    import pandas as pd

PROBABILITY_LIMIT = f"{OUTPUT_LIMIT:,} examples times classes"
MANY_FLAGGED = 0.05
_NAMED_CLASSES = 10


def tabulate(
    snapshot: Snapshot, evidence: Tensor | None, keys: Sequence[Key]
) -> tuple[pd.DataFrame, list[str]]:
    """The audit's table and its notes.

    Args:
        snapshot: Of the weights to describe.
        evidence: `Evidence.means` of the probabilities, or of the losses where those are not kept.
        keys: Of the rows.
    """
    import pandas as pd  # Slow to import.

    heldout, trained = snapshot.heldout["loss"], snapshot.trained["loss"]
    notes = _missing_losses(snapshot)
    known = 1.0 if snapshot.has_own_losses else math.nan
    columns = {
        "fold": snapshot.fold_of,
        "train_loss": known * trained.values,
        "heldout_loss": known * heldout.values,
        "memorization": known * (heldout.values - trained.values),
    }
    if len(heldout.weights[heldout.weights > 0].unique()) > 1:
        columns["weight"] = heldout.weights
    if evidence is not None:
        columns |= _verdicts(snapshot, evidence, notes)
    if "is_label_issue" in columns and columns["is_label_issue"].double().mean() > MANY_FLAGGED:
        notes.append(
            "Many labels are flagged, and noise in the labels is noise in the estimates: they are "
            "for new data that is labelled as badly. On right labels the model may do better."
        )
    index = pd.Index(keys, name="example")
    table = pd.DataFrame(
        {name: column.numpy() for name, column in columns.items()}, index, copy=True
    )
    if snapshot.labels is not None and snapshot.probabilities is not None:
        if snapshot.task is Task.MULTI_LABEL:
            table["label"] = _present(snapshot.labels > 0)
            table["predicted"] = _present(snapshot.probabilities > 0.5)
        else:
            table["label"] = snapshot.labels.numpy().copy()
            best = snapshot.probabilities.max(1)
            table["predicted"] = best.indices.where(best.values.isfinite(), -1).numpy()
    return table, notes


def _verdicts(snapshot: Snapshot, evidence: Tensor, notes: list[str]) -> dict[str, Tensor]:
    given, task, (heldout, trained) = snapshot.labels, snapshot.task, evidence
    if task not in WHOLE_EXAMPLE_CLASSES:
        # Tokens that get better than even odds on average are not wrong, however good the rest.
        least = math.log(2) if task is Task.TOKENS else 0.0
        scores = labels.outlier_scores(labels.blended(heldout, trained)[:, 0], least)
        return {"label_score": scores, "is_label_issue": scores < labels.FLAGGED}
    if given is None or (task is Task.MULTI_CLASS and heldout.shape[1] > labels.MAX_CLASSES):
        notes.append(
            f"Flags take at most {labels.MAX_CLASSES:,} classes and {PROBABILITY_LIMIT}, "
            f"so label_score is only the probability of the label."
        )
        if given is None:
            return {"label_score": heldout[:, 0].double().neg().exp().clamp(max=1)}
        found = heldout.gather(1, given.clamp(min=0)[:, None])[:, 0].double()
        return {"label_score": found.where(given >= 0, math.nan)}
    if task is Task.MULTI_LABEL:
        pairs = zip(evidence.permute(2, 0, 1), given.flatten(1).T, strict=True)
        questions = ((torch.stack([1 - chance, chance], 2), own.long()) for chance, own in pairs)
    else:
        questions = (question for question in [(evidence, given)])
    scores = torch.full((len(given),), math.nan, dtype=torch.float64)
    flags = torch.zeros(len(given), dtype=torch.bool)
    unjudged: list[int] = []
    for number, (opinions, own) in enumerate(questions):
        found = labels.class_scores(opinions[0], opinions[1], own)
        unlearnt = labels.unlearnt(found, own)
        scores = scores.fmin(found)
        flags |= (found < labels.FLAGGED) & ~unlearnt
        if unlearnt.any():
            unjudged += [number] if task is Task.MULTI_LABEL else own[unlearnt].unique().tolist()
    if unjudged:
        named = ", ".join(map(str, unjudged[:_NAMED_CLASSES]))
        more = " and others" if unjudged[_NAMED_CLASSES:] else ""
        notes.append(
            f"Nearly all the labels of class {named}{more} have a low label_score. The model may "
            f"not have learnt such a class, so they are not flagged."
        )
    return {"label_score": scores, "is_label_issue": flags}


def _missing_losses(snapshot: Snapshot) -> list[str]:
    notes = []
    if not snapshot.has_own_losses:
        notes.append(
            "The step's loss is not a mean or a sum over examples, so the audit has estimates but "
            "no loss for each example."
        )
    if missing := int((snapshot.heldout["loss"].weights == 0).sum()):
        notes.append(
            f"{missing:,} of {len(snapshot.fold_of):,} examples have no finite loss under the "
            f"model or under their shadow, and are left out of the estimates."
        )
    return notes


def _present(marks: Tensor) -> list[tuple[int, ...]]:
    return [tuple(row.nonzero()[0].tolist()) for row in marks.flatten(1).numpy()]
