"""Early stopping that validates on a shadow, so that the model keeps all of its data."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, Literal

from torch import nn
from torch.utils.data import Dataset

from torchstab import tags
from torchstab.answers.calibration import FILE_NAME, Calibration
from torchstab.answers.metrics import jackknife
from torchstab.answers.skill import Skill
from torchstab.dashboard.report import Ending, Report, StopFindings
from torchstab.data.blocks import BlockPlan
from torchstab.data.description import Column, DataDescription, Predict, require_examples
from torchstab.data.folds import folds_digest
from torchstab.data.splitter import Split
from torchstab.data.streams import ExampleKey
from torchstab.data.training import TrainingData
from torchstab.errors import describe, require_number, warn
from torchstab.isolation.weights import is_finite
from torchstab.measures.distances import parameter_distance
from torchstab.measures.metrics import KEPT_PREDICTIONS, Score
from torchstab.shadows.group import ShadowGroup
from torchstab.shadows.shadow import Shadow
from torchstab.studies.audit import Audit
from torchstab.studies.heldout import HeldOut
from torchstab.studies.probes import choose_probe, touched_keys
from torchstab.studies.run import Progress, Run
from torchstab.studies.stopping import formats
from torchstab.studies.stopping.best_state import BestState, BlockPredictions
from torchstab.studies.stopping.judging import Check, Judge
from torchstab.studies.stopping.reason import explain, leak_note
from torchstab.studies.stopping.rules import CrossingRule, WithinNoiseRule, require_rule
from torchstab.studies.stopping.scoring import PLAIN_LOSS, BlockScorer, Criterion, CrossingScorer
from torchstab.studies.storing import from_state, to_state
from torchstab.studies.study import Readings, Study
from torchstab.studies.trials import require_metric, require_scorable
from torchstab.swaps import DataChange, Key, Swap, draw_swaps

SHORT_RUN_CHECKS = 8
"""A run of fewer epochs than this is also checked inside its epochs."""
SHOWN_EXAMPLES = 256
"""How many of the block's examples the user's model is scored on, at one check an epoch."""


class Stopping(Study):
    """Stops training once it no longer helps on unseen data, and restores the best weights.

    A shadow trains without a block of the examples and is scored on them, so the model itself
    trains on everything. The kept check is the latest whose score is within noise of the best.

    Args:
        rule: `"minimum"` judges by the shadow's score on its block. `"crossing"` stops when a
            one-point shadow's largest change of loss reaches the optimization error, and needs
            `loss_floor`.
        block: A share, a count, indices or a `Swap`. By default a third, and at most 5,000; or
            beside an audit, its folds.
        patience: Checks without a new best score before the stop: by default 10, or the best
            check's number if that is more. For `"crossing"`, checks in a row: by default 1.
        warmup: The rule ignores this many first checks.
        restore_best: End training with the model as it was at the kept check.
        loss_floor: The lowest training loss that can be reached.
        replacements: A Dataset of fresh examples to swap in. By default a block is just left out.
        probe: For `"crossing"`: a Dataset of held-out examples to compare losses on.
        every_n_steps: Check every so many optimizer steps. By default at the end of each epoch,
            and inside epochs too if that would give fewer than 8 checks and neither `patience`
            nor `warmup` is set.
        seed: Fixes the block or the swap.
        blocks: Train this many shadows on disjoint blocks, and pool their scores.
        groups: For each training example, its patient, document or user. A group is never split.
        gap: For examples in time order: hold out stretches, and also take out, unscored, this many
            examples on each side. By default, what overlapping windows are found to need.
        stratify: Balance the block over classes. By default, where examples have class labels.
            False turns it off. A sequence gives the labels.
        deduplicate: False turns off the search for copies, near copies and overlapping windows.
        metric: What to judge the block by: a torchmetrics metric, a function of predictions and
            targets, or `"loss"`. By default the loss, after its best temperature for a classifier.
        mode: Whether the metric's `"min"` or `"max"` is best, where the metric does not say.
        eval_dataset: The training examples in the same order, without augmentation, to score.
        train_to_end: Never stop early, only restore. By default, with the default patience, the
            stop waits while the learning rate will still fall or the objective is changing.
        smooth: Allow for the block's noise. With False, the kept check has exactly the best score.
        example_key: For an IterableDataset: returns the int or str that identifies an example.
        predict: Takes a model and a batch, and returns the model's outputs. Only needed where the
            summary shows that something else was taken for them.
        stack: Let the shadows share computation: the model's frozen part, and under Lightning
            one optimizer call. They then equal separate runs up to rounding, and up to the draws
            of frozen dropout. False makes them exact.
        show_data: False keeps examples' pictures, text and names out of dashboard and report.
    """

    prefixes = (tags.STOPPING,)
    can_stop = True
    restart_note = (
        "the shadows start from the model's present weights, and the rule starts again. "
        "Those weights have already seen the held-out examples, so the rule will tend to stop "
        "late. For a sound stop, train from the start."
    )
    _judged: str
    """What the score is, as a noun."""
    _blocks_digest: str | None
    _observations: list[str]
    _caveats: list[str]

    def __init__(
        self,
        rule: Literal["minimum", "crossing"] = "minimum",
        *,
        block: int | float | Sequence[Key] | Swap | None = None,
        patience: int | None = None,
        warmup: int = 0,
        restore_best: bool = True,
        loss_floor: float | None = None,
        replacements: Dataset[Any] | None = None,
        probe: Dataset[Any] | None = None,
        every_n_steps: int | None = None,
        seed: int = 0,
        blocks: int = 1,
        groups: Column | None = None,
        gap: int | None = None,
        stratify: bool | Column | None = None,
        deduplicate: bool | None = None,
        metric: Literal["loss"] | Score | None = None,
        mode: Literal["min", "max"] | None = None,
        eval_dataset: Dataset[Any] | None = None,
        train_to_end: bool | None = None,
        smooth: bool = True,
        example_key: ExampleKey | None = None,
        predict: Predict | None = None,
        stack: bool = True,
        show_data: bool = True,
    ) -> None:
        description = DataDescription(
            groups, gap, stratify, deduplicate, eval_dataset, example_key, predict
        )
        super().__init__(every_n_steps, seed, description, show_data)
        require_examples("probe", probe)
        require_examples("replacements", replacements)
        of_blocks = {"block": block, "blocks": None if blocks == 1 else blocks, "metric": metric}
        require_rule(rule, loss_floor, probe, of_blocks)
        self.rule = "crossing" if rule == "crossing" else "minimum"
        self.patience, self.warmup = patience, warmup
        self.restore_best = bool(restore_best)
        self.loss_floor = None if loss_floor is None else require_number("loss_floor", loss_floor)
        self.replacements, self.probe = replacements, probe
        self.metric = metric
        self.train_to_end = None if train_to_end is None else bool(train_to_end)
        self.smooth, self.stack = bool(smooth), bool(stack)
        self._criterion = Criterion(metric, mode)
        self._plan = BlockPlan(block, blocks, replacements, self.seed)
        self._split: Split | None = None
        self._audit: Audit | None = None
        self._scorer: BlockScorer | CrossingScorer | None = None
        self._set_progress({})

    @property
    def best_epoch(self) -> int | None:
        """The epoch of the kept check, counted from 0."""
        return None if self._judge.kept is None else self._judge.kept.epoch

    @property
    def best_step(self) -> int | None:
        """The step of the kept check, on the axis of `history`."""
        return None if self._judge.kept is None else self._judge.kept.step

    @property
    def best_score(self) -> float | None:
        """The judged value at the kept check, to tune by. A metric keeps its own sign."""
        kept = self._judge.kept
        return None if kept is None else kept.readings.get(tags.SCORE, kept.score)

    @property
    def temperature(self) -> float:
        """What the kept classifier's logits were divided by to be judged. 1.0 for other models."""
        return 1.0 if self._judge.kept is None else self._judge.kept.temperature

    @property
    def best_model_path(self) -> str | None:
        """A checkpoint with the kept weights, once `fit` is over, if the trainer saves any."""
        return self.kept_path

    @property
    def stopped_epoch(self) -> int | None:
        """The epoch in which this stopped training, or None if it did not."""
        return None if self._judge.stopped is None else self._judge.stopped.epoch

    @property
    def reason(self) -> str:
        """What happened and why, in words, also when the rule never fired."""
        found = explain(self._judge, self._judged, self.ending, self.kept_step is not None)
        return " ".join(filter(None, [found, self._leak_note()]))

    def calibration(self, bias: bool = True) -> Calibration:
        """Calibrated probabilities, sets, thresholds and intervals for the model's outputs.

        It describes the weights that you end with. Beside an audit, it is the audit's.

        Args:
            bias: With False, a classifier gets a temperature alone, for a last layer with no bias.
        """
        if audits := self._audits():
            return audits[0].calibration(bias)
        if self._predictions is None or (found := self._predictions.calibration(bias)) is None:
            raise ValueError(
                f'{self.name} has no calibration. That takes rule="minimum", and finite '
                f"predictions from a check of the model's present weights. {KEPT_PREDICTIONS}"
            )
        self._warn_of_calibration()
        return found

    def restore(self, model: nn.Module) -> None:
        """Give `model` the weights, buffers and plain attributes of the kept check."""
        if self._best.model is None:
            raise RuntimeError(f"No weights were kept: that takes restore_best=True. {self.reason}")
        # A last hook that has pruned the restored model keeps its work.
        if not (self.is_running and self.kept_step is not None and self._best.would_undo(model)):
            self._best.model.load_into(model)

    def named_keys(self) -> list[Key]:
        """The training examples that `block` names."""
        block = self._plan.block
        return touched_keys([block]) if isinstance(block, Swap) else self._plan.named

    def plan(self, data: TrainingData) -> list[Shadow]:
        """Choose the blocks, or an audit's folds in their place, or draw the one swap."""
        plan, stored = self._plan, self._stored_swaps(self.replacements)
        self._audit = self._split = None
        swaps: Sequence[DataChange] = []
        if self.rule == "crossing":
            swaps = draw_swaps(1, data.candidates, replacements=self.replacements, seed=self.seed)
        elif plan.is_default and self._audits() and not plan.can_resume(data, stored):
            self._audit = self._audits()[0]
        else:
            self._split = plan.draw(data, stored)
            swaps = [block.swap for block in self._split.blocks]
        return [Shadow(swap, may_stack=self.stack) for swap in swaps]

    def begin(self, run: Run, start: Progress) -> None:
        """Refuse a run that cannot be scored, and honour a stop from before a resume."""
        metric = self._criterion.metric
        require_scorable(self.name, run, needs_loss=metric is None)
        if metric is not None:
            require_metric(run, partial(jackknife, metric), "one number")
        super().begin(run, start)
        if self.rule == "crossing":
            self._judged = "stability plus optimization error"
            probe = choose_probe(run, self.probe, self.swaps, self.seed)
            self._scorer = CrossingScorer(run, probe, self.loss_floor or 0.0)
        else:
            self._scorer = self._block_scorer(run, start)
        for state in self._best.states:
            state.share_with(run.model)
        if self._judge.resume(self.train_to_end):
            run.request_stop()

    def before_update(self) -> None:
        """Follow the learning rate, and let the shadows rest if the user trains on after a stop."""
        assert self._run is not None
        self._judge.schedule.follow(self._run.optimization.optimizers)
        if self.stopped_epoch is not None:
            self.group.end()
            self._best.predictions.pop("latest", None)

    def can_check(self, progress: Progress) -> bool:
        """There are no checks after the stop."""
        return self.stopped_epoch is None and super().can_check(progress)

    def is_check(self, progress: Progress) -> bool:
        """At the end of each epoch, and more often in a short run."""
        per_epoch, last = self._checks_per_epoch(progress), self._judge.last or Check()
        now = progress.epoch + progress.epoch_fraction
        if per_epoch > 1 and int(now * per_epoch + 1e-9) > int(last.position * per_epoch + 1e-9):
            return self.can_check(progress)
        return super().is_check(progress)

    def measure(self, progress: Progress, is_check: bool) -> Readings:
        """At a check: take the rule's readings, hand them to it, and act on its answer."""
        if not is_check:
            return {}
        run, judge, best = self._run, self._judge, self._best
        assert run is not None
        best.predictions.pop("latest", None)
        failure, own = self._failure, self._own_check(progress, run.model)
        checks = run.original.processes.gather(own)  # All processes must decide alike.
        check = next((each for each in checks if each.failure), checks[0])
        if check.failure is not None and failure is None:
            check.failure = self._lose_shadows(check.failure)
        judge.take(check, progress)
        if judge.kept is check:
            best.hold(run, with_weights=self.restore_best)
            if judge.lowest is check and judge.has_learnt and isinstance(self._scorer, BlockScorer):
                self._scorer.note_lowest(self._judged_group.models)
        if judge.decide(progress, run, self.train_to_end):
            run.request_stop()
        score = self.best_score
        return check.readings | ({} if score is None else {tags.BEST_SCORE: score})

    @property
    def held_step(self) -> int | None:
        """The kept check's step, if its weights are held."""
        return None if self._best.model is None else self.best_step

    def should_restore(self, model: nn.Module) -> bool:
        """Yes, unless `model` is finite and was since pruned or trained on without checks."""
        judge = self._judge
        if not self.restore_best or self.held_step is None or not (judge.kept and judge.last):
            return False
        if not is_finite(model):
            return True
        if is_altered := self._best.would_undo(model):
            judge.altered_epoch = judge.last.epoch
        if is_altered or (self._failure is not None and not judge.is_stopped_by_rule):
            judge.kept.temperature = 1.0  # It was found for weights that the user will not get.
            return False
        return judge.has_learnt

    def finish(self, in_step: bool) -> None:
        """Say if the block seems to have leaked, and let go of the data."""
        assert self._run is not None
        if note := self._leak_note():
            warn(note)
        if not self._judge.is_stopped_by_rule:
            self._judge.failure = self._failure
        for state in self._best.states:
            state.part_from(self._run.model)
        self._scorer = self._split = None
        super().finish(in_step)

    def contribute(self, report: Report) -> None:
        """Add where training stopped, and why."""
        kept, stopped = self._judge.kept, self._judge.stopped
        report.observations += [] if self._audits() else self._observations
        report.notes += self._caveats
        report.stop = StopFindings(
            self.reason,
            self.rule,
            kept_epoch=self.best_epoch,
            kept_step=self.best_step,
            stopped_epoch=self.stopped_epoch,
            stopped_step=None if stopped is None else stopped.step,
            judged=self._judged,
            higher_is_better=self._criterion.sign < 0,
            best_score=self.best_score,
            margin=None if kept is None else kept.margin,
            temperature=self.temperature,
            best_model_path=self.kept_path,
        )
        if (own := self._predictions) and (calibration := own.calibration()):
            report.files.setdefault(FILE_NAME, calibration.to_json())
            report.stop.skill = None if own.predictions is None else Skill.of(own.predictions)

    @property
    def _predictions(self) -> BlockPredictions | None:
        if self.kept_step is None and self.ending in (Ending.FAILED, Ending.INTERRUPTED):
            return None  # The weights have moved on since the latest check.
        return self._best.predictions.get("latest" if self.kept_step is None else "kept")

    @property
    def _judged_group(self) -> ShadowGroup:
        return (self._audit or self).group

    @property
    def _failure(self) -> str | None:
        return self._judge.failure or self._judged_group.failure

    def _audits(self) -> list[Audit]:
        return [study for study in self.companions if isinstance(study, Audit)]

    def _checks_per_epoch(self, progress: Progress) -> int:
        if self.every_n_steps or self.patience or self.warmup or not progress.planned_epochs:
            return 1
        return math.ceil(SHORT_RUN_CHECKS / progress.planned_epochs)

    def _block_scorer(self, run: Run, start: Progress) -> BlockScorer:
        if (split := self._split) is None:
            assert self._audit is not None
            heldout = self._audit.heldout(run)
        else:
            heldout = HeldOut(run.meter, run.data, split.blocks)
        blocks = folds_digest(heldout.blocks)
        if self._blocks_digest not in (None, blocks):  # An audit was given other folds.
            self._set_progress({})
        self._blocks_digest, criterion = blocks, self._criterion
        if split is not None:
            self._observations, self._caveats = split.observations, split.caveats
        # A resumed run goes on with the score that its earlier checks have.
        if self._judged == PLAIN_LOSS and criterion.metric is None:
            criterion = Criterion("loss")
        self._judged = criterion.name(run.meter.task)
        shown = max(SHOWN_EXAMPLES // self._checks_per_epoch(start) ** 2, 32)
        floor = self.loss_floor or 0.0
        return BlockScorer(
            run, heldout, criterion, self._best, floor, shown, self.smooth, not self._audits()
        )

    def _own_check(self, progress: Progress, model: nn.Module) -> Check:
        """This process's readings, once every shadow has met its swap, or why there are none."""
        assert self._scorer is not None
        position = progress.epoch + progress.epoch_fraction
        check = Check(progress.epoch, progress.step, progress.batches, position)
        check.has_learnt = self._judge.has_learnt
        if self._failure is not None or not self._judged_group.is_readable:
            return replace(check, diverged=not is_finite(model), failure=self._failure)
        shadows = self._judged_group.models
        distance = fmean(parameter_distance(model, shadow) for shadow in shadows)
        scored = replace(check, readings={tags.STOPPING_DISTANCE: distance})
        if not math.isfinite(distance):
            if not is_finite(model):
                return replace(scored, diverged=True)
            return replace(scored, failure=f"went NaN or infinite by step {check.step}.")
        try:
            scored.is_altered = self._best.would_undo(model, shadows[0])
            self._scorer.score(scored, shadows)
        except Exception as error:  # A reading is not worth the user's run.
            cause = f"could not be scored at step {check.step} ({describe(error)})."
            return replace(check, failure=cause)
        return scored

    def _lose_shadows(self, cause: str) -> str:
        """End the shadows, since scores of fewer blocks could not be compared. Return why."""
        group = self._judged_group
        culprit = next((each for each in group if not is_finite(each.model)), next(iter(group)))
        if self._audit is None:
            culprit.fail(cause)
            group.end()
        else:
            warn(f"Early stopping ends here: {culprit} {cause}")
        return f"{culprit} {cause}"

    def _leak_note(self) -> str | None:
        given = [study.description for study in self.companions]
        is_guarded = any(each.groups is not None or each.gap is not None for each in given)
        return None if is_guarded else leak_note(self.history, self.loss_floor or 0.0)

    def _progress(self) -> dict[str, Any]:
        return {
            "judge": to_state(self._judge),
            "best": self._best.state_dict(None if self._run is None else self._run.model),
            "judged": self._judged,
            "blocks": self._blocks_digest,
            "observations": self._observations,
            "caveats": self._caveats,
        }

    def _set_progress(self, progress: Mapping[str, Any]) -> None:
        kind = CrossingRule if self.rule == "crossing" else WithinNoiseRule
        rule, judge = kind(self.patience, self.warmup), progress.get("judge", {})
        rule.load_state_dict(judge.get("rule", {}))
        self._judge = from_state(Judge, judge, rule=rule)
        self._best = from_state(BestState, progress.get("best", {}))
        self._judged = progress.get("judged", "score")
        self._blocks_digest = progress.get("blocks")
        self._observations = progress.get("observations", [])
        self._caveats = progress.get("caveats", [])

    def _migrated(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        return formats.migrated(state)
