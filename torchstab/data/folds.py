"""The audit's folds: drawn here, or given as scikit-learn's `cv=` takes them."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from torchstab.data.splitter import Block, Split, Splitter, are_resumable
from torchstab.data.training import TrainingData
from torchstab.errors import describe, require_count
from torchstab.isolation.randomness import RandomStreams
from torchstab.swaps import Key, LeaveOut, Swap, as_keys

MAX_FOLDS = 100
"""Each fold is a copy of the model in memory, so a splitter that gives more is refused."""


@runtime_checkable
class CrossValidator(Protocol):
    """A splitter of scikit-learn's kind, such as `GroupKFold` or `TimeSeriesSplit`."""

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Any:
        """Yield the (train, test) positions of each fold."""


Folds = int | CrossValidator | Iterable[Any]
"""A count, a splitter, or (train, test) pairs of indices."""


class FoldPlan:
    """How to choose folds, from `Audit`'s arguments of the same names."""

    def __init__(self, folds: Folds = 5, seed: int = 0) -> None:
        self.seed = require_count("seed", seed, 0)
        self.folds: int | CrossValidator | list[tuple[list[Key], list[Key]]]
        is_single = isinstance(folds, str) or getattr(folds, "ndim", None) == 0
        if is_single or not isinstance(folds, CrossValidator | Iterable):
            self.folds = require_count("folds", folds, 2)
        else:
            self.folds = folds if isinstance(folds, CrossValidator) else _listed(folds)

    def draw(self, data: TrainingData, stored: Sequence[LeaveOut | Swap] = ()) -> Split:
        """Choose the folds. A resumed run goes on by the swaps that it `stored`, if they fit.

        A stream is read to its end first, which extends `data.candidates` to all of it.
        """
        data.read_whole_stream()
        splitter, count = Splitter(data, self.seed), self.folds
        if not isinstance(count, int):
            return self._given(data, splitter)
        if splitter.size < count:
            raise ValueError(
                f"{count} folds need as many examples, but training has only {splitter.size}. "
                f"Use fewer folds."
            )
        if are_resumable(stored, count, data):
            scored = [splitter.relations.places(swap.indices) for swap in stored]
            if sum(map(len, scored)) != splitter.size or data.description.gap is not None:
                stretches = np.array_split(np.arange(splitter.size), count)
                scored = list(map(np.intersect1d, stretches, scored))
            if sum(map(len, scored)) == splitter.size:
                return splitter.checked(scored, stored)
        scored = splitter.divide(count, 1 / count)
        split = splitter.checked(scored, list(map(splitter.leaving_out, scored)))
        if (timeline := splitter.relations.timeline) and splitter.relations.groups is None:
            split.observations.append(
                f"These folds also train on the future, so they miss a trend or drift. For a "
                f"backtest of one series in time order, pass "
                f"folds=TimeSeriesSplit({count}, gap={timeline.gap})."
            )
        return split

    def _given(self, data: TrainingData, splitter: Splitter) -> Split:
        relations = splitter.relations
        pairs = self.folds if isinstance(self.folds, list) else self._split(splitter)
        scored, swaps, tested = [], [], set[Key]()
        for number, (train, test) in enumerate(pairs):
            data.require([*train, *test], f"Fold {number} of folds= names")
            if both := set(train).intersection(test):
                raise ValueError(f"Fold {number} both trains and tests on example {min(both)!r}.")
            if twice := tested.intersection(test):
                raise ValueError(
                    f"folds= tests example {min(twice)!r} in two folds, but each example has one "
                    f"held-out prediction. Use a splitter without repeats, such as KFold."
                )
            tested.update(test)
            scored.append(relations.places(test))
            left_out = np.setdiff1d(np.arange(splitter.size), relations.places(train))
            if not len(scored[-1]) or len(left_out) == splitter.size:
                raise ValueError(f"Fold {number} needs training examples on both of its sides.")
            swaps.append(LeaveOut(relations.named(left_out)))
        split = splitter.checked(scored, swaps)
        split.observations.append("The folds were used as folds= gave them.")
        return split

    def _split(self, splitter: Splitter) -> list[tuple[list[Key], list[Key]]]:
        relations, validator = splitter.relations, copy.deepcopy(self.folds)
        assert isinstance(validator, CrossValidator)
        examples = np.array(relations.keys)[:, None]
        columns = [
            None if c is None else _sortable(c) for c in (relations.labels, relations.groups)
        ]
        # One that shuffles without a seed must not move the user's streams, or differ on a resume.
        with RandomStreams().preserved(seed=self.seed):
            try:
                pairs = _listed(validator.split(examples, *columns))
                return [
                    (relations.named(np.array(train, int)), relations.named(np.array(test, int)))
                    for train, test in pairs
                ]
            except Exception as error:
                raise ValueError(
                    f"folds={type(validator).__name__} cannot split the {splitter.size} examples "
                    f"that training meets ({describe(error)}). It is given their labels, or "
                    f"stratify= if you pass that, and groups=."
                ) from error


def folds_digest(blocks: Sequence[Block]) -> str:
    """Equal for two lists of blocks if each block scores the same keys in both."""
    return hashlib.sha256(repr([block.scored for block in blocks]).encode()).hexdigest()[:16]


def _listed(pairs: Iterable[Any]) -> list[tuple[list[Key], list[Key]]]:
    listed: list[tuple[list[Key], list[Key]]] = []
    for pair in pairs:
        if not hasattr(pair, "__len__") or len(pair) != 2:
            raise TypeError(
                "folds= takes a count, a splitter, or (train, test) pairs of indices. For a fold "
                "number for each example, pass scikit-learn's PredefinedSplit(numbers)."
            )
        if len(listed) == MAX_FOLDS:
            raise ValueError(f"folds= gives over {MAX_FOLDS} folds, each a copy of the model.")
        train, test = (np.flatnonzero(s) if np.asarray(s).dtype == bool else s for s in pair)
        listed.append((list(as_keys(train)), list(as_keys(test))))
    if not listed:
        raise ValueError("folds= gives no fold. A generator can be used only once: pass a list.")
    return listed


def _sortable(column: list[Any]) -> np.ndarray:
    """Rows of several values, and values beside missing ones, become text, which can be sorted."""
    is_plain = not any(value is None or isinstance(value, tuple) for value in column)
    return np.array(column if is_plain else list(map(repr, column)))
