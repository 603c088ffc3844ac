"""The stopping benchmark's tables and plot.

Every task counts the same in a mean, however many seeds it has. Intervals come from a bootstrap of
the seeds within each task: they say what other seeds would give, not what other tasks would.
"""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from torchstab.recipes.benchmarks.harness import markdown_tables
from torchstab.recipes.benchmarks.stopping.trial import DEFAULT, NEVER, REFIT, SAME_RULE, SPLIT

RESAMPLES = 10_000
MAIN_METHODS = [NEVER, SPLIT, REFIT, SAME_RULE, DEFAULT]


def mean_and_interval(values: pd.Series) -> tuple[float, float, float]:
    """The mean of the tasks' means, and its 95% interval. A difference gives a paired one."""
    rng, tasks = np.random.default_rng(0), values.dropna().groupby(level=0)
    # One seed fewer undoes the bootstrap's underestimate of the variance in small samples.
    means = [rng.choice(own, (RESAMPLES, max(len(own) - 1, 1))).mean(1) for _, own in tasks]
    low, high = np.quantile(np.mean(means, 0), [0.025, 0.975])
    return float(tasks.mean().mean()), float(low), float(high)


def tables(results: pd.DataFrame) -> tuple[str, str]:
    """The main tables, and those of each task and of the other rules."""
    gain, excess = _gain(results), results["excess %"].unstack()
    differences = {
        method: [
            "{:+.1f} ({:+.1f} to {:+.1f})".format(*mean_and_interval(own[DEFAULT] - own[method]))
            for own in (gain, excess)
        ]
        for method in MAIN_METHODS[:-1]
    }
    by_task = {
        "gain": gain[DEFAULT],
        "split's gain": gain[SPLIT],
        "excess %": excess[DEFAULT],
        "split's excess": excess[SPLIT],
        "last epoch's excess": excess[NEVER],
    }
    methods_run = results.groupby(["task", "seed"])["compute"].transform("size")
    main = {
        "method": _by_method(results).loc[MAIN_METHODS],
        f"{DEFAULT} minus": pd.DataFrame(differences, ["accuracy", "excess"]).T,
    }
    details = {
        "task": pd.DataFrame(by_task).groupby("task").mean().loc[results.index.unique("task")],
        "trials with every rule": _by_method(results[methods_run == methods_run.max()]),
    }
    return markdown_tables(main, ".1f"), markdown_tables(details, ".1f")


def plot(results: pd.DataFrame) -> Figure:
    """Accuracy, excess and compute side by side, with one row for each method."""
    figure = Figure(figsize=(9, 3), layout="constrained")
    measures = {
        "accuracy over never stopping,\npercentage points": _gain(results),
        "excess test loss, %\n(lower is better)": results["excess %"].unstack(),
        "compute,\nin plain fits": results["compute"].unstack(),
    }
    panels = figure.subplots(1, 3, sharey=True, width_ratios=[3, 3, 2])
    for panel, (label, measure) in zip(panels, measures.items(), strict=True):
        for method in MAIN_METHODS:
            value, low, high = mean_and_interval(measure[method])
            colour, marker = ("#0072B2", "o") if method == DEFAULT else ("#D55E00", "s")
            panel.plot([low, high], [method, method], color=colour)
            panel.plot([value], [method], color=colour, marker=marker)
        panel.axvline(0, color="0.4", linestyle=":", zorder=0)
        panel.set_xlabel(label)
        panel.grid(color="0.92")
    panels[0].invert_yaxis()
    figure.suptitle(f"{len(results.index.unique('task'))} tasks, 95% intervals", fontsize="medium")
    return figure


def _gain(results: pd.DataFrame) -> pd.DataFrame:
    accuracy = results["accuracy %"].unstack()
    return accuracy.sub(accuracy[NEVER], axis=0)


def _by_method(results: pd.DataFrame) -> pd.DataFrame:
    by_task = results.groupby(["method", "task"], sort=False).mean()
    return by_task.groupby("method", sort=False).mean()
