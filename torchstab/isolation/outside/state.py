"""State that training can reach outside the objects that shadows copy, such as global variables.

Each variable, container or array is a `Place`. For a copy's turn a view is opened, in which the
places hold that copy's contents. Closing the view puts the model's contents back.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from torch import Tensor, nn

from torchstab.isolation.copying import LARGE
from torchstab.isolation.muting.threads import models_threads
from torchstab.isolation.outside.masks import holders, replaced, replacing
from torchstab.isolation.outside.owners import Owners
from torchstab.isolation.outside.places import ABSENT, Contents, Place
from torchstab.isolation.outside.search import Search
from torchstab.isolation.sharing import SharedWeights, has_storage
from torchstab.isolation.signals import signal_handlers
from torchstab.isolation.walk import SCALARS, reachable


@dataclass
class Moment:
    """A time in the model's run. Moments link forwards, so those that nobody holds are freed.

    Attributes:
        held: The places that changed between this moment and the next, with their contents here.
    """

    held: Contents = field(default_factory=dict)
    next: Moment | None = None

    def changed_places(self) -> Contents:
        """The places that have changed since this moment, with the contents that they had then."""
        contents: Contents = {}
        moment = self
        while moment.next is not None:
            contents, moment = moment.held | contents, moment.next
        return contents


class OutsideState:
    """Globals, closures, class attributes and data, which take one copy's values at a time.

    Attributes:
        callables: What shadows call without copying it, by its code or class, oldest first.
        search: The latest search.
        data_search: The search for what reading an example depends on.
        places: By their keys in the search.
        now: The moment that `record` last returned.
        weights: The frozen weights that copies share with the model.
        is_stale: Whether the places have come to hold objects that no search has seen.
    """

    def __init__(self, owners: Iterable[object]) -> None:
        self.owners = list(owners)
        self.callables: dict[object, list[object]] = {}
        self.data: list[object] = []
        self.places: dict[Hashable, Place] = {}
        self.now = Moment()
        self.weights = SharedWeights()
        self._concurrent: tuple[object, set[Hashable]] = None, set()
        self._masked: list[Place] = []
        self._shown: list[Contents] = []  # For each view that is open, what it has to put back.
        self.search_again(afresh=True)
        tensors = (each for each in self.inside.weights.values() if isinstance(each, Tensor))
        self._share(each for each in tensors if has_storage(each) and each.numel() >= LARGE)

    @property
    def shows_a_copy(self) -> bool:
        """Whether the places hold a copy's values, and not the model's."""
        return bool(self._shown)

    def search_again(self, afresh: bool = False, in_use: Iterable[Place] = ()) -> None:
        """Search again.

        Args:
            afresh: Also go through the owners and the data.
            in_use: The places in which some shadow has a value of its own.
        """
        if afresh:
            self.data_search = Search(Owners(()), (), self.data, None)
            self.inside = Owners(self.owners, self.data_search.spots)
            self._share(p for p in self.inside.weights.values() if isinstance(p, nn.Parameter))
        # A closure that is made anew for each step takes the place of the last one, and lets go of
        # its batch. But several that are called in turn must each keep their state.
        known, self.callables = self.callables, {k: v[-1:] for k, v in self.callables.items()}
        self.search = self._search()
        has_older = any(len(alike) > 1 for alike in known.values())
        if has_older and (lost := {place.spot for place in in_use} - self.search.spots.keys()):
            for key, alike in known.items():
                self.callables[key][:0] = [old for old in alike[:-1] if self._reaches(old, lost)]
            self.search = self._search()
        self.weights.add(self.search.weights)
        self._watch(self.search, kept={})
        self._places_of: dict[frozenset[int], list[Place]] = {}
        self.is_stale = False

    def record(self) -> Moment:
        """Note what has changed since the last call, and return the present moment."""
        if changed := self._poll():
            if self._shown:
                self._shown[-1].update(changed | self._shown[-1])
            else:
                self.is_stale = self.is_stale or any(
                    type(item) not in SCALARS and item is not ABSENT
                    for place, old in changed.items()
                    for item in place.added(old, place.saved)
                )
                self.now.held, self.now.next = changed, Moment()
                self.now = self.now.next
        return self.now

    def open_view(self, contents: Contents, replace: Callable[[Any], Any] | None = None) -> None:
        """Open a view in which the places hold `contents`, and `replace` has masked objects."""
        if replace is not None and self._masked:
            contents = replaced(contents, self._masked, replace)
        self._shown.append({place: place.saved for place in contents})
        for place, content in contents.items():
            place.reset(content)

    def close_view(self) -> Contents:
        """Close the latest view. Return the contents that were changed while it was open."""
        changed = self._poll()
        written = {place: place.saved for place in changed}
        for place, content in (changed | self._shown.pop()).items():
            place.reset(content)
        return written

    @contextmanager
    def throwaway_view(self, own: Contents) -> Iterator[None]:
        """Show a shadow's `own` contents to a short-lived copy, and undo all that it changes."""
        search = self.search
        with ExitStack() as stack:
            if own:
                self.open_view(own)
                stack.callback(self.close_view)
            if self.shows_a_copy:  # A copy's values may lead to objects that the model's do not.
                stack.callback(setattr, self, "places", self.places)
                stack.callback(setattr, self, "_masked", self._masked)
                search = self._search()
                self._watch(search, kept=self.places)
            private = self.with_own_copies({}, search.private | search.thread_controls)
            self.open_view(private, replacing(search.masks))
            stack.callback(self.close_view)
            yield

    def with_own_copies(self, own: Contents, makers: Mapping[int, Callable[[], Any]]) -> Contents:
        """`own`, with newly made objects in the place of those whose ids are in `makers`."""
        made = {key: make() for key, make in makers.items()}
        return replaced(own, holders(self.places.values(), made), replacing(made))

    def is_written_concurrently(self, place: Place) -> bool:
        """Whether a signal's handler or a thread can get at `place`, and training only reads it."""
        if not self.search.changed.isdisjoint(place.names):
            return False
        threads = models_threads()
        if self._concurrent[0] != (key := (self.search, threads)):
            roots = [*signal_handlers(), *threads, *(v for t in threads for v in vars(t).values())]
            self._concurrent = key, set(Search(Owners(()), roots, (), self.data_search).spots)
        return place.spot in self._concurrent[1]

    def places_of(self, code: Mapping[int, object]) -> list[Place]:
        """The places that some classes and functions can get at. It is cached by their keys."""
        if (key := frozenset(code)) not in self._places_of:
            search = Search(self.inside.without_exits(), code.values(), (), self.data_search)
            self._places_of[key] = [self.places[at] for at in search.spots if at in self.places]
        return self._places_of[key]

    def shows_own_value(self, places: Iterable[Place]) -> bool:
        """In a view, whether one of `places` may hold another value than it did for the model."""
        return any(any(p in shown for shown in self._shown) or p.has_changed() for p in places)

    def forget(self) -> None:
        """Free what the places have saved, until the next search."""
        self.places, self._places_of, self._masked, self.is_stale = {}, {}, [], True

    def _share(self, weights: Iterable[Any]) -> None:
        frozen = [weight for weight in weights if weight not in self.weights]
        # A quantized weight holds its scales, and may hold its module.
        held = (reachable(vars(weight), skip=(nn.Module,)) for weight in frozen if vars(weight))
        frozen += [part for parts in held for part in parts if issubclass(type(part), Tensor)]
        trained = (each for each in self.inside.trained.values() if isinstance(each, Tensor))
        self.weights.add(frozen, trained)

    def _reaches(self, function: object, spots: set[Hashable]) -> bool:
        search = Search(self.inside, [function], self.data, self.data_search)
        return not spots.isdisjoint(search.spots)

    def _search(self) -> Search:
        return Search(self.inside, chain(*self.callables.values()), self.data, self.data_search)

    def _watch(self, search: Search, kept: dict[Hashable, Place]) -> None:
        """Watch the places of `search`, beside those that are `kept`."""
        self.places = kept | {k: self.places.get(k) or make() for k, make in search.spots.items()}
        self._masked = holders(self.places.values(), search.masks)

    def _poll(self) -> Contents:
        changed = {place: place.saved for place in self.places.values() if place.has_changed()}
        for place in changed:
            place.saved = place.read()
        return changed
