"""What torchstab raises and warns."""

import math
import numbers
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self, cast


class UnsupportedSetupError(ValueError):
    """The run cannot be measured truly. The message gives the cause and what to do."""


class StabilityWarning(UserWarning):
    """Some readings are missing, or mean something other than usual. Training goes on."""


class Problems:
    """Collects what is wrong with a set-up, and raises it all at once when its block ends.

    Example:
        >>> with Problems() as problems:
        ...     for name in ("folds", "seed"):
        ...         with problems.collected():
        ...             require_count(name, -1, 0)
        Traceback (most recent call last):
        ValueError: There are 2 problems:
        1. folds must be an integer of at least 0; got -1.
        2. seed must be an integer of at least 0; got -1.
    """

    def __init__(self) -> None:
        self._errors: list[Exception] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        distinct = list({str(error): error for error in self._errors}.values())
        if kind is not None or not distinct:
            return
        if len(distinct) == 1:
            raise distinct[0]
        is_refusal = any(isinstance(error, UnsupportedSetupError) for error in distinct)
        lines = (f"{number}. {error}" for number, error in enumerate(distinct, 1))
        message = "\n".join([f"There are {len(distinct)} problems:", *lines])
        raise (UnsupportedSetupError if is_refusal else ValueError)(message) from distinct[0]

    def refuse(self, message: str) -> None:
        """Add an `UnsupportedSetupError`."""
        self._errors.append(UnsupportedSetupError(message))

    @contextmanager
    def collected(self) -> Iterator[None]:
        """Add the `ValueError` that the body raises, and go on."""
        try:
            yield
        except ValueError as error:
            self._errors.append(error)


def warn(message: str) -> None:
    """Issue a `StabilityWarning`."""
    warnings.warn(message, StabilityWarning, stacklevel=2)


def describe(error: BaseException) -> str:
    """An exception on one line, for use inside a message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def plain(value: object) -> object:
    """A NumPy or torch scalar as the Python value that a checkpoint can hold; else `value`."""
    return value.item() if getattr(value, "ndim", None) == 0 and hasattr(value, "item") else value


def require_count(name: str, value: object, least: int) -> int:
    """The argument `name` as a Python int. Raise unless it is an integer of at least `least`."""
    value = plain(value)
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}; got {value!r}.")
    return value


def require_number(
    name: str,
    value: object,
    *,
    least: float = -math.inf,
    most: float = math.inf,
    below: float = math.inf,
) -> float:
    """The argument `name` as a Python float. Raise unless it is finite and within the limits."""
    if getattr(value, "shape", None) == (1,):  # As torch's optimizers take a learning rate.
        value = cast(Any, value)[0]
    value = plain(value)
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number; got {value!r}.")
    if not least <= (number := float(value)) <= most or number >= below:
        interval = f"[{least}, {most}]" if most < below else f"[{least}, {below})"
        raise ValueError(f"{name} must be a number in {interval}; got {value!r}.")
    return number
