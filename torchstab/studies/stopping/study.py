"""Early stopping that validates on a shadow, so that the model keeps all of its data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, Literal

from torch import nn
from torch.utils.data import Dataset

from torchstab import tags
from torchstab.answers.calibration import FILE_NAME, Calibration
from torchstab.answers.skill import Skill
from torchstab.dashboard.report import Ending, Report
from torchstab.data.blocks import BlockPlan
from torchstab.data.description import Column, DataDescription, Predict, require_examples
from torchstab.data.folds import folds_digest
from torchstab.data.samples import Sample
from torchstab.data.training import ExampleKey, TrainingData
from torchstab.errors import require_number, warn
from torchstab.isolation.weights import is_finite
from torchstab.measures.metrics import KEPT_PREDICTIONS, Score
from torchstab.shadows.group import ShadowGroup
from torchstab.shadows.shadow import Shadow
from torchstab.studies.audit import Audit
from torchstab.studies.probes import choose_probe
from torchstab.studies.run import Progress, Run
from torchstab.studies.stopping import format_1
from torchstab.studies.stopping.arguments import require_rule, require_scorable
from torchstab.studies.stopping.blocks import BlockChoice
from torchstab.studies.stopping.calibrating import BlockPredictions
from torchstab.studies.stopping.checking import Checker, checks_per_epoch
from torchstab.studies.stopping.judging import Check, Judge
from torchstab.studies.stopping.keeping import Held
from torchstab.studies.stopping.outcome import Outcome, leak_note
from torchstab.studies.stopping.rules import CrossingRule, MinimumRule, WithinNoiseRule
from torchstab.studies.stopping.schedule import Rates
from torchstab.studies.stopping.scoring import BlockScorer, CrossingScorer, Scorer
from torchstab.studies.stopping.yardstick import Yardstick
from torchstab.studies.study import Readings, Study
from torchstab.swaps import Key, Swap, draw_swaps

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
        replacements: A Dataset of fresh examples to swap in. By default, training examples.
        probe: For `"crossing"`: a Dataset of held-out examples to compare losses on.
        every_n_steps: Check every so many optimizer steps. By default at the end of each epoch,
            and inside epochs too if that would give fewer than 8 checks and neither `patience`
            nor `warmup` is set.
        seed: Fixes the block or the swap.
        blocks: Train this many shadows on disjoint blocks, and pool their scores.
        groups: For each training example, its patient, document or user. A group is never split.
        gap: For overlapping windows: make the block contiguous, and also take out, unscored, this
            many examples on each side of it.
        stratify: Balance the block over classes. By default, where examples have class labels.
            False turns it off. A sequence gives the labels.
        deduplicate: Keep exact duplicates on one side of the block.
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
        stack: Train several `blocks` as one stack where that is safe and faster. They then equal
            separate runs up to rounding, and with False bit for bit.
        show_data: False keeps examples' pictures, text and names out of dashboard and report.
    """

    prefixes = (tags.STOPPING,)
    can_stop = True
    _blocks_digest: str | None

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
        of_blocks = {"block": block, "groups": groups, "gap": gap, "stratify": stratify}
        of_scores = {"blocks": None if blocks == 1 else blocks, "metric": metric}
        require_rule(rule, loss_floor, probe, {**of_blocks, **of_scores})
        self.rule = "crossing" if rule == "crossing" else "minimum"
        self.patience, self.warmup = patience, warmup
        self.restore_best = bool(restore_best)
        self.loss_floor = None if loss_floor is None else require_number("loss_floor", loss_floor)
        self.replacements, self.probe = replacements, probe
        self.metric = metric
        self.train_to_end = None if train_to_end is None else bool(train_to_end)
        self.smooth, self.stack = bool(smooth), bool(stack)
        self._yardstick = Yardstick.of(metric, mode)
        self._choice = BlockChoice(BlockPlan(block, blocks, replacements, self.seed))
        self._checker: Checker | None = None
        self._check = Check()
        self._set_progress({})

    @property
    def best_epoch(self) -> int | None:
        """The epoch of the kept check, counted from 0."""
        return self._outcome.best_epoch

    @property
    def best_step(self) -> int | None:
        """The step of the kept check, on the axis of `history`."""
        return self._outcome.best_step

    @property
    def best_score(self) -> float | None:
        """The judged value at the kept check, to tune by. A metric keeps its own sign."""
        return self._outcome.best_score

    @property
    def temperature(self) -> float:
        """What the kept classifier's logits were divided by to be judged. 1.0 for other models."""
        return self._outcome.temperature

    @property
    def best_model_path(self) -> str | None:
        """A checkpoint with the kept weights, once `fit` is over, if the trainer saves any."""
        return self.kept_path

    @property
    def stopped_epoch(self) -> int | None:
        """The epoch in which this stopped training, or None if it did not."""
        return self._outcome.stopped_epoch

    @property
    def reason(self) -> str:
        """What happened and why, in words, also when the rule never fired."""
        is_restored = self.kept_step is not None
        has_ended = is_restored or self.ending is not Ending.RUNNING
        found = self._outcome.explain(self.rule == "crossing", has_ended, is_restored)
        return " ".join(filter(None, [found, self._leak_note()]))

    def calibration(self, bias: bool = True) -> Calibration:
        """Calibrated probabilities, sets, thresholds and intervals for the model's outputs.

        It describes the weights that you end with. Beside an audit, it is the audit's.

        Args:
            bias: With False, a classifier gets a temperature alone, for a last layer with no bias.
        """
        if audits := [study for study in self.companions if isinstance(study, Audit)]:
            return audits[0].calibration(bias)
        if (found := self._predictions and self._predictions.calibration(bias)) is None:
            raise ValueError(
                f'{self.name} has no calibration. That takes rule="minimum", and finite '
                f"predictions from a check of the model's present weights. {KEPT_PREDICTIONS}"
            )
        return found

    def restore(self, model: nn.Module) -> None:
        """Give `model` the weights, buffers and plain attributes of the kept check."""
        if self._held.kept is None:
            raise RuntimeError(f"No weights were kept: that takes restore_best=True. {self.reason}")
        # A last hook that has pruned the restored model keeps its work.
        if not (self.is_running and self.kept_step is not None and self._held.would_undo(model)):
            self._held.kept.load_into(model)

    def named_keys(self) -> list[Key]:
        """The training examples that `block` names."""
        return self._choice.named_keys()

    def plan(self, data: TrainingData) -> list[Shadow]:
        """Choose the blocks, or draw the one swap."""
        if self.rule == "crossing":
            swaps = draw_swaps(1, data.candidates, replacements=self.replacements, seed=self.seed)
        else:
            earlier = self._stored_swaps(self.replacements)
            swaps = self._choice.choose(data, self.companions, earlier)
        return [Shadow(swap, may_stack=self.stack) for swap in swaps]

    def begin(self, run: Run, start: Progress) -> None:
        """Refuse a run that cannot be scored, and honour a stop from before a resume."""
        metric = self.metric if callable(self.metric) else None
        require_scorable(self.name, run, run.data.scored, metric)
        super().begin(run, start)
        scorer, group = self._new_scorer(run, start), self._judged_group
        self._checker = Checker(run, scorer, group, owns_group=group is self.group)
        for snapshot in self._held.snapshots():
            snapshot.share_with(run.model)
        if self._judge.resume():
            run.request_stop()

    def before_update(self) -> None:
        """Follow the learning rate, and let the shadows rest if the user trains on after a stop."""
        assert self._run is not None
        self._rates.follow(self._run.optimization.optimizers)
        if self.stopped_epoch is not None:
            self.group.end()
            self._held.predictions.pop("latest", None)

    def can_check(self, progress: Progress) -> bool:
        """There are no checks after the stop."""
        return self.stopped_epoch is None and super().can_check(progress)

    def is_check(self, progress: Progress) -> bool:
        """At the end of each epoch, and more often in a short run."""
        per_epoch = self._checks_per_epoch(progress)
        now, last = progress.epoch + progress.epoch_fraction, self._outcome.last_position
        if per_epoch > 1 and int(now * per_epoch + 1e-9) > int(last * per_epoch + 1e-9):
            return self.can_check(progress)
        return super().is_check(progress)

    def measure(self, progress: Progress, is_check: bool) -> Readings:
        """The rule's readings, once every shadow has met its swap."""
        if not is_check:
            return {}
        assert self._checker is not None
        self._check = self._checker.take(progress, self._held, self._outcome)
        return dict(self._check.readings)

    def judge(self, readings: Mapping[str, float], progress: Progress) -> Readings:
        """Hand the check to the rule, and act on its answer."""
        run, checker = self._run, self._checker
        assert run is not None
        assert checker is not None
        if self._judge.take(self._check, progress):
            checker.keep(self._held, self.restore_best)
            if self._judge.has_new_lowest:
                checker.compare_with(self._held)

        def is_annealing() -> bool:
            with run.original.surroundings.scratch():  # Looking ahead calls the user's functions.
                found = self._rates.are_annealing(run.optimization, progress)
            return run.original.processes.gather(found)[0]

        if self._judge.decide(progress, is_annealing):
            run.request_stop()
        self._rates.count_check()
        return {} if self.best_score is None else {tags.BEST_SCORE: self.best_score}

    @property
    def held_step(self) -> int | None:
        """The kept check's step, if its weights are held."""
        return None if self._held.kept is None else self.best_step

    def should_restore(self, model: nn.Module) -> bool:
        """Unless a sound model has gone unjudged since, or has been changed on purpose."""
        if not self.restore_best or self.held_step is None:
            return False
        if not is_finite(model):
            return True
        outcome = self._outcome
        if is_altered := self._held.would_undo(model):
            outcome.altered_epoch = outcome.last_epoch
        if is_altered or (self._failure is not None and not outcome.is_stopped_by_rule):
            outcome.temperature = 1.0  # It was found for weights that the user will not get.
            return False
        return outcome.has_learnt

    def finish(self, in_step: bool) -> None:
        """Say if the block seems to have leaked, and let go of the data."""
        assert self._run is not None
        if note := self._leak_note():
            warn(note)
        if not self._outcome.is_stopped_by_rule:
            self._outcome.failure = self._failure
        for snapshot in self._held.snapshots():
            snapshot.part_from(self._run.model)
        self._checker = None
        super().finish(in_step)

    def contribute(self, report: Report) -> None:
        """Add where training stopped, and why."""
        is_rising = self._yardstick.sign < 0
        report.stop = self._outcome.findings(self.reason, self.rule, is_rising, self.kept_path)
        if (own := self._predictions) and (calibration := own.calibration()):
            report.files.setdefault(FILE_NAME, calibration.to_json())
            report.stop.skill = own.predictions and Skill.of(own.predictions)

    @property
    def _predictions(self) -> BlockPredictions | None:
        if self.kept_step is None and self.ending in (Ending.FAILED, Ending.INTERRUPTED):
            return None  # The weights have moved on since the latest check.
        return self._held.predictions.get("latest" if self.kept_step is None else "kept")

    @property
    def _outcome(self) -> Outcome:
        return self._judge.outcome

    @property
    def _judged_group(self) -> ShadowGroup:
        return (self._choice.audit or self).group

    @property
    def _failure(self) -> str | None:
        return self._outcome.failure or self._judged_group.failure

    def _checks_per_epoch(self, progress: Progress) -> int:
        is_default = self.every_n_steps is None and self.patience is None and not self.warmup
        return checks_per_epoch(progress) if is_default else 1

    def _new_scorer(self, run: Run, start: Progress) -> Scorer:
        floor = self.loss_floor or 0.0
        if self.rule == "crossing":
            self._outcome.judged = "stability plus optimization error"
            training = Sample(run.data, run.data.scored, run.data.candidates)
            probe = choose_probe(run, self.probe, self.swaps, self.seed)
            return CrossingScorer(run, probe, training, floor)
        heldout, yardstick = self._choice.heldout(run), self._yardstick
        blocks = folds_digest(heldout.blocks)
        if self._blocks_digest not in (None, blocks):  # An audit was given other folds.
            self._set_progress({})
        self._blocks_digest = blocks
        shown: int | None = max(SHOWN_EXAMPLES // self._checks_per_epoch(start) ** 2, 32)
        if self._began_in_format_1 and not yardstick.is_metric:
            yardstick, shown = Yardstick("loss"), None
        judged = yardstick.name(run.meter.task)
        averages = self._began_in_format_1 and self.smooth and not yardstick.is_metric
        self._outcome.judged = f"smoothed {judged}" if averages else judged
        return BlockScorer(run, heldout, yardstick, floor, shown, self.smooth)

    def _leak_note(self) -> str | None:
        given = [study.description for study in self.companions]
        is_guarded = any(each.groups is not None or each.gap is not None for each in given)
        return None if is_guarded else leak_note(self.history, self.loss_floor or 0.0)

    def _progress(self) -> dict[str, Any]:
        return {
            **self._judge.state_dict(),
            **self._held.state_dict(None if self._run is None else self._run.model),
            "rates": asdict(self._rates),
            "blocks": self._blocks_digest,
            "began_in_format_1": self._began_in_format_1,
        }

    def _set_progress(self, progress: Mapping[str, Any]) -> None:
        self._began_in_format_1: bool = progress.get("began_in_format_1", False)
        minimum = MinimumRule if self._began_in_format_1 else WithinNoiseRule
        rule = (CrossingRule if self.rule == "crossing" else minimum)(self.patience, self.warmup)
        self._judge = Judge(rule, self.train_to_end)
        self._judge.load_state_dict(progress)
        self._held = Held.from_state_dict(progress)
        self._rates = Rates(**progress.get("rates", {}))
        self._blocks_digest = progress.get("blocks")

    def _progress_from_format_1(self, progress: Mapping[str, Any]) -> Mapping[str, Any]:
        return format_1.migrated(progress)

    def _restart_note(self) -> str:
        return (
            "the shadows start from the model's present weights, and the rule starts again. "
            "Those weights have already seen the swapped examples, so the rule will tend to stop "
            "late. For a sound stop, train from the start."
        )
