"""Means over trials, with paired intervals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torchstab.recipes.benchmarks.stopping.trial import Trial

RESAMPLES = 10_000


class Estimate(NamedTuple):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float


class Summary:
    """Each measure as one array per method, of tasks by seeds.

    Intervals come from a bootstrap of the seeds within each task, the same for every method. They
    say what other seeds would give on these tasks, not what other tasks would give.

    Attributes:
        excess: Percent by which the test loss exceeds the trial's `best_loss`.
        accuracy: In percent, on the tasks that have classes.
        compute: As a multiple of one plain fit to the last epoch.
    """

    def __init__(self, trials: Sequence[Trial]) -> None:
        self.tasks = list(dict.fromkeys(trial["task"] for trial in trials))
        self.methods = list(trials[0]["results"])
        grid = [[trial for trial in trials if trial["task"] == task] for task in self.tasks]
        self.seeds = len(grid[0])

        def gather(field: str) -> dict[str, np.ndarray]:
            return {
                method: np.array(
                    [[dict(trial["results"][method])[field] for trial in row] for row in grid],
                    float,
                )
                for method in self.methods
            }

        best = np.array([[trial["best_loss"] for trial in row] for row in grid])
        self.excess = {method: 100 * (loss / best - 1) for method, loss in gather("loss").items()}
        self.accuracy = {
            method: 100 * values[~np.isnan(values[:, 0])]
            for method, values in gather("accuracy").items()
        }
        self.compute = gather("compute")

    def better(self, methods: Sequence[str]) -> str:
        """The method with the least mean excess."""
        return min(methods, key=lambda method: float(self.excess[method].mean()))


def mean(values: np.ndarray) -> Estimate:
    """The mean of an array of tasks by seeds. Give it a difference for a paired interval."""
    return _estimate(values.mean(), _resampled_means(values))


def ratio(above: np.ndarray, below: np.ndarray) -> Estimate:
    """The ratio of two means over the same trials."""
    return _estimate(above.mean() / below.mean(), _resampled_means(above) / _resampled_means(below))


def _resampled_means(values: np.ndarray) -> np.ndarray:
    tasks, seeds = values.shape
    # Drawing one seed fewer undoes the bootstrap's underestimate of the variance in small samples.
    picks = np.random.default_rng(0).integers(seeds, size=(RESAMPLES, tasks, seeds - 1))
    means: np.ndarray = np.take_along_axis(values[None], picks, 2).mean((1, 2))
    return means


def _estimate(value: float, resampled: np.ndarray) -> Estimate:
    return Estimate(float(value), *np.quantile(resampled, [0.025, 0.975]).tolist())
