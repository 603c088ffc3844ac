"""The findings in plain words, and as plain values."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from torchstab.dashboard import results
from torchstab.dashboard.report import Ending, Interval, Report
from torchstab.dashboard.results import Gap, SwapEffect, Verdict
from torchstab.errors import plain
from torchstab.swaps import Key

_AN_AUDIT = "an audit (StabilityAudit, or Audit)"
_BY_GAP = {
    Verdict.STABLE: "Stable: the model does about as well on new examples.",
    Verdict.FAIRLY_STABLE: "Fairly stable: the model does somewhat worse on new examples.",
    Verdict.NOT_STABLE: "Not stable: the model does far worse on new examples.",
}


def summary_text(report: Report) -> str:
    """The verdict, and then one paragraph for each question."""
    return "\n".join([headline(report), *(f"{title}: {text}" for title, text in sections(report))])


def headline(report: Report) -> str:
    """The verdict in plain words, and its basis."""
    verdict, gap = results.verdict(report), results.generalization_gap(report)
    if verdict is Verdict.NAN:
        return "Training failed: the model went NaN or infinite, so it has no stability to judge."
    if verdict.is_broken:
        what = "failed: the loss exploded" if verdict is Verdict.EXPLODED else "barely helped"
        return (
            f"Training {what}. The training loss went from {number(report.initial_loss)} to "
            f"{number(results.training_loss(report))}, so small differences are no sign of "
            f"stability."
        )
    if gap is not None:
        words = _BY_GAP.get(verdict, "No clear verdict: the gap cannot be called small or large.")
        return (
            f"{words} Its loss is {number(gap.heldout_loss)} held out and "
            f"{number(gap.train_loss)} in training."
        )
    effect = results.swap_effect(report)
    if effect is None or verdict is Verdict.UNCLEAR:
        lacking = "no losses to judge by" if report.history else "no readings yet"
        return f"No verdict: there are {lacking}."
    swaps = "one swap" if _swaps(report) == 1 else f"{_swaps(report)} swaps"
    change, loss = number(effect.largest_change), number(effect.probe_loss)
    if verdict is Verdict.STABLE:
        return f"Stable under {swaps}: no loss changed by more than {change}, at a loss of {loss}."
    return f"Not stable under {swaps}: a loss changed by {change}, above the mean loss of {loss}."


def sections(report: Report) -> list[tuple[str, str]]:
    """The paragraphs under the verdict, each after its title."""
    gap, effect = results.generalization_gap(report), results.swap_effect(report)
    if results.verdict(report) is Verdict.NAN:
        gap = effect = None
    paragraphs = {
        "On new data": _on_new_data(report, gap),
        "Single examples": _single_examples(report, gap, effect),
        "Parameters": _parameters(report, effect),
        "Labels": _labels(report),
        "Observed": iter(dict.fromkeys(report.observations)),
        "Stop": _stop(report),
        "Next": _next(report, gap, effect),
        "Notes": iter(dict.fromkeys(report.notes)),
    }
    found = [(title, " ".join(sentences)) for title, sentences in paragraphs.items()]
    return [(title, text) for title, text in found if text]


def as_dict(report: Report) -> dict[str, Any]:
    """The findings as plain JSON values. A number that is not finite is None."""
    effect, gap, audit = (
        results.swap_effect(report),
        results.generalization_gap(report),
        report.audit,
    )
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
        "gap": gap and asdict(gap) | {"train_loss": gap.train_loss},
        "monitor": effect and _effect_values(report, effect),
        "stop": report.stop and asdict(report.stop),
        "audit": audit
        and {
            "folds": audit.folds,
            "examples": len(audit.examples),
            "stacked": audit.stacked,
            "estimates": {
                name: {"value": estimate.value, "low": estimate.low, "high": estimate.high}
                for name, estimate in audit.estimates.items()
            },
            "flagged": audit.flagged,
            "most_suspect": results.example_rows(report),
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


def number(value: float | None) -> str:
    """Three digits, with no exponent for the sizes that people read without one."""
    if value is None:
        return "unknown"
    return f"{value:,.0f}" if 99.9 < abs(value) < 1e7 else f"{value:#.3g}"


def caption(key: Key | None, name: str | None) -> str:
    """What an example is called."""
    return name or ("an example" if key is None else key if isinstance(key, str) else f"#{key}")


def _effect_values(report: Report, effect: SwapEffect) -> dict[str, Any]:
    values = {name: value for name, value in vars(effect).items() if name != "changes"}
    return values | {
        "swapped": [
            {"key": results.shown_key(report, key), "loss_change": change, "noise": noise}
            for key, change, noise in effect.changes.swapped
        ],
        "most_affected": [
            {"key": results.shown_key(report, key), "loss_change": change}
            for key, change in effect.most_affected
        ],
    }


def _swaps(report: Report) -> int:
    return 1 if report.monitor is None else report.monitor.swaps


def _with_interval(estimate: Interval, is_share: bool = False) -> str:
    value, low, high = (
        f"{each:.1%}" if is_share else number(each)
        for each in (estimate.value, estimate.low, estimate.high)
    )
    return f"{value} ({low} to {high})" if math.isfinite(estimate.high - estimate.low) else value


def _on_new_data(report: Report, gap: Gap | None) -> Iterator[str]:
    if gap is None:
        return
    if (audit := report.audit) is None:
        yield (
            f"Expect a loss near {_with_interval(_heldout(gap))}. That is a shadow's, on examples "
            f"that it never saw; they also chose the stop, so it is no test loss."
        )
        return
    wording = {"accuracy": "an accuracy", "metric": "a metric", "loss": "a loss"}
    expected = [
        f"{words} of {_with_interval(audit.estimates[name], name == 'accuracy')}"
        for name, words in wording.items()
        if name in audit.estimates
    ]
    yield (
        f"Expect {' and '.join(expected)}. These are 95% intervals, from {len(audit.examples):,} "
        f"examples in {audit.folds} folds."
    )
    yield from audit.caveats


def _heldout(gap: Gap) -> Gap:
    return Gap(gap.heldout_loss, *(gap.train_loss + x for x in (gap.value, gap.low, gap.high)))


def _single_examples(report: Report, gap: Gap | None, effect: SwapEffect | None) -> Iterator[str]:
    if gap is not None:
        yield f"Training on an example lowers its loss by {_with_interval(gap)} on average."
    if gap is not None and report.audit and gap.low > 0 and "memorization" in report.audit.examples:
        values = report.audit.examples["memorization"].dropna()
        share = values.nlargest(len(values) // 10).sum() / values.clip(lower=0).sum()
        if share > 0:
            yield f"The most memorized tenth of the examples get {share:.0%} of the gains."
    if effect is None or effect.max_loss_change is None:
        return
    yield (
        f"{_when(effect)}o probe example's loss changed by more than "
        f"{number(effect.max_loss_change)}; their mean loss is {number(effect.probe_loss)}."
    )
    for key, change, _ in effect.leaned_on[:1]:
        name = report.monitor.gallery.name(key) if report.monitor and report.show_data else None
        yield (
            f"The model leans on {caption(results.shown_key(report, key), name)}: with its swap "
            f"the loss there is {number(change)} higher, which stands out from the probe's changes."
        )
    if len(effect.leaned_on) > 1:
        yield f"So it is with {len(effect.leaned_on)} of the {_swaps(report)} swaps."
    elif effect.changes.swapped and not effect.leaned_on:
        yield "What was swapped out does not stand out from these untouched examples."


def _when(effect: SwapEffect) -> str:
    return "N" if effect.is_current else f"At step {effect.step}, n"


def _parameters(report: Report, effect: SwapEffect | None) -> Iterator[str]:
    if effect is None:
        return
    if not effect.is_current:
        yield f"These readings are of step {effect.step}, not of the final weights."
    growth = effect.growth_exponent
    yield (
        f"{'The' if _swaps(report) == 1 else 'On average a'} swap moved the parameters by "
        f"{number(effect.distance)}, which is {100 * effect.share_of_norm:.3g}% of their norm"
        + ("." if growth is None else f", and grows like step^{growth:.2f}.")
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
    moved = [f"{name} ({100 * share:.3g}%)" for name, share in effect.layers.items() if share > 0]
    if len(effect.layers) > 1 and moved:
        yield f"The layers that moved most: {', '.join(moved[:3])}."


def _labels(report: Report) -> Iterator[str]:
    if (audit := report.audit) is None or audit.flagged is None:
        return
    if not audit.flagged:
        yield "None looks wrong."
        return
    yield f"{audit.flagged:,} of {len(audit.examples):,} look{'s' * (audit.flagged == 1)} wrong."
    row = results.example_rows(report, 1)[0]
    if row.get("label") != row.get("predicted"):
        yield (
            f"The most suspect is {caption(row['key'], row['name'])}, labelled {row.get('label')}, "
            f"where the folds say {row.get('predicted')}."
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
    if abs(stop.temperature - 1) >= 0.005:
        yield f"Divide the logits by {number(stop.temperature)} to calibrate them."
    if stop.best_model_path:
        yield f"The checkpoint is {stop.best_model_path}"


def _next(report: Report, gap: Gap | None, effect: SwapEffect | None) -> Iterator[str]:
    verdict, audit = results.verdict(report), report.audit
    if verdict is Verdict.NOT_LEARNT:
        yield "Check the learning rate and the labels, or train for longer."
    elif verdict.is_broken:
        yield "Lower the learning rate or clip the gradients, and check the data for NaN."
    if verdict.is_broken or not report.history:
        return
    if audit is not None and audit.flagged:
        yield "Check the flagged examples, in the report page or in examples()."
    if verdict in (Verdict.NOT_STABLE, Verdict.FAIRLY_STABLE) and gap is not None:
        sooner = "early stopping, " * (report.stop is None)
        yield f"To narrow the gap, try {sooner}more data, augmentation or weight decay."
    if audit is None:
        yield f"Add {_AN_AUDIT} to estimate from every example, and to find wrong labels."
    elif not audit.flagged:
        yield "Look at the most memorized examples, in the report page or in examples()."
    if effect is not None and effect.chaos_floor is None:
        yield "To learn whether the distance is more than noise, pass chaos_floor=True."
