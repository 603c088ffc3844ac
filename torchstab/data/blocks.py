"""Choosing the blocks that shadows leave out, so that nothing of a block leaks back in."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchstab.data.survey import survey
from torchstab.data.training import TrainingData
from torchstab.errors import require_count
from torchstab.swaps import Key, Swap

DEFAULT_SHARE = 1 / 3
DEFAULT_LIMIT = 5000


@dataclass
class Block:
    """What one shadow leaves out.

    Attributes:
        swap: Takes out the scored examples, and those that would give them away.
        scored: The examples whose loss counts.
        units: For each scored example, a number that it shares with related examples.
    """

    swap: Swap
    scored: list[Key]
    units: list[int]


@dataclass
class BlockPlan:
    """How to choose blocks. The fields are `Stopping`'s arguments of the same names."""

    block: float | int | Sequence[Key] | Swap | None = None
    blocks: int = 1
    groups: Sequence[Hashable] | None = None
    gap: int | None = None
    stratify: bool | Sequence[Hashable] | None = None
    deduplicate: bool = True
    replacements: Any = None
    seed: int = 0

    def __post_init__(self) -> None:
        require_count("blocks", self.blocks, 1)
        if self.gap is not None:
            require_count("gap", self.gap, 0)
        if hasattr(self.block, "tolist"):
            self.block = self.block.tolist()  # type: ignore[union-attr]
        if isinstance(self.block, float) and not 0 < self.block < 1:
            raise ValueError(f"block as a share must lie between 0 and 1; got {self.block}.")
        if isinstance(self.block, int):
            require_count("block", self.block, 1)
        if self.named and self.blocks > 1:
            raise ValueError("block= names one block. With blocks=, give it a share or a count.")
        if isinstance(self.block, Iterable) and not self.named:
            raise ValueError("block= is empty. Give it indices, a share or a count.")

    @property
    def named(self) -> list[Key]:
        """The examples that the user named as the block, if any."""
        if isinstance(self.block, Swap):
            return list(self.block.indices)
        return list(dict.fromkeys(self.block)) if isinstance(self.block, Iterable) else []

    def draw(self, data: TrainingData, plain: Any) -> list[Block]:
        """Choose the blocks. `plain` is the training set, without augmentation if there is one."""
        keys = data.candidates
        rng = np.random.default_rng(self.seed)
        units, labels = self._units_and_labels(data, plain)
        if self.named:
            data.require(self.named, "block= names")
            scored = [np.flatnonzero(np.isin(keys, self.named))]
            if not len(scored[0]):
                raise ValueError("The sampler yields no example of block=. Choose others.")
        elif self.gap is not None:
            scored = self._contiguous(len(keys), rng)
        else:
            scored = self._scattered(units, labels, rng)
        return [self._block(keys, places, units, labels, rng) for places in scored]

    def _units_and_labels(self, data: TrainingData, plain: Any) -> tuple[np.ndarray, np.ndarray]:
        size = len(data.candidates)
        find_labels = self.stratify is None or self.stratify is True
        found = survey(data, plain) if self.deduplicate or find_labels else None
        digests = found.digests if found and self.deduplicate else None
        relations: list[Sequence[Hashable]] = [digests] if digests else []
        if self.groups is not None:
            relations.append(_aligned("groups", self.groups, data))
        labels: Sequence[Hashable] | None = found.labels if found and find_labels else None
        if self.stratify is True and labels is None:
            raise ValueError(
                "stratify=True found no class labels in the examples. Pass the labels themselves."
            )
        if self.stratify is not None and not isinstance(self.stratify, bool):
            labels = _aligned("stratify", self.stratify, data)
        return _components(size, relations), _numbered(labels or [0] * size)

    def _size(self, examples: int) -> int:
        if isinstance(self.block, int):
            size = self.block
        elif isinstance(self.block, float):
            size = max(round(self.block * examples), 1)
        else:
            default = min(round(DEFAULT_SHARE * examples), DEFAULT_LIMIT, examples // self.blocks)
            if self.gap:  # The gaps are taken out too, and at most half the data can be.
                default = min(default, max(examples // 2 - 2 * self.gap, examples // 10))
            size = max(default, 1)
        if size * self.blocks > examples:
            raise ValueError(
                f"{self.blocks} block(s) of {size} leave too little data: training has only "
                f"{examples} examples. Use a smaller block, or fewer blocks."
            )
        return size

    def _contiguous(self, examples: int, rng: np.random.Generator) -> list[np.ndarray]:
        size, stride = self._size(examples), examples // self.blocks
        start = int(rng.integers(stride - size + 1))
        return [start + i * stride + np.arange(size) for i in range(self.blocks)]

    def _scattered(
        self, units: np.ndarray, labels: np.ndarray, rng: np.random.Generator
    ) -> list[np.ndarray]:
        size = self._size(len(units))
        # A unit counts as its rarest class, which is the one that a block is likely to miss.
        by_rarity = np.argsort(-np.bincount(labels)[labels], kind="stable")
        unit_labels = np.zeros(units.max() + 1, dtype=int)
        unit_labels[units[by_rarity]] = labels[by_rarity]
        unit_sizes = np.bincount(units)
        block_of = np.full(len(unit_sizes), -1)
        current = filled = total = 0
        for unit in _balanced_order(unit_labels, rng):
            members = int(unit_sizes[unit])
            # Cut where the running total comes nearest, or early blocks would starve the last.
            if filled and total + members / 2 > size * (current + 1):
                current, filled = current + 1, 0
            if current == self.blocks:
                break
            # Each example taken out needs a replacement from those left.
            if members == 1 or 2 * (filled + members) <= len(units):
                block_of[unit] = current
                filled, total = filled + members, total + members
        scored = [np.flatnonzero(block_of[units] == i) for i in range(self.blocks)]
        if not all(map(len, scored)):
            raise ValueError(
                f"Groups and duplicates tie the examples into {len(unit_sizes)} unit(s), too few "
                f"or too large for {self.blocks} block(s). Use finer groups, fewer blocks, or "
                f"deduplicate=False."
            )
        return scored

    def _block(
        self,
        keys: Sequence[Key],
        scored: np.ndarray,
        units: np.ndarray,
        labels: np.ndarray,
        rng: np.random.Generator,
    ) -> Block:
        out = np.isin(units, units[scored])
        scored_units = units[scored]
        if self.gap:
            near = np.zeros(len(keys))
            near[scored] = 1
            window = np.ones(2 * self.gap + 1)
            out |= np.convolve(near, window)[self.gap : -self.gap] > 0
            scored_units = scored // self.gap  # Neighbours overlap, so they are not independent.
        taken = [keys[i] for i in np.flatnonzero(out).tolist()]
        kept = np.flatnonzero(~out)
        if isinstance(self.block, Swap):
            swap = self.block
            if leaking := set(taken) - set(swap.indices):
                raise ValueError(
                    f"block= leaves in example {min(leaking)!r}, which is a duplicate, group mate "
                    f"or neighbour of one that it takes out. Add it, or pass block= as indices."
                )
        elif self.replacements is not None:
            if len(taken) > len(self.replacements):
                raise ValueError(
                    f"A block of {len(taken)} needs as many replacements, but replacements= holds "
                    f"{len(self.replacements)}. Pass more, or use a smaller block."
                )
            fresh = rng.choice(len(self.replacements), len(taken), replace=False)
            swap = Swap(taken, fresh, self.replacements)
        elif len(taken) > len(kept):
            raise ValueError(
                f"A block that takes out {len(taken)} of {len(keys)} examples leaves too little "
                f"data: each needs its own replacement among the rest. Use at most half."
            )
        else:
            fill = kept[_balanced_order(labels[kept], rng)[: len(taken)]]
            swap = Swap(taken, [keys[i] for i in rng.permutation(fill)])
        return Block(swap, [keys[i] for i in scored], scored_units.tolist())


def _aligned(name: str, values: Any, data: TrainingData) -> list[Hashable]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not data.is_stream and len(values) != len(data.examples):
        raise ValueError(
            f"{name}= has {len(values)} entries, but the training set has {len(data.examples)} "
            f"examples. Give one entry for each, in the dataset's order."
        )
    return [values[key] for key in data.candidates]


def _numbered(values: Iterable[Hashable]) -> np.ndarray:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values])


def _components(size: int, relations: list[Sequence[Hashable]]) -> np.ndarray:
    """Number the examples so that those linked by any chain of equal values share a number."""
    classes = [_numbered(relation) for relation in relations]
    units = np.arange(size)
    while True:
        before = units
        for members in classes:
            lowest = np.full(size, size)
            np.minimum.at(lowest, members, units)
            units = lowest[members]
        if np.array_equal(before, units):
            return np.unique(units, return_inverse=True)[1]


def _balanced_order(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A random order in which every stretch holds the classes in their overall proportions."""
    ranks = np.empty(len(labels))
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        ranks[members] = (rng.permutation(len(members)) + rng.random()) / len(members)
    return np.argsort(ranks)
