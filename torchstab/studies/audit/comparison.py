"""Which of several set-ups is really the better, or the more stable."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, Protocol

from torchstab.studies.audit import intervals
from torchstab.studies.audit.study import Audit

if TYPE_CHECKING:
    import pandas as pd


class HoldsAudit(Protocol):
    """A callback, such as `StabilityAudit`."""

    @property
    def study(self) -> Audit: ...


def compare(
    audits: Mapping[str, Audit | HoldsAudit],
    by: Literal["gap", "loss", "accuracy", "metric"] = "gap",
    mode: Literal["min", "max"] | None = None,
) -> pd.DataFrame:
    """Compare finished audits of the same data and folds, example by example.

    Args:
        audits: Two or more, by name.
        by: The estimate to compare.
        mode: Whether the least or the greatest is best. Needed only for a `metric` that does not
            say so itself.

    Returns:
        A row for each name: its `value`, its `difference` from the best, and that difference's 95%
        interval from `low` to `high`. An interval that holds 0 shows no difference.
    """
    import pandas as pd  # Slow to import.

    studies = _comparable(audits)
    snapshots = {name: study.snapshot() for name, study in studies.items()}
    for name, snapshot in snapshots.items():
        if by not in (known := ["gap", *snapshot.heldout]):
            raise ValueError(f"The audit {name!r} has no {by!r}. Compare by one of {known}.")
    sign = -1 if _higher_is_better(studies, by, mode) else 1
    scores = {name: snapshot.scores(by) for name, snapshot in snapshots.items()}
    values = {name: found.mean for name, found in scores.items()}
    best = min(values, key=lambda name: (math.isnan(values[name]), sign * values[name]))
    fold_of = None if by == "metric" else snapshots[best].fold_of  # A metric's are not by example.
    rows = []
    for name, found in scores.items():
        gap = intervals.of_difference(found, scores[best], fold_of, snapshots[best].folds)
        rows.append((values[name], gap.value, gap.low, gap.high))
    return pd.DataFrame(rows, pd.Index(scores, name="name"), ["value", "difference", "low", "high"])


def _comparable(audits: Mapping[str, Audit | HoldsAudit]) -> dict[str, Audit]:
    if not isinstance(audits, Mapping) or len(audits) < 2:
        raise ValueError('compare takes two or more audits by name: {"adam": one, "sgd": other}.')
    studies = {}
    for name, audit in audits.items():
        if not isinstance(study := getattr(audit, "study", audit), Audit):
            raise TypeError(f"{name!r} is a {type(audit).__name__}, not an audit.")
        if not study.history:
            raise ValueError(f"The audit {name!r} has no results. Train with it first.")
        studies[name] = study
    (first_name, first), *others = studies.items()
    for name, study in others:
        if study is first:
            raise ValueError(
                f"{first_name!r} and {name!r} are one audit, which holds only its last run. Make a "
                f"new one for each run."
            )
        (data, folds), (first_data, first_folds) = study.digests, first.digests
        if data != first_data:
            raise ValueError(
                f"{first_name!r} and {name!r} were scored on different data, so their examples "
                f"cannot be paired. Use one dataset in one order. If only the augmentation "
                f"differs, give both audits the same eval_dataset=."
            )
        if folds != first_folds:
            raise ValueError(
                f"{first_name!r} and {name!r} have different folds. Give both audits the same "
                f"folds=, seed=, groups=, gap= and stratify=."
            )
    return studies


def _higher_is_better(studies: Mapping[str, Audit], by: str, mode: str | None) -> bool:
    if mode not in (None, "min", "max"):
        raise ValueError(f'mode must be "min" or "max"; got {mode!r}.')
    if mode is not None or by != "metric":
        return mode == "max" if mode else by == "accuracy"
    said = {getattr(study.metric, "higher_is_better", None) for study in studies.values()}
    if said not in ({True}, {False}):
        raise ValueError('This metric= does not say what is better. Pass mode="min" or "max".')
    return said == {True}
