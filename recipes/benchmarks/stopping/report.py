"""The benchmark's tables, in Markdown, and its plot."""

import pandas as pd
from matplotlib.figure import Figure

from torchstab.recipes.benchmarks.running import markdown_table
from torchstab.recipes.benchmarks.stopping.summary import Summary, by_task, mean
from torchstab.recipes.benchmarks.stopping.trial import DEFAULT, NEVER, REFIT, SAME_RULE, SPLIT


def methods_table(summary: Summary) -> str:
    """One row for each method."""
    measures = summary.accuracy, summary.excess, summary.plain_excess, summary.compute
    rows = [
        [method, *(f"{by_task(m[method]).mean():.1f}" for m in measures)]
        for method in summary.methods
    ]
    return markdown_table(["method", "accuracy %", "excess %", "plain excess %", "compute"], rows)


def differences_table(summary: Summary) -> str:
    """The default's figure minus each other method's, with a paired interval."""

    def difference(measure: pd.DataFrame, method: str) -> str:
        found = mean(measure[DEFAULT] - measure[method])
        return f"{found.value:+.1f} ({found.low:+.1f} to {found.high:+.1f})"

    rows = [
        [method, difference(summary.accuracy, method), difference(summary.excess, method)]
        for method in summary.methods
        if method != DEFAULT
    ]
    return markdown_table([f"{DEFAULT} minus", "accuracy", "excess"], rows)


def tasks_table(summary: Summary) -> str:
    """By task: accuracy over never stopping, and excess, of the default and the usual split."""
    gains = [by_task(summary.accuracy[m] - summary.accuracy[NEVER]) for m in (DEFAULT, SPLIT)]
    excesses = [by_task(summary.excess[method]) for method in (DEFAULT, SPLIT, NEVER)]
    rows = [
        [
            task,
            *(f"{gain[task]:+.1f}" if task in gain else "" for gain in gains),
            *(f"{excess[task]:.1f}" for excess in excesses),
        ]
        for task in summary.tasks
    ]
    header = ["task", "gain", "split's gain", "excess %", "split's excess", "last epoch's excess"]
    return markdown_table(header, rows)


def plot(summary: Summary) -> Figure:
    """Accuracy, excess and compute side by side, with one row for each method."""
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    panels = figure.subplots(1, 3, sharey=True, width_ratios=[3, 3, 2])
    for row, method in enumerate(summary.methods):
        is_ours = method not in (NEVER, SPLIT, REFIT, SAME_RULE)
        colour, marker = ("#0072B2", "o") if is_ours else ("#D55E00", "s")
        gain = summary.accuracy[method] - summary.accuracy[NEVER]
        measures = gain, summary.excess[method], summary.compute[method]
        for panel, found in zip(panels, map(mean, measures), strict=True):
            panel.hlines(row, found.low, found.high, color=colour)
            panel.plot(found.value, row, color=colour, marker=marker)
    labels = (
        "accuracy over never stopping,\npercentage points",
        "excess test loss, %\n(lower is better)",
        "compute,\nin plain fits",
    )
    for panel, label in zip(panels, labels, strict=True):
        panel.axvline(0, color="0.4", linestyle=":", zorder=0)
        panel.set_xlabel(label)
        panel.grid(color="0.92")
    panels[0].set_yticks(range(len(summary.methods)), summary.methods)
    panels[0].invert_yaxis()
    figure.suptitle(
        f"{len(summary.tasks)} tasks, 95% intervals. Circles use a shadow.", fontsize="medium"
    )
    return figure
