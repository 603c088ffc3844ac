"""What ties training examples together, and how a set of them is taken out without a leak."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torchstab.data.survey import survey
from torchstab.data.training import TrainingData
from torchstab.swaps import Key, Swap


@dataclass
class Block:
    """What one shadow leaves out.

    Attributes:
        swap: Takes out the scored examples, and those that would give them away.
        scored: The examples whose loss counts.
        units: For each scored example, a number that it shares with related examples.
        weights: For each scored example, how often the sampler draws it, with 1 for the training
            set's average. None if the sampler has no weights.
    """

    swap: Swap
    scored: list[Key]
    units: list[int]
    weights: list[float] | None = None


@dataclass
class Split:
    """The blocks or folds of one study, and what was seen when they were chosen.

    Attributes:
        keys: Every example that training can meet, in the data set's order. Some may be scored in
            no block.
        related: For each of `keys`, a number that it shares with those that it was kept with.
        conflicts: Sets of examples with equal inputs, whose labels disagree.
        observations: Sentences for the summary, on the related examples that were found.
        caveats: Sentences that must stand beside an estimate from these blocks.
    """

    blocks: list[Block]
    keys: list[Key]
    related: list[int]
    conflicts: list[list[Key]] = field(default_factory=list)
    observations: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)

    def pairs(self) -> list[tuple[list[Key], list[Key]]]:
        """For each block, the examples that its shadow trains on and those that it is scored on."""
        left_out = [set(block.swap.indices) for block in self.blocks]
        return [
            ([key for key in self.keys if key not in out], block.scored)
            for block, out in zip(self.blocks, left_out, strict=True)
        ]


class Relations:
    """The classes and ties of the examples. A place is a position in `data.candidates`.

    Attributes:
        units: By place, a number that duplicates and group mates share.
        labels: By place, the number of the class to balance by.
    """

    def __init__(self, data: TrainingData) -> None:
        plan, dataset = data.description, data.scored
        deduplicate = plan.deduplicate is not False
        self.keys = data.candidates
        self.gap, self._draws = plan.gap, data.draws
        finds_labels = plan.stratify is None or plan.stratify is True
        found = survey(data, dataset) if deduplicate or finds_labels else None
        ties = [found.copies] if found and deduplicate and found.copies is not None else []
        if plan.groups is not None:
            ties.append(_numbered(_aligned("groups", plan.groups, data)))
        labels: Sequence[Hashable] | None = found.labels if found and finds_labels else None
        if plan.stratify is True and labels is None:
            raise ValueError(
                "stratify=True found no class labels in the examples. Pass the labels themselves."
            )
        if plan.stratify is not None and not isinstance(plan.stratify, bool):
            labels = _aligned("stratify", plan.stratify, data)
        self.units = _components(len(self.keys), ties)
        self.labels = _numbered(labels) if labels else np.zeros(len(self.keys), dtype=int)

    def named(self, places: np.ndarray) -> list[Key]:
        """The keys at `places`."""
        return [self.keys[place] for place in places.tolist()]

    def places(self, keys: Iterable[Key]) -> np.ndarray:
        """Where those of `keys` are that training can meet, in order."""
        wanted = set(keys)
        return np.flatnonzero([key in wanted for key in self.keys])

    def split(self, scored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The places that must go out for `scored` to be unseen, and the places that stay."""
        out = np.isin(self.units, self.units[scored])
        if self.gap:
            out |= self.near(scored)
        return np.flatnonzero(out), np.flatnonzero(~out)

    def near(self, places: np.ndarray) -> np.ndarray:
        """By place, whether one of the sorted `places` is within the gap."""
        every, gap = np.arange(len(self.keys)), self.gap or 0
        return np.searchsorted(places, every + gap, "right") > np.searchsorted(places, every - gap)

    def alike(self, taken: np.ndarray, kept: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """For each of `taken`, one of `kept` of its class, that the sampler treats the same way.

        A replacement is drawn as often as the example in whose place it stands. Pairing like with
        like gives the shadow the model's mix of classes, under any sampler.
        """
        traits = np.zeros(len(self.keys)) if self._draws.traits is None else self._draws.traits
        kept = rng.permutation(kept)
        pools = members_by_value(self.labels[kept])
        fill = np.empty_like(taken)
        for label, members in members_by_value(self.labels[taken]).items():
            pool = kept[pools[label]] if label in pools else rng.choice(kept, len(members))
            pool = pool[np.argsort(traits[pool], kind="stable")]
            members = rng.permutation(members)
            fill[members] = pool[_nearest(traits[pool], traits[taken[members]])]
        return fill

    def block(self, swap: Swap, scored: np.ndarray) -> Block:
        """The block that `swap` takes out and that scores the places `scored`."""
        # Neighbours overlap, so they are not independent.
        units = scored // self.gap if self.gap else self.units[scored]
        weights = self._draws.weights
        own = None if weights is None else (weights[scored] / weights.mean()).tolist()
        return Block(swap, self.named(scored), units.tolist(), own)


def members_by_value(values: np.ndarray) -> dict[int, np.ndarray]:
    """Where each value stands in `values`, from the lowest value to the highest."""
    order = np.argsort(values, kind="stable")
    distinct, starts = np.unique(values[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(order, starts)[1:], strict=True))


def _nearest(offered: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """For each of `wanted`, the index of a nearest of the sorted `offered`. Equals take turns."""
    values, starts, counts = np.unique(offered, return_index=True, return_counts=True)
    nearest = np.searchsorted((values[1:] + values[:-1]) / 2, wanted)
    order = np.argsort(nearest, kind="stable")
    turns = np.empty_like(order)
    turns[order] = np.arange(len(order)) - np.searchsorted(nearest[order], nearest[order])
    return np.asarray(starts[nearest] + turns % counts[nearest])


def _aligned(name: str, values: Any, data: TrainingData) -> list[Hashable]:
    if data.is_stream:
        try:
            return [_hashable(values[key]) for key in data.candidates]
        except (LookupError, TypeError) as error:
            raise ValueError(
                f"{name}= needs an entry for each example of the stream. Pass a mapping whose keys "
                f"are what example_key returns, such as {data.candidates[0]!r}."
            ) from error
    values = values.tolist() if hasattr(values, "tolist") else values
    if len(values) != len(data.examples):
        raise ValueError(
            f"{name}= has {len(values)} entries, but the training set has {len(data.examples)} "
            f"examples. Give one entry for each, in the dataset's order."
        )
    return [_hashable(values[key]) for key in data.candidates]


def _hashable(value: Any) -> Any:
    # Tensors hash by identity, so that equal ones would be taken for different groups.
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(_hashable, value)) if isinstance(value, list | tuple) else value


def _numbered(values: Iterable[Hashable]) -> np.ndarray:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values])


def _components(size: int, ties: list[np.ndarray]) -> np.ndarray:
    """Number the examples so that those linked by any chain of equal values share a number."""
    units = np.arange(size)
    while ties:
        before = units
        for members in ties:
            lowest = np.full(size, size)
            np.minimum.at(lowest, members, units)
            units = lowest[members]
        if np.array_equal(before, units):
            return np.unique(units, return_inverse=True)[1]
    return units
