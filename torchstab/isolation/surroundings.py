"""All that training can touch outside the copied objects, and each shadow's own share of it."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType

import torch
from torch import nn

from torchstab.errors import UnsupportedSetupError
from torchstab.isolation.code import stack_of
from torchstab.isolation.copying import Forker
from torchstab.isolation.muting import files
from torchstab.isolation.muting.diversions import Function, state
from torchstab.isolation.muting.muted import installation, muted
from torchstab.isolation.muting.overlay import AnyPath, EarlierFiles, Overlay, resolve
from torchstab.isolation.muting.temporary import remove_abandoned_folders
from torchstab.isolation.muting.threads import end_threads, turn_of
from torchstab.isolation.muting.unknown_writers import UnknownWriters
from torchstab.isolation.outside.masks import replacing
from torchstab.isolation.outside.places import Content, Place
from torchstab.isolation.outside.state import OutsideState
from torchstab.isolation.randomness import RandomState, RandomStreams
from torchstab.isolation.sandbox import Mark, Sandbox
from torchstab.isolation.signals import DeferredSignals

_MOST_ALIKE = 8
"""How many closures of one function, or objects of one class, are followed at a time."""


@dataclass
class SideEffects:
    """What code that shadows do not run did to the surroundings, during the model's turn.

    Attributes:
        changes: Each place that it changed, with the contents before and after.
        masks: What a copy sees in the place of some objects in those, by their ids.
    """

    streams: RandomStreams
    random: RandomState = field(default_factory=list)
    changes: list[tuple[Place, Content, Content]] = field(default_factory=list)
    masks: dict[int, object] = field(default_factory=dict)

    @property
    def new_values(self) -> list[object]:
        """What the code left in the variables, containers and tensors that it changed."""
        return [value for p, old, new in self.changes for value in [*p.added(old, new)] or [new]]

    def replay(self) -> None:
        """Do the same inside a shadow's turn, at the point where that code would run."""
        self.streams.restore(self.random)
        for place, *contents in self.changes:
            old, new = (place.mapped(each, replacing(self.masks)) for each in contents)
            place.write(place.merged(place.read(), old, new))


class Surroundings:
    """Random streams, globals, data sets, files and trackers.

    For each stretch of training, call `mark` and let the model work. Then, inside
    `preserve_model_state`, give each shadow its `Sandbox.turn`. What changes between two such
    stretches reaches the shadows.

    Args:
        owners: What shadows will copy or call: modules, optimizers, callbacks, functions.
        devices: The devices that they train on.

    Raises:
        UnsupportedSetupError: If a module draws from a stream that cannot be rewound.
    """

    def __init__(self, *owners: object, devices: Iterable[torch.device] = ()) -> None:
        self.streams = RandomStreams(*owners, devices=devices)
        installation.prepare()
        remove_abandoned_folders()
        self._outside = OutsideState(owners)
        self._writers = UnknownWriters()
        self._sandboxes: list[Sandbox] = []
        self._dropped = weakref.WeakValueDictionary[int, object]()
        self._files = EarlierFiles()
        self._process, self._installed = os.getpid(), ExitStack()
        self._uninstall = weakref.finalize(self, self._installed.close)
        trained = self._outside.inside.trained.values()
        self.streams.allow_for(each for each in trained if isinstance(each, nn.RNNBase))
        self._stop_sharing = weakref.finalize(self, self._outside.weights.close)
        self._stop_sharing.atexit = False

    @property
    def shared(self) -> list[object]:
        """What copies must refer to as it is, since each sees its own version of it in its turn."""
        self._search_again(afresh=True)
        return [*self.streams.generators, *self._outside.search.shared.values()]

    def include(self, *owners: object) -> None:
        """Add code that shadows will call. Call it before `mark`; it is cheap for known code."""
        for owner in owners:
            function = getattr(owner, "__func__", getattr(owner, "func", owner))
            key = function.__code__ if type(function) is FunctionType else type(owner)
            alike = self._outside.callables.setdefault(key if callable(owner) else id(owner), [])
            if not alike:
                self.streams.include(owner)
            alike.sort(key=partial(_is_same_call, second=owner))  # The latest in use comes last.
            if not (alike and _is_same_call(alike[-1], owner)):
                self._refuse_if_dropped(owner)
                alike.append(owner)
                if len(alike) > _MOST_ALIKE:
                    dropped = _holder_of_state(alike.pop(0))
                    with suppress(TypeError):  # Not every object can be referred to weakly.
                        self._dropped[id(dropped)] = dropped
                self._search_again()

    def include_data(self, *owners: object) -> None:
        """Add the training data set, its sampler and its generator. Call it before `mark`."""
        self.streams.include(*owners)
        self._outside.data += [owner for owner in owners if owner is not None]
        self._search_again(afresh=True)

    def mark(self) -> Mark:
        """The state just before the model's turn, from which each shadow's turn will start."""
        self._take_in_changes()
        for sandbox in self._sandboxes:
            sandbox.catch_up(self._outside.now)
        self.streams.begin_turn()
        return self._mark()

    @contextmanager
    def preserve_model_state(self) -> Iterator[Mark]:
        """Yield the state that the model's turn left, and put it back after the shadows' turns."""
        with self._model_at_rest():
            left = self._mark()
            try:
                yield left
            finally:
                self.streams.restore(left.random)

    @contextmanager
    def record_side_effects(self) -> Iterator[SideEffects]:
        """Inside the model's turn, run code that shadows do not, and note its effect for them."""
        outside, effects = self._outside, SideEffects(self.streams)
        start = outside.record()
        yield effects
        self._take_in_changes()
        effects.random, effects.masks = self.streams.capture(), outside.search.masks
        effects.changes = [(p, old, p.saved) for p, old in start.changed_places().items()]

    def written_since(self, mark: Mark) -> list[str]:
        """The names of the outside state that changed since `mark`, or that the code may change."""
        outside = self._outside
        outside.record()
        search, changed = outside.search, mark.moment.changed_places()
        places = (place for key, place in outside.places.items() if key not in search.data_spots)
        return [p.name for p in places if p in changed or not search.changed.isdisjoint(p.names)]

    def own_variables_check(self, code: Mapping[int, object]) -> Callable[[], bool]:
        """A check for a shadow's turn: whether `code` can get at a value of the shadow's own.

        Args:
            code: Some of the model's classes and functions, by keys that always mean the same code.
        """
        return partial(self._outside.shows_own_value, self._outside.places_of(code))

    def sandbox(self, forker: Forker | None = None) -> Sandbox:
        """The surroundings of a new shadow. Make it between turns.

        Args:
            forker: What made the shadow. A global variable that holds the model, an optimizer or
                another owner then holds the shadow's own in its turn. Else using one is refused.
        """
        # A forker was given `shared`, which has just searched afresh.
        self._search_again(afresh=forker is None)
        inside = self._outside.inside
        copies = {} if forker is None else forker.copies_of(inside.trained | inside.objects)
        self._start_watching()
        return Sandbox(self._outside, self.streams, self._writers, copies, self._sandboxes)

    @contextmanager
    def scratch(self, like: Sandbox | None = None) -> Iterator[None]:
        """Run a throw-away copy, muted, and undo all that it does.

        Args:
            like: The shadow whose surroundings the body sees. By default, the model's.
        """
        outside, outer = self._outside, like or state.muting
        disk = Overlay(None if outer is None else outer.disk)
        self._start_watching()
        with self._model_at_rest(interruptible=True), ExitStack() as stack:
            if outside.is_stale:
                self._search_again()
            stack.enter_context(self.streams.preserved())
            stack.callback(outside.weights.check, after_a_copy=True)
            stack.enter_context(outside.throwaway_view({} if like is None else like.contents()))
            stack.callback(disk.close)
            stack.callback(end_threads, disk)
            with self._writers.guard(disk), muted(disk):
                yield

    def close(self) -> None:
        """End every sandbox."""
        for sandbox in list(self._sandboxes):
            sandbox.close()
        self._files.close()
        self._outside.forget()
        self._stop_sharing()
        self._writers.close()
        self._uninstall()

    @contextmanager
    def _model_at_rest(self, interruptible: bool = False) -> Iterator[None]:
        """Hold back the model's threads and signal handlers, and note all that it has done."""
        outside = self._outside
        with DeferredSignals(interruptible=interruptible), turn_of(self):
            outside.weights.check()
            outside.record()
            if not outside.shows_a_copy:
                self._writers.end_models_turn(outside.search.paths, outside.inside.paths)
            try:
                yield
            finally:
                self._writers.begin_models_turn()

    def _refuse_if_dropped(self, owner: object) -> None:
        if id(_holder_of_state(owner)) in self._dropped:
            raise UnsupportedSetupError(
                f"More than {_MOST_ALIKE} steps of one class or factory are called in turn, and "
                f"they keep state, which shadows can follow for only {_MOST_ALIKE}. Call one step "
                f"that holds them all, and tell it which to run."
            )

    def _take_in_changes(self) -> None:
        """Note what code that shadows do not run has changed. They all see its new objects."""
        outside = self._outside
        was_stale, outside.is_stale = outside.is_stale, False
        outside.record()
        if outside.is_stale:
            self._search_again()
        else:
            outside.is_stale = was_stale

    def _start_watching(self) -> None:
        """Have `_before_write` told of writes, until this is closed or collected."""
        watcher: weakref.WeakMethod[Function] = weakref.WeakMethod(self._before_write)
        if self._uninstall.alive and watcher not in files.watchers:
            self._installed.enter_context(installation)
            files.watchers.append(watcher)
            self._installed.callback(files.watchers.remove, watcher)

    def _mark(self) -> Mark:
        self._files = EarlierFiles()
        return Mark(self.streams.capture(), self._outside.now, self._files)

    def _search_again(self, afresh: bool = False) -> None:
        outside = self._outside
        if outside.shows_a_copy:
            return
        outside.record()
        outside.search_again(afresh, (p for each in self._sandboxes for p in each.contents()))
        self.streams.include(*outside.search.generators)
        for sandbox in self._sandboxes:
            sandbox.after_search()

    def _before_write(self, path: AnyPath, is_removed: bool) -> None:
        """A shadow must find a file as it was before the model's code changed it."""

        def is_needed(file: str) -> bool:
            return not all(sandbox.disk.has_version_of(file) for sandbox in self._sandboxes)

        if os.getpid() != self._process:  # A loader's forked worker.
            return
        self._writers.known.add(resolve(path))
        code = self._outside.search.code
        if any(frame.f_code in code for frame in stack_of(sys._getframe())):
            self._files.save(path, is_removed, is_needed)


def _holder_of_state(step: object) -> object:
    """A bound method is made anew each time that it is named, but its object stays."""
    return getattr(step, "__self__", step)


def _is_same_call(first: object, second: object) -> bool:
    if type(first) is FunctionType and type(second) is FunctionType:
        cells = zip(first.__closure__ or (), second.__closure__ or (), strict=True)
        return first.__defaults__ is second.__defaults__ and all(a is b for a, b in cells)
    return first == second
