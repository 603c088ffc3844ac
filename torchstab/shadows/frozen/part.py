"""Finding the frozen part of a model while it trains, and sharing its work."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from torchstab.isolation.torch_internals import call_directly, has_call_hooks, version_of
from torchstab.shadows.frozen.cache import OutputCache
from torchstab.shadows.frozen.calls import Arguments, Result, autocast_state, is_trained
from torchstab.shadows.frozen.independence import RowTrial
from torchstab.shadows.frozen.interception import Handler, Interceptor
from torchstab.shadows.frozen.lazy import CallOutput, LazyObject
from torchstab.shadows.frozen.module_state import ModuleState
from torchstab.shadows.frozen.recorded import RecordedCall
from torchstab.shadows.frozen.rows import rows_of
from torchstab.shadows.original import Original
from torchstab.shadows.shadow import Shadow
from torchstab.swaps import LeaveOut

_FIRST_BATCHES = 3
"""A model with no frozen weight is watched this long, for parts that run under `no_grad`."""
_LONGEST_PAUSE = 256
_RECENT_TURNS = 8
_STRICT_EVERY = 16


class FrozenPart:
    """Lets folds take their rows of what the model's frozen modules computed.

    Nothing is declared, and nothing is carried over from one batch to the next on trust: each call
    is matched and tried anew. A module that no fold could share is passed over for a while, twice
    as long each time, and the modules inside it are tried in its place.

    For each batch call `expect_batch`. For each turn call `watch` before the model's part, and give
    the shadows theirs inside `sharing` and `serving`.

    Args:
        original: The user's run.
    """

    def __init__(self, original: Original) -> None:
        self._original = original
        self._interceptor = Interceptor()
        self._cache: OutputCache | None = None
        self._batches = self._turns = 0
        # Of the present turn.
        self._calls: list[RecordedCall] = []
        self._tried: set[str] = set()
        self._outputs = WeakIdKeyDictionary()  # The calls' tensors, with their origin and version.
        # By a module's path.
        self._needed: dict[str, set[int]] = {}  # The places of the outputs that folds have read.
        self._last_shared: dict[str, int] = {}
        self._failures: Counter[str] = Counter()
        self._paused_until: dict[str, int] = {}

    def expect_batch(self) -> None:
        """The model is about to get a training batch."""
        self._batches += 1

    def watch(self, shadows: Sequence[Shadow]) -> None:
        """The model's turn begins, and `shadows` will follow."""
        self._forget_turn()
        model = self._original.model
        is_wanted = self._batches and torch.is_grad_enabled() and any(map(_may_share, shadows))
        if not is_wanted or self._interceptor.has_met_compiled_code:
            return
        may_be_frozen = self._batches <= _FIRST_BATCHES or self._last_shared
        if may_be_frozen or not all(p.requires_grad for p in model.parameters()):
            self._interceptor.start(model, self._record)
        else:
            self._interceptor.close()

    @contextmanager
    def sharing(self) -> Iterator[None]:
        """The model's turn is over. Hold what it computed while the shadows take theirs."""
        self._interceptor.stop()
        if not self._tried or self._interceptor.has_met_compiled_code:
            self._forget_turn()
            yield
            return
        self._turns += 1
        self._calls = _shareable(self._calls)
        try:
            yield
        finally:
            self._pause_unshared()
            self._forget_turn()

    @contextmanager
    def serving(self, shadow: Shadow) -> Iterator[None]:
        """Inside, `shadow`'s frozen modules answer with its rows of the model's outputs."""
        if self._calls and _may_share(shadow):
            self._interceptor.start(shadow.model, self._handler_for(shadow))
        try:
            yield
        finally:
            self._interceptor.stop()

    @contextmanager
    def cached(self, copy: nn.Module) -> Iterator[None]:
        """Inside, a copy that is being scored reuses the frozen outputs of earlier checks."""
        paths = {p for p, turn in self._last_shared.items() if turn > self._turns - _RECENT_TURNS}
        if not paths:
            self._cache = None
            yield
            return
        self._cache = self._cache or OutputCache(self._original.surroundings.streams)
        with closing(Interceptor()) as interceptor:
            interceptor.start(copy, self._cache.handler(paths))
            yield

    def close(self) -> None:
        """Training is over."""
        self._interceptor.close()
        self._forget_turn()
        self._cache = None
        self._last_shared.clear()

    def _record(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Let the model compute, and note the outermost calls that no gradient can flow through."""
        is_paused = self._turns < self._paused_until.get(path, 0)
        given = None if is_paused or is_trained(module) else Arguments.of(args, kwargs)
        if given is None or not self._may_skip(module, given):
            return call_directly(module)(*args, **kwargs)
        self._tried.add(path)
        arguments = given.mapped(lambda tensor: self._origin(tensor) or tensor.clone())
        count, surroundings = given.row_count, self._original.surroundings
        row = count - 1 - self._turns % max(1, count - 1)  # Each turn tries another.
        pair = given.rows([row - 1, row], count) if count > 1 else None
        random = surroundings.streams.capture()
        with surroundings.record_side_effects() as effects:
            output, values, result = Result.observe(module, given)
        if result is None or effects.new_values:
            return output
        if (state := ModuleState.of(module, autocast_state(given))) is None:
            return output
        self._keep(result, values, self._needed.get(path))
        is_random = not surroundings.streams.is_at(random)
        compared = [None if LazyObject.can_replace(value) else value for value in values]
        row_output = [rows_of(value, [row], count) for value in compared] if pair else []
        is_strict = path not in self._needed or self._turns % _STRICT_EVERY == 0
        sees_own = surroundings.own_variables_check(state.code)
        self._calls.append(
            RecordedCall(
                path, arguments, result, state, sees_own, is_random, pair, row_output, is_strict
            )
        )
        return output

    def _may_skip(self, module: nn.Module, arguments: Arguments) -> bool:
        """Whether it has weights or goes on from frozen ones, and has no hook that must run."""
        tensors = (leaf for leaf in arguments.leaves if isinstance(leaf, Tensor))
        is_frozen = next(module.parameters(), None) is not None or any(map(self._origin, tensors))
        return is_frozen and not any(map(has_call_hooks, module.modules()))

    def _keep(self, result: Result, values: list[Any], needed: set[int] | None) -> None:
        """Copy the outputs that folds are known to read. Until that is known, hold them all."""
        for place, value in enumerate(values):
            if isinstance(value, Tensor):
                self._outputs[value] = CallOutput(result, place), version_of(value)
                if needed is None or place in needed:
                    result.keep(place, value.detach() if needed is None else value.clone())

    def _origin(self, tensor: Tensor) -> CallOutput | None:
        """Which recorded call returned `tensor`, if it has not changed since."""
        origin, version = self._outputs.get(tensor, (None, 0))
        return origin if version_of(tensor) == version else None

    def _handler_for(self, fold: Shadow) -> Handler:
        """Answers `fold`'s calls of each module from the model's, in order, or computes them."""
        waiting: dict[str, deque[RecordedCall]] = defaultdict(deque)
        for call in self._calls:
            waiting[call.path].append(call)
        latest: tuple[int, ...] = ()

        def handle(path: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
            nonlocal latest
            if waiting.get(path) and (arguments := Arguments.of(args, kwargs)):
                call, needed = waiting[path].popleft(), self._needed.get(path, set())
                is_frozen = not is_trained(module) and call.result.can_replay(arguments)
                if is_frozen and (rows := call.find_rows(arguments, latest)):
                    latest = rows
                    trial = RowTrial(module, self._original.surroundings.streams, call.is_random)
                    if (answer := call.answer(trial, arguments, rows, needed)) is not None:
                        self._needed[path], self._last_shared[path] = needed, self._turns
                        fold.has_shared_frozen = True
                        return answer
            return call_directly(module)(*args, **kwargs)

        return handle

    def _pause_unshared(self) -> None:
        for path in self._tried:
            if self._last_shared.get(path) == self._turns:
                del self._failures[path]
            else:
                pause = min(2 ** self._failures[path], _LONGEST_PAUSE)
                self._paused_until[path] = self._turns + pause
                self._failures[path] += 1

    def _forget_turn(self) -> None:
        self._interceptor.stop()
        if self._tried:
            self._calls, self._tried, self._outputs = [], set(), WeakIdKeyDictionary()


def _may_share(shadow: Shadow) -> bool:
    return shadow.may_stack and isinstance(shadow.swap, LeaveOut)


def _shareable(calls: list[RecordedCall]) -> list[RecordedCall]:
    """What folds may share. The dropout that follows the last frozen weights is their own."""
    end = max((at + 1 for at, call in enumerate(calls) if call.state.tensors), default=0)
    return [*calls[:end], *takewhile(lambda call: not call.is_random, calls[end:])]
