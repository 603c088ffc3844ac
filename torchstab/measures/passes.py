"""One pass of a model over a sample, from fixed batches to a table."""

from __future__ import annotations

import math
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchstab.answers.task import Task
from torchstab.data.samples import Sample
from torchstab.isolation.weights import is_finite
from torchstab.measures.flow import DataFlow
from torchstab.measures.method import Reduction
from torchstab.measures.outputs import OutputCollector
from torchstab.measures.readout import BatchPredictions, OutdatedReadoutError, Readout
from torchstab.measures.recording import Recording
from torchstab.measures.step import Step
from torchstab.measures.table import Detail, LossTable

Masks = MutableMapping[tuple[int, ...], Tensor]
"""For the rows of each batch that has been probed: which of its predictions count."""

_ROUNDING = 1e-5


def _mixed_rows(sample: Sample) -> NDArray[np.int64]:
    """The sample's rows in a fixed order, which is shuffled if training's is."""
    # Data sets are often sorted by class, and a loss over a batch must meet the mix of training.
    order = np.arange(len(sample))
    if sample.data.draws.is_shuffled:
        np.random.default_rng(0).shuffle(order)
    return order


@dataclass
class _Batch:
    """Some examples, their `LossMethod.columns`, and whether their predictions were told apart."""

    rows: Sequence[int]
    columns: Tensor
    is_split: bool


class Pass:
    """Takes one model's losses and predictions on one sample.

    Args:
        step: The model's step on the sample.
        readout: How the predictions are read, if they can be.
        masks: What earlier passes over the sample found, which holds for every model.
        detail: What is wanted.
        among: The examples of the whole table, if these will be joined to others.
    """

    def __init__(
        self, step: Step, readout: Readout | None, masks: Masks, detail: Detail, among: int
    ) -> None:
        method, size = step.method, len(step.sample)
        if readout is None and Detail.OUTPUTS in detail and not method.has_loss:
            raise ValueError("no prediction was found. Pass predict= to say how to get it")
        self._step, self._method, self._masks, self._size = step, method, masks, size
        self._task = readout.task if readout else Task.OTHER
        wanted = Detail.OUTPUTS | (Detail.NONE if self._task is Task.OTHER else Detail.CLASSES)
        self._readout = readout = readout if detail & wanted else None
        self._outputs = OutputCollector(readout, detail, size, among) if readout else None
        is_own = method.reduction is not Reduction.BATCH
        self._least = method.copies
        if method.has_loss and not is_own:  # Such a loss grows with the size of its batch.
            self._least = max(self._least, min(size, step.sample.batch_size))
        self._needs_own = Detail.OWN_LOSSES in detail and is_own
        self._batches: dict[int, _Batch] = {}
        self._taken, self._rechecks, self._is_skipped = 0, False, method.has_loss

    def table(self, advance: Callable[[int], object], recheck: bool) -> LossTable:
        """Run the pass.

        Args:
            advance: Is told how many more examples are done.
            recheck: Whether to test on the first batch that the prediction does not use the label.
        """
        self._rechecks = recheck
        for rows in self._fixed_batches():
            self._take(rows)
            advance(len(rows))
        table, numbers = self._gathered()
        while again := self._to_repeat(table, numbers):
            for number, count in again.items():
                if self._outputs is not None:
                    self._outputs.discard(number)
                for part in np.array_split(self._batches.pop(number).rows, count):
                    self._take(part.tolist())
            table, numbers = self._gathered()
        is_scored = (table.weights > 0) & ~(table.losses.isnan() & self._method.has_loss)
        return replace(
            table,
            losses=table.losses.where(is_scored, math.nan),
            weights=table.weights.where(is_scored, 0.0),
            counts=table.counts.where(is_scored, 0.0),
            is_skipped=self._is_skipped,
            **(self._outputs.columns() if self._outputs else {}),
        )

    def _fixed_batches(self) -> list[list[int]]:
        """Batches that are the same every time, and as even as the step allows."""
        method, size, sample = self._method, self._size, self._step.sample
        is_mixed = self._readout and not self._readout.splits and self._task is not Task.OTHER
        if is_mixed or (self._needs_own and not method.tells_examples_apart):
            return [[row] for row in range(size)]
        order, limit = _mixed_rows(sample), max(sample.batch_size, method.batch_size)
        if method.copies == limit or method.reduction is Reduction.BATCH:
            runs = np.split(order, range(limit, size, limit))
        else:
            runs = np.array_split(order, max(-(-size // limit), min(method.least_batches, size)))
        return [sorted(run.tolist()) for run in runs]

    def _take(self, rows: Sequence[int]) -> None:
        method = self._method
        if 1 < len(rows) < method.copies and method.reduction.is_additive:
            for row in rows:
                self._take([row])
            return
        members = self._filled(rows)
        number, size = self._taken, len(members)
        seen, read = self._run(members)
        self._taken += 1
        self._is_skipped &= seen.result is None
        if seen.result is None:
            weight = float(not self._method.has_loss)
            columns = torch.tensor([[math.nan], [0], [weight], [weight]]).expand(4, size)
        else:
            columns = method.columns(seen.result, size)
            if size > len(rows) and method.reduction is Reduction.SUM:
                columns[0] /= size
        is_split = True
        if read is not None and self._outputs is not None:
            self._outputs.add(number, rows, read, size, seen.call)
            is_whole_example = self._task.is_classifier and self._task is not Task.TOKENS
            length = len(read.counted)
            is_split = length == size if is_whole_example else length % size == 0
            if is_split and self._task is not Task.OTHER:
                columns = self._with_counts(columns, read.counted.reshape(size, -1).sum(1))
        self._batches[number] = _Batch(rows, columns[:, : len(rows)], is_split)

    def _with_counts(self, columns: Tensor, counted: Tensor) -> Tensor:
        """Leave out the examples of which no prediction counts."""
        whole, parts, weights, counts = columns.to(counted.device)
        is_by_parts = self._task in (Task.TOKENS, Task.MULTI_LABEL)
        if self._method.written is not None and not is_by_parts:
            counts = torch.ones_like(counts)  # Its weights may be those of the classes.
        if is_by_parts and self._method.reduction is Reduction.WEIGHTED_MEAN:
            counts = counted.to(counts)
            if not self._method.tells_examples_apart:  # The batch's weight was shared evenly.
                weights = weights.sum() * counts / counts.sum().clamp(min=1)
        return torch.stack([whole, parts, weights, counts * (counted > 0)])

    def _run(self, rows: Sequence[int]) -> tuple[Recording, BatchPredictions | None]:
        if (readout := self._readout) is None:
            return Recording(self._step, rows), None
        flow = DataFlow() if self._rechecks and readout.ignores_label and not self._taken else None
        is_probed = readout.probed is not None
        seen = Recording(self._step, rows, readout.places, flow=flow, can_replay=is_probed)
        if seen.result is None and self._method.has_loss:
            return seen, None
        try:
            read = readout.read(seen)
            if flow is not None and readout.uses_label(seen):
                raise OutdatedReadoutError
            if is_probed:
                seen.flow = None  # Following the probe too would only cost time.
                read = read._replace(counted=self._mask(readout, seen, read))
        except OutdatedReadoutError as error:
            error.rows = rows
            raise
        return seen, read

    def _mask(self, readout: Readout, seen: Recording, read: BatchPredictions) -> Tensor:
        """Which predictions the loss acts on. It is probed once, and then in each first batch."""
        masks, key = self._masks, tuple(seen.rows)
        known = masks.get(key)
        if known is None or known.shape != read.counted.shape or not self._taken:
            _, counted, agreement = readout.probe(seen, read)
            if agreement < 0.5 and seen.call is None:
                raise OutdatedReadoutError
            if known is not None and not torch.equal(known, counted.cpu()):
                masks.clear()
            masks[key] = counted.cpu()
        return masks[key].to(read.counted.device, non_blocking=True)

    def _filled(self, rows: Sequence[int]) -> list[int]:
        """`rows`, made up to the least size that the step takes."""
        least = self._least
        if len(rows) >= least:
            return list(rows)
        if len(rows) == 1 and self._method.reduction is not Reduction.BATCH:
            return list(rows) * least
        others = _mixed_rows(self._step.sample)[::-1].tolist()
        filler = (row for row in others if row not in rows)
        return list(islice(chain(rows, filler, cycle(others)), least))

    def _gathered(self) -> tuple[LossTable, Tensor]:
        """The losses so far, in which a NaN still has its weight, and each example's batch."""
        method, size = self._method, self._size
        batches = self._batches.values()
        parts = [batch.columns for batch in batches]
        device = next((part.device for part in parts if not part.is_cpu), "cpu")
        order = torch.from_numpy(np.concatenate([batch.rows for batch in batches]).argsort())
        sizes = torch.tensor([len(batch.rows) for batch in batches])
        numbers = torch.tensor(list(self._batches)).repeat_interleave(sizes)[order]
        columns = torch.cat([part.to(device) for part in parts], 1).cpu().double()[:, order]
        losses, is_own = _losses(method.reduction, columns, numbers)
        weights, counts = columns[2] * (columns[3] > 0), columns[3]
        keys, shadows = self._step.sample.keys, torch.zeros(size, dtype=torch.long)
        table = LossTable(keys, shadows, torch.arange(size), losses, weights, counts, self._task)
        if method.reduction is Reduction.BATCH:  # The last batch was filled from the one before.
            numbers = numbers.clamp(max=max(size // self._least - 1, 0))
        if method.has_loss and not is_own:
            table.batches = numbers.unique(return_inverse=True)[1]
        return table, numbers

    def _to_repeat(self, table: LossTable, numbers: Tensor) -> dict[int, int]:
        """The batches that must be taken again, each with the number of pieces to cut it into."""
        method, lacks_own = self._method, self._needs_own and table.batches is not None
        if method.reduction is Reduction.BATCH:
            return {}
        several = {n: batch for n, batch in self._batches.items() if len(batch.rows) > 1}
        # One example's NaN spoils the rest of its batch.
        spoilt = set(numbers[table.losses.isnan() & (table.weights > 0)].tolist())
        model = self._step.scorer.model
        if method.reduction is Reduction.NONE or (spoilt and not is_finite(model)):
            spoilt = set()
        again = {number: min(len(several[number].rows), 8) for number in spoilt & several.keys()}
        return again | {
            number: len(batch.rows)
            for number, batch in several.items()
            if (lacks_own and table.weights[list(batch.rows)].any() and not again)
            or (self._task is not Task.OTHER and not batch.is_split)
        }


def _losses(reduction: Reduction, columns: Tensor, numbers: Tensor) -> tuple[Tensor, bool]:
    """Each example's loss, and whether it is its own and not just its batch's mean."""
    whole, parts, weights, _ = columns
    if reduction is Reduction.NONE:
        return parts, True

    def in_batch(values: Tensor) -> Tensor:
        return numbers.bincount(values)[numbers]

    sizes = in_batch(torch.ones_like(whole))
    means = whole / in_batch(weights) if reduction is Reduction.SUM else whole
    shared = (sizes > 1) & (weights > 0) & whole.isfinite()
    if not shared.any():
        return means, not (whole.isinf() & (sizes > 1)).any()
    if not reduction.is_additive:
        return means, False
    # What the loss functions' terms leave unexplained is each example's too if it is the same in
    # every batch, as a penalty on the weights is.
    rest = whole - in_batch(parts)
    rest = rest.where(rest.abs() > _ROUNDING * whole.abs(), 0.0)
    seen = rest[shared]
    is_constant = len(numbers[shared].unique()) > 1 and bool(parts[shared].any())
    is_constant &= bool(seen.max() - seen.min() <= _ROUNDING * whole[shared].abs().max())
    if seen.any() and (reduction is Reduction.SUM or not is_constant):
        return means, False
    scale = {Reduction.SUM: 1.0, Reduction.MEAN: sizes}.get(reduction, in_batch(weights) / weights)
    return (parts * scale + rest).where(shared, means), True
