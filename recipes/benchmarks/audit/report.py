"""The benchmark's tables, in Markdown, and its plot. Every mean gives each task the same weight."""

from collections.abc import Sequence
from statistics import fmean

import pandas as pd
from matplotlib.figure import Figure

from torchstab.recipes.benchmarks.audit.trial import (
    AUM,
    CLEANLAB,
    CLEANLAB_BEST,
    OURS,
    Guess,
    Trial,
)
from torchstab.recipes.benchmarks.running import markdown_table

_STYLES = {
    OURS: ("#0072B2", "o"),
    CLEANLAB: ("#D55E00", "s"),
    CLEANLAB_BEST: ("#E69F00", "D"),
    AUM: ("#009E73", "^"),
}


def labels(trials: Sequence[Trial], field: str) -> pd.DataFrame:
    """Tasks x methods: the mean of "precision", "f1" or "flagged"."""
    own = [(f"{t['data']}, {t['noise']}", dict(t)[field]) for t in trials if field in t]
    tasks, rows = zip(*own, strict=True)
    return pd.DataFrame(rows, tasks).groupby(level=0, sort=False).mean()


def estimates(trials: Sequence[Trial]) -> pd.DataFrame:
    """By measure and task: root mean square errors, and shares of the trials."""
    rows = []
    for trial in trials:
        for measure, guess in trial.get("stopped", {}).items():
            rows.append({"measure": measure, "task": trial["data"], "after a stop": _covers(guess)})
        for measure, guess in trial.get("last", {}).items():
            truth, splits = guess["truth"], trial["splits"][measure]
            rows.append(
                {
                    "measure": measure,
                    "task": trial["data"],
                    "bias": guess["value"] - truth,
                    "error": (guess["value"] - truth) ** 2,
                    "split": fmean((value - truth) ** 2 for value, _ in splits),
                    "own split": fmean((value - own) ** 2 for value, own in splits),
                    "width": guess["high"] - guess["low"],
                    "covered": _covers(guess),
                }
            )
    table = pd.DataFrame(rows).groupby(["measure", "task"], sort=False).mean()
    table[["error", "split", "own split"]] **= 0.5
    return table


def false_differences(trials: Sequence[Trial]) -> pd.DataFrame:
    """Tasks x measures: how often `compare` told two seeds of one set-up apart."""
    own = [trial for trial in trials if "differs" in trial]
    found = pd.DataFrame([t["differs"] for t in own], [t["data"] for t in own], dtype=float)
    return found.groupby(level=0, sort=False).mean()


def overview(trials: Sequence[Trial]) -> str:
    """Three short tables: labels, estimates and `compare`."""
    methods = pd.DataFrame(
        {
            "average precision": labels(trials, "precision").mean(),
            "F1": labels(trials, "f1").mean(),
            "clean labels flagged": labels(trials, "flagged").mean(),
        }
    ).reindex(labels(trials, "precision").columns)
    found = estimates(trials)
    shares = found[["covered", "after a stop"]].groupby("measure")
    measures = pd.DataFrame(
        {
            "error over a split's": (found["error"] / found["split"]).groupby("measure").mean(),
            "over its own model's": (found["error"] / found["own split"]).groupby("measure").mean(),
            "covered": shares.mean()["covered"],
            "after a stop": shares.mean()["after a stop"],
            "least covered task": shares.min().min(axis=1),
        }
    )
    seeds = false_differences(trials).mean().to_frame("two seeds told apart")
    parts = {"method": methods, "estimate": measures, "compare by": seeds}
    return "\n\n".join(_markdown(name, table) for name, table in parts.items())


def by_task(trials: Sequence[Trial]) -> str:
    """The same figures for each task."""
    found = estimates(trials)
    parts = {
        "average precision": labels(trials, "precision"),
        "F1": labels(trials, "f1"),
        "clean labels flagged": labels(trials, "flagged"),
        **{str(name): own.droplevel(0) for name, own in found.groupby("measure")},
        "two seeds told apart": false_differences(trials),
    }
    return "\n\n".join(_markdown(name, table) for name, table in parts.items())


def plot(trials: Sequence[Trial]) -> Figure:
    """Precision and F1 for each task with wrong labels, and the flags on each clean one."""
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    titles = {
        "precision": "Wrong labels: average precision",
        "f1": "Wrong labels: F1 of the flags",
        "flagged": "Clean labels: share flagged",
    }
    panels = figure.subplots(1, 3)
    for panel, (field, title) in zip(panels, titles.items(), strict=True):
        table = labels(trials, field)
        for method in [method for method in _STYLES if method in table]:
            colour, marker = _STYLES[method]
            style = {"color": colour, "zorder": 3 if method == OURS else 2, "label": method}
            panel.plot(table[method], table.index.str.removesuffix(", clean"), marker, **style)
        panel.set_title(title, fontsize="medium")
        panel.set_xlim(0, None if field == "flagged" else 1)
        panel.invert_yaxis()
        panel.grid(color="0.92")
    panels[1].tick_params(labelleft=False)
    handles, names = panels[0].get_legend_handles_labels()
    figure.legend(handles, names, loc="outside lower center", ncols=len(names), frameon=False)
    return figure


def _covers(guess: Guess) -> float:
    return float(guess["low"] <= guess["truth"] <= guess["high"])


def _markdown(name: str, table: pd.DataFrame) -> str:
    cells = table.map(lambda value: "" if pd.isna(value) else f"{value:.3f}")
    return markdown_table([name, *cells], ([str(key), *row] for key, row in cells.iterrows()))
