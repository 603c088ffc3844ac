"""What ties training examples together: the user's groups and gap, and what the survey found."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from torchstab.data.description import as_plain
from torchstab.data.neighbours import Order, linked_sets
from torchstab.data.survey import Survey, survey
from torchstab.data.training import TrainingData
from torchstab.data.windows import Timeline
from torchstab.swaps import Key

MAX_CLASSES = 1000
LARGEST_SET = 0.2
"""More examples than this share that look alike are a kind of example, and not copies of one."""


class Relations:
    """The classes and ties of the examples. Arrays have an entry for each of `keys`.

    Attributes:
        keys: The examples that training can meet. A position in this list is called a place.
        labels: Each example's label or `stratify` value, if all have one.
        classes: The number of its class, to balance by. All 0 if there are no classes.
        groups: Its entry in `groups=`, if that was given.
        copies: A number that it shares with its copies and near copies.
        units: A number that it shares with the examples that are held out together with it.
        timeline: Where it stands in time, if order relates examples or `gap=` was given.
        conflicts: Sets of exact copies whose labels disagree.
        observations: Sentences on all that, for the summary.
        caveats: What could not be known.
    """

    def __init__(self, data: TrainingData) -> None:
        given, self.keys = data.description, data.candidates
        searches = given.deduplicate is not False
        reads = searches or given.stratify is None or given.stratify is True
        found = survey(data, data.scored, searches) if reads else None
        self.observations: list[str] = []
        self.caveats: list[str] = []
        self.conflicts: list[list[Key]] = []
        self._set_classes(data, found)
        self.copies = self.units = np.arange(len(self.keys))
        self.timeline = None if given.gap is None else Timeline.in_order(len(self.keys), given.gap)
        if found is not None and searches:
            self._tie(found)
            if found.order is not None:
                self._follow(found.order)
        else:
            self.observations.append("Related examples were not looked for (deduplicate=False).")
        self.groups = None if given.groups is None else _aligned("groups", given.groups, data)
        if self.groups is not None:
            self._tie_groups(self.groups)

    def named(self, places: np.ndarray) -> list[Key]:
        """The keys at `places`."""
        return [self.keys[place] for place in places.tolist()]

    def places(self, keys: Iterable[Key]) -> np.ndarray:
        """Where those of `keys` are that training can meet, in order."""
        wanted = set(keys)
        return np.flatnonzero([key in wanted for key in self.keys])

    def related_to(self, places: np.ndarray) -> np.ndarray:
        """For each example, whether a shadow must go without it for `places` to be unseen."""
        related = np.isin(self.units, self.units[places])
        related |= np.isin(self.copies, self.copies[places])
        return related if self.timeline is None else related | self.timeline.near(places)

    def draws(self) -> np.ndarray:
        """A number that examples share if they count as one draw in an interval."""
        if self.groups is not None or self.timeline is None or not self.timeline.gap:
            return self.units
        # Stretches of three gaps overlap their neighbours little, but an interval needs some 20.
        gap, ranks = self.timeline.gap, np.argsort(np.argsort(self.timeline.starts, kind="stable"))
        return np.asarray(ranks // max(gap, min(3 * gap, len(ranks) // 20)))

    def _set_classes(self, data: TrainingData, found: Survey | None) -> None:
        stratify, size = data.description.stratify, len(self.keys)
        self.labels = found.labels if found is not None and None not in found.labels else None
        values = set(self.labels or [None])
        is_classes = len(values) <= min(MAX_CLASSES, size // 2) and all(
            isinstance(value, int | str) or value in (0, 1) for value in values
        )
        if stratify is True and not is_classes:
            raise ValueError(
                "stratify=True found no class labels in the examples. Pass the labels themselves."
            )
        if stratify is not None and not isinstance(stratify, bool):
            self.labels, is_classes = _aligned("stratify", stratify, data), True
        self._kinds = _numbered(self.labels or []) if is_classes else np.zeros(size, dtype=int)
        self.classes = np.zeros(size, dtype=int) if stratify is False else self._kinds

    def _tie(self, found: Survey) -> None:
        most = max(LARGEST_SET * len(self.keys), 2)
        exact = _untied(found.copies, np.bincount(found.copies)[found.copies] > most)
        self.copies = _components([exact], found.near)
        # Near copies that make up most of a class are that class, and not copies of one example.
        pairs = _numbered(zip(self.copies.tolist(), self._kinds.tolist(), strict=True))
        is_class = 2 * np.bincount(pairs)[pairs] > np.bincount(self._kinds)[self._kinds]
        is_kind = np.isin(self.copies, self.copies[is_class])
        is_kind |= np.bincount(self.copies)[self.copies] > most
        self.copies = self.units = _components([exact, _untied(self.copies, is_kind)])
        for members in _sets(exact):
            if len(set(found.targets[members])) > 1:
                self.conflicts.append(self.named(members))
        self.timeline = self.timeline or found.windows
        if found.windows is not None and found.windows.gap > (gap := len(self.keys) // 5):
            reach = found.windows.reach * gap // found.windows.gap
            self.timeline = replace(found.windows, reach=reach, gap=gap)
            self.caveats.append(
                f"There are too few windows for the gap that they need, so gap={gap} was used. "
                f"Held-out figures may be too good."
            )
        self.caveats += self._signs_of_oversampling(found)
        self.observations += filter(None, [self._what_was_found(found, exact), found.unsearched])

    def _signs_of_oversampling(self, found: Survey) -> Iterator[str]:
        remedy = "Balance classes by a sampler or by weights instead."
        if found.interpolated:
            yield (
                f"At least {found.interpolated:,} examples lie exactly between others, as those "
                f"that SMOTE makes do. They give held-out examples away, so held-out figures may "
                f"be far too good. {remedy}"
            )
        once = 1 / np.bincount(self.copies)[self.copies]
        shares = np.bincount(self._kinds) / len(once)
        own = np.bincount(self._kinds, once) / once.sum()
        is_raised = (shares > 1.5 * own) & (shares > own + 0.05) & (own < own.max() / 1.5)
        if is_raised.any():
            most = np.argmax((shares - own) * is_raised)
            yield (
                f"Copies raise one class's share of the examples from {own[most]:.0%} to "
                f"{shares[most]:.0%}. Figures and calibration are for data with that share, so if "
                f"the copies are oversampling, its precision and risks are too high. {remedy}"
            )

    def _follow(self, order: Order) -> None:
        """Hold out stretches, unless that could hide whole kinds of example from a shadow."""
        seen = f"Examples look alike up to {order.reach} places apart in the data set"
        has_targets = self._kinds.any() or any(isinstance(v, float) for v in self.labels or ())
        if has_targets and not order.has_few_runs:
            self.timeline = Timeline.in_order(len(self.keys), order.reach)
            self.observations.append(
                f"{seen}, as frames or a patient's visits do, so they need gap={order.reach} "
                f"around what is held out. If they are separate draws, pass deduplicate=False."
            )
        else:
            self.caveats.append(
                f"{seen}, and no gap was left. For new recordings, patients or sites, held-out "
                f"figures may be too good: pass groups=, or gap={order.reach}."
            )

    def _what_was_found(self, found: Survey, exact: np.ndarray) -> str | None:
        sets, sentences = _sets(self.copies), []
        if found.windows is not None:
            sentences.append(
                f"The examples are overlapping windows of {found.windows.series.max() + 1:,} "
                f"series, which need gap={found.windows.gap} around what is held out."
            )
        if sets:
            related, exactly = sum(map(len, sets)), sum(map(len, _sets(exact)))
            kind = "copies" if exactly == related else "near copies"
            kind += f" ({exactly:,} of them exact)" * (0 < exactly < related)
            where = f"{len(sets):,} sets of up to {max(map(len, sets)):,}"
            where = "one set" if len(sets) == 1 else where
            sentences.append(
                f"{related:,} examples are related: they are {kind} of each other, in {where}. If "
                f"they are separate draws, pass deduplicate=False."
            )
        if self.conflicts:
            count = sum(map(len, self.conflicts))
            sentences.append(f"{count:,} examples have an exact copy with another label.")
        return " ".join(sentences) or "No copies were found among the examples."

    def _tie_groups(self, groups: list[Any]) -> None:
        # A row of a table has no id if all its columns are missing.
        groups = [None if isinstance(g, tuple) and set(g) == {None} else g for g in groups]
        numbers = _numbered(groups)
        joined = _components([numbers, self.copies])
        # Copies can chain many groups into one. They are then left out unscored instead.
        largest = max(np.bincount(numbers).max(), LARGEST_SET / 2 * len(groups))
        self.units = joined if np.bincount(joined).max() <= largest else numbers
        self.observations.append(f"groups= puts the examples in {numbers.max() + 1:,} groups.")
        if missing := Counter(groups)[None]:
            self.caveats.append(
                f"{missing:,} examples have no id in groups=, and were held out as one group. If "
                f"some belong to a group that has an id, held-out figures are too good."
            )


def _aligned(name: str, column: Any, data: TrainingData) -> list[Any]:
    """The column's value for each candidate, with None for every kind of missing value."""
    if data.is_stream:
        try:
            return [as_plain(column[key]) for key in data.candidates]
        except (LookupError, TypeError) as error:
            raise ValueError(
                f"{name}= needs an entry for each example of the stream. Pass a mapping whose keys "
                f"are what example_key returns, such as {data.candidates[0]!r}."
            ) from error
    values, size = as_plain(column), len(data.examples)
    has_keys = isinstance(values, tuple) or (isinstance(values, Mapping) and 0 in values)
    if not has_keys or len(values) != size:
        got = f"has {len(values)} entries" if has_keys else f"is a {type(column).__name__}"
        raise ValueError(
            f"{name}= {got}, but the training set has {size} examples. Give one entry for each, "
            f"in the dataset's order: a list, an array, or a DataFrame of several columns."
        )
    return [values[key] for key in data.candidates]


def _numbered(values: Iterable[Any]) -> np.ndarray:
    numbers: dict[Any, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values])


def _untied(numbers: np.ndarray, freed: np.ndarray) -> np.ndarray:
    return np.where(freed, len(numbers) + np.arange(len(numbers)), numbers)


def _sets(numbers: np.ndarray) -> list[np.ndarray]:
    """The places that share each number that occurs more than once."""
    tied = np.flatnonzero(np.bincount(numbers)[numbers] > 1)
    return [tied[members] for members in members_by_value(numbers[tied])]


def members_by_value(values: np.ndarray) -> list[np.ndarray]:
    """Where each value stands in `values`, from the lowest value to the highest."""
    order = np.argsort(values, kind="stable")
    return np.split(order, np.unique(values[order], return_index=True)[1])[1:]


def _components(ties: list[np.ndarray], pairs: tuple[Any, Any] = ((), ())) -> np.ndarray:
    """Number the examples so that a chain of equal `ties`, or of `pairs`, gives one number."""
    size = len(ties[0])
    firsts = [np.unique(each, return_index=True, return_inverse=True) for each in ties]
    starts = np.concatenate([pairs[0], *[np.arange(size)] * len(ties)]).astype(int)
    ends = np.concatenate([pairs[1], *(first[at] for _, first, at in firsts)]).astype(int)
    return linked_sets((starts, ends), size)
