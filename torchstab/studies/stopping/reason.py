"""Saying why training stopped or did not, and which weights it kept."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torchstab import tags
from torchstab.dashboard.report import Ending
from torchstab.studies.stopping.judging import Check, Judge, RuleStatus
from torchstab.studies.stopping.rules import CrossingRule


def explain(judge: Judge, judged: str, ending: Ending, is_restored: bool) -> str:
    """The sentences of `Stopping.reason`. `judged` names the score, as a noun."""
    last, kept, lowest = judge.last, judge.kept, judge.lowest
    if last is None:
        return " ".join(filter(None, ["There has been no check.", judge.failure]))
    sentences = [_cause(judge, last, judged, is_restored or ending is not Ending.RUNNING)]
    has_moved_on = ending in (Ending.FAILED, Ending.INTERRUPTED)
    if kept is not None and lowest is not None:
        is_tied = kept.step != lowest.step
        name = _name(kept, judge) + ", the latest check within noise of the best" * is_tied
        if is_restored and kept.step == last.step and not has_moved_on:
            why = ", as they are within noise of the best" * is_tied
            sentences.append(f"The last weights are kept{why}.")
        elif is_restored or is_tied:
            sentences.append(
                f"{'Restored the weights of' if is_restored else 'The rule chose'} {name}."
            )
    if judge.objective.checks_since_change is not None:
        sentences.append("The objective changed, so earlier checks were scored again under it.")
    if judge.altered_epoch is not None:
        sentences.append(
            f"The model was pruned or rebuilt by epoch {judge.altered_epoch}, so no weights from "
            f"before that are restored."
        )
    if last.left_out:
        sentences.append(
            f"{last.left_out} of the {last.scored} scored examples had no loss at the last check "
            f"(NaN, fully masked or skipped), and were left out."
        )
    return " ".join(sentences)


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


def _cause(judge: Judge, last: Check, judged: str, has_ended: bool) -> str:
    status, is_stopped = judge.status, judge.stopped is not None
    went_on = "Training ended at" if has_ended else "Training is at"
    where = f"{'Stopped at' if is_stopped else went_on} {_name(last, judge)}"
    if status is RuleStatus.DIVERGED:
        return f"{where}: the model went NaN."
    if is_stopped and status is not RuleStatus.FIRED:
        where += ", as nothing else would end the run"
    if judge.failure is not None and status is not RuleStatus.FIRED:
        return f"{where}, and the rule could not judge it to the end. {judge.failure}"
    if status is RuleStatus.UNJUDGED or judge.lowest is None:
        is_nan = last.scored and judge.idle_checks
        why = f"the {judged} was NaN" if is_nan else "the swap was not met, or warmup lasted"
        return f"{where}, with nothing to judge: {why}."
    if status is RuleStatus.UNLEARNT:
        return (
            f"{where}, with nothing to stop for: no check was clearly better on the block than an "
            f"untrained model. The model may need longer, or the inputs may say little."
        )
    lowest, is_crossing = _name(judge.lowest, judge), isinstance(judge.rule, CrossingRule)
    if status is RuleStatus.FIRED:
        found = f"the {judged} has not improved since {lowest}"
        found += ", and the model now only memorizes" * judge.is_cut_short
        if is_crossing:
            found = f"stability reached the optimization error at {lowest}"
        return f"{where}: {found}." if is_stopped else f"{where}, {judge.wait}, though {found}."
    unfired = f"{where}, and the rule {'never fired' if has_ended else 'has not fired'}"
    if is_crossing:
        return (
            f"{unfired}: stability did not stay above the optimization error. Train for longer, "
            f"or check that loss_floor can be reached."
        )
    return f"{unfired}: the {judged} was best at {lowest}."


def _name(check: Check, judge: Judge) -> str:
    """Its epoch, and its step too if that is needed to tell the checks apart."""
    named = [each for each in (judge.last, judge.kept, judge.lowest) if each is not None]
    is_shared = any(each.epoch == check.epoch and each.step != check.step for each in named)
    is_inside = check.position % 1 != 0
    return f"epoch {check.epoch}" + f" (step {check.step})" * (is_shared or is_inside)
