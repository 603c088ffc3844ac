"""From what each check found to which one is kept, and whether to stop. It sees no model."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import Enum, auto

from torchstab import tags
from torchstab.studies.run import Progress, Run
from torchstab.studies.stopping.rules import CrossingRule, WithinNoiseRule
from torchstab.studies.stopping.schedule import GRACE, Schedule

SHORT_RUN = 20
"""A run of at most this many checks would be over, or nearly, before patience ran out."""
MEMORIZING_CHECKS = 3
"""A short run is stopped after this many checks in a row at which it only memorized."""
FITTED = 0.05
"""The model has fitted its data once its loss is this share of the best held-out loss."""
IDLE_CHECKS = 500
"""A run with no other end is stopped after this many checks that gave nothing to stop for."""

# Why training goes on after the rule has fired.
ASKED_TO_GO_ON = "as it was asked to go on"
OBJECTIVE_CHANGES = "as its objective was still changing"
SCHEDULE_IS_UNFINISHED = "to let the learning-rate schedule finish"


@dataclass
class Check:
    """What one check found. Plain values only: it goes to every process, and into checkpoints.

    Attributes:
        batches: How many the run had done.
        position: The same in epochs.
        score: What the rule judges. Lower is better.
        lowest_score: That of the lowest check so far, taken as `score` was: on the same examples,
            and under the same objective. NaN if it stands as it was.
        margin: The noise in the difference of the two.
        has_learnt: Whether this check, or an earlier one, was better than an untrained model.
        objective_changed: Whether the loss is another function than at the last check.
        is_altered: Whether the model was pruned, or changed in its layout, since the kept check.
        left_out: How many of the `scored` examples had no loss.
        diverged: Whether the model has a weight that is NaN or infinite.
        failure: Why the shadows have no more readings.
    """

    epoch: int = 0
    step: int = 0
    batches: int = 0
    position: float = 0.0
    readings: dict[str, float] = field(default_factory=dict)
    score: float = math.nan
    lowest_score: float = math.nan
    margin: float = 0.0
    temperature: float = 1.0
    has_learnt: bool = True
    objective_changed: bool = False
    is_altered: bool = False
    left_out: int = 0
    scored: int = 0
    diverged: bool = False
    failure: str | None = None


@dataclass
class Objective:
    """How long the loss has been the same function. It changes in a KL warm-up, for one."""

    checks_since_change: int | None = None  # None if it has never changed.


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


@dataclass
class Judge:
    """Applies a rule, and holds it back where a stop would be wrong.

    Attributes:
        rule: Chooses among the checks.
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

    rule: WithinNoiseRule | CrossingRule
    last: Check | None = None
    kept: Check | None = None
    lowest: Check | None = None
    stopped: Check | None = None
    objective: Objective = field(default_factory=Objective)
    schedule: Schedule = field(default_factory=Schedule)
    has_learnt: bool = False
    memorizing_checks: int = 0
    idle_checks: int = 0
    altered_epoch: int | None = None
    failure: str | None = None
    wait: str | None = None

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
        if check.objective_changed:
            self.objective.checks_since_change = 0
        elif self.objective.checks_since_change is not None and check.scored:
            self.objective.checks_since_change += 1
        if self.schedule.checks_since_fall is not None:
            self.schedule.checks_since_fall += 1
        is_idle = self.status in (RuleStatus.UNJUDGED, RuleStatus.UNLEARNT)
        is_warming_up = 0 < self.rule.checks <= self.rule.warmup
        self.idle_checks = self.idle_checks + 1 if is_idle and not is_warming_up else 0

    def decide(self, progress: Progress, run: Run, train_to_end: bool | None = None) -> bool:
        """After `take`: whether to stop now. `train_to_end` is as in `Stopping`."""
        status, self.wait = self.status, None
        if status is RuleStatus.FIRED:
            self.wait = self._reason_to_wait(progress, run, train_to_end)
        is_pointless = status is RuleStatus.LOST or self.idle_checks >= IDLE_CHECKS
        if progress.may_stop and (
            status is RuleStatus.DIVERGED
            or (status is RuleStatus.FIRED and self.wait is None)
            or (is_pointless and progress.is_endless and not train_to_end)
        ):
            self.stopped = self.last
        return self.stopped is not None

    def resume(self, train_to_end: bool | None = None) -> bool:
        """Training starts again. Return whether an earlier stop stands, under today's patience."""
        has_fired = self.status is RuleStatus.FIRED and not train_to_end
        if not (has_fired or self.status is RuleStatus.DIVERGED):
            self.stopped = None
        if self.stopped is None:
            self.wait = self.wait or ASKED_TO_GO_ON
        return self.stopped is not None

    def _reason_to_wait(
        self, progress: Progress, run: Run, train_to_end: bool | None
    ) -> str | None:
        if train_to_end or not progress.may_stop:
            return ASKED_TO_GO_ON
        is_default = train_to_end is None and self.rule.patience is None
        if not is_default or isinstance(self.rule, CrossingRule) or self.is_cut_short:
            return None
        since = self.objective.checks_since_change
        # In a run of unknown length, the objective might never stand still.
        if since is not None and since < GRACE and progress.planned_epochs is not None:
            return OBJECTIVE_CHANGES
        return SCHEDULE_IS_UNFINISHED if self.schedule.is_unfinished(progress, run) else None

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
