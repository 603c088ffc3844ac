"""Showing, by running it, that a module treats each row of a batch alone."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchstab.isolation.equality import are_equal
from torchstab.isolation.randomness import RandomStreams
from torchstab.isolation.torch_internals import tree_flatten
from torchstab.shadows.frozen.calls import Arguments, autocast_state
from torchstab.shadows.frozen.lazy import LazyObject
from torchstab.shadows.frozen.rows import corner, rows_of

# Shares of a row's norm by which kernels for batches of different sizes may disagree.
_ROUNDING = 1e-4
_COARSE_ROUNDING = 2e-2
_DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.multi_head_attention_forward}


@dataclass
class RowTrial:
    """Runs a module on a row or two, and leaves the random streams as they were.

    Attributes:
        module: Its calls must not change it.
        streams: The run's random streams.
        has_dropout: Whether to switch dropout off. Any other random draw fails the trial.
    """

    module: nn.Module
    streams: RandomStreams
    has_dropout: bool = False

    def run(self, arguments: Arguments) -> list[Any] | None:
        """The flattened output; or None if the module raised, or drew random numbers."""
        before, arguments = self.streams.capture(), arguments.mapped(Tensor.clone)
        with suppress(Exception):  # It may count on the size of its batch.
            with torch.no_grad(), _KeepEverything() if self.has_dropout else nullcontext():
                output = arguments.pass_to(self.module)
            if are_equal(before, self.streams.capture()):
                return [None if LazyObject.can_replace(v) else v for v in tree_flatten(output)[0]]
        self.streams.restore(before)
        return None

    def gives_alone(
        self, pair: Arguments, changes: Mapping[int, Any], in_batch: Sequence[Any], is_strict: bool
    ) -> bool:
        """Whether the second row of `pair` gives alone what it gives among other rows.

        Args:
            pair: Two rows of a batch.
            changes: Other arguments to give it alone, by their place. They must have no effect.
            in_batch: The flattened output of that batch, cut down to the second row.
            is_strict: Also demand that another first row changes not one bit of the second's.
        """
        row = pair.rows([1], 2)
        row.leaves = [changes.get(place, leaf) for place, leaf in enumerate(row.leaves)]
        alone = self.run(row)
        if self.has_dropout or is_strict:
            beside = self._second_row(pair)
            if is_strict and not are_equal(beside, self._second_row(pair.rows([1, 1], 2))):
                return False
            if self.has_dropout:  # The batch's own output had other draws.
                return _shapes(alone) == _shapes(in_batch) and are_close(alone, beside, pair)
        return are_close(alone, in_batch, pair)

    def unpadded_shapes(self, row: Arguments, padded: Arguments) -> list[tuple[int, ...]] | None:
        """The shapes of the outputs for one `row`, if more padding does not change their values."""
        own, longer = self.run(row), self.run(padded)
        if own is None or longer is None or len(own) != len(longer):
            return None
        shapes = [tuple(getattr(value, "shape", ())) for value in own]
        return shapes if are_close(own, [*map(corner, longer, shapes)], row) else None

    def _second_row(self, pair: Arguments) -> list[Any] | None:
        values = self.run(pair)
        return values and [rows_of(value, [1], 2) for value in values]


def are_close(ours: Sequence[Any] | None, theirs: Sequence[Any] | None, call: Arguments) -> bool:
    """Whether two flattened outputs of a `call` differ by rounding at most."""
    if ours is None or theirs is None or _shapes(ours) != _shapes(theirs):
        return False
    device, _, is_autocast = autocast_state(call)
    for first, second in zip(ours, theirs, strict=True):
        if isinstance(first, Tensor) and first.is_floating_point():
            # An accelerator may multiply in fewer bits than its tensors have.
            is_coarse = is_autocast or device != "cpu" or first.itemsize < 4
            limit = (_COARSE_ROUNDING if is_coarse else _ROUNDING) * second.float().norm()
            if not (first.float() - second.float()).norm() <= limit:
                return False
        elif not are_equal(first, second):
            return False
    return True


def _shapes(values: Sequence[Any] | None) -> list[object] | None:
    return None if values is None else [getattr(value, "shape", None) for value in values]


class _KeepEverything(TorchFunctionMode):
    """Dropout and stochastic depth keep everything, and draw nothing."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func in _DROPOUTS:
            kwargs["training"] = False
        elif func is F.scaled_dot_product_attention:
            if len(args) > 4:
                args = (*args[:4], 0.0, *args[5:])
            else:
                kwargs["dropout_p"] = 0.0
        elif func is Tensor.bernoulli_ and args[0].ndim > 1:  # One draw could decide anything.
            return args[0].fill_(1)
        return func(*args, **kwargs)
