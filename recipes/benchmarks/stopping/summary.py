"""Means over trials, with paired intervals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from torchstab.recipes.benchmarks.stopping.trial import Trial

RESAMPLES = 10_000


class Estimate(NamedTuple):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float


class Summary:
    """Each measure as a table with a row for each task and seed, and a column for each method.

    Every task counts the same in a mean, however many seeds it has. Intervals come from a bootstrap
    of the seeds within each task, the same for every method. They say what other seeds would give
    on these tasks, not what other tasks would give.

    Attributes:
        methods: Those that every one of the trials has.
        excess: Percent by which the test loss exceeds the trial's `best_loss`.
        plain_excess: The same without a temperature.
        accuracy: In percent, on the tasks that have classes.
        compute: As a multiple of one plain fit to the last epoch.
    """

    def __init__(self, trials: Sequence[Trial]) -> None:
        self.tasks = list(dict.fromkeys(trial["task"] for trial in trials))
        self.methods = [m for m in trials[0]["results"] if all(m in t["results"] for t in trials)]
        index = pd.Index([trial["task"] for trial in trials])

        def gather(field: str) -> pd.DataFrame:
            rows = [[dict(t["results"][method])[field] for method in self.methods] for t in trials]
            return pd.DataFrame(rows, index, self.methods, float)

        best = np.array([[trial["best_loss"]] for trial in trials])
        self.excess = 100 * (gather("loss") / best - 1)
        self.plain_excess = 100 * (gather("plain_loss") / best - 1)
        self.accuracy = 100 * gather("accuracy").dropna()
        self.compute = gather("compute")


def by_task(values: pd.Series) -> pd.Series:
    """The mean of each task's trials."""
    return values.groupby(level=0, sort=False).mean()


def mean(values: pd.Series) -> Estimate:
    """The mean of the tasks' means. Give it a difference for a paired interval."""
    rng, means = np.random.default_rng(0), []
    for _, own in values.groupby(level=0):
        # One seed fewer undoes the bootstrap's underestimate of the variance in small samples.
        means.append(rng.choice(own.to_numpy(), (RESAMPLES, max(len(own) - 1, 1))).mean(1))
    low, high = np.quantile(np.mean(means, 0), [0.025, 0.975])
    return Estimate(float(by_task(values).mean()), float(low), float(high))
