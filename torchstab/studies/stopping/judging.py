"""From what each check found to which one is kept, and whether to stop. It sees no model."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from torchstab import tags
from torchstab.studies.run import Progress
from torchstab.studies.stopping.outcome import SPENT_CHECKS, Outcome, Verdict, Wait
from torchstab.studies.stopping.rules import CrossingRule, Evidence, Rule, WithinNoiseRule
from torchstab.studies.stopping.schedule import GRACE

SHORT_RUN = 20
"""A run of at most this many checks would be over, or nearly, before patience ran out."""
FITTED = 0.05
"""The model has fitted its data once its loss is this share of the best held-out loss."""
IDLE_CHECKS = 500
"""A run with no other end is stopped after this many checks that gave nothing to stop for."""


@dataclass
class Check:
    """What one check found. Plain values only: every process acts on the first one's.

    Attributes:
        has_learnt: Whether this check, or an earlier one, was better than an untrained model.
        objective_changed: Whether the loss is another function than at the last check.
        is_altered: Whether the model was pruned, or changed in its layout, since the kept check.
        left_out: How many of the `scored` examples had no loss.
        diverged: Whether the model has a weight that is NaN or infinite.
        failure: Why the shadows have no more readings.
    """

    readings: dict[str, float] = field(default_factory=dict)
    evidence: Evidence = field(default_factory=Evidence)
    temperature: float = 1.0
    has_learnt: bool = True
    objective_changed: bool = False
    is_altered: bool = False
    left_out: int = 0
    scored: int = 0
    diverged: bool = False
    failure: str | None = None


class Judge:
    """Applies a rule, and holds it back where a stop would be wrong.

    Args:
        rule: Chooses among the checks.
        train_to_end: As in `Stopping`.
    """

    def __init__(self, rule: Rule, train_to_end: bool | None = None) -> None:
        self.rule = rule
        self.outcome = Outcome()
        self._train_to_end = train_to_end

    def take(self, check: Check, progress: Progress) -> bool:
        """Judge one check. Return whether its weights are now the ones to keep."""
        outcome = self.outcome
        outcome.last_epoch = progress.epoch
        outcome.last_position = progress.epoch + progress.epoch_fraction
        outcome.failure = check.failure
        is_kept = check.scored > 0 and self._apply_rule(check, progress)
        outcome.verdict = self._verdict(check).value
        is_idle = outcome.verdict in (Verdict.UNJUDGED, Verdict.UNLEARNT)
        is_warming_up = 0 < self.rule.checks <= self.rule.warmup
        outcome.idle_checks = outcome.idle_checks + 1 if is_idle and not is_warming_up else 0
        return is_kept

    @property
    def has_new_lowest(self) -> bool:
        """Whether later checks will be paired with the one just taken."""
        is_paired = isinstance(self.rule, WithinNoiseRule) and self.outcome.has_learnt
        return is_paired and self.rule.is_at_lowest

    def decide(self, progress: Progress, is_annealing: Callable[[], bool]) -> bool:
        """After `take`: whether to stop now. `is_annealing` asks the learning-rate schedule."""
        outcome = self.outcome
        wait = self._wait(progress, is_annealing) if outcome.verdict == Verdict.FIRED else None
        outcome.wait = None if wait is None else wait.value
        is_pointless = outcome.verdict == Verdict.LOST or outcome.idle_checks >= IDLE_CHECKS
        stops = progress.may_stop and (
            outcome.verdict == Verdict.DIVERGED
            or (outcome.verdict == Verdict.FIRED and wait is None)
            or (is_pointless and progress.is_endless and not self._train_to_end)
        )
        if stops:
            outcome.stopped_epoch, outcome.stopped_step = progress.epoch, progress.step
        return stops

    def resume(self) -> bool:
        """Training starts again. Return whether an earlier stop stands, under today's patience."""
        outcome = self.outcome
        has_fired = outcome.verdict == Verdict.FIRED and self._has_fired
        stands = outcome.verdict == Verdict.DIVERGED or (has_fired and not self._train_to_end)
        if not stands:
            outcome.stopped_epoch = outcome.stopped_step = None
        if outcome.verdict == Verdict.FIRED and not has_fired:
            outcome.verdict = Verdict.IMPROVING.value
        if outcome.stopped_epoch is None:
            outcome.wait = outcome.wait or Wait.ASKED.value
        return outcome.stopped_epoch is not None

    def state_dict(self) -> dict[str, Any]:
        """Plain values."""
        return {"rule": self.rule.state_dict(), "outcome": asdict(self.outcome)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`, or start afresh if it is empty."""
        self.rule.load_state_dict(state.get("rule", {}))
        self.outcome = Outcome(**state.get("outcome", {}))

    def _apply_rule(self, check: Check, progress: Progress) -> bool:
        outcome, rule = self.outcome, self.rule
        outcome.left_out, outcome.scored = check.left_out, check.scored
        # Before learning, every check is as good as any other, and the latest stands.
        if check.is_altered or not outcome.has_learnt:
            rule.start_again()
        outcome.has_learnt |= check.has_learnt
        if check.is_altered:
            outcome.altered_epoch = progress.epoch
        if check.objective_changed:
            outcome.checks_since_change = 0
        elif outcome.checks_since_change is not None:
            outcome.checks_since_change += 1
        is_kept = rule.judge(check.evidence)
        if rule.is_at_lowest:
            outcome.lowest_epoch, outcome.lowest_step = progress.epoch, progress.step
            names = tags.HELDOUT_LOSS, tags.OPTIMIZATION_ERROR
            loss, error = (check.readings.get(name, math.nan) for name in names)
            outcome.lowest_losses = loss, error
        outcome.spent_checks = outcome.spent_checks + 1 if self._is_spent(check, progress) else 0
        if is_kept:
            outcome.best_epoch, outcome.best_step = progress.epoch, progress.step
            outcome.best_score = check.readings.get(tags.SCORE, check.evidence.score)
            outcome.margin, outcome.temperature = check.evidence.margin, check.temperature
        return is_kept

    def _is_spent(self, check: Check, progress: Progress) -> bool:
        """Whether a short run only memorizes: its data is fitted, or its block is far worse off."""
        outcome, rule, evidence = self.outcome, self.rule, check.evidence
        if not isinstance(rule, WithinNoiseRule) or rule.is_at_lowest or not outcome.lowest_losses:
            return False
        planned_checks = rule.checks * (progress.planned_epochs or math.inf)
        if planned_checks > SHORT_RUN * outcome.last_position * (1 + 1e-9):
            return False
        heldout, error_then = outcome.lowest_losses
        error = check.readings.get(tags.OPTIMIZATION_ERROR, math.nan)
        is_far = 0 < 2 * evidence.margin < evidence.score - rule.lowest_score
        is_steady = error < error_then and not check.objective_changed
        return is_steady and (is_far or 0 <= error < FITTED * heldout)

    @property
    def _is_cut_short(self) -> bool:
        return self.rule.patience is None and self.outcome.spent_checks >= SPENT_CHECKS

    @property
    def _has_fired(self) -> bool:
        return self.rule.should_stop or self._is_cut_short

    def _verdict(self, check: Check) -> Verdict:
        if check.diverged:
            return Verdict.DIVERGED
        if check.failure is not None:
            return Verdict.LOST
        if self.outcome.best_step is None:
            return Verdict.UNJUDGED
        if not self.outcome.has_learnt:
            return Verdict.UNLEARNT
        return Verdict.FIRED if self._has_fired else Verdict.IMPROVING

    def _wait(self, progress: Progress, is_annealing: Callable[[], bool]) -> Wait | None:
        if self._train_to_end or not progress.may_stop:
            return Wait.ASKED
        is_default = self._train_to_end is None and self.rule.patience is None
        if not is_default or self._is_cut_short or isinstance(self.rule, CrossingRule):
            return None
        since = self.outcome.checks_since_change
        if since is not None and since < GRACE and progress.planned_epochs is not None:
            return Wait.OBJECTIVE
        return Wait.SCHEDULE if is_annealing() else None
