"""What every bound returns, and the checks that they share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from torchstab.errors import require_count

Status = Literal["proved", "conjectured", "order"]
Schedule = float | Sequence[float] | NDArray[np.float64]
"""One value for all steps, or a value for each step."""

MAX_STEPS = 10_000_000


@dataclass(frozen=True)
class Bound:
    """A number from the theory, with how far it can be trusted.

    Attributes:
        value: The number itself, on the scale of the loss unless its function says otherwise.
        status: "proved", "conjectured", or "order" where the constant factor is not established.
        assumptions: When it holds, in words.
        distance: For a stability bound, the matching bound on the parameter distance, if any.
    """

    value: float
    status: Status
    assumptions: str
    distance: float | None = None

    def __float__(self) -> float:
        return self.value


def require_positive(**values: float) -> None:
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, Real) or not 0 < value < math.inf:
            raise ValueError(f"{name} must be a finite number above 0; got {value!r}.")


def require_counts(**values: int) -> None:
    for name, value in values.items():
        require_count(name, value, 1)


def require_curvature(smoothness: float, strong_convexity: float) -> None:
    require_positive(smoothness=smoothness)
    if not 0 <= strong_convexity <= smoothness:
        raise ValueError(
            f"strong_convexity is the least curvature and smoothness the greatest, so it must lie "
            f"between 0 and {smoothness:g}; got {strong_convexity!r}."
        )


def per_step(name: str, schedule: Schedule, steps: int) -> NDArray[np.float64]:
    """Spell out a schedule's first `steps` values."""
    require_counts(steps=steps)
    if steps > MAX_STEPS:
        raise ValueError(f"The bounds take at most {MAX_STEPS:,} steps; got {steps:,}.")
    values = np.asarray(schedule, dtype=np.float64)
    if values.ndim == 0:
        values = np.broadcast_to(values, steps)
    if values.ndim > 1 or len(values) < steps:
        raise ValueError(
            f"{name} must be one number, or a flat list with a value for each of the {steps} "
            f"steps; got shape {values.shape}."
        )
    values = values[:steps]
    if not (np.isfinite(values) & (values >= 0)).all():
        raise ValueError(f"Every value of {name} must be finite, and 0 or more.")
    return values


def step_sizes(lr: Schedule, steps: int, smoothness: float) -> NDArray[np.float64]:
    """Spell out a schedule on which gradient steps cannot push two runs apart."""
    require_positive(smoothness=smoothness)
    rates = per_step("lr", lr, steps)
    if not is_small_step(rates.max(), smoothness):
        raise ValueError(
            f"This bound needs lr <= 1/smoothness = {1 / smoothness:g}; got {rates.max():g}. "
            f"It says nothing about larger steps."
        )
    return rates


def is_small_step(lr: float, smoothness: float) -> bool:
    """Whether lr <= 1/smoothness, up to the rounding of that division."""
    return bool(lr * smoothness <= 1 + 1e-12)


def constant_step(rates: NDArray[np.float64], subject: str) -> float:
    if rates.min() != rates.max() or rates[0] == 0:
        raise ValueError(f"{subject} is known only for a constant lr above 0. Pass one number.")
    return float(rates[0])


def require_heavy_ball_step(lr: float, momentum: float, smoothness: float) -> None:
    require_positive(smoothness=smoothness)
    if not 0 <= momentum < 1:
        raise ValueError(f"momentum must be at least 0 and below 1; got {momentum!r}.")
    if lr * smoothness >= 1 - momentum:
        raise ValueError(
            f"This bound needs lr < (1 - momentum)/smoothness = {(1 - momentum) / smoothness:g}; "
            f"got {lr:g}. It says nothing about larger steps."
        )
