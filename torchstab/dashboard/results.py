"""A report's figures for the weights that the user ends with, and what they amount to."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum

from torchstab import tags
from torchstab.answers.skill import Skill
from torchstab.dashboard.report import Ending, LossChanges, Report
from torchstab.swaps import Key

CLEAR_OF_FLOOR = 3.0
"""A change must be this many times a floor to count as more than noise."""
LEAST_FALL = 0.05
"""A training loss that fell by less than this share shows a model that has not learnt."""
LOST_GAIN_LIMITS = (0.1, 0.4)
"""Of "stable" and "fairly stable": the share of the gain on the baseline that new data loses."""
GAP_LIMITS = (0.2, 0.5)
"""The same where no baseline is known: the gap, as a share of the held-out loss."""
LOW_RECALL = 0.2
Z_95 = 1.96


class Verdict(Enum):
    """What a run amounts to. The last four describe a model whose stability means nothing."""

    STABLE = "stable"
    FAIRLY_STABLE = "fairly stable"
    NOT_STABLE = "not stable"
    UNCLEAR = "unclear"
    NO_SKILL = "no better than the baseline"
    NO_LOSS = "gave no loss"
    NAN = "went NaN"
    EXPLODED = "exploded"
    NOT_LEARNT = "did not learn"

    @property
    def is_broken(self) -> bool:
        """Whether training itself failed, or may have."""
        return self in (Verdict.EXPLODED, Verdict.NOT_LEARNT) or not self.has_figures

    @property
    def has_figures(self) -> bool:
        """Whether the last check has a loss, on which all other figures rest."""
        return self not in (Verdict.NO_LOSS, Verdict.NAN)


@dataclass(frozen=True)
class Gap:
    """The held-out loss against the training loss, with the ends of the gap's 95% interval."""

    heldout_loss: float
    value: float
    low: float
    high: float

    @property
    def train_loss(self) -> float:
        """The loss on the same examples of the model that trained on them."""
        return self.heldout_loss - self.value


@dataclass(frozen=True)
class SwapEffect:
    """The monitor's readings at one step.

    Attributes:
        is_current: Whether they describe the weights that the user ends with.
        layers: The normalized distance of each layer, greatest first.
    """

    step: int
    is_current: bool
    distance: float
    normalized_distance: float
    growth_exponent: float | None
    chaos_floor: float | None
    noise_floor: float | None
    max_loss_change: float | None
    probe_loss: float | None
    layers: dict[str, float]
    changes: LossChanges

    @property
    def is_above_floors(self) -> bool:
        """Whether the distance is known to be more than noise."""
        floor = max(self.chaos_floor or 0, self.noise_floor or 0)
        return self.chaos_floor is not None and self.distance > CLEAR_OF_FLOOR * floor

    @property
    def leaned_on(self) -> list[tuple[Key, float, float]]:
        """The swaps whose own examples' loss rose by more than noise, greatest first."""
        found = [swap for swap in self.changes.swapped if swap[1] > swap[2]]
        return sorted(found, key=lambda swap: -swap[1])

    @property
    def most_affected(self) -> list[tuple[Key, float]]:
        """The probe examples whose loss is known to have changed by more than noise."""
        if not self.is_above_floors or (floor := self.changes.floor) is None:
            return []
        return [pair for pair in self.changes.affected if pair[1] > CLEAR_OF_FLOOR * floor]

    @property
    def largest_change(self) -> float | None:
        """The largest change of any loss, on the probe or on the swapped examples."""
        if self.max_loss_change is None:
            return None
        return max([self.max_loss_change, *(abs(swap[1]) for swap in self.changes.swapped)])


def swap_effect(report: Report) -> SwapEffect | None:
    """The monitor's readings for the user's weights, or else the last ones before them."""
    step = report.latest_step(tags.MAX_LOSS_CHANGE)
    if step is None or report.kept_step == report.latest_step(tags.DISTANCE):
        step = report.latest_step(tags.DISTANCE)
    if step is None or (distance := report.at(tags.DISTANCE, step)) is None:
        return None
    monitor = report.monitor
    layers = {name: report.at(tags.LAYERS + name, step) for name in report.layers}
    known = {name: value for name, value in layers.items() if value is not None}
    # A run that broke off, or still goes on, is described as of its last check.
    is_last = report.ending is not Ending.FINISHED or step == report.latest_step(tags.DISTANCE)
    is_last &= not (monitor and monitor.is_lost)
    return SwapEffect(
        step=step,
        is_current=is_last if report.kept_step is None else step == report.kept_step,
        distance=distance,
        normalized_distance=report.at(tags.NORMALIZED_DISTANCE, step) or 0.0,
        growth_exponent=report.at(tags.GROWTH_EXPONENT, step),
        chaos_floor=report.at(tags.CHAOS_FLOOR, step),
        noise_floor=report.at(tags.NOISE_FLOOR, step),
        max_loss_change=report.at(tags.MAX_LOSS_CHANGE, step),
        probe_loss=report.at(tags.PROBE_LOSS, step),
        layers=dict(sorted(known.items(), key=lambda layer: -layer[1])),
        changes=(monitor and monitor.changes.get(step)) or LossChanges(),
    )


def stopping_step(report: Report) -> int | None:
    """The step at which the stopping rule scored the user's weights, if it did."""
    if report.kept_step is not None:
        return report.kept_step
    is_finished = report.ending is Ending.FINISHED
    return report.last_step if is_finished else report.latest_step(tags.STABILITY)


def generalization_gap(report: Report) -> Gap | None:
    """The gap as the audit's folds measure it, or else as the stopping rule's block does."""
    if report.audit is not None and {"loss", "gap"} <= report.audit.estimates.keys():
        loss, gap = report.audit.estimates["loss"], report.audit.estimates["gap"]
        return Gap(loss.value, gap.value, gap.low, gap.high)
    wanted = (tags.HELDOUT_LOSS, tags.STABILITY, tags.HELDOUT_ERROR)
    heldout, value, error = (report.at(tag, stopping_step(report)) for tag in wanted)
    if heldout is None or value is None:
        return None
    reach = Z_95 * (math.nan if error is None else error)
    return Gap(heldout, value, value - reach, value + reach)


def training_loss(report: Report) -> float | None:
    """The training loss of the user's weights, or the latest reading if the run broke off."""
    if report.final_loss is not None:
        return report.final_loss
    if (gap := generalization_gap(report)) is not None:
        return gap.train_loss
    effect, monitor = swap_effect(report), report.monitor
    is_known = effect and effect.is_current and monitor and not monitor.is_probe_held_out
    return effect.probe_loss if effect and is_known else None


def skill(report: Report) -> Skill | None:
    """How the model compares with the baseline, by the audit or else by the stopping rule."""
    findings = report.audit or report.stop
    found = None if findings is None else findings.skill
    return found if found is not None and math.isfinite(found.heldout.value) else None


def missed_classes(report: Report) -> list[tuple[str, float]]:
    """The classes of which the folds found few examples, each with its recall, the least first."""
    if report.audit is None or (table := report.audit.by_class) is None:
        return []
    names = map(str, table.index if report.show_data else range(len(table)))
    recalls = zip(names, table["recall"], strict=True)
    return sorted((pair for pair in recalls if pair[1] < LOW_RECALL), key=lambda pair: pair[1])


def verdict(report: Report) -> Verdict:
    """Judge the training, then the baseline, then the gap, or failing that the monitor's swaps.

    Losses count from `Report.least_loss`, so a constant in the loss changes nothing.
    """
    first, last, zero = report.initial_loss, training_loss(report), report.least_loss or 0.0
    if last is not None and not math.isfinite(last):
        # A finished run has no final loss only if its weights are finite and its step gave none.
        is_skipped = report.ending is Ending.FINISHED and report.final_loss is None
        return Verdict.NO_LOSS if is_skipped else Verdict.NAN
    found = skill(report)
    has_skill = found is not None and found.beats_baseline
    if found is not None and has_skill and math.isfinite(found.trained):
        gain = max(found.trained, found.heldout.value)
        lost, reach = gain - found.heldout.value, Z_95 * found.heldout.error * _pairing(report)
        return _stability(lost, lost - reach, lost + reach, gain, LOST_GAIN_LIMITS)
    if first is not None and last is not None and not has_skill:
        if last - first > abs(first - zero):
            return Verdict.EXPLODED
        if first - last <= LEAST_FALL * abs(first - zero):
            return Verdict.NOT_LEARNT
    gap, effect = generalization_gap(report), swap_effect(report)
    if effect is not None and not effect.is_current:
        effect = None
    probe_loss = effect.probe_loss if effect else None
    checked_loss = gap.heldout_loss if gap else probe_loss
    if checked_loss is not None and math.isnan(checked_loss):
        return Verdict.NO_LOSS
    if found is not None and not has_skill:
        return Verdict.NO_SKILL
    if gap is not None:
        return _stability(gap.value, gap.low, gap.high, gap.heldout_loss - zero, GAP_LIMITS)
    if effect is None or effect.largest_change is None:
        return Verdict.UNCLEAR
    if probe_loss is None or not probe_loss >= zero:
        return Verdict.UNCLEAR
    return Verdict.STABLE if effect.largest_change <= probe_loss - zero else Verdict.NOT_STABLE


def _pairing(report: Report) -> float:
    """How much less a difference on the same examples varies than the held-out figure does."""
    estimates = report.audit.estimates if report.audit else {}
    loss, gap = (estimates[name].error if name in estimates else 0.0 for name in ("loss", "gap"))
    return gap / loss if 0 < gap < loss else 1.0


def _stability(
    gap: float, low: float, high: float, whole: float, limits: tuple[float, float]
) -> Verdict:
    """Judge a gap, which has an interval, as a share of `whole`."""
    small, large = (limit * whole for limit in limits)
    if not whole >= max(gap, 0):
        return Verdict.UNCLEAR
    if gap <= small:
        return Verdict.UNCLEAR if high > large else Verdict.STABLE
    if low <= 0:
        return Verdict.UNCLEAR
    return Verdict.NOT_STABLE if gap > large else Verdict.FAIRLY_STABLE


FINAL_READINGS = (
    "train_loss",
    "heldout_loss",
    "gap",
    "parameter_distance",
    "max_loss_change",
    "accuracy",
    "best_score",
    "stability",
    "normalized_distance",
    "growth_exponent",
    "chaos_floor",
)


def final_readings(report: Report) -> dict[str, float]:
    """What runs are ranked by. A broken run has only its losses, lest it rank as the stablest."""
    gap, effect, judged = generalization_gap(report), swap_effect(report), verdict(report)
    found = {"train_loss": training_loss(report)}
    if judged.has_figures:
        accuracy = report.audit and report.audit.estimates.get("accuracy")
        found["heldout_loss"] = gap.heldout_loss if gap else None
        found["accuracy"] = accuracy.value if accuracy else None
        found["best_score"] = report.stop.best_score if report.stop else None
    if not judged.is_broken:
        if gap is not None:  # Its training loss is of more examples, and the three add up.
            found |= {"train_loss": gap.train_loss, "gap": gap.value}
        found["stability"] = report.at(tags.STABILITY, stopping_step(report))
        if effect is not None and effect.is_current:
            for name in FINAL_READINGS:
                found.setdefault(name, report.at(tags.MONITOR + name, effect.step))
    return {tags.FINAL + name: value for name, value in found.items() if value is not None}
