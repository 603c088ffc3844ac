"""The findings in plain words, and as plain values."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from torchstab.answers.estimates import Estimate
from torchstab.answers.task import Task
from torchstab.dashboard import results
from torchstab.dashboard.report import Ending, Report
from torchstab.dashboard.results import Gap, SwapEffect, Verdict
from torchstab.dashboard.shown import caption, example_rows, label_text, number, shown_key
from torchstab.errors import plain

_STABILITY = {
    Verdict.STABLE: "Stable: the model does about as well on new examples.",
    Verdict.FAIRLY_STABLE: "Fairly stable: the model does somewhat worse on new examples.",
    Verdict.NOT_STABLE: "Not stable: the model does far worse on new examples.",
    Verdict.UNCLEAR: "No clear verdict: there are too few examples to say how stable it is.",
}


class EstimateRow(NamedTuple):
    """An estimate as text. What is unknown is empty."""

    name: str
    title: str
    value: str
    interval: str
    baseline: str

    def __str__(self) -> str:
        notes = "; ".join(
            filter(None, [self.interval, self.baseline and f"baseline {self.baseline}"])
        )
        return f"{self.value} ({notes})" if notes else self.value


def summary_text(report: Report) -> str:
    """The verdict, and then one paragraph for each question."""
    return "\n".join([headline(report), *(f"{title}: {text}" for title, text in sections(report))])


def headline(report: Report) -> str:
    """Whether the model beats the baseline and by how much, and then how stable it is."""
    verdict, gap = results.verdict(report), results.generalization_gap(report)
    if verdict is Verdict.NAN:
        return "Training failed: the model went NaN or infinite, so it has no stability to judge."
    if verdict is Verdict.NO_LOSS:
        return (
            "No verdict: the model's weights are finite, but the last check gave no loss. "
            "The step returned None for every batch, or the shadows went NaN."
        )
    if verdict.is_broken:
        what = "failed: the loss exploded" if verdict is Verdict.EXPLODED else "barely helped"
        training = (
            f"Training {what}. The training loss went from {number(report.initial_loss)} to "
            f"{number(results.training_loss(report))}, so small differences are no sign of "
            f"stability."
        )
        return " ".join([*_against_baseline(report), training])
    if gap is not None or results.skill(report) is not None:
        sentences = [*_against_baseline(report), _STABILITY.get(verdict)]
        if verdict is Verdict.UNCLEAR and gap and gap.train_loss < (report.least_loss or -math.inf):
            sentences[-1] = "No clear verdict: this loss has no zero to measure the gap from."
        if gap and (verdict is Verdict.NO_SKILL or results.skill(report) is None):
            heldout, trained = number(gap.heldout_loss), number(gap.train_loss)
            sentences.append(f"Its loss is {heldout} held out and {trained} in training.")
        return " ".join(filter(None, sentences))
    effect = results.swap_effect(report)
    if effect is None or verdict is Verdict.UNCLEAR:
        lacking = "no losses to judge by" if report.history else "no readings yet"
        return f"No verdict: there are {lacking}."
    swaps = "one swap" if _swaps(report) == 1 else f"{_swaps(report)} swaps"
    change, loss = number(effect.largest_change), number(effect.probe_loss)
    if verdict is Verdict.STABLE:
        return f"Stable under {swaps}: no loss changed by more than {change}, at a loss of {loss}."
    return f"Not stable under {swaps}: a loss changed by {change}, at a mean loss of {loss}."


def estimate_rows(report: Report) -> list[EstimateRow]:
    """The metrics, then the share of the baseline's error that is removed, the loss and the gap."""
    if not results.verdict(report).has_figures:
        return []
    found, titles = _estimates(report), {"gap": "gap (held-out minus training loss)"}
    if not found and (gap := results.generalization_gap(report)) is not None:
        ends = (gap.value, gap.low, gap.high)
        found = {"loss": Estimate(*(gap.train_loss + end for end in ends)), "gap": Estimate(*ends)}
    if (skill := results.skill(report)) is not None:
        found["skill"], titles["skill"] = skill.heldout, f"baseline's {skill.measure} removed"
    titles |= report.audit.titles if report.audit else {}
    last = {"accuracy": 1, "skill": 2, "loss": 3, "gap": 4}
    names = sorted(found, key=lambda name: last.get(name, 0))
    return [_as_row(name, titles.get(name, name), found[name]) for name in names]


def basis(report: Report) -> Iterator[str]:
    """What the estimates rest on."""
    if (audit := report.audit) is None:
        yield (
            "These are 95% intervals, of a shadow on examples that it never saw. Those also chose "
            "the stop, so this is no test result."
        )
    else:
        count = int((audit.examples["fold"] >= 0).sum())
        yield f"These are 95% intervals, from {count:,} examples in {audit.folds} folds."
    if (skill := results.skill(report)) is not None:
        how = ", and log loss is compared after calibration" * (skill.measure == "log loss")
        yield f"The baseline gives every example the same output{how}."
    yield from audit.caveats if audit else ()


def sections(report: Report) -> list[tuple[str, str]]:
    """The paragraphs under the verdict, each after its title."""
    gap, effect = results.generalization_gap(report), results.swap_effect(report)
    if not results.verdict(report).has_figures:
        gap = effect = None
    paragraphs = {
        "On new data": _on_new_data(report),
        "Single examples": _single_examples(report, gap, effect),
        "Parameters": _parameters(report, effect),
        "Labels": _labels(report),
        "Observed": iter(dict.fromkeys(report.observations)),
        "Stop": _stop(report),
        "Next": _advice(report, gap, effect),
        "Notes": iter(dict.fromkeys(report.notes)),
    }
    found = [
        (title, report.reworded(" ".join(sentences))) for title, sentences in paragraphs.items()
    ]
    return [(title, text) for title, text in found if text]


def as_dict(report: Report) -> dict[str, Any]:
    """The findings as plain JSON values. A number that is not finite is None."""
    effect, gap = results.swap_effect(report), results.generalization_gap(report)
    audit, skill = report.audit, results.skill(report)
    found = {
        "format_version": 1,
        "verdict": results.verdict(report).value,
        "summary": summary_text(report),
        "ending": report.ending.value,
        "error": report.error,
        "last_step": report.last_step,
        "kept_step": report.kept_step,
        "initial_loss": report.initial_loss,
        "final_loss": report.final_loss,
        "skill": skill and asdict(skill) | {"beats_baseline": skill.beats_baseline},
        "gap": gap and asdict(gap) | {"train_loss": gap.train_loss},
        "monitor": effect and _effect_values(report, effect),
        "stop": report.stop and asdict(report.stop),
        "audit": audit
        and {
            "folds": audit.folds,
            "examples": len(audit.examples),
            "stacked": audit.stacked,
            "estimates": {
                name: {
                    part: getattr(estimate, part) for part in ("value", "low", "high", "baseline")
                }
                for name, estimate in _estimates(report).items()
            },
            "caveats": audit.caveats,
            "flagged": audit.flagged,
            "most_suspect": example_rows(report),
        },
        "observations": list(dict.fromkeys(report.observations)),
        "notes": list(dict.fromkeys(report.notes)),
    }
    return {name: json_value(value) for name, value in found.items()}


def json_value(value: Any) -> Any:
    """`value` with nothing in it that strict JSON lacks."""
    value = plain(value)
    if isinstance(value, Mapping):
        return {str(key): json_value(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [json_value(each) for each in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else str(value)


def percent(share: float) -> str:
    """To a tenth of a point, or a dash if it is unknown."""
    return f"{share:z,.1%}" if math.isfinite(share) else "-"


def _estimates(report: Report) -> dict[str, Estimate]:
    """The audit's estimates, less those named after a class if data must not be shown."""
    found = report.audit.estimates if report.audit else {}
    return {name: each for name, each in found.items() if report.show_data or "/" not in name}


def _as_row(name: str, title: str, estimate: Estimate) -> EstimateRow:
    text = percent if name in ("accuracy", "skill") else number
    low, high, baseline = estimate.low, estimate.high, estimate.baseline
    interval = f"{text(low)} to {text(high)}" if math.isfinite(high - low) else ""
    has_baseline = math.isfinite(baseline) and name not in ("skill", "gap")
    return EstimateRow(name, title, text(estimate.value), interval, text(baseline) * has_baseline)


def _against_baseline(report: Report) -> Iterator[str]:
    if (skill := results.skill(report)) is None:
        return
    share = skill.heldout.value
    change = f"{abs(share):,.0%} {'less' if share > 0 else 'more'}"
    opening = "Not clearly better than" if share > 0 else "No better than"
    metrics = [row for row in estimate_rows(report) if row.baseline and row.name != "loss"]
    yield (
        f"{'Beats' if skill.beats_baseline else opening} the baseline: "
        f"{change if abs(share) >= 0.005 else 'the same'} {skill.measure}"
        + "".join(f"; {row.title} {row.value} against {row.baseline}" for row in metrics[:1])
        + "."
    )
    if missed := results.missed_classes(report):
        name, recall = missed[0]
        others = f", and few of {len(missed) - 1:,} more" * (len(missed) > 1)
        found = f"only {recall:.0%}" if recall else "no example"
        yield f"It finds {found} of class {name}{others}."


def _effect_values(report: Report, effect: SwapEffect) -> dict[str, Any]:
    values = {name: value for name, value in vars(effect).items() if name != "changes"}
    return values | {
        "share_of_norm": math.sqrt(2) * effect.normalized_distance,
        "swapped": [
            {"key": shown_key(report, key), "loss_change": change, "noise": noise}
            for key, change, noise in effect.changes.swapped
        ],
        "most_affected": [
            {"key": shown_key(report, key), "loss_change": change}
            for key, change in effect.most_affected
        ],
    }


def _swaps(report: Report) -> int:
    return 1 if report.monitor is None else report.monitor.swaps


def _on_new_data(report: Report) -> Iterator[str]:
    rows = [row for row in estimate_rows(report) if row.name not in ("skill", "gap")]
    if rows := [row for row in rows if "/" not in row.name]:
        yield f"Expect {', '.join(f'{row.title} {row}' for row in rows)}."
        yield from basis(report)


def _single_examples(report: Report, gap: Gap | None, effect: SwapEffect | None) -> Iterator[str]:
    if gap is not None:
        size = _as_row("gap", "", Estimate(gap.value, gap.low, gap.high))
        if gap.value > 0:
            yield f"Training on an example lowers its loss by {size} on average."
        else:
            yield f"Training on an example does not lower its loss on average: the gap is {size}."
    if gap is not None and report.audit and gap.low > 0 and "memorization" in report.audit.examples:
        values = report.audit.examples["memorization"].dropna()
        if (most := values.nlargest(len(values) // 10).sum()) > 0:
            share = most / values.clip(lower=0).sum()
            yield f"The most memorized tenth of the examples get {share:.0%} of the gains."
    if effect is None or effect.max_loss_change is None:
        return
    when = "No" if effect.is_current else f"At step {effect.step}, no"
    yield (
        f"{when} probe example's loss changed by more than "
        f"{number(effect.max_loss_change)}; their mean loss is {number(effect.probe_loss)}."
    )
    for key, change, _ in effect.leaned_on[:1]:
        name = report.monitor.gallery.name(key) if report.monitor and report.show_data else None
        yield (
            f"The model leans on {caption(shown_key(report, key), name)}: with its swap "
            f"the loss there is {number(change)} higher, which stands out from the probe's changes."
        )
    if len(effect.leaned_on) > 1:
        yield f"So it is with {len(effect.leaned_on)} of the {_swaps(report)} swaps."
    elif effect.changes.swapped and not effect.leaned_on:
        yield "What was swapped out does not stand out from these untouched examples."


def _parameters(report: Report, effect: SwapEffect | None) -> Iterator[str]:
    if effect is None:
        return
    if not effect.is_current:
        yield f"These readings are of step {effect.step}, not of the final weights."
    growth = effect.growth_exponent
    yield (
        f"{'The' if _swaps(report) == 1 else 'On average a'} swap moved the parameters by "
        f"{number(effect.distance)}, a normalized distance of {number(effect.normalized_distance)}"
        + ("." if growth is None else f", which grows like step^{growth:.2f}.")
    )
    if effect.noise_floor is not None:
        yield f"Kernel noise alone moved them by {number(effect.noise_floor)}."
    floor = number(effect.chaos_floor)
    if effect.is_above_floors:
        yield f"That is above the chaos floor ({floor}), so it is more than rounding error makes."
    elif effect.chaos_floor is not None:
        yield (
            f"That may be only noise: a rounding error at the start moved them by {floor} (the "
            f"chaos floor), so the distance says little about the example."
        )
    moved = [f"{name} ({number(value)})" for name, value in effect.layers.items() if value > 0]
    if len(effect.layers) > 1 and moved:
        yield f"The layers that moved most: {', '.join(moved[:3])}."


def _labels(report: Report) -> Iterator[str]:
    if (audit := report.audit) is None:
        return
    if audit.flagged == 0:
        yield "None looks wrong."
    elif audit.flagged:
        verb = "looks" if audit.flagged == 1 else "look"
        yield f"{audit.flagged:,} of {len(audit.examples):,} {verb} wrong."
        row = example_rows(report, 1)[0]
        is_position = audit.task is Task.TOKENS and row.get("worst_part") is not None
        where = f" at position {row['worst_part']}" if is_position else ""
        if row.get("label") != row.get("predicted"):
            yield (
                f"The most suspect is {caption(row['key'], row['name'])}, labelled "
                f"{label_text(row['label'])}{where}, where the folds say "
                f"{label_text(row['predicted'])}."
            )


def _stop(report: Report) -> Iterator[str]:
    after = "" if report.last_step is None else f" after step {report.last_step}"
    if report.ending is Ending.INTERRUPTED:
        yield f"Training was interrupted{after}."
    elif report.ending is Ending.FAILED:
        yield f"Training broke off{after}" + (f" ({report.error})." if report.error else ".")
    if report.ending is not Ending.FINISHED and report.kept_step is None and report.history:
        yield "The figures here are those of the last check."
    if (stop := report.stop) is None:
        if report.ending is Ending.FINISHED:
            yield f"Training ran to its end{after}, with no stopping rule of torchstab's."
        return
    yield stop.reason
    if report.kept_step is not None:
        yield "Every figure here describes the kept weights."
    if path := stop.best_model_path:
        if report.kept_step is not None and f"step={report.kept_step + 1}" in path:
            yield f"They took {report.kept_step + 1} steps, which the logs number from 0."
        yield f"The checkpoint is {path}"


def _advice(report: Report, gap: Gap | None, effect: SwapEffect | None) -> Iterator[str]:
    verdict, audit = results.verdict(report), report.audit
    if verdict is Verdict.NO_LOSS:
        yield "If losses went NaN, lower the learning rate. If the step skips, end training sooner."
    elif verdict is Verdict.NOT_LEARNT:
        yield "Check the learning rate and the labels, or train for longer."
    elif verdict.is_broken:
        yield "Lower the learning rate or clip the gradients, and check the data for NaN."
    if verdict.is_broken or not report.history:
        return
    if verdict is Verdict.NO_SKILL:
        yield "Check that the inputs say something about the labels, and try more data."
    if audit is not None and audit.flagged:
        yield "Check the flagged examples in the report page or in examples()."
        yield "Correct those that are wrong: dropping them makes the next estimate too good."
    if verdict in (Verdict.NOT_STABLE, Verdict.FAIRLY_STABLE) and gap is not None:
        sooner = "early stopping, " * (report.stop is None)
        yield f"To narrow the gap, try {sooner}more data, augmentation or weight decay."
    if audit is None:
        yield "Add an audit (StabilityAudit, or Audit) for test estimates and wrong labels."
    if "calibration.json" in report.files and verdict is not Verdict.NO_SKILL:
        yield "To say how sure each prediction is, use calibration()."
    if effect is not None and effect.chaos_floor is None:
        yield "To learn whether the distance is more than noise, pass chaos_floor=True."
