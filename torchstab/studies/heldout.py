"""Blocks with their tables of losses, taken once for each check however many studies ask."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from torchstab.data.samples import Sample
from torchstab.data.splitter import Block
from torchstab.measures.losses import LossMeter
from torchstab.measures.table import Detail, LossTable


class HeldOut:
    """Scores each shadow on the block that it never saw, and the user's model on them all.

    Args:
        meter: Takes the losses.
        blocks: What each shadow leaves out.
        samples: For each block, its scored examples.
    """

    def __init__(
        self, meter: LossMeter, blocks: Sequence[Block], samples: Sequence[Sample]
    ) -> None:
        self.meter = meter
        self.blocks = blocks
        self.samples = samples
        self._units = torch.tensor([unit for block in blocks for unit in block.units])
        self._detail = Detail.NONE
        self._check: Hashable = None
        self._tables: dict[str, LossTable] = {}

    def need(self, detail: Detail) -> None:
        """Add to what the tables of `of_shadows` and `of_model` hold."""
        if detail not in self._detail:
            self._detail |= detail
            self._tables.clear()

    def of_shadows(self, models: Sequence[nn.Module], check: Hashable) -> LossTable:
        """The held-out table, from one model for each block. `check` says when it is from."""
        return self._once("shadows", check, lambda: self.score(models))

    def of_model(self, model: nn.Module, check: Hashable) -> LossTable:
        """The table of the user's model on the same examples, which it did see."""
        return self._once("model", check, lambda: self.score_all(model))

    def score(
        self,
        models: Sequence[nn.Module],
        adjust: Callable[[int, nn.Module], None] | None = None,
        detail: Detail | None = None,
    ) -> LossTable:
        """A fresh table from one model for each block.

        Args:
            models: They are copied, and the copies evaluated.
            adjust: Is applied first to each block's number and copy, to load stored weights.
            detail: What the table holds. By default, all that was asked for with `need`.
        """
        tables = []
        for number, (model, sample) in enumerate(zip(models, self.samples, strict=True)):
            tables += self._tables_of(model, [sample], detail, adjust and partial(adjust, number))
        return self._joined(tables)

    def score_all(self, model: nn.Module, detail: Detail | None = None) -> LossTable:
        """A fresh table of one model on every block."""
        if self.meter.method.is_random:  # A fresh copy starts from the draws that the shadow had.
            return self.score([model] * len(self.samples), detail=detail)
        return self._joined(self._tables_of(model, self.samples, detail, None))

    def _joined(self, tables: Sequence[LossTable]) -> LossTable:
        return replace(LossTable.joined(tables), units=self._units)

    def _tables_of(
        self,
        model: nn.Module,
        samples: Sequence[Sample],
        detail: Detail | None,
        adjust: Callable[[nn.Module], None] | None,
    ) -> list[LossTable]:
        detail = self._detail if detail is None else detail
        if not self.meter.method.reduction.is_additive:
            detail &= ~Detail.OWN_LOSSES  # Their mean would not be the step's loss.
        among = len(self._units)
        return self.meter.tables(model, *samples, detail=detail, adjust=adjust, among=among)

    def _once(self, name: str, check: Hashable, take: Callable[[], LossTable]) -> LossTable:
        if check != self._check:
            self._check, self._tables = check, {}
        if name not in self._tables:
            self._tables[name] = take()
        return self._tables[name]
