"""From what each check found to which one is kept, and whether to stop. It sees no model."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict
from enum import Enum, auto
from typing import Any

from torchstab import tags
from torchstab.studies.run import Progress, Run
from torchstab.studies.stopping.rules import Check, CrossingRule, WithinNoiseRule
from torchstab.studies.stopping.waiting import ObjectiveWait, ScheduleWait, TrainerWait, Wait

SHORT_RUN = 20
"""A run of at most this many checks would be over, or nearly, before patience ran out."""
MEMORIZING_CHECKS = 3
"""A short run is stopped after this many checks in a row at which it only memorized."""
FITTED = 0.05
"""The model has fitted its data once its loss is this share of the best held-out loss."""
IDLE_CHECKS = 500
"""A run with no other end is stopped after this many checks that gave nothing to stop for."""

_CHECKS = ("last", "kept", "lowest", "stopped")
_VALUES = ("has_learnt", "memorizing_checks", "idle_checks", "altered_epoch", "failure", "wait")


class RuleStatus(Enum):
    """Where the last check left the rule."""

    DIVERGED = auto()
    LOST = auto()
    """The shadows have no more readings."""
    UNJUDGED = auto()
    """There has been no score to keep a check by."""
    UNLEARNT = auto()
    """No check has been better than an untrained model."""
    FIRED = auto()
    IMPROVING = auto()


class Judge:
    """Applies a rule, and holds it back where a stop would be wrong.

    Args:
        rule: Chooses among the checks.
        train_to_end: As in `Stopping`.

    Attributes:
        last: The latest check.
        kept: The check whose weights the user should get.
        lowest: The check with the best score, from which patience counts.
        stopped: The check at which training was told to stop.
        has_learnt: Whether any check was better than an untrained model.
        memorizing_checks: How many checks in a row have shown that more training cannot help.
        idle_checks: How many in a row had no score, or none better than an untrained model's.
        altered_epoch: When the model was last seen to be pruned, or changed in its layout.
        failure: Why the shadows have no more readings.
        wait: Why training goes on though the rule has fired, as a clause.
    """

    def __init__(
        self, rule: WithinNoiseRule | CrossingRule, train_to_end: bool | None = None
    ) -> None:
        self.rule, self._train_to_end = rule, train_to_end
        self.objective, self.schedule = ObjectiveWait(), ScheduleWait()
        self.last: Check | None = None
        self.kept: Check | None = None
        self.lowest: Check | None = None
        self.stopped: Check | None = None
        self.has_learnt = False
        self.memorizing_checks = self.idle_checks = 0
        self.altered_epoch: int | None = None
        self.failure: str | None = None
        self.wait: str | None = None

    @property
    def status(self) -> RuleStatus:
        """Where the last check left the rule."""
        if self.last is not None and self.last.diverged:
            return RuleStatus.DIVERGED
        if self.last is not None and self.last.failure is not None:
            return RuleStatus.LOST
        if self.kept is None or not self.has_learnt:
            return RuleStatus.UNJUDGED if self.kept is None else RuleStatus.UNLEARNT
        return (
            RuleStatus.FIRED if self.rule.should_stop or self.is_cut_short else RuleStatus.IMPROVING
        )

    @property
    def is_cut_short(self) -> bool:
        """Whether a short run has only memorized for long enough to stop before its patience."""
        return self.rule.patience is None and self.memorizing_checks >= MEMORIZING_CHECKS

    @property
    def is_stopped_by_rule(self) -> bool:
        """Whether the rule fired, and training was told to stop."""
        return self.stopped is not None and self.status is RuleStatus.FIRED

    def take(self, check: Check, progress: Progress) -> None:
        """Judge one check. It may become `kept`, and `lowest`."""
        self.last, self.failure = check, check.failure
        if check.scored:
            self._apply_rule(check, progress)
        self.objective.note(check)
        self.schedule.note(check)
        is_idle = self.status in (RuleStatus.UNJUDGED, RuleStatus.UNLEARNT)
        is_warming_up = 0 < self.rule.checks <= self.rule.warmup
        self.idle_checks = self.idle_checks + 1 if is_idle and not is_warming_up else 0

    def decide(self, progress: Progress, run: Run) -> bool:
        """After `take`: whether to stop now."""
        status, self.wait = self.status, None
        if status is RuleStatus.FIRED:
            holding = (wait.reason for wait in self._waits() if wait.holds(progress, run))
            self.wait = TrainerWait.reason if self._train_to_end else next(holding, None)
        is_pointless = status is RuleStatus.LOST or self.idle_checks >= IDLE_CHECKS
        if progress.may_stop and (
            status is RuleStatus.DIVERGED
            or (status is RuleStatus.FIRED and self.wait is None)
            or (is_pointless and progress.is_endless and not self._train_to_end)
        ):
            self.stopped = self.last
        return self.stopped is not None

    def resume(self) -> bool:
        """Training starts again. Return whether an earlier stop stands, under today's patience."""
        has_fired = self.status is RuleStatus.FIRED and not self._train_to_end
        if not (has_fired or self.status is RuleStatus.DIVERGED):
            self.stopped = None
        if self.stopped is None:
            self.wait = self.wait or TrainerWait.reason
        return self.stopped is not None

    def state_dict(self) -> dict[str, Any]:
        """Plain values."""
        checks = {name: check and asdict(check) for name in _CHECKS for check in [vars(self)[name]]}
        waits = {"objective": asdict(self.objective), "schedule": asdict(self.schedule)}
        values = {name: vars(self)[name] for name in _VALUES}
        return {"rule": self.rule.state_dict(), **checks, **waits, **values}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`."""
        self.rule.load_state_dict(state["rule"])
        self.objective = ObjectiveWait(**state["objective"])
        self.schedule = ScheduleWait(**state["schedule"])
        vars(self).update({name: state[name] and Check(**state[name]) for name in _CHECKS})
        vars(self).update({name: state[name] for name in _VALUES})

    def _waits(self) -> list[Wait]:
        """What may delay the stop. With `patience` or `train_to_end` set, only the trainer."""
        is_default = self._train_to_end is None and self.rule.patience is None
        if is_default and isinstance(self.rule, WithinNoiseRule) and not self.is_cut_short:
            return [TrainerWait(), self.objective, self.schedule]
        return [TrainerWait()]

    def _apply_rule(self, check: Check, progress: Progress) -> None:
        rule = self.rule
        # Before learning, every check is as good as any other, and the latest stands.
        if check.is_altered or not self.has_learnt:
            rule.start_again()
        self.has_learnt |= check.has_learnt
        if check.is_altered:
            self.altered_epoch = check.epoch
        if isinstance(rule, CrossingRule):
            terms = check.readings[tags.STABILITY], check.readings[tags.OPTIMIZATION_ERROR]
            is_kept = rule.update(*terms)
        else:
            if rule.lowest_check and not math.isnan(check.lowest_score):
                rule.lowest_score = check.lowest_score
            is_kept = rule.update(check.score, check.margin)
        self.kept = check if is_kept else self.kept
        self.lowest = check if rule.is_at_lowest else self.lowest
        is_memorizing = self._is_only_memorizing(check, progress)
        self.memorizing_checks = self.memorizing_checks + 1 if is_memorizing else 0

    def _is_only_memorizing(self, check: Check, progress: Progress) -> bool:
        """In a short run: whether the data is fitted, or the block is far worse off than it was."""
        rule, lowest = self.rule, self.lowest
        if isinstance(rule, CrossingRule) or lowest is None or lowest is check:
            return False
        planned_checks = rule.checks * (progress.planned_epochs or math.inf)
        if planned_checks > SHORT_RUN * check.position * (1 + 1e-9):
            return False
        error, error_then = (
            each.readings.get(tags.OPTIMIZATION_ERROR, math.nan) for each in (check, lowest)
        )
        is_fitted = 0 <= error < FITTED * lowest.readings.get(tags.HELDOUT_LOSS, math.nan)
        is_far = 0 < 2 * check.margin < check.score - rule.lowest_score
        return error < error_then and not check.objective_changed and (is_far or is_fitted)
