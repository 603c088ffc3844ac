"""How a shadow's training data differs from the model's: examples replaced, or left out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from torchstab.errors import plain

Key = int | str
"""An index into a map-style dataset, or what `example_key` returns for an example of a stream."""


class Swap:
    """Replace one training example, or a block of them, in the data of one shadow.

    Args:
        index: The example or examples to take out, as indices of the DataLoader's dataset.
        replacement: For each of them, the index of the example that takes its place.
        source: The dataset that `replacement` indexes. By default, the training set.

    Example:
        >>> Swap([3, 8], [7, 1]).pairs
        {3: 7, 8: 1}
    """

    def __init__(
        self,
        index: Key | Iterable[Key],
        replacement: Key | Iterable[Key],
        source: Any = None,
    ) -> None:
        self.indices = as_keys(index)
        self.replacements = as_keys(replacement)
        self.source = source
        if not self.indices or len(self.indices) != len(self.replacements):
            raise ValueError(
                f"A Swap needs one replacement for each index, and at least one of each; got "
                f"{len(self.indices)} indices and {len(self.replacements)} replacements."
            )
        self.pairs = dict(zip(self.indices, self.replacements, strict=True))
        if len(self.pairs) < len(self.indices):
            repeated = Counter(self.indices).most_common(1)[0][0]
            raise ValueError(f"A Swap replaces example {repeated!r} twice. List each index once.")
        inside = [new for old, new in self.pairs.items() if new != old and new in self.pairs]
        if source is None and inside:
            raise ValueError(
                f"Replacement {inside[0]!r} lies inside the block that this Swap takes out, so the "
                f"shadow would still train on it. Choose replacements outside the block, or pass "
                f"source=."
            )

    @property
    def is_null(self) -> bool:
        """Whether every example is replaced by itself."""
        return self.source is None and self.indices == self.replacements

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Swap) and self.pairs == other.pairs and self.source is other.source

    def __hash__(self) -> int:
        return hash(frozenset(self.pairs.items()))

    def __repr__(self) -> str:
        source = "" if self.source is None else f", source={type(self.source).__name__}"
        if len(self.indices) == 1:
            return f"Swap({self.indices[0]!r}, {self.replacements[0]!r}{source})"
        if len(self.indices) > 8:
            return f"Swap(<block of {len(self.indices)}>{source})"
        return f"Swap({list(self.indices)}, {list(self.replacements)}{source})"


class LeaveOut:
    """Leave some training examples out of the data of one shadow.

    The shadow takes each of the model's batches without them. If the step needs batches of one
    size, the rows that remain are repeated. If too few remain, other training examples are added.

    Args:
        indices: The examples, as indices of the DataLoader's dataset.

    Example:
        >>> LeaveOut([3, 8]).indices
        (3, 8)
    """

    # What a `Swap` also has. Nothing takes the examples' place.
    replacements: tuple[Key, ...] = ()
    source = None

    def __init__(self, indices: Key | Iterable[Key]) -> None:
        self.indices = tuple(dict.fromkeys(as_keys(indices)))
        if not self.indices:
            raise ValueError("LeaveOut needs at least one index; got none.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LeaveOut) and set(self.indices) == set(other.indices)

    def __hash__(self) -> int:
        return hash(frozenset(self.indices))

    def __repr__(self) -> str:
        count = len(self.indices)
        return f"LeaveOut({f'<block of {count}>' if count > 8 else list(self.indices)})"


DataChange = Swap | LeaveOut
"""What makes a shadow's data differ from the model's."""


def draw_swaps(
    count: int, candidates: Sequence[Key], *, replacements: Any = None, seed: int = 0
) -> list[Swap]:
    """Draw one-point swaps of distinct examples, without touching global random state.

    Args:
        count: How many swaps to draw.
        candidates: The indices that training can meet.
        replacements: A dataset of fresh examples. By default, other training examples serve.
        seed: The same seed gives the same swaps.
    """
    size = len(candidates)
    if count > size or (replacements is None and size < 2):
        raise ValueError(
            f"Cannot draw {count} swaps from the {size} examples that training can meet. "
            f"Ask for fewer swaps, or train on more data."
        )
    if replacements is not None and count > len(replacements):
        raise ValueError(
            f"{count} swaps need {count} replacements, but replacements= holds "
            f"{len(replacements)}. Pass more, or ask for fewer swaps."
        )
    rng = np.random.default_rng(seed)
    order = rng.choice(size, min(size, 2 * count), replace=False)
    taken = [candidates[i] for i in order[:count]]
    if replacements is not None:
        fresh = rng.choice(len(replacements), count, replace=False)
        return [Swap(old, int(new), replacements) for old, new in zip(taken, fresh, strict=True)]
    # A shift of the drawn order pairs no example with itself, and uses no replacement twice.
    shifted = np.roll(order, -(count if count < len(order) else 1))[:count]
    return [Swap(old, candidates[new]) for old, new in zip(taken, shifted, strict=True)]


def as_keys(value: Any) -> tuple[Key, ...]:
    """One key or several, of Python, NumPy or torch, as plain values."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    values = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    keys = []
    for key in values:
        key = key if type(key) is int else plain(key)
        if isinstance(key, bool) or not isinstance(key, int | str):
            raise TypeError(f"Examples are named by integer indices or lists of them; got {key!r}.")
        keys.append(key)
    return tuple(keys)
