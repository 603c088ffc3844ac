"""What early stopping has decided so far, and how to say it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from torchstab import tags
from torchstab.dashboard.report import StopFindings

SPENT_CHECKS = 3
"""A short run is stopped after this many checks in a row at which it only memorized."""


class Verdict(StrEnum):
    """Where the last check left the rule."""

    IMPROVING = "improving"
    UNJUDGED = "unjudged"
    """There has been no score to keep a check by."""
    UNLEARNT = "unlearnt"
    """No check has been better than an untrained model."""
    FIRED = "fired"
    DIVERGED = "diverged"
    LOST = "lost"


class Wait(StrEnum):
    """Why training goes on though the rule has fired."""

    ASKED = "as it was asked to go on"
    SCHEDULE = "to let the learning-rate schedule finish"
    OBJECTIVE = "as its objective was still changing"


@dataclass
class Outcome:
    """Plain values only: this goes into checkpoints.

    Attributes:
        verdict: A `Verdict`.
        wait: A `Wait`, if the rule has fired and training goes on.
        judged: What the score is, as a noun.
        lowest_epoch: Of the check with the best score. The kept check may be later.
        lowest_losses: The held-out loss and the optimization error at that check.
        last_position: Of the last check, in epochs.
        spent_checks: How many checks in a row have shown that more training cannot help.
        idle_checks: How many checks have had no score, or none better than an untrained model's.
        checks_since_change: Of the objective. None if it has never changed.
        altered_epoch: When the model was last seen to be pruned, or changed in its layout.
        failure: Why the shadows have no more readings.
    """

    verdict: str = Verdict.UNJUDGED.value
    wait: str | None = None
    judged: str = "held-out loss"
    best_epoch: int | None = None
    best_step: int | None = None
    best_score: float | None = None
    margin: float | None = None
    temperature: float = 1.0
    lowest_epoch: int | None = None
    lowest_step: int | None = None
    stopped_epoch: int | None = None
    stopped_step: int | None = None
    last_epoch: int | None = None
    last_position: float = 0.0
    has_learnt: bool = False
    lowest_losses: tuple[float, float] | None = None
    spent_checks: int = 0
    idle_checks: int = 0
    checks_since_change: int | None = None
    altered_epoch: int | None = None
    left_out: int = 0
    scored: int = 0
    failure: str | None = None

    def explain(self, is_crossing: bool, has_ended: bool, is_restored: bool) -> str:
        """Why training stopped or did not, and which weights it kept."""
        if self.last_epoch is None:
            return " ".join(filter(None, ["There has been no check.", self.failure]))
        sentences = [self._cause(is_crossing, has_ended)]
        kept = f"epoch {self.best_epoch}"
        if self.best_step != self.lowest_step and self.verdict != Verdict.UNLEARNT:
            kept += f" (step {self.best_step}), the latest check within noise of the best"
            sentences += [] if is_restored else [f"The rule chose {kept}."]
        if is_restored:
            sentences.append(f"Restored the weights of {kept}.")
        if self.checks_since_change is not None:
            sentences.append("The objective changed, so earlier checks were scored again under it.")
        if self.altered_epoch is not None:
            sentences.append(
                f"The model was pruned or rebuilt by epoch {self.altered_epoch}, so no weights "
                f"from before that are restored."
            )
        if self.left_out:
            sentences.append(
                f"{self.left_out} of the {self.scored} scored examples had no loss at the last "
                f"check (NaN, fully masked or skipped), and were left out."
            )
        return " ".join(sentences)

    def findings(self, reason: str, rule: str, is_rising: bool, path: str | None) -> StopFindings:
        """For the report. `is_rising` says that a higher score is better."""
        where = self.best_epoch, self.best_step, self.stopped_epoch, self.stopped_step
        scores = self.best_score, self.margin, self.temperature
        return StopFindings(reason, rule, *where, self.judged, is_rising, *scores, path)

    def _cause(self, is_crossing: bool, has_ended: bool) -> str:
        is_stopped = self.stopped_epoch is not None
        went_on = f"Training {'ended at' if has_ended else 'is at'} epoch {self.last_epoch}"
        where = f"Stopped at epoch {self.stopped_epoch}" if is_stopped else went_on
        if self.verdict == Verdict.DIVERGED:
            return f"{where}: the model went NaN."
        if is_stopped and self.verdict != Verdict.FIRED:
            where += ", as nothing else would end the run"
        if self.failure is not None and self.verdict != Verdict.FIRED:
            return f"{where}, and the rule could not judge it to the end. {self.failure}"
        if self.verdict == Verdict.UNJUDGED:
            cause = "the swap was not met, or warmup lasted"
            return f"{where}, with nothing to judge: {self._no_score() or cause}."
        if self.verdict == Verdict.UNLEARNT:
            return (
                f"{where}, with nothing to stop for: no check was clearly better on the block than "
                f"an untrained model. The model may need longer, or the inputs may say little."
            )
        lowest = f"epoch {self.lowest_epoch} (step {self.lowest_step})"
        if self.verdict == Verdict.FIRED:
            found = f"the {self.judged} has not improved since {lowest}"
            if self.spent_checks >= SPENT_CHECKS:
                found += ", and the model now only memorizes"
            if is_crossing:
                found = f"stability reached the optimization error at {lowest}"
            return f"{where}: {found}." if is_stopped else f"{where}, {self.wait}, though {found}."
        unfired = f"{where}, and the rule {'never fired' if has_ended else 'has not fired'}"
        if is_crossing:
            return (
                f"{unfired}: stability did not stay above the optimization error. Train for "
                f"longer, or check that loss_floor can be reached."
            )
        return f"{unfired}: the {self.judged} was best at {lowest}."

    def _no_score(self) -> str | None:
        return f"the {self.judged} was NaN" if self.scored and self.idle_checks else None

    @property
    def is_stopped_by_rule(self) -> bool:
        """Whether the rule fired, and training was told to stop."""
        return self.verdict == Verdict.FIRED and self.stopped_epoch is not None


def leak_note(history: Mapping[str, Sequence[tuple[int, float]]], floor: float) -> str | None:
    """A warning, if the held-out loss has fallen in step with the training loss."""
    heldout = history.get(tags.HELDOUT_LOSS, ())
    if len(heldout) < 5:
        return None
    first, last = (history[tags.OPTIMIZATION_ERROR][i][1] + floor for i in (0, -1))
    fall = first - last
    if fall > 0.2 * abs(first) and heldout[-1][1] - last < 0.1 * fall:
        return (
            "The held-out loss only tracks the training loss: either the model does not overfit "
            "yet, or the block leaks. If examples are related, pass groups= (one patient, "
            "document or user) or gap= (overlapping windows)."
        )
    return None
