"""The benchmark's tables, in Markdown, and its plot."""

from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib.figure import Figure

from torchstab.recipes.benchmarks.stopping.summary import Estimate, Summary, mean, ratio
from torchstab.recipes.benchmarks.stopping.trial import DEFAULT, POOLED, REFITS, SPLITS

TARGET_RATIO = 0.7


def methods_table(summary: Summary) -> str:
    """One row per method. Differences are the method's figure minus the default rule's."""
    excess, accuracy = summary.excess, summary.accuracy
    rows = [
        [
            method,
            f"{excess[method].mean():.1f}",
            "" if method == DEFAULT else _show(mean(excess[method] - excess[DEFAULT]), "+.1f"),
            f"{np.median(excess[method]):.1f}",
            f"{accuracy[method].mean():.1f}",
            "" if method == DEFAULT else _show(mean(accuracy[method] - accuracy[DEFAULT]), "+.1f"),
            f"{summary.compute[method].mean():.2f}",
        ]
        for method in summary.methods
    ]
    versus = f"against {DEFAULT}"
    return _table(["method", "excess %", versus, "median", "accuracy %", versus, "compute"], rows)


def tasks_table(summary: Summary) -> str:
    """Mean excess by task, for the methods that a user would choose between."""
    best = summary.better(list(SPLITS)), summary.better(list(REFITS))
    methods = ["never stop", *best, "crossing, held-out probes", DEFAULT, POOLED]
    rows = [
        [task, *(f"{summary.excess[method][row].mean():.1f}" for method in methods)]
        for row, task in enumerate(summary.tasks)
    ]
    return _table(["task", *methods], rows)


def targets_table(summary: Summary) -> str:
    """Whether the rule keeps its promises, each against the stronger of two baselines."""
    excess, accuracy = summary.excess, summary.accuracy
    split, refit = summary.better(list(SPLITS)), summary.better(list(REFITS))
    accurate = max(SPLITS, key=lambda method: float(accuracy[method].mean()))
    to_split = ratio(excess[DEFAULT], excess[split])
    to_refit, pooled = (mean(excess[method] - excess[refit]) for method in (DEFAULT, POOLED))
    gain = mean(accuracy[DEFAULT] - accuracy[accurate])
    targets = [
        (
            f"excess of {DEFAULT} over that of {split}: at most {TARGET_RATIO}",
            to_split,
            excess[DEFAULT].mean() <= TARGET_RATIO * excess[split].mean(),
        ),
        (f"excess of {DEFAULT} minus that of {refit}: at most 0", to_refit, to_refit.value <= 0),
        (f"excess of {POOLED} minus that of {refit}: below 0", pooled, pooled.value < 0),
        (f"accuracy of {DEFAULT} minus that of {accurate}: at least 0", gain, gain.value >= 0),
    ]
    rows = [[name, _show(found, ".2f"), "yes" if met else "no"] for name, found, met in targets]
    return _table(["target", "measured (95% interval)", "met"], rows)


def plot(summary: Summary) -> Figure:
    """Excess, accuracy and compute, side by side, with one row per method."""
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    panels = figure.subplots(1, 3, sharey=True, width_ratios=[3, 2, 2])
    split = summary.better(list(SPLITS))
    for row, method in enumerate(summary.methods):
        ours = method.startswith(("minimum", "crossing"))
        style = {"color": "#0072B2", "marker": "o"} if ours else {"color": "#D55E00", "marker": "s"}
        gain = summary.accuracy[method] - summary.accuracy[split]
        measures = summary.excess[method], gain, summary.compute[method]
        for panel, found in zip(panels, map(mean, measures), strict=True):
            panel.hlines(row, found.low, found.high, color=style["color"])
            panel.plot(found.value, row, **style)
    labels = (
        "excess test loss, %\n(lower is better; log scale above 10)",
        f"accuracy over the {split},\npercentage points",
        "compute,\nin plain fits to the last epoch",
    )
    references = summary.excess[split].mean(), 0, summary.compute[split].mean()
    for panel, label, reference in zip(panels, labels, references, strict=True):
        panel.axvline(reference, color="0.4", linestyle=":", zorder=0)
        panel.set_xlabel(label)
        panel.grid(color="0.92")
    panels[0].set_xscale("symlog", linthresh=10, linscale=1.5)
    panels[0].set_xticks(ticks := [0, 5, 10, 20, 50, 100], map(str, ticks))
    panels[0].set_xlim(left=min(0, min(values.mean() for values in summary.excess.values())))
    panels[0].set_yticks(range(len(summary.methods)), summary.methods)
    panels[0].invert_yaxis()
    panels[2].set_xlim(left=0)
    figure.suptitle(
        f"{len(summary.tasks)} tasks, {summary.seeds} seeds, 95% intervals. "
        f"Circles are torchstab's rules; the dotted line is the {split}.",
        fontsize="medium",
    )
    return figure


def _show(found: Estimate, spec: str) -> str:
    return f"{found.value:{spec}} ({found.low:{spec}} to {found.high:{spec}})"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
