"""The user's callbacks, under any trainer: most run once, and those that matter are mirrored.

Each shadow holds an idle copy of every callback. When a callback is seen to change training, or to
take a copy of the weights, it is *mirrored*: from then on each shadow runs its own. The model's
turn comes first, so those copies still take part in the very call that gave the callback away.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from torchstab.isolation.copying import Forker, is_shared
from torchstab.isolation.fingerprint import Fingerprint, changes, outline
from torchstab.isolation.surroundings import SideEffects
from torchstab.isolation.walk import (
    BULK,
    Found,
    Parts,
    attributes_of,
    enclosed_by,
    is_link,
    items_of,
    reachable,
    walk,
)
from torchstab.shadows.lockstep import Lockstep

_Call = tuple[int, str | None]
"""A callback's id and one of its hooks. None stands for all of them."""


class _Effect(NamedTuple):
    """The side effects of one call of an unmirrored callback, which shadows must replay."""

    outside: SideEffects
    emptied: list[str]
    """The model's lists that it cleared, as Lightning's manual has callbacks do with outputs."""


class Mirroring:
    """Watches the calls of the callbacks in the model's turn, and says which are mirrored.

    Args:
        lockstep: Has the user's run, and its shadows.
        callbacks: The user's callbacks that could be mirrored.
        named: Those to mirror from the start.
        opaque: Types that lead from a callback to the whole run, such as the trainer's.
    """

    def __init__(
        self,
        lockstep: Lockstep,
        callbacks: Iterable[object],
        named: Iterable[object],
        opaque: tuple[type, ...],
    ) -> None:
        self._lockstep, self._run, self._opaque = lockstep, lockstep.original, opaque
        self._mirrored = {id(callback): callback for callback in named}
        self._copies: list[CallbackCopies] = []
        self._effects: dict[_Call, list[_Effect]] = {}
        self._missed: set[_Call] = set()
        self._watched: list[_Call] = []
        for callback in callbacks:
            if self.keeps_weights(callback):
                self.add(callback)

    @property
    def mirrored(self) -> list[Any]:
        """The callbacks that each shadow runs a copy of."""
        return list(self._mirrored.values())

    def is_mirrored(self, callback: object) -> bool:
        """Whether each shadow runs a copy of `callback`."""
        return id(callback) in self._mirrored

    def add(self, callback: object) -> None:
        """Mirror `callback` from now on."""
        self._mirrored[id(callback)] = callback
        self._run.surroundings.include(callback)

    def keeps_weights(self, holder: object) -> bool:
        """Whether `holder` has a copy of trained weights, as an average does."""
        return keeps_weights(holder, self._run.model, self._opaque)

    def copy(self, callbacks: Iterable[object], forker: Forker) -> CallbackCopies:
        """A new shadow's copies of `callbacks`."""
        copies = CallbackCopies(self._effects, self._copies.remove)
        for callback in callbacks:
            # A copy that cannot be made matters only if it has to run.
            with nullcontext() if self.is_mirrored(callback) else suppress(Exception):
                if (own := forker(callback)) is callback and self.is_mirrored(callback):
                    own = forker.by_attributes(callback)
                if own is not callback:
                    copies.by_id[id(callback)] = own
        self._copies.append(copies)
        return copies

    @contextmanager
    def watch(
        self, callback: object, hook: str, fingerprint: Callable[[], Fingerprint]
    ) -> Iterator[None]:
        """The body calls `hook` of a callback that is not mirrored, in the model's turn.

        Args:
            callback: The user's callback.
            hook: The name of its method.
            fingerprint: Summarizes all that this hook could change of training.
        """
        before, memory = fingerprint(), memory_of(callback, self._opaque)
        self._watched.append((id(callback), hook))
        try:
            with (
                self._lockstep.guards.paused(),
                self._run.surroundings.record_side_effects() as outside,
            ):
                yield
        finally:
            self._watched.pop()
        changed, own = changes(before, fingerprint()), vars(self._run.model)
        emptied = [name for name in changed if type(own.get(name)) is list and not own[name]]
        changed = [name for name in changed if name not in emptied]
        self._effects.setdefault((id(callback), hook), []).append(_Effect(outside, emptied))
        if has_learnt := memory_of(callback, self._opaque) != memory:
            self._missed.add((id(callback), None))
        left = reachable(outside.new_values, skip=self._opaque) if outside.new_values else ()
        has_left_arrays = any(isinstance(each, Tensor | np.ndarray) for each in left)
        is_needed = changed or has_left_arrays or (has_learnt and self.keeps_weights(callback))
        name = type(callback).__name__
        if is_needed and all(copies.can_join(callback, hook) for copies in self._copies):
            self.add(callback)
        elif has_left_arrays and not changed:
            self._lockstep.leaks.add_caveat(
                f"{name}.{hook} left tensors in a variable that training may use. If they come "
                f"from the model, the estimates may be too good: pass mirror=[{name}]."
            )
        elif changed:
            self._lockstep.notice(
                changed,
                f"{name}.{hook} changed {changed[0]} for the model alone, from what it had seen "
                f"of it before. Pass mirror=[{name}], so that each shadow runs its own copy of "
                f"that callback from the start.",
            )

    def saw_metrics(self) -> None:
        """The callback being watched has read metrics. A shadow's own might have set it off."""
        self._missed.update(self._watched)

    def end_phase(self, present: Iterable[object]) -> None:
        """All shadows have been through the calls so far. `present` are the trainer's callbacks."""
        for copies in self._copies:
            copies.end_phase(self._missed)
        self._missed.clear()
        self._effects.clear()
        if self._mirrored:
            ids = set(map(id, present))
            self._mirrored = {key: each for key, each in self._mirrored.items() if key in ids}


class CallbackCopies:
    """One shadow's copies of the user's callbacks.

    Attributes:
        by_id: Each copy, by the id of the user's callback.
    """

    def __init__(
        self, effects: dict[_Call, list[_Effect]], on_release: Callable[[CallbackCopies], None]
    ) -> None:
        self.by_id: dict[int, Any] = {}
        self._effects, self._on_release = effects, on_release
        self._played: Counter[_Call] = Counter()
        self._missed: set[_Call] = set()

    def can_join(self, callback: object, hook: str) -> bool:
        """Whether the idle copy of `callback` is as it would be, had it run all along."""
        calls = {(id(callback), hook), (id(callback), None)}
        return id(callback) in self.by_id and calls.isdisjoint(self._missed)

    def replay(self, callback: object, hook: str, model: nn.Module) -> None:
        """In the shadow's turn, stand in for a call of a callback that is not mirrored."""
        call = id(callback), hook
        # A shadow's line search can call a hook more often than the model's.
        if self._played[call] < len(effects := self._effects.get(call, [])):
            outside, emptied = effects[self._played[call]]
            self._played[call] += 1
            outside.replay()
            vars(model).update({name: [] for name in emptied})

    def end_phase(self, missed: set[_Call]) -> None:
        """`missed` are the calls that would have left their mark on the idle copies."""
        self._missed |= missed
        self._played.clear()

    def release(self) -> None:
        """The shadow has ended."""
        self.by_id.clear()
        self._on_release(self)


def memory_of(code: object, opaque: tuple[type, ...]) -> str:
    """Something that changes with the attributes and variables of a callback or a function."""
    parts = reachable(code, skip=(nn.Module, Optimizer, *opaque), into_libraries=False)
    return repr([outline(_own_values(part), depth=1) for part in parts if not is_shared(part)])


def _own_values(part: object) -> object:
    if isinstance(part, FunctionType):
        return [value for _, value in enclosed_by(part)]
    return part if isinstance(part, Tensor | dict | list) else getattr(part, "__dict__", None)


def keeps_weights(holder: object, model: nn.Module, opaque: tuple[type, ...]) -> bool:
    """Whether `holder` has tensors like those that `model` trains: one layer's, or all in one."""

    def parts(found: Found) -> Parts:
        item = found.value
        if isinstance(item, FunctionType):
            return enclosed_by(item)
        if found.is_a(Tensor, Optimizer, *opaque) or is_shared(item):
            return ()
        if item is model and holder is not model:
            return ()
        return [
            *items_of(item, BULK),
            *(p for p in attributes_of(item).items() if not is_link(p[0])),
        ]

    trained = [p for p in model.parameters() if p.requires_grad and not is_lazy(p)]
    shapes = {p.shape for p in trained if p.ndim > 1} | {(sum(p.numel() for p in trained),)}
    own = set(map(id, trained if holder is model else model.parameters()))
    held = (found.value for found in walk([holder], parts) if found.is_a(Tensor))
    return any(
        id(t) not in own and not (is_lazy(t) or t.is_nested) and t.shape in shapes for t in held
    )
