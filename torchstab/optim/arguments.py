"""Checks of the numbers that users pass."""

import math
from numbers import Integral, Real

from torch import Tensor


def check_number(
    name: str, value: object, *, least: float = 0, most: float = math.inf, below: float = math.inf
) -> float:
    """Return `value` as a float, if it is finite, at least `least`, and within the upper limit."""
    number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if isinstance(number, Real) and least <= float(number) <= most and float(number) < below:
        return float(number)
    interval = f"[{least}, {most}]" if most < below else f"[{least}, {below})"
    raise ValueError(f"{name} must be a number in {interval}, got {value!r}.")


def check_integer(name: str, value: object, *, least: int) -> int:
    """Return `value` as an int, if it is a whole number of at least `least`."""
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least:
        return int(value)
    raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}.")
