"""One of the model's calls of a frozen module, from which the folds' calls are answered."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from torchstab.shadows.frozen.calls import Arguments, Result, autocast_state, recomputation
from torchstab.shadows.frozen.independence import RowTrial
from torchstab.shadows.frozen.lazy import CallOutput, LazyTensor
from torchstab.shadows.frozen.module_state import ModuleState
from torchstab.shadows.frozen.rows import are_rows, corner, guess_rows, is_by_row


@dataclass
class RecordedCall:
    """A fold's call is answered from this only if three things hold.

    The fold's module equals the model's, its arguments equal some rows of the model's, and the
    module is shown to treat each row alone.

    Attributes:
        path: Of the module in the model.
        arguments: A copy, with a `CallOutput` for each tensor that an earlier call returned.
        state: Of the module afterwards. A fold's matches it only if the call changed nothing.
        sees_own_variables: In a fold's turn, whether the fold has its own value of a global
            variable that the module's code can get at.
        is_random: Whether it drew from torch's random streams, as dropout does.
        pair: Two rows of the arguments, to try the module on. None if there is only one.
        pair_output: The flattened output, cut down to the second of those rows.
        is_tried_strictly: Whether the trial also looks for the faintest effect of other rows.
        verdicts: What that trial showed, by the arguments that it varied.
        digests: Hashes of the arguments' rows, by how they were cut and sampled.
    """

    path: str
    arguments: Arguments
    result: Result
    state: ModuleState
    sees_own_variables: Callable[[], bool]
    is_random: bool
    pair: Arguments | None
    pair_output: list[Any]
    is_tried_strictly: bool
    verdicts: dict[object, bool] = field(default_factory=dict)
    digests: dict[object, list[object]] = field(default_factory=dict)

    def find_rows(self, arguments: Arguments, latest: tuple[int, ...]) -> tuple[int, ...] | None:
        """The rows of this call that a fold's `arguments` consist of. `latest` is a first guess."""
        if arguments.structure != self.arguments.structure:
            return None
        rows, batched = None, []
        for models, own in zip(self.arguments.leaves, arguments.leaves, strict=True):
            if type(models) is CallOutput:
                if type(own) is not LazyTensor:
                    return None
                rows = rows or own.origin.rows
                if own.origin != (models.result, models.place, rows):
                    return None
            elif not isinstance(models, Tensor) or not isinstance(own, Tensor):
                if type(models) is not type(own) or models != own:
                    return None
            elif _is_count(models) and _is_count(own):
                continue
            elif (own.dtype, own.device, own.ndim) != (models.dtype, models.device, models.ndim):
                return None
            elif is_by_row(models.shape, self.result.row_count):
                batched.append((models, own))
            elif not torch.equal(corner(models, own.shape), own):
                return None
        searched = chain([latest], guess_rows(batched, self.digests)) if batched else ()
        guesses = [rows] if rows else searched
        return next((guess for guess in guesses if guess and are_rows(guess, batched)), None)

    def answer(
        self, trial: RowTrial, arguments: Arguments, rows: tuple[int, ...], read: set[int]
    ) -> Any:
        """The output of a fold's module for these `rows`, or None if it has to compute that.

        Args:
            trial: Runs the fold's module.
            arguments: The fold's.
            rows: From `find_rows`.
            read: Gets the places of the outputs that the fold reads.
        """
        state = ModuleState.of(trial.module, autocast_state(arguments))
        if state is None or not state.matches(self.state) or self.sees_own_variables():
            return None
        # A fold that leaves out the longest text of a batch gets a batch with less padding.
        pairs, shapes = zip(self.arguments.leaves, arguments.leaves, strict=True), None
        is_cut = any(isinstance(a, Tensor) and a.shape[1:] != b.shape[1:] for a, b in pairs)
        if is_cut and not any(type(leaf) is CallOutput for leaf in self.arguments.leaves):
            padded = self.arguments.rows(rows[:1], self.result.row_count)
            shapes = trial.unpadded_shapes(arguments.rows([0], arguments.row_count), padded)
        if (is_cut and not shapes) or not self._is_independent(trial, arguments, rows):
            return None
        compute = recomputation(trial.module, state, arguments)
        return self.result.replay(arguments, compute, lambda at, _: read.add(at), rows, shapes)

    def _is_independent(self, trial: RowTrial, arguments: Arguments, rows: tuple[int, ...]) -> bool:
        """Whether a row's output depends neither on the other rows, nor on a count that differs."""
        pairs = enumerate(zip(self.arguments.leaves, arguments.leaves, strict=True))
        counts = {at: own for at, (models, own) in pairs if _is_count(models) and models != own}
        if not counts and rows == tuple(range(self.result.row_count)):
            return True
        if (differing := tuple(counts)) not in self.verdicts:
            self.verdicts[differing] = self.pair is not None and trial.gives_alone(
                self.pair, counts, self.pair_output, self.is_tried_strictly
            )
        return self.verdicts[differing]


def _is_count(leaf: object) -> bool:
    """Hugging Face's Trainer passes the number of a batch's labels to every layer."""
    return isinstance(leaf, Tensor) and not leaf.ndim and leaf.item() % 1 == 0
