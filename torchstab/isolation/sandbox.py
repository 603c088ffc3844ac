"""One shadow's own version of the surroundings."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchstab.errors import UnsupportedSetupError
from torchstab.isolation.equality import are_equal
from torchstab.isolation.muting.diversions import LoaderChoice, unmuted
from torchstab.isolation.muting.files import is_path
from torchstab.isolation.muting.muted import muted
from torchstab.isolation.muting.overlay import EarlierFiles, Overlay
from torchstab.isolation.muting.threads import end_threads
from torchstab.isolation.muting.unknown_writers import UnknownWriters
from torchstab.isolation.outside.masks import replacing
from torchstab.isolation.outside.places import (
    ABSENT,
    LARGE_BYTES,
    Content,
    Contents,
    Entries,
    Place,
)
from torchstab.isolation.outside.state import Moment, OutsideState
from torchstab.isolation.randomness import RandomState, RandomStreams

_KEEP_IT_ON_THE_MODULE = "Keep it in a buffer of the module, and look examples up by their index."


@dataclass(frozen=True)
class Mark:
    """The surroundings at one point of the model's run.

    Attributes:
        files: The files that the model's code went on to change, as they were.
    """

    random: RandomState
    moment: Moment
    files: EarlierFiles


class Sandbox:
    """One shadow's own globals, class attributes and files. `Surroundings.sandbox` makes it.

    Attributes:
        disk: Its files.
    """

    def __init__(
        self,
        outside: OutsideState,
        streams: RandomStreams,
        writers: UnknownWriters,
        copies: Mapping[int, object],
        open_sandboxes: list[Sandbox],
    ) -> None:
        self.disk = Overlay()
        self._outside, self._streams, self._writers = outside, streams, writers
        self._copies, self._open_sandboxes = copies, open_sandboxes
        self._own: Contents = {}
        self._written: set[Place] = set()
        self._seen = outside.record()  # The model's changes until then are accounted for.
        self.after_search()
        open_sandboxes.append(self)

    @contextmanager
    def turn(self, start: Mark, choose_loader: LoaderChoice | None = None) -> Iterator[None]:
        """Run the shadow's code from `start`, muted, inside `preserve_model_state`.

        Args:
            start: What `mark` gave before the model did the same work.
            choose_loader: Gives the loader to iterate in the place of one that the code asks for.

        Raises:
            UnsupportedSetupError: If the code tries what cannot be made harmless.
        """
        outside = self._outside
        earlier = start.moment.changed_places()
        _require_restorable(earlier)
        if start.files.files:
            with unmuted():
                self.disk.adopt(start.files)
        self._streams.restore(start.random)
        outside.open_view(earlier | self._own, self._mask)
        try:
            with self._writers.guard(self.disk), muted(self.disk, choose_loader):
                yield
        except ValueError as error:
            masks, masked = outside.search.masks, outside.search.masked
            arrays = [masked[key].name for key, mask in masks.items() if type(mask) is np.ndarray]
            if arrays and "read-only" in str(error):
                raise _too_large(" or ".join(arrays)) from error
            raise
        except FileNotFoundError as error:
            if not (is_path(error.filename) and self.disk.contains(error.filename)):
                raise
            raise UnsupportedSetupError(
                f"Training reads {os.path.basename(error.filename)}, of which a shadow has no "
                f"version of its own. Write it with torch.save and no test of the rank, or read it "
                f"only if trainer.is_global_zero."
            ) from error
        finally:
            written = outside.close_view()
            self._seen = outside.now
            if start.files.files:
                with unmuted():
                    self.disk.end_turn(start.files)
            outside.weights.check(after_a_copy=True)
        if earlier or written:
            self._keep(earlier, written)

    def contents(self) -> Contents:
        """Its own state, with the changes that other code has made since its last turn."""
        own = dict(self._own)
        for place, old in self._seen.changed_places().items():
            if place in own:
                own[place] = place.merged(own[place], old, place.saved)
        return own

    def catch_up(self, now: Moment) -> None:
        """Take over the changes that other code has made since its last turn."""
        if now is not self._seen:
            self._own, self._seen = self.contents(), now

    def after_search(self) -> None:
        """There was a new search: drop the places that are gone, and copy what must be copied."""
        outside = self._outside
        places = set(outside.places.values())
        own = {place: content for place, content in self._own.items() if place in places}
        self._own = outside.with_own_copies(own, outside.search.private)
        masks = {key: self._copies.get(key, mask) for key, mask in outside.search.masks.items()}
        self._mask = replacing(masks)
        originals = outside.search.masked
        self._unmask = replacing({id(mask): originals[key].value for key, mask in masks.items()})

    def state_dict(self) -> dict[str, object]:
        """The shadow's own outside state, as far as it is plain values and tensors."""
        self._outside.record()
        state: dict[str, object] = {}
        for place, own in self.contents().items():
            models = place.saved
            if isinstance(place, Entries):
                keys = [key for key in own if _is_storable([key, own[key], models.get(key)])]
                keys = [key for key in keys if own[key] is not models.get(key, ABSENT)]
                own, models = ({key: each.get(key) for key in keys} for each in (own, models))
            elif isinstance(own, np.ndarray) and own.dtype.kind in "biufc":
                own, models = torch.from_numpy(own.copy()), torch.from_numpy(models.copy())
            if _is_storable([own, models]):
                state[place.name] = {"own": own, "model": models}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`, wherever the model's own state is still what it was then.

        A checkpoint does not hold globals. If the model's start again, so must the shadow's.
        """
        self._outside.record()
        for place in self._outside.places.values():
            if place.name not in state:
                continue
            own, then = state[place.name]["own"], state[place.name]["model"]
            now: Content = place.saved
            if isinstance(place, Entries) and isinstance(own, dict):
                kept = {
                    key: value for key, value in own.items() if are_equal(then[key], now.get(key))
                }
                self._own[place] = now | kept if place not in self._own else self._own[place] | kept
            elif isinstance(now, np.ndarray) and isinstance(then, Tensor):
                if are_equal(then.cpu().numpy(), now):
                    self._own[place] = own.cpu().numpy()
            elif are_equal(then, now):
                self._own[place] = own.to(now.device) if isinstance(now, Tensor) else own

    def close(self) -> None:
        """Drop the shadow's own state and files."""
        end_threads(self.disk)
        if self in self._open_sandboxes:
            self._open_sandboxes.remove(self)
        self._own = {}
        self.disk.close()

    def _keep(self, earlier: Contents, written: Contents) -> None:
        _require_restorable(written)
        self._written.update(written)
        written = {place: place.mapped(content, self._unmask) for place, content in written.items()}
        for place in earlier | written:
            own = written[place] if place in written else self._own.get(place, earlier[place])
            own = self._with_models_data(place, own, is_written=place in written)
            # What a shadow only reads follows a thread or a handler, whenever that writes to it.
            if place.same(own, place.saved) or (
                place not in self._written and self._outside.is_written_concurrently(place)
            ):
                self._own.pop(place, None)
            else:
                self._own[place] = own

    def _with_models_data(self, place: Place, own: Content, is_written: bool) -> Content:
        """Batches are read from the model's data, so a shadow cannot have other data of its own."""
        search, reading = self._outside.search, self._outside.data_search
        if place.spot in search.data_spots:
            named = {k: v for k, v in own.items() if k in search.written}
            for key in named.keys() & reading.names if place.spot in reading.spots else ():
                if not are_equal(named[key], place.saved.get(key)):
                    raise _changes_the_data(f"{place.name}.{key}")
            # Reading examples changes the other attributes, and shadows leave that to the model.
            return place.saved | named
        if place.spot in reading.spots:
            if not (is_written or place.last_name in search.written):
                return place.saved
            if not are_equal(own, place.saved):
                raise _changes_the_data(place.name)
        return own


def _require_restorable(contents: Contents) -> None:
    for place in contents:
        if not place.can_restore:
            raise _too_large(place.name)


def _too_large(name: str) -> UnsupportedSetupError:
    return UnsupportedSetupError(
        f"Training writes to {name}, an array of more than {LARGE_BYTES >> 20} MB outside the "
        f"module, of which shadows have no copy. {_KEEP_IT_ON_THE_MODULE}"
    )


def _changes_the_data(name: str) -> UnsupportedSetupError:
    return UnsupportedSetupError(
        f"Training changes {name}, which the training data are read from, and a shadow would "
        f"change it otherwise than the model does. {_KEEP_IT_ON_THE_MODULE}"
    )


def _is_storable(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_storable, value.items() if type(value) is dict else value))
    is_tensor = type(value) is Tensor and not value.requires_grad
    return is_tensor or type(value) in (type(None), bool, int, float, str)
