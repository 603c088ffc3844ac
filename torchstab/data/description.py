"""What the user says about their data. A run has one description, which all its studies share."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from torchstab.data.streams import ExampleKey
from torchstab.errors import plain, require_count

Column = Sequence[Hashable] | Mapping[Any, Hashable]
"""A value for each example: a list, an array, a table of columns, or for a stream a mapping."""

Predict = Callable[[Any, Any], Any]
"""Takes a model and a batch, and returns the model's outputs."""

Show = Callable[[Any], Any]
"""Takes an example's index, and returns a picture, text, a dict of values, or a tuple of these."""


@dataclass(eq=False)
class DataDescription:
    """The studies' arguments of the same names. None means that the user did not say."""

    groups: Column | None = None
    gap: int | None = None
    stratify: bool | Column | None = None
    deduplicate: bool | None = None
    eval_dataset: Any = None
    example_key: ExampleKey | None = None
    predict: Predict | None = None
    show: Show | None = None

    def __post_init__(self) -> None:
        if self.gap is not None:
            self.gap = require_count("gap", self.gap, 0)
        if isinstance(plain(self.stratify), bool):
            self.stratify = bool(self.stratify)
        if self.deduplicate is not None:
            self.deduplicate = bool(self.deduplicate)
        require_examples("eval_dataset", self.eval_dataset)
        for name in ("example_key", "predict", "show"):
            if (function := getattr(self, name)) is not None and not callable(function):
                raise TypeError(f"{name}= must be a function; got {function!r}.")

    @classmethod
    def merged(cls, descriptions: Sequence[DataDescription]) -> DataDescription:
        """All that any of `descriptions` says. Raise if two of them disagree."""
        merged = {}
        for name in (field.name for field in fields(cls)):
            given = [value for each in descriptions if (value := getattr(each, name)) is not None]
            if not all(_agree(name, given[0], other) for other in given[1:]):
                raise ValueError(
                    f"Two studies of this run were given a different {name}=. It describes the "
                    f"data, and holds for all of them: pass the same object, or pass it only once."
                )
            merged[name] = given[0] if given else None
        return cls(**merged)


def require_examples(name: str, dataset: Any) -> None:
    """Raise unless the argument `name` is None, or a map-style dataset with something in it."""
    if dataset is None:
        return
    if not (hasattr(dataset, "__len__") and "__getitem__" in dir(dataset)):
        raise TypeError(
            f"{name}= must be a map-style Dataset, with a length and indices; got "
            f"{type(dataset).__name__}. For a DataLoader, pass its .dataset."
        )
    if len(dataset) == 0:
        raise ValueError(f"{name}= is empty. Pass a Dataset with examples, or leave it out.")


def as_plain(column: Any) -> Any:
    """An array, a tensor or a table as nested tuples of Python values, with None for missing."""
    if isinstance(column, Mapping):
        return {key: as_plain(value) for key, value in column.items()}
    column = column.to_numpy() if hasattr(column, "to_numpy") else column
    column = column.tolist() if hasattr(column, "tolist") else column
    if isinstance(column, Sequence) and not isinstance(column, str | bytes):
        return tuple(map(as_plain, column))
    # NaN and NaT do not equal themselves, and pandas' NA cannot say.
    return column if (column == column) is True else None


def _agree(name: str, first: Any, second: Any) -> bool:
    if name in ("groups", "stratify"):
        return first is second or bool(as_plain(first) == as_plain(second))
    return first is second or (name != "eval_dataset" and bool(first == second))
