"""Choosing the blocks that shadows leave out, so that nothing of a block leaks back in."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchstab.data.relations import Block, Relations, members_by_value
from torchstab.data.training import TrainingData
from torchstab.errors import require_count
from torchstab.swaps import Key, Swap, as_keys

__all__ = ["Block", "BlockPlan"]

DEFAULT_SHARE = 1 / 3
DEFAULT_LIMIT = 5000


@dataclass
class BlockPlan:
    """How to choose blocks. The fields are `Stopping`'s arguments of the same names.

    By default a block is a third of the data and at most 5,000 examples, but three or more blocks
    divide all of it between them.
    """

    block: float | int | Sequence[Key] | Swap | None = None
    blocks: int = 1
    replacements: Any = None
    seed: int = 0

    def __post_init__(self) -> None:
        self.seed = require_count("seed", self.seed, 0)
        self.blocks = require_count("blocks", self.blocks, 1)
        if self.block is not None and hasattr(self.block, "tolist"):
            self.block = self.block.tolist()
        if isinstance(self.block, Iterable):
            self.block = list(dict.fromkeys(as_keys(self.block)))
            if not self.block:
                raise ValueError("block= is empty. Give it indices, a share or a count.")
        if isinstance(self.block, float) and not 0 < self.block < 1:
            raise ValueError(f"block as a share must lie between 0 and 1; got {self.block}.")
        if isinstance(self.block, int):
            require_count("block", self.block, 1)
        if self.named and self.blocks > 1:
            raise ValueError("block= names one block. With blocks=, give it a share or a count.")

    @property
    def named(self) -> list[Key]:
        """The examples that the user named as the block, if any."""
        if isinstance(self.block, Swap):
            return list(self.block.indices)
        return list(self.block) if isinstance(self.block, Iterable) else []

    def draw(self, data: TrainingData) -> list[Block]:
        """Choose the blocks."""
        data.require_several()
        rng = np.random.default_rng(self.seed)
        relations = Relations(data)
        if self.named:
            data.require(self.named, "block= names")
            scored = [relations.places(self.named)]
            if not len(scored[0]):
                raise ValueError("The sampler yields no example of block=. Choose others.")
        elif relations.gap is not None:
            scored = self._contiguous(len(relations.keys), relations.gap, rng)
        else:
            scored = self._scattered(relations.units, relations.labels, rng)
        is_uniform = data.draws.is_uniform
        return [relations.block(self._swap(relations, own, is_uniform, rng), own) for own in scored]

    def around(self, swaps: Sequence[Swap], data: TrainingData) -> list[Block]:
        """The blocks of `swaps`, which a plan with these arguments drew in an earlier run."""
        relations = Relations(data)
        return [relations.block(swap, self._inside(relations, swap)) for swap in swaps]

    def _inside(self, relations: Relations, swap: Swap) -> np.ndarray:
        taken = relations.places(self.named or swap.indices)
        if self.named or not relations.gap:
            return taken
        examples = len(relations.keys)
        inner = np.flatnonzero(~relations.near(np.setdiff1d(np.arange(examples), taken)))
        # At either end of the data, the gap may have been cut short.
        size = int(np.ceil(self._size(examples, relations.gap)))
        return inner[-size:] if 0 in inner else inner[:size]

    def _size(self, examples: int, gap: int | None = None) -> float:
        if isinstance(self.block, int):
            size = self.block
        elif isinstance(self.block, float):
            size = max(round(self.block * examples), 1)
        else:
            # The gaps are taken out too, and at most half the data can be.
            most = max(examples // 2 - 2 * gap, examples // 10) if gap else examples
            if self.blocks * DEFAULT_SHARE >= 1 and 1 <= examples / self.blocks <= most:
                return examples / self.blocks
            size = max(min(round(DEFAULT_SHARE * examples), DEFAULT_LIMIT, most), 1)
        if size * self.blocks > examples:
            raise ValueError(
                f"{self.blocks} block(s) of {size} leave too little data: training has only "
                f"{examples} examples. Use a smaller block, or fewer blocks."
            )
        return size

    def _contiguous(self, examples: int, gap: int, rng: np.random.Generator) -> list[np.ndarray]:
        size, stride = self._size(examples, gap), examples // self.blocks
        if size > stride:
            return np.array_split(np.arange(examples), self.blocks)
        start = int(rng.integers(stride - int(size) + 1))
        return [start + i * stride + np.arange(int(size)) for i in range(self.blocks)]

    def _scattered(
        self, units: np.ndarray, labels: np.ndarray, rng: np.random.Generator
    ) -> list[np.ndarray]:
        size = self._size(len(units))
        # A unit counts as its rarest class, which is the one that a block is likely to miss.
        by_rarity = np.argsort(-np.bincount(labels)[labels], kind="stable")
        unit_labels = np.zeros(units.max() + 1, dtype=int)
        unit_labels[units[by_rarity]] = labels[by_rarity]
        unit_sizes = np.bincount(units).tolist()
        block_of = np.full(len(unit_sizes), -1)
        current = filled = total = 0
        for unit in _balanced_order(unit_labels, rng).tolist():
            members = unit_sizes[unit]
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

    def _swap(
        self, relations: Relations, scored: np.ndarray, is_uniform: bool, rng: np.random.Generator
    ) -> Swap:
        out, kept = relations.split(scored)
        taken = relations.named(out)
        if isinstance(self.block, Swap):
            if leaking := set(taken) - set(self.block.indices):
                raise ValueError(
                    f"block= leaves in example {min(leaking)!r}, which is a duplicate, group mate "
                    f"or neighbour of one that it takes out. Add it, or pass block= as indices."
                )
            return self.block
        if self.replacements is not None:
            if len(taken) > len(self.replacements):
                raise ValueError(
                    f"A block of {len(taken)} needs as many replacements, but replacements= holds "
                    f"{len(self.replacements)}. Pass more, or use a smaller block."
                )
            fresh = rng.choice(len(self.replacements), len(taken), replace=False)
            return Swap(taken, fresh, self.replacements)
        if len(taken) > len(kept):
            raise ValueError(
                f"A block that takes out {len(taken)} of {len(relations.keys)} examples leaves too "
                f"little data: each needs its own replacement among the rest. Use at most half."
            )
        if not is_uniform:
            return Swap(taken, relations.named(relations.alike(out, kept, rng)))
        fill = kept[_balanced_order(relations.labels[kept], rng)[: len(taken)]]
        return Swap(taken, relations.named(rng.permutation(fill)))


def _balanced_order(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A random order in which every stretch holds the classes in their overall proportions."""
    ranks = np.empty(len(labels))
    for members in members_by_value(labels).values():
        ranks[members] = (rng.permutation(len(members)) + rng.random()) / len(members)
    return np.argsort(ranks)
