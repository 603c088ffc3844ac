"""What a run has found, as plain data. Each study fills in its own part."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from torchstab import tags
from torchstab.answers.estimates import Estimate
from torchstab.answers.skill import Skill
from torchstab.answers.task import Task
from torchstab.dashboard.gallery import Gallery
from torchstab.swaps import Key

if TYPE_CHECKING:
    import pandas as pd

SHOWN_EXAMPLES = 12
"""The dashboard, and the page that is written unasked, show this many of the audit's examples."""

History = dict[str, list[tuple[int, float]]]


class Ending(Enum):
    """How training ended."""

    RUNNING = "running"
    FINISHED = "finished"
    INTERRUPTED = "interrupted"
    FAILED = "failed"


@dataclass
class LossChanges:
    """What the swaps had done to single losses at one check.

    Attributes:
        swapped: For each swap, the first key that it takes out, how much greater the loss of what
            it takes out is without it, and how large a change the probe shows to be noise.
        affected: The probe examples whose loss changed most, and by how much.
        floor: The largest change on the probe that a rounding error made, with `chaos_floor`.
    """

    swapped: list[tuple[Key, float, float]] = field(default_factory=list)
    affected: list[tuple[Key, float]] = field(default_factory=list)
    floor: float | None = None

    def shown(self, count: int) -> list[tuple[Key, float, float]]:
        """The swaps that stand out most."""
        return sorted(self.swapped, key=lambda swap: swap[2] - swap[1])[:count]


@dataclass
class MonitorFindings:
    """What the monitor knows beyond its history.

    Attributes:
        changes: By the step of the check.
        is_lost: Whether its readings ended before training did.
    """

    swaps: int = 1
    changes: Mapping[int, LossChanges] = field(default_factory=dict)
    is_lost: bool = False
    is_probe_held_out: bool = False
    gallery: Gallery = field(default_factory=Gallery)
    probe_gallery: Gallery = field(default_factory=Gallery)


@dataclass
class StopFindings:
    """Where training stopped, and why.

    Attributes:
        reason: What happened and why, in whole sentences.
        kept_step: The step of the check that the rule chose, restored or not.
        judged: What `tags.SCORE` holds, as a noun: "held-out loss after calibration". Its curve is
            drawn with `tags.SCORE_MARGIN`, the noise within which a check ties with the best.
        higher_is_better: Whether the best score is the greatest.
        best_score: The score at the kept check.
        margin: The noise margin at the kept check.
        skill: How the shadows compare with the baseline on their blocks, if that is known.
    """

    reason: str
    rule: str = "minimum"
    kept_epoch: int | None = None
    kept_step: int | None = None
    stopped_epoch: int | None = None
    stopped_step: int | None = None
    judged: str = "held-out loss"
    higher_is_better: bool = False
    best_score: float | None = None
    margin: float | None = None
    temperature: float = 1.0
    best_model_path: str | None = None
    skill: Skill | None = None


@dataclass
class AuditFindings:
    """What the folds say of the weights that the user ends with.

    Attributes:
        estimates: By name: "loss", "gap", and "accuracy" or other metrics where there are any.
        examples: The audit's table, indexed by key. Any column may be missing. `label` and
            `predicted` hold a class index, a tuple of them, or for regression floats.
            `worst_part` is a position or a label's index. Related examples share their `related`.
        class_names: The name of each class, where `label` and `predicted` are class indices.
        flagged: How many labels are probably wrong, or None if labels were not judged.
        stacked: Whether the folds trained as one stack, if that is known.
        titles: What an estimate is called, where its name does not say: "AUROC" for "metric".
        skill: How the folds compare with the baseline, if the task has one.
        by_class: Indexed by class name: how many `examples` each has and how many were
            `predicted`, and its `recall` and `precision`, each with a `_low` and a `_high`.
        caveats: Whole sentences that must stand beside the estimates.
        conflicts: Each set of copies whose labels disagree.
    """

    folds: int
    estimates: Mapping[str, Estimate]
    examples: pd.DataFrame
    gallery: Gallery = field(default_factory=Gallery)
    class_names: Sequence[str] | None = None
    flagged: int | None = None
    stacked: bool | None = None
    titles: Mapping[str, str] = field(default_factory=dict)
    task: Task = Task.OTHER
    skill: Skill | None = None
    by_class: pd.DataFrame | None = None
    caveats: Sequence[str] = ()
    conflicts: Sequence[Sequence[Key]] = ()

    @cached_property
    def related(self) -> list[list[Key]]:
        """Each set of examples that were kept together, the largest first."""
        if (numbers := self.examples.get("related")) is None:
            return []
        shared = numbers[numbers.duplicated(keep=False)]
        return sorted(map(list, shared.groupby(shared).groups.values()), key=len, reverse=True)

    def most_suspect(self, count: int = SHOWN_EXAMPLES) -> pd.DataFrame:
        """The flagged rows, then those of least `label_score`; or else the most memorized."""
        table = self.examples
        if "label_score" in table and table["label_score"].notna().any():
            doubt = 1 - table["label_score"] + table.get("is_label_issue", 0)
        else:
            doubt = table["memorization"]
        return table.iloc[np.argsort(-doubt.to_numpy(float), kind="stable")[:count]]


@dataclass
class Report:
    """The findings of all the studies of one run.

    Attributes:
        history: Every reading, as `{tag: [(step, value), ...]}`.
        notes: Whole sentences on whatever limits the findings.
        observations: Whole sentences on what was taken for the label, the prediction and the
            related examples.
        files: Text by file name, to write beside the report and beside the kept checkpoint.
        kept_step: The step whose weights the user ends with. None means the last.
        initial_loss: The mean loss of some training examples before the first step.
        final_loss: Theirs under the weights that the user ends with; NaN if those are not finite.
        least_loss: The least loss that any one example has had. It stands for the loss's zero, so
            that a constant in the loss changes no verdict.
        error: What broke training off, on one line.
        show_data: Whether examples' pictures, text and names may be shown.
        wording: Patterns, and what to say in their place. See `Study.wording`.
    """

    history: History = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    kept_step: int | None = None
    initial_loss: float | None = None
    final_loss: float | None = None
    ending: Ending = Ending.RUNNING
    error: str | None = None
    show_data: bool = True
    monitor: MonitorFindings | None = None
    stop: StopFindings | None = None
    audit: AuditFindings | None = None
    observations: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    least_loss: float | None = None
    wording: dict[str, str] = field(default_factory=dict)

    def reworded(self, text: str) -> str:
        """`text` in the words of the program that runs the studies."""
        for pattern, replacement in self.wording.items():
            text = re.sub(pattern, replacement, text)
        return text

    def at(self, tag: str, step: int | None) -> float | None:
        """The reading of `tag` at exactly `step`, if it has one."""
        return dict(self.history.get(tag, [])).get(step) if step is not None else None

    def latest_step(self, tag: str) -> int | None:
        """The step of the reading of `tag` that is nearest to the user's weights, from before."""
        steps = (step for step, _ in reversed(self.history.get(tag, [])))
        return next((s for s in steps if self.kept_step is None or s <= self.kept_step), None)

    @property
    def last_step(self) -> int | None:
        """The step of the latest reading."""
        return max((points[-1][0] for points in self.history.values() if points), default=None)

    @property
    def layers(self) -> History:
        """The history of each layer, by its name."""
        return {
            tag.removeprefix(tags.LAYERS): points
            for tag, points in self.history.items()
            if tag.startswith(tags.LAYERS)
        }
