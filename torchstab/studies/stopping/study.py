"""Early stopping that weighs stability against optimization error, and keeps all the data."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any, Literal

from torch import nn
from torch.utils.data import Dataset

from torchstab import tags
from torchstab.dashboard.report import Report
from torchstab.data.blocks import Block, BlockPlan
from torchstab.data.samples import Sample
from torchstab.data.training import ExampleKey, TrainingData
from torchstab.errors import UnsupportedSetupError, describe, warn
from torchstab.isolation.weights import copy_weights, is_finite, load_weights
from torchstab.measures.distances import parameter_distance
from torchstab.shadows.shadow import Shadow
from torchstab.studies.probes import (
    choose_probe,
    require_examples,
    require_losses,
)
from torchstab.studies.run import Progress, Run
from torchstab.studies.stopping import criteria
from torchstab.studies.stopping.criteria import BlockCriterion, CrossingCriterion, Score
from torchstab.studies.stopping.outcome import Outcome, leak_note
from torchstab.studies.stopping.rules import CrossingRule, MinimumRule
from torchstab.studies.study import Readings, Study
from torchstab.swaps import Key, Swap, draw_swaps

SHORT_RUN_CHECKS = 8
"""A run of fewer epochs than this is also checked inside its epochs."""
ANNEALED = 0.01
"""A schedule has done its work once the learning rate is this share of its peak."""


class Stopping(Study):
    """Stops training when stability outweighs optimization error, and restores the best weights.

    The default rule validates on a twin: a shadow trains without a block of the examples and is
    scored on them, so that the main model can train on everything.

    Args:
        rule: `"minimum"` stops at the least stability plus optimization error, which is the
            shadow's loss on its block. `"crossing"` stops when a one-point shadow's largest
            change of loss reaches the optimization error, and needs `loss_floor`.
        block: A share, a count, indices or a `Swap`. By default a third, and at most 5,000.
        patience: Checks without a new best before the stop: by default 10, or half the best
            check's number if that is more. For `"crossing"`, checks in a row: by default 1.
        warmup: The rule ignores this many first checks.
        restore_best: End training with the best check's weights and buffers in the model.
        loss_floor: The lowest training loss that can be reached.
        replacements: A Dataset of fresh examples to swap in. By default, training examples.
        probe: For `"crossing"`: a Dataset of held-out examples to compare losses on.
        every_n_steps: Check every so many optimizer steps. By default at the end of each epoch,
            and inside epochs too if that would give fewer than 8 checks and neither `patience`
            nor `warmup` is set.
        seed: Fixes the block or the swap.
        blocks: Train this many shadows on disjoint blocks, and pool their losses.
        groups: For each training example, its patient, document or user. A group is never split.
        gap: For overlapping windows: make the block contiguous, and also take out, unscored, this
            many examples on each side of it.
        stratify: Balance the block over classes. By default, where examples have class labels.
            False turns it off. A sequence gives the labels.
        deduplicate: Keep exact duplicates on one side of the block.
        metric: A torchmetrics metric, or a function of predictions and targets, to judge the
            block by in place of the loss.
        mode: Whether the metric's `"min"` or `"max"` is best, where the metric does not say.
        eval_dataset: The training examples in the same order, without augmentation, to score.
        train_to_end: Never stop early, only restore. By default, with the default patience, the
            stop waits while a schedule is still lowering the learning rate.
        smooth: Also count a check as the best if it is so with stability averaged over the checks
            so far. With False, the best check is the one with the least held-out loss.
        example_key: For an IterableDataset: returns the int or str that identifies an example.
        show_data: False keeps examples' pictures, text and names out of dashboard and report.
    """

    prefixes = (tags.STOPPING,)
    can_stop = True
    _best_weights: dict[str, Any] | None

    def __init__(
        self,
        rule: Literal["minimum", "crossing"] = "minimum",
        *,
        block: float | int | Sequence[Key] | Swap | None = None,
        patience: int | None = None,
        warmup: int = 0,
        restore_best: bool = True,
        loss_floor: float | None = None,
        replacements: Dataset[Any] | None = None,
        probe: Dataset[Any] | None = None,
        every_n_steps: int | None = None,
        seed: int = 0,
        blocks: int = 1,
        groups: Sequence[Hashable] | None = None,
        gap: int | None = None,
        stratify: bool | Sequence[Hashable] | None = None,
        deduplicate: bool = True,
        metric: Score | None = None,
        mode: Literal["min", "max"] | None = None,
        eval_dataset: Dataset[Any] | None = None,
        train_to_end: bool | None = None,
        smooth: bool = True,
        example_key: ExampleKey | None = None,
        show_data: bool = True,
    ) -> None:
        super().__init__(every_n_steps, seed, example_key, show_data)
        require_examples("probe", probe)
        require_examples("replacements", replacements)
        self.replacements = replacements
        self.probe = probe
        of_blocks = {"block": block, "groups": groups, "gap": gap, "stratify": stratify}
        of_blocks |= {"blocks": None if blocks == 1 else blocks, "metric": metric}  # type: ignore[dict-item]
        _require_rule(rule, loss_floor, probe, of_blocks)
        require_examples("eval_dataset", eval_dataset)
        self.rule = rule
        self.patience = patience
        self.warmup = warmup
        self.restore_best = restore_best
        self.loss_floor = loss_floor
        self.metric = metric
        self.eval_dataset = eval_dataset
        self.train_to_end = train_to_end
        self.smooth = smooth
        self._sign = _sign(metric, mode)
        self._plan = BlockPlan(
            block, blocks, groups, gap, stratify, deduplicate, replacements, seed
        )
        self._blocks: list[Block] = []
        self._criterion: BlockCriterion | CrossingCriterion | None = None
        self._set_progress({})

    @property
    def best_epoch(self) -> int | None:
        """The epoch of the best check, counted from 0."""
        return self._outcome.best_epoch

    @property
    def best_step(self) -> int | None:
        """The step of the best check, on the axis of `history`."""
        return self._outcome.best_step

    @property
    def stopped_epoch(self) -> int | None:
        """The epoch in which this stopped training, or None if it did not."""
        return self._outcome.stopped_epoch

    @property
    def best_model_path(self) -> str | None:
        """A checkpoint with the kept weights, once `fit` is over, if the trainer saves any."""
        return self.kept_path

    @property
    def reason(self) -> str:
        """What happened and why, in words, also when the rule never fired."""
        self._outcome.restored = self.kept_step is not None
        self._outcome.ended |= self._outcome.restored
        loss = "smoothed held-out loss" if self.smooth else "held-out loss"
        best = loss if self.metric is None else "held-out metric"
        return " ".join(filter(None, [self._outcome.explain(self.rule, best), self._leak_note()]))

    def restore(self, model: nn.Module) -> None:
        """Load the best check's weights and buffers into `model`."""
        if self._best_weights is None:
            raise RuntimeError(f"No weights were kept: that takes restore_best=True. {self.reason}")
        load_weights(model, self._best_weights)

    def named_keys(self) -> list[Key]:
        """The training examples that `block` names."""
        swap = self._plan.block
        own = isinstance(swap, Swap) and swap.source is None
        return self._plan.named + list(swap.replacements if own else ())  # type: ignore[union-attr]

    def plan(self, data: TrainingData) -> list[Shadow]:
        """Choose the blocks, or draw the one swap."""
        if self.eval_dataset is not None and len(self.eval_dataset) != len(data.examples):
            raise ValueError(
                f"eval_dataset= has {len(self.eval_dataset)} examples and the training set has "
                f"{len(data.examples)}. It must hold the same examples in the same order."
            )
        if self.rule == "crossing":
            swaps = draw_swaps(1, data.candidates, replacements=self.replacements, seed=self.seed)
        else:
            self._blocks = self._plan.draw(data, self._scored(data))
            swaps = [block.swap for block in self._blocks]
        return [Shadow(swap, may_stack=len(swaps) > 1) for swap in swaps]

    def begin(self, run: Run, start: Progress) -> None:
        """Refuse a run whose loss cannot be taken, and honour a stop from before a resume."""
        if run.meter.problem is not None and self.metric is None:
            raise UnsupportedSetupError(
                f"{self.name} needs a loss, and cannot take it: "
                f"{run.meter.problem.rstrip('.')}. {run.loss_advice}"
            )
        super().begin(run, start)
        floor, scored = self.loss_floor or 0.0, self._scored(run.data)
        training = Sample(run.data, scored, run.data.candidates)
        if self.eval_dataset is not None:
            require_losses("eval_dataset", training, run)
        if self.rule == "crossing":
            self._criterion = CrossingCriterion(
                run.meter, choose_probe(run, self.probe, self.swaps, self.seed), training, floor
            )
        else:
            samples = [Sample(run.data, scored, block.scored) for block in self._blocks]
            self._criterion = BlockCriterion(run.meter, self._blocks, samples, floor, self.metric)
        if self.metric is not None:
            self._try_metric(run)
        self._outcome.ended = self._outcome.restored = False
        if self.stopped_epoch is not None and (self._outcome.diverged or self._wants_to_stop()):
            run.request_stop()
        else:
            self._outcome.stopped_epoch = None

    def before_update(self) -> None:
        """Follow the learning rate, and let the shadows rest if the user trains on after a stop."""
        assert self._run is not None
        self._outcome.follow(float(self._run.optimization.optimizers[0].param_groups[0]["lr"]))
        if self.stopped_epoch is not None:
            for shadow in self.group:
                shadow.end()

    def can_check(self, progress: Progress) -> bool:
        """There are no checks after the stop."""
        return self.stopped_epoch is None and super().can_check(progress)

    def is_check(self, progress: Progress) -> bool:
        """At the end of each epoch, and more often in a short run."""
        epochs = progress.planned_epochs
        if epochs and self.every_n_steps is None and self.patience is None and not self.warmup:
            per_epoch = math.ceil(SHORT_RUN_CHECKS / epochs)
            slot = math.floor((progress.epoch + progress.epoch_fraction) * per_epoch + 1e-9)
            if slot > math.floor(self._outcome.last_position * per_epoch + 1e-9):
                return self.can_check(progress)
        return super().is_check(progress)

    def measure(self, progress: Progress, is_check: bool) -> Readings:
        """The rule's readings, once every shadow has met its swap."""
        if not (is_check and all(shadow.is_readable for shadow in self.group)):
            return {}
        assert self._run is not None
        assert self._criterion is not None
        main = self._run.model
        distance = fmean(parameter_distance(main, shadow) for shadow in self.shadows)
        if not math.isfinite(distance):
            return {criteria.DISTANCE: distance}
        try:
            return {criteria.DISTANCE: distance} | self._criterion.measure(main, self.shadows)
        except Exception as error:  # A reading is not worth the user's run.
            self._lose(f"could not be scored at step {progress.step} ({describe(error)}).")
            return {}

    def judge(self, readings: Mapping[str, float], progress: Progress) -> Readings:
        """Hand a check's readings to the rule, and act on its answer."""
        assert self._run is not None
        run, outcome = self._run, self._outcome
        outcome.last_position = progress.epoch + progress.epoch_fraction
        outcome.last_epoch = progress.epoch
        sound = math.isfinite(readings.get(criteria.DISTANCE, math.nan))
        if not (sound or is_finite(run.model)):
            outcome.diverged = True
        elif readings and not sound:
            self._lose(f"went NaN or infinite by step {progress.step}.")
        elif readings and self._update_rule(readings):
            outcome.best_epoch, outcome.best_step = progress.epoch, progress.step
            if self.restore_best:
                with run.finished(run.model) as finished:
                    self._best_weights = copy_weights(finished)
        outcome.lost = next((shadow.failure for shadow in self.group if shadow.failure), None)
        outcome.waited = self._rule.should_stop
        if progress.may_stop and (outcome.diverged or self._wants_to_stop(progress)):
            outcome.stopped_epoch = progress.epoch
            run.request_stop()
        return {}

    def finish(self, in_step: bool) -> None:
        """Say if the block seems to have leaked, and let go of the data."""
        if note := self._leak_note():
            warn(note)
        self._outcome.lost = next((s.failure for s in self.group if s.failure), None)
        self._outcome.ended = True
        self._criterion = None
        super().finish(in_step)

    @property
    def held_step(self) -> int | None:
        """The best check's step, if its weights were kept."""
        return None if self._best_weights is None else self.best_step

    def should_restore(self, model: nn.Module) -> bool:
        """Restore the best weights, unless the shadow was lost and later ones went unjudged."""
        judged = not (self._outcome.lost or self.group.failure) or not is_finite(model)
        return self.restore_best and self.held_step is not None and judged

    def _scored(self, data: TrainingData) -> Any:
        return data.examples if self.eval_dataset is None else self.eval_dataset

    def _try_metric(self, run: Run) -> None:
        assert self._criterion is not None
        try:
            self._criterion.measure(run.model, [run.model] * len(self.group))
        except Exception as error:
            raise ValueError(
                f"metric= cannot be computed ({describe(error)}). It must give one number from "
                f"predictions and targets: those of the step's one torch loss function, or else "
                f"model(inputs) and targets of an (inputs, targets) batch."
            ) from error

    def _update_rule(self, readings: Mapping[str, float]) -> bool:
        if isinstance(self._rule, CrossingRule):
            stability, error = readings[criteria.STABILITY], readings[criteria.OPTIMIZATION_ERROR]
            return self._rule.update(stability, error)
        tag = criteria.HELDOUT_LOSS if self.metric is None else criteria.HELDOUT_METRIC
        stability = readings[criteria.STABILITY] if self.smooth and self.metric is None else 0.0
        return self._rule.update(self._sign * readings.get(tag, math.nan), stability)

    def _wants_to_stop(self, progress: Progress | None = None) -> bool:
        assert self._run is not None
        outcome = self._outcome
        outcome.annealing = (
            self.train_to_end is None
            and self.rule == "minimum"
            and self.patience is None
            and progress is not None
            and progress.planned_epochs is not None
            and (bool(self._run.optimization.schedulers) or outcome.rate_varies)
            and outcome.rate > ANNEALED * outcome.peak_rate
        )
        waits = self.train_to_end or outcome.annealing or outcome.lost is not None
        return self._rule.should_stop and not waits

    def _lose(self, cause: str) -> None:
        # Losses pooled over fewer blocks could not be compared with the earlier ones.
        culprit = next((s for s in self.group if not is_finite(s.model)), next(iter(self.group)))
        culprit.fail(cause)
        for shadow in self.group:
            shadow.end()

    def _leak_note(self) -> str | None:
        guarded = self._plan.groups is not None or self._plan.gap is not None
        return None if guarded else leak_note(self.history, self.loss_floor or 0.0)

    def _progress(self) -> dict[str, Any]:
        return {
            "rule": self._rule.state_dict(),
            "outcome": asdict(self._outcome),
            "best_weights": self._best_weights,
        }

    def _set_progress(self, progress: Mapping[str, Any]) -> None:
        rule = CrossingRule if self.rule == "crossing" else MinimumRule
        self._rule: CrossingRule | MinimumRule = rule(self.patience, self.warmup)
        self._rule.load_state_dict(progress.get("rule", {}))
        self._outcome = Outcome(**progress.get("outcome", {}))
        self._best_weights = progress.get("best_weights")

    def _restart_note(self) -> str:
        return (
            "the shadows start from the model's present weights, and the rule starts again. "
            "Those weights have already seen the swapped examples, so the rule will tend to stop "
            "late. For a sound stop, train from the start."
        )

    def contribute(self, report: Report) -> None:
        report.reason, report.best_step = self.reason, self.best_step


def _require_rule(
    rule: str, loss_floor: float | None, probe: Any, of_blocks: Mapping[str, object]
) -> None:
    if rule not in ("minimum", "crossing"):
        raise ValueError(f'Unknown rule {rule!r}. Use rule="minimum" or rule="crossing".')
    if loss_floor is not None and not math.isfinite(loss_floor):
        raise ValueError(f"loss_floor must be a finite number; got {loss_floor}.")
    if rule == "minimum" and probe is not None:
        raise ValueError(
            'rule="minimum" scores its block and would ignore probe=. Leave it out, or use '
            'rule="crossing".'
        )
    if rule == "crossing" and loss_floor is None:
        raise ValueError(
            'rule="crossing" needs loss_floor=, the lowest training loss that can be reached. '
            "Pass 0 for a network that can fit its data, or the loss of a converged run; or use "
            'rule="minimum", which needs none.'
        )
    given = [name for name, value in of_blocks.items() if value is not None]
    if rule == "crossing" and given:
        raise ValueError(
            f'rule="crossing" swaps one example and would ignore {given[0]}=. Leave it out, or '
            f'use rule="minimum".'
        )


def _sign(metric: Score | None, mode: str | None) -> int:
    """The factor that makes lower better."""
    if mode not in (None, "min", "max") or (metric is None and mode == "max"):
        raise ValueError(f'mode must be "min", or "max" with a metric=; got {mode!r}.')
    if metric is not None and not callable(metric):
        raise TypeError(f"metric must be a torchmetrics Metric or a function; got {metric!r}.")
    if mode is None and metric is not None:
        higher_is_better = getattr(metric, "higher_is_better", None)
        if higher_is_better is None:
            raise ValueError('This metric= does not say what is better. Pass mode="min" or "max".')
        return -1 if higher_is_better else 1
    return -1 if mode == "max" else 1
