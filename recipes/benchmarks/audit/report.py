"""The audit benchmark's tables and plot. Every mean over tasks gives each the same weight."""

import pandas as pd
from matplotlib.figure import Figure

from torchstab.recipes.benchmarks.audit.audited import AUDIT, STOPPED
from torchstab.recipes.benchmarks.audit.by_hand import AUM, CLEANLAB, CLEANLAB_BEST, MAPIE, SPLIT
from torchstab.recipes.benchmarks.audit.truth import COVERAGES
from torchstab.recipes.benchmarks.harness import markdown_tables

MEASURES = ("loss", "accuracy", "AUROC", "F1", "recall")
LABEL_FIGURES = ("average precision", "F1 of the flags", "clean labels flagged")
_BINARY_FIGURES = ["risk minus prevalence", "sensitivity", "rare class held"]
_STYLES = {
    AUDIT: ("#0072B2", "o"),
    CLEANLAB: ("#D55E00", "s"),
    CLEANLAB_BEST: ("#E69F00", "D"),
    AUM: ("#009E73", "^"),
}


def estimates(results: pd.DataFrame, measure: str) -> pd.DataFrame:
    """By task: the estimate's error and its interval, beside a 20% split's.

    An interval of 1.96 errors to each side is what a split would need to cover 95%.
    """
    misses = results[f"{measure} estimate"] - results[f"{measure} test"]
    error = _by_task(misses**2)[AUDIT] ** 0.5
    split_error = _by_task(results[f"{measure} squared error"])[SPLIT] ** 0.5
    covered, width = (_by_task(results[f"{measure} {name}"]) for name in ("covered", "width"))
    columns = {
        "bias": _by_task(misses)[AUDIT],
        "error": error,
        "error over a split's": error / split_error,
        "width over a split's": width[AUDIT] / (2 * 1.96 * split_error),
        "covered": covered[AUDIT],
        "after a stop": covered[STOPPED],
    }
    return pd.DataFrame(columns)


def prediction_sets(results: pd.DataFrame, coverage: float) -> pd.DataFrame:
    """By task: how often sets or intervals hold the truth, and their size beside the peers'."""
    shares, sizes = (results[f"{coverage:.0%} {name}"] for name in ("held", "size"))
    spread, held, size = _by_task(shares, "std"), _by_task(shares), _by_task(sizes)
    columns = {
        "held": held.get(AUDIT),
        "after a stop": held.get(STOPPED),
        "split held": held[SPLIT],
        "MAPIE held": held[MAPIE],
        "spread over the split's": spread[AUDIT] / spread[SPLIT],
        "size over the split's": size[AUDIT] / size[SPLIT],
        "size over MAPIE's": size[AUDIT] / size[MAPIE],
    }
    return pd.DataFrame(columns)


def tables(results: pd.DataFrame) -> tuple[str, str]:
    """The means over tasks, and each task's own figures."""
    labels = {name: _by_task(results[name]) for name in LABEL_FIGURES if name in results}
    measures = {name: estimates(results, name) for name in MEASURES if f"{name} test" in results}
    sets = {f"{coverage:.0%} sets": prediction_sets(results, coverage) for coverage in COVERAGES}
    ours = results.query("method == @AUDIT")
    main: dict[str, pd.DataFrame] = {
        "method": _means(labels).T,
        "estimate": _means(measures).drop(columns=["bias", "error"]),
        "calibration": _means(sets),
        "two seeds": ours.filter(like="told apart").agg(["sum", "count"]).T,
    }
    binary = (
        ours.reindex(columns=_BINARY_FIGURES).groupby("task", sort=False).mean().dropna(how="all")
    )
    details = {**labels, **measures, **sets, "a rare class": binary}
    return markdown_tables(main), markdown_tables(details)


def plot(results: pd.DataFrame) -> Figure:
    """Precision and F1 for each task with wrong labels, and the flags on each clean one."""
    figure = Figure(figsize=(12, 6), layout="constrained")
    panels = figure.subplots(1, 3)
    for panel, name in zip(panels, LABEL_FIGURES, strict=True):
        table = _by_task(results[name])
        for method in [method for method in _STYLES if method in table]:
            colour, marker = _STYLES[method]
            style = {"color": colour, "zorder": 3 if method == AUDIT else 2, "label": method}
            panel.plot(table[method], table.index, marker, **style)
        panel.set_title(name, fontsize="medium")
        panel.set_xlim(0, None if name == LABEL_FIGURES[-1] else 1)
        panel.invert_yaxis()
        panel.grid(color="0.92")
    panels[1].tick_params(labelleft=False)
    handles, names = panels[0].get_legend_handles_labels()
    figure.legend(handles, names, loc="outside lower center", ncols=len(names), frameon=False)
    return figure


def _by_task(values: pd.Series, statistic: str = "mean") -> pd.DataFrame:
    """Tasks x methods, over the seeds, in the order in which the tasks ran."""
    values = values.dropna()
    table: pd.DataFrame = values.groupby(["task", "method"]).agg(statistic).unstack()
    return table.loc[values.index.unique("task"), values.index.unique("method")]


def _means(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    return pd.DataFrame({name: table.mean() for name, table in tables.items()}).T
