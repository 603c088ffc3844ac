"""State that training can reach outside the objects that shadows copy, such as global variables.

Each variable, container or array is a `Place`. For a copy's turn a view is opened, in which the
places hold that copy's contents. Closing the view puts the model's contents back.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from torchstab.isolation.copying import LARGE
from torchstab.isolation.muting.threads import models_threads
from torchstab.isolation.outside.masks import replacing
from torchstab.isolation.outside.owners import Owners
from torchstab.isolation.outside.places import ABSENT, Content, Place
from torchstab.isolation.outside.search import Search
from torchstab.isolation.sharing import SharedWeights, has_storage
from torchstab.isolation.signals import signal_handlers
from torchstab.isolation.walk import SCALARS, reachable

Contents = dict[Place, Content]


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
        search: The latest search.
        data_search: The search for what reading an example depends on.
        places: By their keys in the search.
        now: The moment that `record` last returned.
        weights: The frozen weights that copies share with the model.
        is_stale: Whether the places have come to hold objects that no search has seen.
    """

    def __init__(self, owners: Iterable[object]) -> None:
        self.owners = list(owners)
        self.callables: dict[object, object] = {}
        self.data: list[object] = []
        self.places: dict[Hashable, Place] = {}
        self.is_stale = False
        self.now = Moment()
        self.weights = SharedWeights()
        self._concurrent: tuple[object, set[Hashable]] = None, set()
        self._masked: list[Place] = []
        self._shown: list[Contents] = []  # For each view that is open, what it has to put back.
        self.data_search = Search(Owners(()), (), (), None)
        self.search_again(afresh=True)
        self._share(b for b in self.inside.weights.values() if _is_large(b))

    @property
    def shows_a_copy(self) -> bool:
        """Whether the places hold a copy's values, and not the model's."""
        return bool(self._shown)

    def search_again(self, afresh: bool = False) -> None:
        """Search again. With `afresh`, also through the owners and the data."""
        if afresh:
            self.data_search = Search(Owners(()), (), self.data, None)
            self.inside = Owners(self.owners, self.data_search.spots)
            self._share(p for p in self.inside.weights.values() if isinstance(p, nn.Parameter))
        self.search = self._search()
        self.weights.add(self.search.weights)
        self.places = {k: self.places.get(k) or make() for k, make in self.search.spots.items()}
        self.is_stale = False
        self._masked = holders(self.places.values(), self.search.masks)

    def record(self) -> Moment:
        """Note what has changed since the last call, and return the present moment."""
        if changed := self._poll():
            if self._shown:
                self._shown[-1].update(changed | self._shown[-1])
            else:
                self.is_stale = self.is_stale or any(map(_has_new_objects, changed.items()))
                self.now.held, self.now.next = changed, Moment()
                self.now = self.now.next
        return self.now

    def open_view(self, contents: Contents, replace: Callable[[Any], Any] | None = None) -> None:
        """Open a view in which the places hold `contents`, and `replace` has masked objects."""
        if replace is not None and self._masked:
            masked = {p: p.mapped(contents.get(p, p.saved), replace) for p in self._masked}
            contents = contents | masked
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

    def widen(self) -> tuple[Search, Callable[[], None]]:
        """Also watch what only the open view leads to, until the second result is called."""
        before, search = (self.places, self._masked), self._search()
        added = {key: make() for key, make in search.spots.items() if key not in self.places}
        self.places = self.places | added
        self._masked = holders(self.places.values(), search.masks)

        def narrow() -> None:
            self.places, self._masked = before

        return search, narrow

    def is_written_concurrently(self, place: Place) -> bool:
        """Whether a signal's handler or a thread can get at `place`, and training only reads it."""
        if not self.search.changed.isdisjoint(place.names):
            return False
        threads = models_threads()
        if self._concurrent[0] != (key := (self.search, threads)):
            roots = [*signal_handlers(), *threads, *(v for t in threads for v in vars(t).values())]
            self._concurrent = key, set(Search(Owners(()), roots, (), self.data_search).spots)
        return place.spot in self._concurrent[1]

    def forget(self) -> None:
        """Free what the places have saved, until the next search."""
        self.places, self._masked, self.is_stale = {}, [], True

    def _share(self, weights: Iterable[Any]) -> None:
        frozen = [weight for weight in weights if weight not in self.weights]
        # A quantized weight holds its scales, and may hold its module.
        held = (reachable(vars(weight), skip=(nn.Module,)) for weight in frozen if vars(weight))
        frozen += [part for parts in held for part in parts if issubclass(type(part), Tensor)]
        trained = (each for each in self.inside.trained.values() if isinstance(each, Tensor))
        self.weights.add(frozen, trained)

    def _search(self) -> Search:
        return Search(self.inside, self.callables.values(), self.data, self.data_search)

    def _poll(self) -> Contents:
        changed = {place: place.saved for place in self.places.values() if place.has_changed()}
        for place in changed:
            place.saved = place.read()
        return changed


def holders(places: Iterable[Place], objects: Mapping[int, object]) -> list[Place]:
    """The places that refer to one of `objects`."""
    if not objects:
        return []
    replace = replacing(dict.fromkeys(objects, _Probe()))
    return [p for p in places if any(replace(item) is not item for item in p.objects(p.saved))]


class _Probe:
    def __getattr__(self, name: str) -> _Probe:
        return self

    def __call__(self) -> None:
        pass


def _is_large(item: object) -> bool:
    return isinstance(item, Tensor) and has_storage(item) and item.numel() >= LARGE


def _has_new_objects(change: tuple[Place, Content]) -> bool:
    place, old = change
    new = place.added(old, place.saved)
    return any(type(item) not in SCALARS and item is not ABSENT for item in new)
