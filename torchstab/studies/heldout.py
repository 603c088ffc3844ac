"""Blocks with their tables of losses, taken once for each check however many studies ask."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import nn

from torchstab.data.samples import Sample
from torchstab.data.splitter import Block
from torchstab.data.training import TrainingData
from torchstab.errors import describe
from torchstab.measures.losses import LossMeter
from torchstab.measures.method import Reduction
from torchstab.measures.table import Detail, LossTable

FEW_EXAMPLES = 512

T = TypeVar("T")
TablesByPart = dict[int, LossTable]
"""Tables by the number of their part. A block has a part for each process that scores it."""
AdjustForBlock = Callable[[int, nn.Module], None]
"""Is given a block's number and the copy that is about to be scored on it, to load weights."""


class HeldOut:
    """Scores each shadow on the block that it never saw, and the user's model on the same examples.

    Under DDP each process scores a part of each block in `of_shadows` and `of_model`, so all must
    call these together.

    Args:
        meter: Takes the losses.
        data: The run's data.
        blocks: What each shadow leaves out.

    Attributes:
        detail: What the tables hold. Each study adds what it needs, before the first check.
    """

    def __init__(self, meter: LossMeter, data: TrainingData, blocks: Sequence[Block]) -> None:
        self.meter, self.data, self.blocks = meter, data, blocks
        self._units = torch.tensor([unit for block in blocks for unit in block.units])
        self._block_of = torch.repeat_interleave(torch.tensor([len(b.scored) for b in blocks]))
        # A loss that is not a mean over examples must keep its batches.
        count = meter.processes.count if meter.method.reduction.is_additive else 1
        size = data.batch_size
        if meter.method.reduction is Reduction.BATCH:  # It grows with the size of its batch.
            size = min(size, *(len(block.scored) for block in blocks))
        self._parts = [
            (number, Sample(data, data.scored, [block.scored[row] for row in rows], size))
            for number, block in enumerate(blocks)
            for rows in np.array_split(range(len(block.scored)), min(count, len(block.scored)))
        ]
        self.detail = Detail.NONE
        self._check: Hashable = None
        self._tables: dict[str, LossTable] = {}

    def of_shadows(self, models: Sequence[nn.Module], check: Hashable) -> LossTable:
        """The held-out table, from one model for each block. `check` says when it is from."""
        return self._once("shadows", check, models)

    def of_model(self, model: nn.Module, check: Hashable, in_full: bool = True) -> LossTable:
        """The table of the user's model on the same examples, which it did see.

        Unless `in_full`, it holds only the first block, where the examples are many.
        """
        models, are_few = [model] * len(self.blocks), len(self._units) <= FEW_EXAMPLES
        if are_few or not in_full:
            return self._once("model", check, models if are_few else [model])
        # It can be large, and only an audit asks for it. So only its first block is kept.
        parts = self._with_settled_readout(self._score_together, models)
        first = {number: part for number, part in parts.items() if not self._parts[number][0]}
        self._tables_at(check)["model"] = self._joined(first)
        return self._joined(parts)

    def score(
        self,
        models: Sequence[nn.Module],
        adjust: AdjustForBlock | None = None,
        detail: Detail | None = None,
    ) -> LossTable:
        """A fresh table from one model for each block, taken by this process alone.

        Args:
            models: They are copied, and the copies evaluated.
            adjust: Is applied to each copy first.
            detail: What the table holds. By default, `self.detail`.
        """
        numbers = range(len(self._parts))
        return self._joined(
            self._with_settled_readout(self._score_parts, numbers, models, adjust, detail)
        )

    def _tables_at(self, check: Hashable) -> dict[str, LossTable]:
        if check != self._check:
            self._check, self._tables = check, {}
        return self._tables

    def _once(self, name: str, check: Hashable, models: Sequence[nn.Module]) -> LossTable:
        if name not in (tables := self._tables_at(check)):
            tables[name] = self._joined(self._with_settled_readout(self._score_together, models))
        return tables[name]

    def _with_settled_readout(
        self, take: Callable[..., TablesByPart], *args: object
    ) -> TablesByPart:
        """Take the parts again if some were read in a way that others then disproved."""
        readout, parts = self.meter.readout, take(*args)
        return parts if self.meter.readout == readout else take(*args)

    def _joined(self, parts: TablesByPart) -> LossTable:
        table = LossTable.joined([parts[number] for number in sorted(parts)])
        return replace(table, shadows=self._block_of[: len(table)], units=self._units[: len(table)])

    def _score_together(self, models: Sequence[nn.Module]) -> TablesByPart:
        meter, processes = self.meter, self.meter.processes
        numbers = [n for n, (block, _) in enumerate(self._parts) if block < len(models)]
        if processes.count == 1:
            return self._score_parts(numbers, models)
        # Each process has its own BatchNorm statistics, and the first one's model is what is saved.
        distinct, readout = list(dict.fromkeys(models)), meter.readout
        first, *_ = self._gather(lambda: [meter.buffers(m) for m in distinct if not processes.rank])

        def adjust(block: int, copy: nn.Module) -> None:
            buffers = dict(copy.named_buffers())
            for name, buffer in first[distinct.index(models[block])].items():
                buffers[name].copy_(buffer)

        own = numbers[processes.rank :: processes.count]
        found = self._gather(lambda: (self._score_parts(own, models, adjust), meter.readout))
        meter.readout = next((theirs for _, theirs in found if theirs != readout), readout)
        return {number: table for tables, _ in found for number, table in tables.items()}

    def _gather(self, work: Callable[[], T]) -> list[T]:
        """What `work` gives in each process. If it fails in one, all raise, and none waits."""
        try:
            own: T | RuntimeError = work()
        except Exception as error:
            own = RuntimeError(describe(error))
        results = []
        for result in self.meter.processes.gather(own):
            if isinstance(result, RuntimeError):
                raise result
            results.append(result)
        return results

    def _score_parts(
        self,
        numbers: Sequence[int],
        models: Sequence[nn.Module],
        adjust: AdjustForBlock | None = None,
        detail: Detail | None = None,
    ) -> TablesByPart:
        meter, detail = self.meter, self.detail if detail is None else detail
        if not meter.method.reduction.is_additive:
            detail &= ~Detail.OWN_LOSSES  # Their mean would not be the step's loss.
        # One copy serves all of a model's parts, unless each must start from the same random draws.
        jobs: dict[Hashable, list[int]] = {}
        for number in numbers:
            model = models[self._parts[number][0]]
            jobs.setdefault(number if meter.method.is_random else model, []).append(number)
        tables: TablesByPart = {}
        for job in jobs.values():
            block, samples = self._parts[job[0]][0], [self._parts[number][1] for number in job]
            load = adjust and partial(adjust, block)
            found = meter.tables(
                models[block],
                *samples,
                detail=detail,
                adjust=load,
                among=len(self._units),
                recheck=not tables,
            )
            tables |= zip(job, found, strict=True)
        return tables
