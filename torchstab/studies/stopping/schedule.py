"""Whether a schedule will still lower the learning rate, which often lowers the loss again."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from torchstab.studies.run import Optimization, Progress, Run

ANNEALED = 0.01
"""A schedule has done its work once the learning rate is this share of its peak."""
GRACE = 5
"""A lower rate, or a new objective, gets this many checks to show what it can do."""


@dataclass
class Schedule:
    """What the learning rates have done so far.

    Attributes:
        latest: The rate of each parameter group, at the last step.
        peaks: The highest so far.
        checks_since_fall: None if no rate has fallen.
        falls_at: In epochs, when a rate was last foreseen to fall, which saves looking again.
    """

    latest: list[float] = field(default_factory=list)
    peaks: list[float] = field(default_factory=list)
    checks_since_fall: int | None = None
    falls_at: float = 0.0

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        """Note the rates of one step."""
        rates = _rates(*optimizers)
        if _any_fell(rates, self.latest):
            self.checks_since_fall = 0
        self.peaks = [*map(max, rates, self.peaks), *rates[len(self.peaks) :]]
        self.latest = rates

    def is_unfinished(self, progress: Progress, run: Run) -> bool:
        """Whether a rate has only just fallen or will fall further, and is not yet annealed."""
        with run.original.surroundings.scratch():  # Looking ahead calls the user's functions.
            is_annealing = self._is_annealing(run.optimization, progress)
        return run.original.processes.gather(is_annealing)[0]

    def _is_annealing(self, optimization: Optimization, progress: Progress) -> bool:
        if all(
            rate <= ANNEALED * peak for rate, peak in zip(self.latest, self.peaks, strict=False)
        ):
            return False
        schedulers = optimization.schedulers
        if any(isinstance(each, ReduceLROnPlateau) and can_reduce(each) for each in schedulers):
            return True
        if progress.planned_epochs is None:  # No other kind is known to come to an end.
            return False
        has_just_fallen = self.checks_since_fall is not None and self.checks_since_fall <= GRACE
        is_falling = _any_fell(_rates(*optimization.optimizers), self.latest)
        now = max(progress.epoch + progress.epoch_fraction, 1e-9)
        if has_just_fallen or is_falling or now < self.falls_at < progress.planned_epochs:
            return True
        # A scheduler steps for the rest of the run as often as it has so far.
        falls = [next_fall(each, progress.planned_epochs / now - 1) for each in schedulers]
        self.falls_at = now * (1 + max(falls, default=0.0))
        return any(falls)


def next_fall(scheduler: LRScheduler, ahead: float) -> float:
    """When the rate will next fall, or 0 if it will not within `ahead`.

    Both are multiples of the steps that `scheduler` has taken.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            optimizer = SGD([torch.zeros(0)])
            optimizer.defaults = dict(scheduler.optimizer.defaults)
            optimizer.param_groups = [
                copy.deepcopy({**group, "params": []}) for group in scheduler.optimizer.param_groups
            ]
            trial = _copied(scheduler, optimizer)
            rates, taken = _rates(optimizer), _steps_taken(scheduler)
            # The step that ends the run sets a rate that nothing uses.
            for step in range(1, round(ahead * taken)):
                trial.step()
                before, rates = rates, _rates(optimizer)
                if _any_fell(rates, before):
                    return step / taken
    except Exception:  # A scheduler that needs more than `step()` is judged by what it has done.
        return 0.0
    return 0.0


def _copied(scheduler: Any, optimizer: Optimizer) -> Any:
    """A copy that drives `optimizer`. Its functions are shared, as they may hold the model."""

    def part(value: Any) -> Any:
        if isinstance(value, LRScheduler):
            return _copied(value, optimizer)
        if isinstance(value, list | tuple):
            return [part(item) for item in value]
        if isinstance(value, torch.Tensor):
            return value.clone()
        if isinstance(value, Optimizer):
            return optimizer
        return copy.copy(value) if callable(value) else value

    trial = copy.copy(scheduler)
    vars(trial).update({name: part(value) for name, value in vars(scheduler).items()})
    return trial


def _steps_taken(scheduler: LRScheduler) -> int:
    # A ChainedScheduler does not count, but its parts do.
    lists = (value for value in vars(scheduler).values() if isinstance(value, list | tuple))
    parts = [item for items in lists for item in items if isinstance(item, LRScheduler)]
    return max(getattr(each, "last_epoch", 0) for each in (scheduler, *parts))


def can_reduce(scheduler: ReduceLROnPlateau) -> bool:
    """Whether a rate is still above its floor."""
    floors = zip(_rates(scheduler.optimizer), scheduler.min_lrs, strict=False)
    return any(rate - max(rate * scheduler.factor, low) > scheduler.eps for rate, low in floors)


def _any_fell(rates: Sequence[float], before: Sequence[float]) -> bool:
    return any(now < (1 - 1e-9) * old for now, old in zip(rates, before, strict=False))


def _rates(*optimizers: Optimizer) -> list[float]:
    return [float(group.get("lr") or 0.0) for each in optimizers for group in each.param_groups]
