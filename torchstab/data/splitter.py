"""Choosing the examples that each shadow is scored on, so that nothing of them leaks back in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from torchstab.data.partners import MIXING_CAVEAT, mixes_examples
from torchstab.data.relations import Relations, members_by_value
from torchstab.data.training import TrainingData
from torchstab.swaps import Key, LeaveOut, Swap

MOST_UNSEEN = 0.2
"""Blocks are refused if more than this share of them is of classes that their shadows lack."""


@dataclass
class Block:
    """What one shadow leaves out. A fold is a block.

    Attributes:
        swap: Takes out the scored examples, and those that would give them away.
        scored: The examples whose loss counts.
        units: For each scored example, a number that it shares with those that it depends on.
        weights: For each scored example, how often the sampler draws it, with 1 for the training
            set's average. None if the sampler has no weights.
    """

    swap: LeaveOut | Swap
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


def are_resumable(stored: Sequence[LeaveOut | Swap], count: int, data: TrainingData) -> bool:
    """Whether `stored` are `count` `Swap`s of training examples, as in an older checkpoint."""
    swaps = [swap for swap in stored if isinstance(swap, Swap)]
    taken = {key for swap in swaps for key in swap.indices}
    return len(swaps) == count and taken <= set(data.candidates)


class Splitter:
    """Divides the training examples, and checks a division, whoever made it.

    It names examples by their places in `data.candidates`.
    """

    def __init__(self, data: TrainingData, seed: int) -> None:
        data.require_several()
        self.relations = Relations(data)
        self.rng = np.random.default_rng(seed)
        self.size = len(data.candidates)
        self._data = data

    def divide(self, count: int, share: float) -> list[np.ndarray]:
        """The places of `count` disjoint blocks, each with about `share` of the examples."""
        relations, rest = self.relations, 1 - count * share
        shares = np.array([share] * count + [rest] * (rest * self.size > 0.5))
        if relations.timeline is not None and relations.groups is None:
            part_of = self._stretches(count, shares)
        elif (units := relations.units.max() + 1) < len(shares):
            raise ValueError(
                f"Groups and copies tie the examples into {units} unit(s), too few for {count} "
                f"blocks or folds. Use fewer of those, finer groups, or deduplicate=False."
            )
        else:
            part_of = self._scatter(shares)
        return [np.flatnonzero(part_of == part) for part in range(count)]

    def leaving_out(self, scored: np.ndarray) -> LeaveOut:
        """Takes out the examples at `scored`, with all that would give them away."""
        return LeaveOut(self.relations.named(np.flatnonzero(self.relations.related_to(scored))))

    def checked(self, scored: Sequence[np.ndarray], swaps: Sequence[LeaveOut | Swap]) -> Split:
        """The blocks that `swaps` take out. Raise if their shadows would lack too much."""
        relations, weights = self.relations, self._data.draws.weights
        weights = None if weights is None else weights / weights.mean()
        draws = relations.draws()
        split = Split([], list(relations.keys), relations.units.tolist(), relations.conflicts)
        split.observations, split.caveats = [*relations.observations], [*relations.caveats]
        unseen = leaking = 0
        for own, swap in zip(scored, swaps, strict=True):
            is_out = np.zeros(self.size, bool)
            is_out[relations.places(swap.indices)] = True
            if is_out.all() and getattr(swap, "source", None) is None:
                raise ValueError(
                    f"A block or fold of {len(own)} examples takes all {self.size} out with it, "
                    f"and leaves too little data: none. Use a smaller gap or block, more folds, "
                    f"finer groups, or groups without a gap."
                )
            unseen += self._of_absent_classes(own, is_out)
            leaking += int(relations.related_to(np.flatnonzero(~is_out))[own].sum())
            own_weights = None if weights is None else weights[own].tolist()
            split.blocks.append(Block(swap, relations.named(own), draws[own].tolist(), own_weights))
        split.caveats += self._caveats(split.blocks, unseen, leaking)
        split.caveats += [MIXING_CAVEAT] if mixes_examples(self._data) else []
        return split

    def _caveats(self, blocks: Sequence[Block], unseen: int, leaking: int) -> list[str]:
        total, caveats = sum(len(block.scored) for block in blocks), []
        absent = f"{unseen:,} of the {total:,} held-out examples are of classes that their shadow"
        if unseen > MOST_UNSEEN * total:
            raise ValueError(
                f"{absent} would hardly see, so its scores would be far too low. Use finer groups, "
                f"a smaller gap, or folds that mix the classes. If the labels are not classes to "
                f"be learnt, pass stratify=False."
            )
        if unseen:
            caveats.append(f"{absent} hardly saw, so their scores are too low.")
        if leaking:
            caveats.append(
                f"{leaking:,} of the {total:,} held-out examples have a copy, a group mate or a "
                f"neighbour in time that their shadow trained on, so held-out figures may be too "
                f"good. Folds that are given, or resumed, are used as they are."
            )
        trained = 1 - np.mean([len(block.swap.indices) for block in blocks]) / self.size
        if trained < 0.4 and not any(getattr(block.swap, "source", None) for block in blocks):
            caveats.append(
                f"Shadows trained on only {trained:.0%} of the examples, so held-out figures may "
                f"be well below the model's."
            )
        return caveats

    def _of_absent_classes(self, scored: np.ndarray, is_out: np.ndarray) -> int:
        """How many of `scored` have a class of which the shadow gets far less than of others."""
        classes, is_kept = self.relations.classes, ~is_out
        is_absent = np.bincount(classes, is_kept) < 0.2 * is_kept.mean() * np.bincount(classes)
        # New data has classes that are new to the model too, if some are as small as this.
        distinct = np.unique(self.relations.copies, return_index=True)[1]
        is_absent &= np.bincount(classes[distinct], minlength=len(is_absent)) > 2
        return int(is_absent[classes[scored]].sum())

    def _stretches(self, count: int, shares: np.ndarray) -> np.ndarray:
        """Each example's part, in stretches of time.

        One stretch for each part loses least to the gaps. But where recordings are stored class
        after class, or series after series, it would hide whole ones. Each is then cut by itself.
        """
        relations, timeline = self.relations, self.relations.timeline
        assert timeline is not None
        kinds = relations.classes if relations.classes.any() else timeline.series
        order = np.argsort(timeline.starts, kind="stable")
        offset = self.rng.random() * shares[count:].sum()

        def cut(pieces: Sequence[np.ndarray]) -> np.ndarray:
            phases = np.empty(self.size)
            for places in pieces:
                phases[places] = ((np.arange(len(places)) + 0.5) / len(places) - offset) % 1
            return np.searchsorted(np.cumsum(shares)[:-1], phases)

        def kept(part_of: np.ndarray, part: int) -> float:
            """The share that a shadow keeps of the kinds that it is scored on, plus that of all."""
            if not len(own := np.flatnonzero(part_of == part)):
                return -np.inf
            is_kept = ~relations.related_to(own)
            of_kind = np.bincount(kinds, is_kept) / np.bincount(kinds)
            return float(of_kind[kinds[own]].mean() + is_kept.mean())

        whole, each = cut([order]), cut([order[own] for own in members_by_value(kinds[order])])
        gain = np.mean([kept(each, part) - kept(whole, part) for part in range(count)])
        return each if gain > 0.05 else whole

    def _scatter(self, shares: np.ndarray) -> np.ndarray:
        """Each example's part: units stay whole, and classes are spread as evenly as they allow."""
        units, classes, rng = self.relations.units, self.relations.classes, self.rng
        is_single, class_sizes = np.bincount(units)[units] == 1, np.bincount(classes)
        counts, sizes = np.zeros((len(class_sizes), len(shares))), np.zeros(len(shares))
        part_of = np.empty(self.size, dtype=int)

        # The largest units go first, so that the small ones can even out what they leave.
        tied = np.flatnonzero(~is_single)
        members = [tied[own] for own in members_by_value(units[tied])]
        for unit in sorted(rng.permutation(len(members)), key=lambda unit: -len(members[unit])):
            kinds, own = np.unique(classes[members[unit]], return_counts=True)
            crowding = own / class_sizes[kinds] ** 2 @ (counts[kinds] + own[:, None] / 2) / shares
            fill = (sizes + own.sum() / 2) / shares
            part_of[members[unit]] = part = np.lexsort((fill, crowding))[0]
            counts[kinds, part] += own
            sizes[part] += own.sum()

        # Each class's single examples go to the parts in proportion to `shares` (Sainte-Laguë's
        # method of rounding), and make up for the rounding of the classes before.
        single = rng.permutation(np.flatnonzero(is_single))
        for own in (single[each] for each in members_by_value(classes[single])):
            excess = sizes - shares * sizes.sum()
            taken = counts[classes[own[0]]] + excess / max(1, 1.001 * np.ptp(excess))
            heights = (taken + 0.5 + np.arange(len(own))[:, None]) / shares
            part_of[own] = np.argsort(heights, axis=None, kind="stable")[: len(own)] % len(shares)
            sizes += np.bincount(part_of[own], minlength=len(shares))

        # A part that is still empty takes the smallest unit of the part with the most units.
        for part in np.flatnonzero(sizes == 0):
            firsts = np.unique(units, return_index=True)[1]
            offered = np.flatnonzero(part_of[firsts] == np.bincount(part_of[firsts]).argmax())
            part_of[units == offered[np.bincount(units)[offered].argmin()]] = part
        return part_of
