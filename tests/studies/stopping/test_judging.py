"""Which check is kept and when training stops, with no model."""

import io
import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from torchstab import tags
from torchstab.dashboard.report import Ending
from torchstab.studies.run import Progress, Stage
from torchstab.studies.stopping.judging import IDLE_CHECKS, Check, Judge
from torchstab.studies.stopping.reason import explain
from torchstab.studies.stopping.rules import WithinNoiseRule
from torchstab.studies.storing import from_state, to_state


def check(score, margin=0.0, training=1.0, **flags):
    readings = {tags.SCORE: score, tags.HELDOUT_LOSS: score, tags.OPTIMIZATION_ERROR: training}
    return Check(readings=readings, score=score, margin=margin, scored=50, **flags)


def follow(checks, judge=None, anneals=False, first=0, train_to_end=None, **progress):
    judge = judge or Judge(WithinNoiseRule())
    judge.schedule.is_unfinished = lambda progress, run: anneals
    for epoch, each in enumerate(checks, first):
        now = Progress(epoch, epoch, epoch, epoch, Stage.EPOCH, epoch_fraction=1.0, **progress)
        judge.take(replace(each, epoch=epoch, step=epoch, position=epoch + 1.0), now)
        if judge.decide(now, None, train_to_end):
            break
    kept, stopped = judge.kept or Check(epoch=None), judge.stopped or Check(epoch=None)
    return SimpleNamespace(
        best_epoch=kept.epoch,
        best_score=kept.score,
        stopped_epoch=stopped.epoch,
        reason=explain(judge, "loss", Ending.FINISHED, is_restored=True),
    )


VALLEY = [check(score, 0.15) for score in [3.0, 1.0, 1.1, 1.2, 1.1] + [2.0] * 30]


def test_the_latest_check_within_noise_is_kept_and_patience_counts_from_the_lowest():
    outcome = follow(VALLEY)
    assert (outcome.best_epoch, outcome.best_score, outcome.stopped_epoch) == (4, 1.1, 11)
    assert "not improved since epoch 1." in outcome.reason
    assert "weights of epoch 4, the latest check within noise" in outcome.reason


@pytest.mark.parametrize(
    ("patience", "train_to_end", "stop"), [(None, None, None), (None, False, 11), (10, None, 11)]
)
def test_only_the_default_patience_waits_for_a_schedule(patience, train_to_end, stop):
    judge = Judge(WithinNoiseRule(patience))
    outcome = follow(VALLEY, judge, anneals=True, train_to_end=train_to_end)
    assert outcome.stopped_epoch == stop
    assert ("schedule" in outcome.reason) == (stop is None)


def test_a_stop_at_the_kept_check_does_not_claim_to_restore_anything():
    assert follow([check(1.0)] + [check(1.1, 0.2)] * 20).reason == (
        "Stopped at epoch 10: the loss has not improved since epoch 0. "
        "The last weights are kept, as they are within noise of the best."
    )


def test_a_stop_waits_until_the_objective_has_settled():
    checks = [check(1.0 + epoch, objective_changed=epoch < 20) for epoch in range(40)]
    assert follow(checks, planned_epochs=40).stopped_epoch == 24
    assert follow(checks).stopped_epoch == 10  # It might never settle.


def test_patience_does_not_run_on_a_plateau():
    plateau = [check(0.69 + 0.01 * epoch, has_learnt=False) for epoch in range(30)]
    outcome = follow(plateau)
    assert (outcome.stopped_epoch, outcome.best_epoch) == (None, 29)
    assert "nothing to stop for" in outcome.reason
    assert follow([*plateau, check(0.8), *[check(0.9)] * 40]).best_epoch == 30


@pytest.mark.parametrize(
    ("each", "stop", "cause"),
    [
        (Check(failure="The shadow went NaN."), 0, "The shadow went NaN."),
        (check(0.69, has_learnt=False), IDLE_CHECKS - 1, "untrained"),
        (check(math.nan), IDLE_CHECKS - 1, "was NaN"),
    ],
)
def test_a_rule_that_cannot_fire_ends_only_a_run_that_has_no_other_end(each, stop, cause):
    assert follow([each] * 2 * IDLE_CHECKS).stopped_epoch is None
    outcome = follow([each] * 2 * IDLE_CHECKS, is_endless=True)
    assert outcome.stopped_epoch == stop
    assert cause in outcome.reason
    assert "nothing else would end the run" in outcome.reason


@pytest.mark.parametrize(
    ("score", "training", "planned", "stop"),
    [
        (1.05, 0.01, 10, 3),
        (1.5, 0.5, 10, 3),
        (1.05, 0.5, 10, None),
        (1.5, 0.95, 10, None),
        (1.5, 0.01, 21, None),
    ],
    ids=["fitted", "far worse", "still learning", "training loss rose too", "long run"],
)
def test_a_short_run_stops_despite_its_schedule_once_it_only_memorizes(
    score, training, planned, stop
):
    checks = [check(1.0, training=0.9)] + [check(score, 0.1, training)] * 9
    assert follow(checks, anneals=True, planned_epochs=planned).stopped_epoch == stop


def test_no_check_from_before_a_deliberate_change_is_kept():
    outcome = follow([check(1.0), check(3.0, is_altered=True), check(2.0), check(2.5)])
    assert outcome.best_epoch == 2


@pytest.mark.parametrize("cut", range(1, 11))
def test_a_resumed_judge_goes_on_as_an_unbroken_one(cut):
    first, rule, file = Judge(WithinNoiseRule()), WithinNoiseRule(), io.BytesIO()
    follow(VALLEY[:cut], first)
    torch.save(to_state(first), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    rule.load_state_dict(state["rule"])
    second = from_state(Judge, state, rule=rule)
    assert not second.resume()
    assert follow(VALLEY[cut:], second, first=cut) == follow(VALLEY)
