"""Which labels look wrong, in the way that suits the task, and how far to trust that."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from torchstab.answers import labels
from torchstab.answers.predictions import Predictions, class_name, of_label
from torchstab.answers.task import Task
from torchstab.measures.metrics import predictions_in
from torchstab.measures.table import OUTPUT_LIMIT, LossTable
from torchstab.studies.audit.snapshot import Snapshot

MANY_FLAGGED = 0.05
MANY_OF_A_CLASS = 0.15
_NAMED_CLASSES = 10
_CHUNK = 2**20
REACH = 2
"""Checks count until their number is this many times that of the best check."""
SPACING = 3
"""A long run adds only one in this many checks."""


@dataclass
class Evidence:
    """The mean of what the model and the shadows said of each example, before they memorized it.

    A check counts if its number is at most `REACH` times that of the best check so far. Training
    on past that point therefore changes nothing. The mean weighs each check by its number.
    """

    totals: Tensor | None = None
    weights: Tensor | None = None
    checks: int = 0
    best_check: int = 1
    best_loss: float = math.inf

    def admits(self, heldout_loss: float) -> bool:
        """Note a check, and return whether it counts."""
        self.checks += 1
        if heldout_loss < self.best_loss:
            self.best_check, self.best_loss = self.checks, heldout_loss
        return self.checks <= REACH * self.best_check

    @property
    def is_due(self) -> bool:
        """Whether a long run should add the last check. Every third does as well as all of them."""
        is_last_chance = self.totals is None and self.checks == REACH * self.best_check
        return self.checks % SPACING == 0 or is_last_chance

    def add_check(self, snapshot: Snapshot, trained: LossTable, order: Tensor) -> None:
        """Add the last check, with the model's whole table, whose rows `order` sorts."""
        unseen = snapshot.predictions
        seen = unseen and predictions_in(trained)
        if not (unseen and seen) or snapshot.task is not Task.MULTI_CLASS:
            self.add(*_opinions_of(snapshot, seen and seen.in_order(order)))
            return
        length = max(_CHUNK // unseen.classes, 1)  # Many classes make each whole copy large.
        for rows in (slice(start, start + length) for start in range(0, len(order), length)):
            both = unseen.take(rows), seen.take(order[rows])
            self.add(both[0].probabilities(), both[1].probabilities(), rows, len(order))

    def add(
        self, heldout: Tensor, trained: Tensor, rows: slice = slice(None), size: int | None = None
    ) -> None:
        """Add the last check's probabilities or losses, of every example or `rows` of `size`."""
        both = torch.stack([heldout.float(), trained.float()]).reshape(2, len(heldout), -1)
        shape = (2, size or len(heldout), both.shape[2])
        if self.totals is None or self.weights is None or self.totals.shape != shape:
            self.totals, self.weights = torch.zeros(shape), torch.zeros(shape[1], 1)
        known = both.sum((0, 2)).isfinite()[:, None]
        self.totals[:, rows] += both.masked_fill_(~known, 0).mul_(self.checks)
        self.weights[rows] += self.checks * known

    def means(self) -> Tensor | None:
        """The shadows' means and the model's, stacked. NaN where no check scored an example."""
        return None if self.totals is None or self.weights is None else self.totals / self.weights


@dataclass
class Flags:
    """How suspect the label of each example of a snapshot is.

    Attributes:
        scores: From 0 to 1. Low is suspect, and NaN is not judged.
        is_wrong: None where the scores only rank the examples.
        worst: For tokens and multi-label data: the index of its most suspect part among all parts.
        notes: Whole sentences.
        are_judged: False if the model was too poor to judge any label.
    """

    scores: Tensor
    is_wrong: Tensor | None
    worst: Tensor | None = None
    notes: list[str] = field(default_factory=list)
    are_judged: bool = True


def _opinions_of(snapshot: Snapshot, trained: Predictions | None) -> tuple[Tensor, Tensor]:
    """What labels are judged by, from the shadows and from the model.

    That is a classifier's probabilities, with a row for each example or token; or else the losses.
    """
    unseen = snapshot.predictions
    if unseen is None or trained is None or not snapshot.task.is_classifier:
        return snapshot.heldout.values[:, None], snapshot.trained.values[:, None]
    if trained.counted.shape != unseen.counted.shape:  # Only a sample of the tokens was kept.
        trained = unseen
    return unseen.probabilities(), replace(trained, counted=unseen.counted).probabilities()


def find_flags(snapshot: Snapshot, evidence: Tensor | None, names: Sequence[str] | None) -> Flags:
    """Judge the labels by `evidence`, which is the mean of `_opinions_of` the checks."""
    task, size = snapshot.task, len(snapshot.fold_of)
    if reason := _why_not_judged(snapshot):
        scores = torch.full((size,), math.nan, dtype=torch.float64)
        notes = [f"No labels were judged, since {reason}."]
        if task is Task.REGRESSION and math.isfinite(snapshot.heldout.mean):
            notes.append("Grossly wrong targets can cause that: see the largest heldout_loss.")
        return Flags(scores, scores > 0, notes=notes, are_judged=False)
    if evidence is None or evidence.shape[1:] != _shape_of_opinions(snapshot):
        # The other checks could score other tokens, or were stored by an earlier version.
        evidence = torch.stack(_opinions_of(snapshot, snapshot.predictions))
    if task.is_classifier and snapshot.predictions is not None:
        flags = _of_classes(snapshot.predictions.flat(), evidence, names)
    elif task.is_classifier and task is not Task.TOKENS:
        flags = _only_ranked(evidence[0, :, 0].double().neg().exp().clamp(max=1))
    else:
        # Tokens that get better than even odds on average are not wrong, however good the rest.
        least = math.log(2) if task is Task.TOKENS else 0.0
        losses = labels.blended(*evidence)[:, 0]
        if (values := snapshot.predictions) is not None and len(values.rows) == size:
            losses = labels.relative_losses(losses, values.outputs.reshape(size, -1).mean(1))
        scores = labels.outlier_scores(losses, least)
        flags = Flags(scores, scores < labels.FLAGGED)
        if task is Task.TOKENS:
            flags.notes.append(
                "Each example's labels were judged by their mean loss, so one wrong token among "
                "many right ones is not flagged."
            )
    if flags.is_wrong is not None and flags.is_wrong.double().mean() > MANY_FLAGGED:
        flags.notes.append(
            "Many labels are flagged, and noise in the labels is noise in the estimates: they are "
            "for new data that is labelled as badly. On right labels the model may do better."
        )
    return flags


def _shape_of_opinions(snapshot: Snapshot) -> tuple[int, int]:
    if snapshot.predictions is None or not snapshot.task.is_classifier:
        return len(snapshot.fold_of), 1
    flat = snapshot.predictions.flat()
    return len(flat.rows), flat.take(slice(1)).probabilities().shape[1]


def _why_not_judged(snapshot: Snapshot) -> str | None:
    if not math.isfinite(snapshot.heldout.mean):
        return "the model or its shadows went NaN, or the step returned None for every batch"
    if snapshot.skill is not None and not snapshot.skill.beats_baseline:
        return "the model is not clearly better than one that gives every example the same output"
    has_classes = snapshot.task.is_classifier and snapshot.predictions is not None
    return None if snapshot.has_own_losses or has_classes else "no example has a loss of its own"


def _only_ranked(chances: Tensor) -> Flags:
    note = (
        f"Flags take at most {labels.MAX_CLASSES:,} classes and {OUTPUT_LIMIT:,} examples times "
        f"classes, so label_score is only the probability of the label."
    )
    return Flags(chances, None, notes=[note])


def _of_classes(p: Predictions, evidence: Tensor, names: Sequence[str] | None) -> Flags:
    given, is_multi_label = p.labels.reshape(len(p.rows), -1), p.task is Task.MULTI_LABEL
    if p.classes > labels.MAX_CLASSES:
        return _only_ranked(of_label(evidence[0], given[:, 0]).double())
    opinions = torch.stack([1 - evidence, evidence], -1) if is_multi_label else evidence[:, :, None]
    scores, unlearnt = labels.class_scores(opinions[0], opinions[1], given)
    is_unlearnt = unlearnt[torch.arange(len(unlearnt)), given.clamp(min=0)]
    if is_multi_label or p.task is Task.TOKENS:
        rows = p.rows.repeat_interleave(given.shape[1])
        parts = scores.where(~is_unlearnt, scores.clamp(min=labels.FLAGGED)).flatten()
        found, worst = labels.worst_parts(parts, rows, len(p.units))
        flags = Flags(found, found < labels.FLAGGED, worst)
    else:
        is_wrong = ((scores < labels.FLAGGED) & ~is_unlearnt)[:, 0]
        flags = Flags(scores[:, 0], is_wrong, notes=_of_rare_classes(is_wrong, given[:, 0], names))
    if unlearnt.any():
        flags.notes.append(
            f"The model doubts many labels of {_listed(unlearnt.any(int(is_multi_label)), names)}, "
            f"and has probably not learnt such a class, so they are not flagged."
        )
    return flags


def _of_rare_classes(is_wrong: Tensor, given: Tensor, names: Sequence[str] | None) -> list[str]:
    counts = given[given >= 0].bincount()
    shares = given[is_wrong].bincount(minlength=len(counts)) / counts
    is_hit = (counts < labels.RARE * counts.max()) & (shares > MANY_OF_A_CLASS)
    is_hit &= shares > 2 * shares[counts.argmax()]
    if not is_hit.any():
        return []
    return [
        f"The flags fall mostly on a rare class: {_listed(is_hit, names)}, with up to "
        f"{float(shares[is_hit].max()):.0%} of its labels. Where classes overlap, a right label "
        f"of a rare class looks wrong too, so check these with more care."
    ]


def _listed(marks: Tensor, names: Sequence[str] | None) -> str:
    numbers = marks.nonzero()[:, 0].tolist()
    listed = ", ".join(class_name(number, names) for number in numbers[:_NAMED_CLASSES])
    return f"class {listed}{' and others' if numbers[_NAMED_CLASSES:] else ''}"
