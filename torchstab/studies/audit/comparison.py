"""Which of several set-ups is really the better, or the more stable."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, Protocol

import torch

from torchstab.answers.intervals import Measurement, of_difference
from torchstab.answers.predictions import Predictions
from torchstab.answers.signatures import Score
from torchstab.studies.audit.snapshot import Snapshot
from torchstab.studies.audit.study import Audit

if TYPE_CHECKING:
    import pandas as pd


class HoldsAudit(Protocol):
    """A callback, such as `StabilityAudit`."""

    @property
    def study(self) -> Audit: ...


def compare(
    audits: Mapping[str, Audit | HoldsAudit],
    by: str | Score = "gap",
    mode: Literal["min", "max"] | None = None,
) -> pd.DataFrame:
    """Compare finished audits with the same folds and targets, example by example.

    Args:
        audits: Two or more, by name. Their inputs may differ.
        by: The key of an estimate, such as "gap", "loss" or "accuracy"; or any metric.
        mode: Whether the least or the greatest is best. Needed only for a metric that does not
            show it by how it rates perfect predictions.

    Returns:
        A row for each name: its `value`, its `difference` from the best, and that difference's 95%
        interval from `low` to `high`. An interval that holds 0 shows no difference. A model that
        has learnt nothing has no gap, so beside gaps stands each audit's `loss`.
    """
    import pandas as pd  # Slow to import.

    if mode not in (None, "min", "max"):
        raise ValueError(f'mode must be "min" or "max"; got {mode!r}.')
    studies = _studies(audits)
    snapshots = {name: study.snapshot() for name, study in studies.items()}
    _require_paired(snapshots)
    found = {name: _measurement(name, snapshot, by) for name, snapshot in snapshots.items()}
    first = next(iter(found.values()))
    is_rising = mode == "max" if mode else _is_rising(by, first, next(iter(studies.values())))
    values = {name: each.heldout.mean for name, each in found.items()}
    best = min(values, key=lambda n: (math.isnan(values[n]), (-1) ** is_rising * values[n]))
    folds, rows = snapshots[best], []
    fold_of = folds.fold_of if first.is_by_example else None
    for name, each in found.items():
        gap = of_difference(each.heldout, found[best].heldout, fold_of, folds.folds)
        rows.append((values[name], gap.value, gap.low, gap.high))
    columns = pd.Index(["value", "difference", "low", "high"], name=first.title or str(by))
    table = pd.DataFrame(rows, pd.Index(found, name="name"), columns)
    if isinstance(by, str) and by == "gap":
        table["loss"] = [snapshot.heldout.mean for snapshot in snapshots.values()]
    return table


def _studies(audits: Mapping[str, Audit | HoldsAudit]) -> dict[str, Audit]:
    if not isinstance(audits, Mapping) or len(audits) < 2:
        raise ValueError('compare takes two or more audits by name: {"adam": one, "sgd": other}.')
    studies: dict[str, Audit] = {}
    for name, audit in audits.items():
        if not isinstance(study := getattr(audit, "study", audit), Audit):
            raise TypeError(f"{name!r} is a {type(audit).__name__}, not an audit.")
        if not study.history:
            raise ValueError(f"The audit {name!r} has no results. Train with it first.")
        if twin := [other for other in studies if studies[other] is study]:
            raise ValueError(
                f"{twin[0]!r} and {name!r} are one audit, which holds only its last run. Make a "
                f"new one for each run."
            )
        studies[name] = study
    return studies


def _require_paired(snapshots: Mapping[str, Snapshot]) -> None:
    (first_name, first), *others = snapshots.items()
    for name, other in others:
        both = f"{first_name!r} and {name!r}"
        is_same_size = len(first.fold_of) == len(other.fold_of)
        if is_same_size and not _have_same_targets(first.predictions, other.predictions):
            raise ValueError(
                f"{both} have different targets, so their examples cannot be paired. Use the same "
                f"examples in the same order. Only their inputs may differ."
            )
        if not torch.equal(first.fold_of, other.fold_of):
            raise ValueError(
                f"{both} have different folds, or different examples. Give the later audit the "
                f"folds of the earlier one: folds=earlier.splits()."
            )


def _have_same_targets(first: Predictions | None, second: Predictions | None) -> bool:
    """In the examples that both could score. Targets that were not kept are taken on trust."""
    if first is None or second is None:
        return True
    if first.task.is_classifier != second.task.is_classifier:
        return False
    first, second = first.flat(), second.flat()
    scored = [p.rows[p.counted.unsqueeze(-1).flatten(1).any(1)] for p in (first, second)]
    shared = scored[0][torch.isin(scored[0], scored[1])]
    first, second = (p.take(torch.isin(p.rows, shared)) for p in (first, second))
    ours, theirs = (
        (p.labels if p.task.is_classifier else p.targets.where(p.counted, 0)).flatten().float()
        for p in (first, second)
    )
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, atol=1e-6)


def _measurement(name: str, snapshot: Snapshot, by: str | Score) -> Measurement:
    if not isinstance(by, str):
        if len(found := snapshot.measure(by, None)) != 1:
            raise ValueError(f"by= must give one number; it gives {list(found)}.")
        return next(iter(found.values()))
    loss = snapshot.heldout
    known = {
        "gap": Measurement(replace(loss, values=loss.values - snapshot.trained.values)),
        "loss": Measurement(loss),
        **snapshot.measurements,
    }
    if by not in known:
        raise ValueError(f"The audit {name!r} has no {by!r}. Compare by one of {list(known)}.")
    return known[by]


def _is_rising(by: str | Score, found: Measurement, study: Audit) -> bool:
    key = by if isinstance(by, str) else None  # A torchmetrics metric's `==` is always truthy.
    if key in ("gap", "loss"):
        return False
    metric = study.metric if key == "metric" else by
    if (says := getattr(metric, "higher_is_better", None)) is not None:
        return bool(says)
    if found.is_rising is None:
        raise ValueError('This metric does not show what is better. Pass mode="min" or "max".')
    return found.is_rising
