"""The blocks of early stopping: a share of the examples, or those that the user names."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchstab.data.splitter import Split, Splitter, are_resumable
from torchstab.data.training import TrainingData
from torchstab.data.windows import Timeline
from torchstab.errors import require_count
from torchstab.swaps import Key, LeaveOut, Swap, as_keys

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

    @property
    def is_default(self) -> bool:
        """Whether the user asked for no particular blocks."""
        return self.blocks == 1 and self.block is None and self.replacements is None

    def draw(self, data: TrainingData, stored: Sequence[LeaveOut | Swap] = ()) -> Split:
        """Choose the blocks. A resumed run goes on by the swaps that it `stored`, if they fit."""
        splitter = Splitter(data, self.seed)
        relations = splitter.relations
        if self.named:
            data.require(self.named, "block= names")
            scored = [relations.places(self.named)]
            if not len(scored[0]):
                raise ValueError("The sampler yields no example of block=. Choose others.")
        if self.can_resume(data, stored):
            if not self.named:
                scored = [self._inside(splitter, swap, data.description.gap) for swap in stored]
            return splitter.checked(scored, stored)
        if not self.named:
            size = self._size(splitter.size, relations.timeline.gap if relations.timeline else 0)
            scored = splitter.divide(self.blocks, size / splitter.size)
        return splitter.checked(scored, [self._swap(splitter, own) for own in scored])

    def can_resume(self, data: TrainingData, stored: Sequence[LeaveOut | Swap]) -> bool:
        """Whether `stored` are swaps that a plan like this one drew from `data`."""
        return (
            not isinstance(self.block, Swap)
            and are_resumable(stored, self.blocks, data)
            and set(self.named) <= set(stored[0].indices)
        )

    def _inside(self, splitter: Splitter, swap: LeaveOut | Swap, gap: int | None) -> np.ndarray:
        """What was scored of the examples that `swap` took out."""
        taken = splitter.relations.places(swap.indices)
        if not gap:
            return taken
        kept = np.setdiff1d(np.arange(splitter.size), taken)
        inner = np.flatnonzero(~Timeline.in_order(splitter.size, gap).near(kept))
        # At either end of the data, the gap may have been cut short.
        size = math.ceil(self._size(splitter.size, gap))
        return taken if not len(inner) else inner[-size:] if inner[0] == 0 else inner[:size]

    def _size(self, examples: int, gap: int) -> float:
        if isinstance(self.block, int):
            size = self.block
        elif isinstance(self.block, float):
            size = max(round(self.block * examples), 1)
        else:
            # The gaps are taken out too, and the shadow should keep half of the data.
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

    def _swap(self, splitter: Splitter, scored: np.ndarray) -> LeaveOut | Swap:
        left_out = splitter.leaving_out(scored)
        taken = left_out.indices
        if isinstance(self.block, Swap):
            return self.block
        if self.replacements is None:
            return left_out
        if len(taken) > len(self.replacements):
            raise ValueError(
                f"A block of {len(taken)} needs as many replacements, but replacements= holds "
                f"{len(self.replacements)}. Pass more, or use a smaller block."
            )
        fresh = splitter.rng.choice(len(self.replacements), len(taken), replace=False)
        return Swap(taken, fresh, self.replacements)
