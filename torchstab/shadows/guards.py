"""Code that runs only on the first process, and so not in a shadow, must not change training.

Such code can act at any step, where no control is there to show it. So from each place where the
user's code asks for its rank, this notes what changes in the model, and what changes in a shadow.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from torchstab.isolation.code import is_framework
from torchstab.isolation.equality import are_equal
from torchstab.isolation.fingerprint import Fingerprint, changes
from torchstab.shadows.original import Original
from torchstab.shadows.shadow import Shadow
from torchstab.shadows.state import TrainingState
from torchstab.swaps import Swap

RANDOM_STATE = "the random state"
# Points that every turn passes. The optimizer steps just after the first, so that is not compared.
_BACKWARD, _END = "backward", "end"


@dataclass
class _Trail:
    """One run's state at each place where it first asked, in order."""

    state: Callable[[], TrainingState]
    capture_random: Callable[[], list[object]]
    fingerprints: dict[Hashable, Fingerprint] = field(default_factory=dict)
    random: dict[Hashable, list[object]] = field(default_factory=dict)
    hooks: list[RemovableHandle] = field(default_factory=list)

    def note(self, place: Hashable) -> None:
        if place in self.fingerprints:
            return
        state = self.state()
        self.fingerprints[place] = state.fingerprint()
        self.random[place] = [part for part in self.capture_random() if isinstance(part, Tensor)]
        if len(self.fingerprints) == 1:
            trained: list[Any] = [t for t in state.weights().values() if t.requires_grad]
            self.hooks = [t.register_hook(lambda _: self.note(_BACKWARD)) for t in trained]

    def close(self) -> None:
        _watched.clear()
        if self.fingerprints:
            self.note(_END)
        while self.hooks:
            self.hooks.pop().remove()


_watched: list[_Trail] = []
"""The trail of the run whose turn it is, if it is watched."""


def note_rank_question(guarded: Callable[..., object] | None = None) -> None:
    """The caller's caller asks if it is the first process, or a decorator does for `guarded`."""
    if not torch.compiler.is_compiling() and _watched:
        frame = sys._getframe(2)
        if not is_framework(guarded.__module__ if guarded else frame.f_globals.get("__name__")):
            _watched[0].note(guarded or (frame.f_code, frame.f_lineno))


class GuardWatch:
    """Compares the turns of one phase. An adapter has its trainers call `note_rank_question`."""

    def __init__(self, original: Original) -> None:
        self._original = original
        self._models: _Trail | None = None
        self._model_alone: list[str] | None = None

    def begin(self) -> None:
        """The model's turn begins."""
        self.close()
        self._models = self._watch(lambda: self._original.state)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The body is code of the model's run that shadows do not repeat."""
        paused, _watched[:] = list(_watched), []
        try:
            yield
        finally:
            _watched[:] = paused

    def end_models_turn(self) -> None:
        """The shadows' turns are about to begin."""
        if self._models is not None:
            self._models.close()

    @contextmanager
    def turn(self, shadow: Shadow) -> Iterator[None]:
        """The body is `shadow`'s turn. What any one shadow changes too is not the model's alone."""
        if self._models is None or not self._models.fingerprints or self._model_alone == []:
            yield
            return
        trail = self._watch(lambda: shadow.replica.state)
        try:
            yield
        finally:
            trail.close()
        # A shadow with fewer rows in its batch draws fewer numbers in any case.
        alone = _changed_alone(self._models, trail, isinstance(shadow.swap, Swap))
        known = alone if self._model_alone is None else self._model_alone
        self._model_alone = [name for name in known if name in alone]

    def close(self) -> list[str]:
        """Stop watching. Return the names of what changed in the model, and in no shadow."""
        self.end_models_turn()
        names, self._models, self._model_alone = self._model_alone or [], None, None
        return names

    def _watch(self, state: Callable[[], TrainingState]) -> _Trail:
        _watched[:] = [_Trail(state, self._original.surroundings.streams.capture)]
        return _watched[0]


def _changed_alone(model: _Trail, shadow: _Trail, draws_alike: bool) -> list[str]:
    names = []
    for start, end in pairwise(place for place in model.fingerprints if place in shadow.random):
        if start == _BACKWARD:
            continue
        ours, theirs = (
            changes(t.fingerprints[start], t.fingerprints[end]) for t in (model, shadow)
        )
        names += [name for name in ours if name not in theirs]
        was_alike, is_alike = (
            are_equal(model.random[at], shadow.random[at]) for at in (start, end)
        )
        if draws_alike and end == _BACKWARD and was_alike and not is_alike:
            names.append(RANDOM_STATE)
    return names
