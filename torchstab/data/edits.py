"""Which examples a shadow's batch holds, given the keys of the model's batch.

Nothing here looks at an example, or draws from a global random stream. So what a shadow gets in the
place of an example cannot depend on that example's contents.
"""

from __future__ import annotations

import math
import random
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, compress, count, cycle
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from torchstab.swaps import Key

SHORT_TRIAL, REPEATED_TRIAL = -1, -2
"""Keys, beside the shadows' positions, of the two batches that test if a step takes fewer rows."""
TRIAL_REPEATS = 4


@dataclass
class Selection:
    """What one batch is to be made of.

    Attributes:
        hits: How many examples of the model's batch it lacks.
        rows: For each of its examples, a place in the model's batch.
        others: At these of its places it has another example instead, given by its key.
        source: What those keys index, if not the training set.
        seed: Gives the draws that those are read with. Without it, each gets the draws of the
            example that it replaces.
        share: Its number of examples, as a share of the model's.
    """

    hits: int
    rows: Sequence[int]
    others: Mapping[int, Key] = field(default_factory=dict)
    source: Any = None
    seed: int | None = None
    share: float = 1.0

    def filled(self, size: int) -> Selection:
        """The same rows in a batch of `size`: each stays in place, and repeats fill the gaps."""
        own, spare = set(self.rows), cycle(self.rows)
        return Selection(self.hits, [row if row in own else next(spare) for row in range(size)])


class Replacing(NamedTuple):
    """A `Swap` in one data set's own keys. It may have nothing left to replace."""

    pairs: Mapping[Any, Any]
    source: Any

    def select(self, keys: Sequence[Key], least_rows: int) -> Selection | None:
        """The shadow's version of the batch of `keys`, or None if it is the model's."""
        if self.pairs.keys().isdisjoint(keys):
            return None
        others = {place: self.pairs[key] for place, key in enumerate(keys) if key in self.pairs}
        return Selection(len(others), range(len(keys)), others, self.source)


@dataclass
class Omitting:
    """A `LeaveOut` in one data set's own keys.

    Attributes:
        left_out: The keys that the shadow must not meet.
        candidates: All that training can meet.
        weights: How often the sampler draws each of them, unless it draws all equally often.
    """

    left_out: frozenset[Key]
    candidates: Sequence[Key]
    weights: Sequence[float] | None = None
    source = None

    def select(self, keys: Sequence[Key], least_rows: int) -> Selection | None:
        """The shadow's version of the batch of `keys`, or None if it is the model's."""
        kept = [place for place, key in enumerate(keys) if key not in self.left_out]
        hits = len(keys) - len(kept)
        if not hits:
            return None
        # A full step on a sliver of a large batch would be mostly noise.
        if len(kept) >= max(least_rows, len(keys) // 8):
            return Selection(hits, kept, share=len(kept) / len(keys))
        seed = zlib.crc32(repr(list(keys)).encode())
        pool, cumulative = self._training_part
        drawn = random.Random(seed).choices(pool, cum_weights=cumulative, k=hits)
        empty = (place for place, key in enumerate(keys) if key in self.left_out)
        return Selection(hits, range(len(keys)), dict(zip(empty, drawn, strict=True)), seed=seed)

    @cached_property
    def _training_part(self) -> tuple[list[Key], Sequence[float] | None]:
        is_kept = [key not in self.left_out for key in self.candidates]
        weights = self.weights and list(accumulate(compress(self.weights, is_kept)))
        return list(compress(self.candidates, is_kept)), weights or None


Edit = Replacing | Omitting


def trial_selections(size: int) -> dict[int, Selection]:
    """A few rows of a batch of `size`, once and repeated. None can be short in a batch of two.

    Their number shares no factor with `size`, so a step that pairs or regroups its rows fails.
    """
    few = next(number for number in count(2) if math.gcd(number, size) == 1)
    rows = list(range(few))
    trials = {SHORT_TRIAL: Selection(0, rows), REPEATED_TRIAL: Selection(0, rows * TRIAL_REPEATS)}
    return trials if few < size else {}


class Demand:
    """Whether a batch that lacks rows is filled up again. A loader's workers see it change.

    Args:
        keeps_size: Whether short batches are filled up to the model's size. While that is None,
            they are built both ways, along with the trials that will decide it.
        model: What trains on them.

    Attributes:
        least_rows: Where fewer remain of a batch, other examples are added.
    """

    def __init__(self, keeps_size: bool | None = False, model: nn.Module | None = None) -> None:
        # BatchNorm fails on one row, and turns any two into 1 and -1.
        modules = () if model is None else model.modules()
        self.least_rows = 3 if any(isinstance(one, _BatchNorm) for one in modules) else 2
        self._flag = torch.zeros((), dtype=torch.int8, device="cpu")
        self.keeps_size = keeps_size

    @property
    def keeps_size(self) -> bool | None:
        flag = int(self._flag)
        return None if flag < 0 else bool(flag)

    @keeps_size.setter
    def keeps_size(self, value: bool | None) -> None:
        self._flag.fill_(-1 if value is None else value)

    def share_with_workers(self) -> None:
        """Put the flag in shared memory. Call it before a loader's workers start."""
        self._flag.share_memory_()
