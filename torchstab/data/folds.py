"""Dividing the training set into folds, so that each example is scored by exactly one shadow."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from torchstab.data.relations import Block, Relations, Split, members_by_value
from torchstab.data.training import TrainingData
from torchstab.errors import require_count
from torchstab.swaps import Swap


@dataclass
class FoldPlan:
    """How to choose folds. The fields are `Audit`'s arguments of the same names."""

    folds: int = 5
    seed: int = 0

    def __post_init__(self) -> None:
        self.seed = require_count("seed", self.seed, 0)
        self.folds = require_count("folds", self.folds, 2)

    def draw(self, data: TrainingData, stored: Sequence[Swap] = ()) -> Split:
        """Choose the folds. `stored` are the swaps of a run that is resumed.

        A stream is read to its end first, which extends `data.candidates` to all of it.
        """
        data.read_whole_stream()
        relations = Relations(data)
        size, units = len(relations.keys), int(relations.units.max()) + 1
        if size < self.folds:
            raise ValueError(
                f"{self.folds} folds need as many examples, but training has only {size}. "
                f"Use fewer folds."
            )
        rng = np.random.default_rng(self.seed)
        if relations.gap is not None:
            folds = np.array_split(np.arange(size), self.folds)
        elif units < self.folds:
            raise ValueError(
                f"Groups and duplicates tie the examples into {units} unit(s), too few for "
                f"{self.folds} folds. Use finer groups, fewer folds, or deduplicate=False."
            )
        else:
            folds = list(members_by_value(_share_out(relations, self.folds, rng)).values())
        blocks = [_fold(relations, scored, rng) for scored in folds]
        return Split(blocks, list(relations.keys), relations.units.tolist())


def folds_digest(folds: Sequence[Block]) -> str:
    """Equal for two lists of folds if each fold scores the same keys in both."""
    return hashlib.sha256(repr([fold.scored for fold in folds]).encode()).hexdigest()[:16]


def _fold(relations: Relations, scored: np.ndarray, rng: np.random.Generator) -> Block:
    taken, kept = relations.split(scored)
    if not len(kept):
        raise ValueError(
            f"A fold of {len(scored)} examples takes all {len(taken)} out with it, as neighbours, "
            f"group mates or duplicates. Use a smaller gap, more folds, or groups without a gap."
        )
    fill = relations.alike(taken, kept, rng)
    return relations.block(Swap(relations.named(taken), relations.named(fill)), scored)


def _share_out(relations: Relations, folds: int, rng: np.random.Generator) -> np.ndarray:
    """By place, a fold: units stay whole, and each class is spread as evenly as they allow."""
    units, labels = relations.units, relations.labels
    unit_sizes, class_sizes = np.bincount(units), np.bincount(labels)
    counts, sizes = np.zeros((len(class_sizes), folds), dtype=int), np.zeros(folds, dtype=int)
    fold_of = np.empty(len(units), dtype=int)

    # The largest units go first, so that the small ones can even out what they leave.
    tied = np.flatnonzero(unit_sizes[units] > 1)
    members = [tied[own] for own in members_by_value(units[tied]).values()]
    for unit in sorted(rng.permutation(len(members)), key=lambda unit: -len(members[unit])):
        own = labels[members[unit]]
        crowding = (counts[own] / class_sizes[own, None]).sum(0)
        fold_of[members[unit]] = fold = np.lexsort((sizes, crowding))[0]
        np.add.at(counts[:, fold], own, 1)
        sizes[fold] += len(own)

    single = rng.permutation(np.flatnonzero(unit_sizes[units] == 1))
    for label, own in members_by_value(labels[single]).items():
        # Each goes to the fold with the fewest of its class, and of those to the smallest.
        by_size = np.argsort(sizes, kind="stable")
        heights = counts[label, by_size] + np.arange(len(own))[:, None]
        chosen = by_size[np.argsort(heights.T, axis=None, kind="stable")[: len(own)] // len(own)]
        fold_of[single[own]] = chosen
        sizes += np.bincount(chosen, minlength=folds)
    return fold_of
