"""What torchstab raises and warns."""

import warnings


class UnsupportedSetupError(ValueError):
    """The run cannot be measured truly. The message gives the cause and what to do."""


class StabilityWarning(UserWarning):
    """Some readings are missing, or mean something other than usual. Training goes on."""


def warn(message: str) -> None:
    """Issue a `StabilityWarning`."""
    warnings.warn(message, StabilityWarning, stacklevel=2)


def describe(error: BaseException) -> str:
    """An exception on one line, for use inside a message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def require_count(name: str, value: object, least: int) -> None:
    """Raise unless the argument `name` is an integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}; got {value!r}.")
