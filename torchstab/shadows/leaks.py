"""Keeping a fold's examples from its shadow outside the batches: in hooks, files and callbacks."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from torchstab.data.digests import fields
from torchstab.data.training import TrainingData
from torchstab.errors import plain
from torchstab.isolation.equality import are_equal
from torchstab.isolation.fingerprint import changes
from torchstab.isolation.patches import class_attribute
from torchstab.isolation.randomness import RandomStreams
from torchstab.isolation.sharing import has_storage
from torchstab.shadows.original import Original
from torchstab.shadows.provenance import TrainedWeights
from torchstab.shadows.shadow import Shadow, Work
from torchstab.shadows.state import TrainingState
from torchstab.swaps import LeaveOut


class HookSpan:
    """What some hooks changed in the model's run, from its making until `end`.

    Attributes:
        changed: The names of the weights and attributes that now hold other arrays.
        has_drawn: Whether they drew random numbers.
    """

    def __init__(self, state: Callable[[], TrainingState], streams: RandomStreams) -> None:
        self.changed: list[str] = []
        self.has_drawn = False
        self._state, self._streams = state, streams
        self._before, self._random = state().fingerprint(), streams.capture()

    def end(self) -> None:
        """The hooks have run."""
        state = self._state()
        arrays = state.arrays(set(changes(self._before, state.fingerprint())))
        self.changed = [name for name, found in arrays.items() if any(map(_is_varied, found))]
        self.has_drawn = not self._streams.is_at(self._random)

    def rewind(self) -> None:
        """Put the random streams back to where the hooks found them."""
        self._streams.restore(self._random)


class Leaks:
    """Looks at the shadows that leave examples out, after hooks have run.

    A hook can reach the data or the model by a way that no shadow has its own version of. What it
    then stores is the same in a fold's shadow as in the model, and that can be seen.

    Attributes:
        trained: The weights that the model has had in this run.
        caveats: Sentences on what may have leaked, where it cannot be known.
        loaders_read: How often a copy's hooks have iterated over the training data.
        fills_loaders: Whether they then get batches of the model's size.
        before_first_check: Of hooks that the model alone ran before training. Shadows run them
            later, and so may have replaced by the first check what they inherited from them.
    """

    def __init__(self, original: Original, data: TrainingData) -> None:
        self.trained = TrainedWeights()
        self.caveats: list[str] = []
        self.before_first_check: HookSpan | None = None
        self._original, self._data = original, data
        self.loaders_read = 0
        self.fills_loaders = self._has_doubted = False

    def add_caveat(self, sentence: str) -> None:
        """Have `sentence` stand beside the estimates, once."""
        if sentence not in self.caveats:
            self.caveats.append(sentence)

    def record(self, shadows: Sequence[Shadow]) -> None:
        """Remember the model's weights as they are."""
        fold = _first_fold(shadows)
        self.trained.record(self._original.model, None if fold is None else fold.model)

    def find(self, shadows: Sequence[Shadow], span: HookSpan | None) -> str | None:
        """Hooks have run. Say how a fold's examples have reached its shadow, if they have."""
        if (fold := _first_fold(shadows)) is None:
            return None
        state, models = fold.replica.state, self._original.state
        if cause := self.find_trained_weights(weights := state.weights()):
            return cause
        if span is None or not span.changed:
            return None
        theirs = models.arrays(span.changed)
        for name, arrays in state.arrays(span.changed).items():
            pairs = zip(arrays, theirs.get(name, ()), strict=False)
            for common in (
                own for own, users in pairs if _is_varied(own) and are_equal(own, users)
            ):
                if self._holds_examples(common, fold):
                    return (
                        f"A hook put training examples into {name} by a way that gives a shadow "
                        f"its own fold. Read them from the training loader, or by their index."
                    )
                # Neither a new random start nor a copy of another layer comes from the data.
                is_copy = any(n != name and are_equal(common, w) for n, w in weights.items())
                if not (span.has_drawn or is_copy or self._has_doubted):
                    self._has_doubted = True
                    self.add_caveat(
                        f"A hook gave {name} the same values in the folds' shadows as in the "
                        f"model. If those come from the training examples, the estimates may be "
                        f"too good: read the examples from the training loader."
                    )
        return None

    def find_trained_weights(self, weights: Mapping[str, Tensor]) -> str | None:
        """Say if a shadow's `weights` include some that the model has had."""
        name = next((name for name, own in weights.items() if self.trained.include(own)), None)
        return name and (
            f"A hook loaded weights that the model had trained, on every example, into a shadow's "
            f"{name}. Let each shadow go back to its own: keep them in memory, load a checkpoint "
            f"of Lightning's, or save the file in a hook of the module with no test of the rank."
        )

    def run_hooks(self, shadow: Shadow, work: Work) -> None:
        """Do `work`, in which `dataset[i]` gives another example for one that `shadow` lacks."""
        if not isinstance(shadow.swap, LeaveOut):
            work(shadow)
            return
        before, reads = shadow.replica.state.fingerprint(), self.loaders_read
        with self._substituted(shadow.swap):
            try:
                work(shadow)
            except Exception:
                is_unharmed = not changes(before, shadow.replica.state.fingerprint())
                if self.fills_loaders or self.loaders_read == reads or not is_unharmed:
                    raise
                # A hook may count on the number of examples, as one that fills a buffer does.
                self.fills_loaders, reads = True, self.loaders_read
                work(shadow)
                if self.loaders_read == reads:
                    raise

    def _substituted(self, change: LeaveOut) -> AbstractContextManager[None]:
        dataset, thread = self._data.dataset, threading.get_ident()
        if self._data.is_stream or not isinstance(dataset, Dataset):
            return nullcontext()
        read, data = type(dataset).__getitem__, self._data

        @cache
        def substitutes() -> dict[Any, Any]:  # Most hooks never ask.
            left_out = set(change.indices)
            others = [key for key in data.candidates if key not in left_out]
            return dict(zip(change.indices, cycle(others), strict=False))

        def getitem(own: Any, index: Any) -> Any:
            is_shadows = own is dataset and threading.get_ident() == thread
            return read(own, _substitute(index, substitutes()) if is_shadows else index)

        return class_attribute(type(dataset), "__getitem__", getitem)

    def _holds_examples(self, held: Tensor | np.ndarray, fold: Shadow) -> bool:
        assert fold.swap is not None
        rows = torch.as_tensor(held).detach()
        for example in self._data.read(self._data.examples, fold.swap.indices[:4]):
            for _, part in fields(example):
                if not _is_varied(part):
                    continue
                row = torch.as_tensor(part)
                # A short row of whole numbers may be there by chance.
                is_telling = (rows.is_floating_point() and row.is_floating_point()) or (
                    not row.is_floating_point() and len(row.unique()) > 7
                )
                fits = is_telling and rows.numel() % row.numel() == 0
                if fits and (rows.reshape(-1, row.numel()) == row.flatten().to(rows)).all(1).any():
                    return True
        return False


def _substitute(index: Any, substitutes: Mapping[Any, Any]) -> Any:
    if isinstance(index, list):
        return [_substitute(each, substitutes) for each in index]
    return substitutes.get(key, index) if type(key := plain(index)) is int else index


def hold_same_numbers(first: Mapping[str, list[Any]], second: Mapping[str, list[Any]]) -> bool:
    """Whether two runs' `TrainingState.arrays` differ only by their order, and by rounding."""

    def in_order(array: Any) -> Tensor:
        return torch.as_tensor(array).detach().flatten().float().sort().values

    pairs = (pair for name in second for pair in zip(first[name], second[name], strict=True))
    return all(torch.allclose(in_order(a), in_order(b), rtol=1e-4, atol=1e-6) for a, b in pairs)


def _first_fold(shadows: Sequence[Shadow]) -> Shadow | None:
    return next((s for s in shadows if s.is_awake and isinstance(s.swap, LeaveOut)), None)


def _is_varied(values: object) -> bool:
    """Whether it is an array of numbers that are not all the same, as those of a reset are."""
    if isinstance(values, np.ndarray) and values.dtype.kind in "iuf":
        return values.size > 1 and bool((values != values.flat[0]).any())
    if not (isinstance(values, Tensor) and has_storage(values) and values.numel() > 1):
        return False
    return bool((values != values.flatten()[0]).any())
