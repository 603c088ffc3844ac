"""Yuan and Li's ways of cutting data into batches, for `DataLoader(batch_sampler=...)`.

Both take a `sampler` first, as torch's `BatchSampler` does, so Lightning can distribute them
if they are built inside `train_dataloader()`, where it records their arguments.
"""

import math
from collections.abc import Iterable, Iterator

import torch
from torch.utils.data import BatchSampler

from torchstab.errors import require_count


class FixedBatchSampler(BatchSampler):
    """Cut the data into batches once, and visit each once per epoch, in random order.

    Args:
        sampler: The indices, such as `range(len(dataset))`. It is read once.
        batch_size: Examples per batch.
        drop_last: Leave out a last, smaller batch.
        generator: Source of the order. None uses torch's global stream, as `shuffle=True` does.
    """

    def __init__(
        self,
        sampler: Iterable[int],
        batch_size: int,
        drop_last: bool = False,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__(sampler, batch_size, drop_last)
        self.generator = generator
        self.batches = list(super().__iter__())

    def __iter__(self) -> Iterator[list[int]]:
        for index in torch.randperm(len(self.batches), generator=self.generator).tolist():
            yield list(self.batches[index])

    def __len__(self) -> int:
        return len(self.batches)


class TwoPhaseBatchSampler(BatchSampler):
    """Yield the first batch in small pieces, and the others whole.

    The many cheap steps of the first phase give the few large ones a good start. Pass
    `restart_after=sampler.first_phase_steps` to `ProximalPoint`. The method makes one pass over
    the data; later passes are cut in the same way.

    Args:
        sampler: The indices, such as `range(len(dataset))` or a `RandomSampler`.
        batch_size: Examples per large batch.
        small_batch_size: Examples per piece of the first batch.
        drop_last: Leave out a last large batch that is not full.
    """

    def __init__(
        self,
        sampler: Iterable[int],
        batch_size: int,
        small_batch_size: int,
        drop_last: bool = False,
    ) -> None:
        super().__init__(sampler, batch_size, drop_last)
        self.small_batch_size = require_count("small_batch_size", small_batch_size, least=1)
        if small_batch_size > batch_size:
            raise ValueError(
                f"small_batch_size ({small_batch_size}) cuts up the first batch, so it must be "
                f"at most batch_size ({batch_size})."
            )
        if super().__len__() < 2:
            raise ValueError(
                f"batch_size={batch_size} leaves no batch for the second phase. Make it smaller."
            )

    @property
    def first_phase_steps(self) -> int:
        """The number of small batches."""
        return math.ceil(self.batch_size / self.small_batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        batches = super().__iter__()
        yield from BatchSampler(next(batches), self.small_batch_size, drop_last=False)
        yield from batches

    def __len__(self) -> int:
        return self.first_phase_steps + super().__len__() - 1
